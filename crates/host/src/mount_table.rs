//! /proc/PID/mountinfo. Reading it takes time in proportion to the number of mounts.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// One line of the table.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct MountEntry {
    /// Where it is mounted.
    pub path: PathBuf,
    /// The directory of the filesystem that shows there.
    pub root: PathBuf,
    /// The filesystem's `st_dev`.
    pub device: u64,
    /// Such as `ext4` or `fuse.tricklefs`.
    pub kind: String,
    /// Those of the filesystem, not those of this one mount.
    pub options: Vec<String>,
}

impl MountEntry {
    /// Whether it is a mount of tricklefs.
    pub fn is_overlay(&self) -> bool {
        self.kind == "fuse.tricklefs"
    }

    /// Who made a FUSE mount, as an id of the user namespace in which that happened.
    pub fn owner(&self) -> Option<u32> {
        self.options.iter().find_map(|it| it.strip_prefix("user_id=")?.parse().ok())
    }
}

/// The mounts that a process sees. `pid` may be `self`.
pub fn mount_table(pid: impl Display) -> io::Result<Vec<MountEntry>> {
    let table = std::fs::read(format!("/proc/{pid}/mountinfo"))?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
    let (root, path) = (unescape(fields.next()?), unescape(fields.next()?));
    let mut fields = fields.skip_while(|&field| field != b"-");
    let (kind, options) = (fields.nth(1)?, String::from_utf8_lossy(fields.nth(1)?));
    Some(MountEntry {
        path,
        root,
        device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
        kind: String::from_utf8_lossy(kind).into_owned(),
        options: options.split(',').map(Into::into).collect(),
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
    let line =
        br"81 25 0:300 /r /a\040b\134c rw shared:1 master:2 - fuse.tricklefs src rw,user_id=7";
    let expected = MountEntry {
        path: r"/a b\c".into(),
        root: "/r".into(),
        device: rustix::fs::makedev(0, 300),
        kind: "fuse.tricklefs".into(),
        options: vec!["rw".into(), "user_id=7".into()],
    };
    assert_eq!((expected.owner(), parse(line)), (Some(7), Some(expected)));
}
