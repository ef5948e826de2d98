//! /proc/PID/mountinfo. Reading it takes time in proportion to the number of mounts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// One line of the table.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// The number of this mount, and of the one that it is mounted on.
    pub id: u64,
    pub parent: u64,
    /// Where it is mounted.
    pub path: PathBuf,
    /// The directory of the filesystem that shows there.
    pub root: PathBuf,
    /// The filesystem's `st_dev`.
    pub device: u64,
    /// Such as `ext4` or `fuse.tricklefs`.
    pub kind: String,
    /// The options of the filesystem, not those of this one mount.
    pub options: Vec<String>,
}

impl Entry {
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
pub fn of_process(pid: impl Display) -> io::Result<Vec<Entry>> {
    let table = std::fs::read(format!("/proc/{pid}/mountinfo"))?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

pub fn read() -> io::Result<Vec<Entry>> {
    of_process("self")
}

/// Without /proc there is no table, so no mount can be seen.
pub fn visible() -> Vec<Entry> {
    read().into_iter().flatten().collect()
}

pub fn overlays() -> Vec<Entry> {
    visible().into_iter().filter(Entry::is_overlay).collect()
}

/// The overlays of each process that we may inspect, with the inode of its mount namespace.
pub fn overlays_of_all_namespaces() -> Vec<(u64, Entry)> {
    let overlays = |(namespace, table): (u64, Vec<Entry>)| {
        table.into_iter().filter(Entry::is_overlay).map(move |entry| (namespace, entry))
    };
    of_all_namespaces().flat_map(overlays).collect()
}

/// The entries of the filesystem `device` that something is mounted on, as far as we may look.
pub fn mountpoints_in(device: u64) -> BTreeSet<PathBuf> {
    let mut found = BTreeSet::new();
    for (_, table) in of_all_namespaces() {
        let own: HashMap<_, _> =
            table.iter().filter(|it| it.device == device).map(|it| (it.id, it)).collect();
        found.extend(table.iter().filter_map(|inner| {
            let outer = own.get(&inner.parent)?;
            let below = inner.path.strip_prefix(&outer.path).ok()?;
            Some(outer.root.iter().chain(below).collect::<PathBuf>())
        }));
    }
    found
}

fn of_all_namespaces() -> impl Iterator<Item = (u64, Vec<Entry>)> {
    let mut seen = HashSet::new();
    let table = move |process: fs::DirEntry| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        let namespace = fs::metadata(process.path().join("ns/mnt")).ok()?.ino();
        // A process sees only the mounts below its root.
        let view = (namespace, fs::read_link(process.path().join("root")).ok()?);
        let table = (!seen.contains(&view)).then(|| of_process(pid))?.ok()?;
        seen.insert(view);
        Some((namespace, table))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(table)
}

/// Whether we share the mount namespace of process 1. A mount's id, with which its line starts,
/// belongs to one namespace, and anyone may read it.
pub fn is_that_of_init() -> bool {
    let first_line = |pid| {
        let table = fs::File::open(format!("/proc/{pid}/mountinfo")).ok()?;
        BufReader::new(table).split(b'\n').next()?.ok()
    };
    first_line("1").is_some_and(|line| Some(line) == first_line("self"))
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
    let [id, parent] = [(); 2].map(|()| str::from_utf8(fields.next()?).ok()?.parse().ok());
    let (major, minor) = str::from_utf8(fields.next()?).ok()?.split_once(':')?;
    let (root, path) = (unescape(fields.next()?), unescape(fields.next()?));
    let mut fields = fields.skip_while(|&field| field != b"-");
    let (kind, options) = (fields.nth(1)?, String::from_utf8_lossy(fields.nth(1)?));
    Some(Entry {
        id: id?,
        parent: parent?,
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
    let expected = Entry {
        id: 81,
        parent: 25,
        path: r"/a b\c".into(),
        root: "/r".into(),
        device: rustix::fs::makedev(0, 300),
        kind: "fuse.tricklefs".into(),
        options: vec!["rw".into(), "user_id=7".into()],
    };
    assert_eq!((expected.owner(), parse(line)), (Some(7), Some(expected)));
}
