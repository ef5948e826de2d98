//! Two versions of a file, as git sees them.

use std::io;

use fuse_overlay::FileVersion;
use imara_diff::{Algorithm, Diff, InternedInput};

use crate::binary::{self, size};

/// A larger file counts as binary, so that it need not fit into memory.
const LARGEST_TEXT: u64 = 32 << 20;

/// How the contents of two versions of a file compare. One that is missing counts as empty.
pub enum Contents {
    Same,
    Binary,
    Text(Vec<u8>, Vec<u8>),
}

impl Contents {
    pub fn of(old: Option<&FileVersion>, new: Option<&FileVersion>) -> io::Result<Self> {
        if size(old).max(size(new)) > LARGEST_TEXT {
            let same = size(old) == size(new) && binary::object_id(old)? == binary::object_id(new)?;
            return Ok(if same { Self::Same } else { Self::Binary });
        }
        let read = |file: Option<&FileVersion>| {
            let mut data = vec![0; size(file) as usize];
            file.map_or(Ok(()), |file| file.read_exact_at(&mut data, 0)).map(|()| data)
        };
        let (old, new) = (read(old)?, read(new)?);
        Ok(match () {
            () if old == new => Self::Same,
            () if old.contains(&0) || new.contains(&0) => Self::Binary,
            () => Self::Text(old, new),
        })
    }
}

/// Each line keeps its line end.
pub fn diff_lines<'a>(old: &'a [u8], new: &'a [u8]) -> (InternedInput<&'a [u8]>, Diff) {
    let lines = InternedInput::new(old, new);
    let mut diff = Diff::compute(Algorithm::Histogram, &lines);
    diff.postprocess_lines(&lines);
    (lines, diff)
}

/// The only modes that git knows.
pub fn git_mode(file: &FileVersion) -> u32 {
    match file.mode & libc::S_IFMT {
        libc::S_IFLNK => 0o120_000,
        _ if file.mode & 0o100 != 0 => 0o100_755,
        _ => 0o100_644,
    }
}

/// A name as git writes it: in C's quotes, if it has a byte that could be misread.
pub fn quoted(prefix: &str, name: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = name.iter().map(escape).collect();
    if escaped.len() == name.len() {
        format!("{prefix}{escaped}")
    } else {
        format!("\"{prefix}{escaped}\"")
    }
}
