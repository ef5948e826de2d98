//! What each release stored still opens.

mod of_45d9761;
mod of_bb7a2b8;

/// The tree after the edits of `capture`.
const MERGED: [&str; 7] = [
    ".wh.plain=plain\n",
    "mode=mode\n",
    "moved/sub/file=dir/sub/file\n",
    "one=one\nmore\n",
    "remade/",
    "replaced=new\n",
    "two=one\n",
];
