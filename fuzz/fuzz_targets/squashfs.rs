//! Any squashfs or SIF is refused, or can be read to its end with nothing worse than EIO.
#![no_main]

mod walk;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(root) = walk::open(input, false) {
        walk::read_all(&*root, walk::Errors::Allowed, &mut 300);
    }
});
