//! The mounts of this namespace. Reading them takes time in proportion to their number.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub path: PathBuf,
    /// The filesystem's `st_dev`.
    pub device: u64,
    /// Such as `ext4` or `fuse.tricklefs`.
    pub kind: String,
}

pub fn read() -> io::Result<Vec<Entry>> {
    let table = std::fs::read("/proc/self/mountinfo")?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// The type of the filesystem that holds `path`.
pub fn kind_at(path: &Path) -> io::Result<String> {
    let path = path.canonicalize()?;
    let holders = read()?.into_iter().filter(|entry| path.starts_with(&entry.path));
    let innermost = holders.max_by_key(|entry| entry.path.as_os_str().len());
    Ok(innermost.map_or_else(|| "an unknown filesystem".into(), |entry| entry.kind))
}

fn parse(line: &[u8]) -> Option<Entry> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
    let path = unescape(fields.nth(1)?);
    let kind = fields.skip_while(|&field| field != b"-").nth(1)?;
    Some(Entry {
        path,
        device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
        kind: String::from_utf8_lossy(kind).into_owned(),
    })
}

/// The kernel writes white space and backslashes as `\ooo`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| first == b'\\');
        let escaped = digits.and_then(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 8).ok());
        path.push(escaped.unwrap_or(first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}

#[test]
fn a_line_with_escapes_and_optional_fields() {
    let line = br"81 25 0:300 / /a\040b\134c rw shared:1 master:2 - fuse.tricklefs src rw";
    let device = rustix::fs::makedev(0, 300);
    let expected = Entry { path: r"/a b\c".into(), device, kind: "fuse.tricklefs".into() };
    assert_eq!(parse(line), Some(expected));
}
