//! Two versions of a file, as git sees them.

use std::io;

use fuse_overlay::FileVersion;

use crate::binary::size;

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
        if size(old).max(size(new)) > LARGEST_TEXT || hole_bytes(old, new)? > 0 {
            let same = old.zip(new).map_or(Ok(false), |(old, new)| old.has_data_of(new))?;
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

/// Of the version that has more of them.
pub fn hole_bytes(old: Option<&FileVersion>, new: Option<&FileVersion>) -> io::Result<u64> {
    old.into_iter().chain(new).try_fold(0, |most, file| Ok(file.hole_bytes()?.max(most)))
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
