//! The mounts of this namespace. Reading them takes time in proportion to their number.

use std::collections::HashSet;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub use host::{MountEntry as Entry, mount_table as of_process};

pub fn read() -> io::Result<Vec<Entry>> {
    of_process("self")
}

/// Without /proc there is no table, and only daemons that answer can be found.
pub fn overlays() -> Vec<Entry> {
    read().into_iter().flatten().filter(Entry::is_overlay).collect()
}

/// The overlays of each process that we may inspect, with the inode of its mount namespace.
pub fn overlays_of_all_namespaces() -> Vec<(u64, Entry)> {
    let mut seen = HashSet::new();
    let overlays = |process: fs::DirEntry| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        let namespace = fs::metadata(process.path().join("ns/mnt")).ok()?.ino();
        // A process sees only the mounts below its root.
        let view = (namespace, fs::read_link(process.path().join("root")).ok()?);
        let table = (!seen.contains(&view)).then(|| of_process(pid))?.ok()?;
        seen.insert(view);
        Some(table.into_iter().filter(Entry::is_overlay).map(move |entry| (namespace, entry)))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(overlays).flatten().collect()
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
