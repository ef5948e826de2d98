//! Making random trees, and comparing two in every respect that an archive keeps.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{AtFlags, CWD, FileType, SeekFrom, Timespec, Timestamps, XattrFlags};

use crate::harness::*;

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override the quick, fixed run.
pub fn seeds(quick_cases: u64) -> Range<u64> {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first = setting("PROPTEST_RNG_SEED", 0);
    first..first + setting("PROPTEST_CASES", quick_cases)
}

pub struct Maker {
    pub random: Rng,
    /// Real root also makes devices, and gives files away.
    pub is_root: bool,
    pub has_xattrs: bool,
    /// The longest name and link target.
    pub longest: usize,
    pub files: Vec<PathBuf>,
}

impl Maker {
    pub fn new(seed: u64, is_root: bool) -> Self {
        Self {
            random: Rng::with_seed(seed),
            is_root,
            has_xattrs: true,
            longest: 255,
            files: Vec::new(),
        }
    }

    fn name(&mut self) -> OsString {
        let length = if self.random.u8(..8) == 0 { self.longest } else { self.random.usize(1..12) };
        let bytes = (0..length).map(|_| self.random.u8(1..));
        OsString::from_vec(bytes.map(|it| if b"/.".contains(&it) { b'_' } else { it }).collect())
    }

    /// Runs of noise, of text and of holes, which end near the edges of blocks.
    fn write_data(&mut self, path: &Path) {
        let (file, mut size) = (fs::File::create(path).unwrap(), 0);
        for _ in 0..self.random.u8(..4) {
            let unit = self.random.choice([1, 1, 4096, 4096, 128 << 10]).unwrap();
            let length = (unit * self.random.usize(1..4) + self.random.usize(..3)) - 1;
            let mut data = pattern(length as u64).into_bytes();
            match self.random.u8(..3) {
                0 => data.clear(),
                1 => self.random.fill(&mut data),
                _ => {}
            }
            file.write_all_at(&data, size).unwrap();
            size += length as u64;
        }
        file.set_len(size).unwrap();
    }

    fn describe(&mut self, path: &Path) {
        let (random, kind) = (&mut self.random, stat(path).file_type());
        if self.is_root {
            let mut id = || random.choice([0, 7, 70_000, 2_000_000]);
            lchown(path, id(), id()).unwrap();
        }
        if !kind.is_symlink() {
            set_mode(path, random.u32(..0o10000) | 0o700);
        }
        for number in 0..if self.has_xattrs { random.u8(..3) } else { 0 } {
            let space = if kind.is_file() || kind.is_dir() { "user" } else { "trusted" };
            // Equal values are shared in a squashfs.
            let value = vec![b'v'; random.choice([1, 2, 300]).unwrap()];
            if self.is_root || space == "user" {
                let name = format!("{space}.{number}");
                rustix::fs::lsetxattr(path, name, &value, XattrFlags::empty()).unwrap();
            }
        }
        let time = Timespec { tv_sec: random.u32(..).into(), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }

    pub fn make(&mut self, dir: &Path, depth: u32) {
        fs::create_dir(dir).unwrap();
        // So many names take several blocks, and an index.
        let is_crowded = depth == 1 && self.random.u8(..4) == 0;
        for _ in 0..if is_crowded {
            600
        } else {
            self.random.u32(if depth == 0 { 12..20 } else { 0..8 })
        } {
            let path = dir.join(self.name());
            match self.random.u8(..12) {
                _ if path.symlink_metadata().is_ok() => continue,
                _ if is_crowded => write(&path, ""),
                0..3 if depth < 3 => {
                    self.make(&path, depth + 1);
                    continue;
                }
                3 => symlink(self.name(), &path).unwrap(),
                4 if !self.files.is_empty() => {
                    link(self.random.choice(&self.files).unwrap(), &path)
                }
                5 if self.is_root => {
                    let kinds = [FileType::CharacterDevice, FileType::BlockDevice, FileType::Fifo];
                    let device =
                        rustix::fs::makedev(self.random.u32(1..4096), self.random.u32(..1 << 20));
                    make_node(&path, self.random.choice(kinds).unwrap(), device).unwrap();
                }
                _ => self.write_data(&path),
            }
            self.describe(&path);
            // Packers store the names of other types of file apart.
            self.files.extend((!is_crowded && stat(&path).is_file()).then_some(path));
        }
        self.describe(dir);
    }
}

/// The file's bytes. Of ours, only those that `lseek` calls data are read.
fn content(path: &Path) -> Vec<u8> {
    if !path.starts_with("shown") {
        return read_bytes(path);
    }
    let (file, size) = (fs::File::open(path).unwrap(), stat(path).len());
    let mut bytes = vec![0; size as usize];
    for range in host::fs::data_ranges(size, |whence: SeekFrom| rustix::fs::seek(&file, whence)) {
        let range = range.unwrap();
        file.read_exact_at(&mut bytes[range.start as usize..range.end as usize], range.start)
            .unwrap();
    }
    bytes
}

fn describe(root: &Path) -> BTreeMap<PathBuf, (String, Vec<u8>)> {
    let (mut all, mut waiting) = (BTreeMap::new(), vec![PathBuf::new()]);
    let mut first_names = HashMap::new();
    while let Some(dir) = waiting.pop() {
        let mut entries: Vec<_> =
            fs::read_dir(root.join(&dir)).unwrap().map(Result::unwrap).collect();
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let (name, path) = (dir.join(entry.file_name()), entry.path());
            // Kernel overlay lists the whiteouts in a directory that only one layer has.
            if !root.ends_with("shown") && path.symlink_metadata().is_err() {
                continue;
            }
            let found = stat(&path);
            assert_eq!(entry.file_type().unwrap(), found.file_type(), "{path:?}");
            assert!(
                found.is_dir() || entry.ino() == found.ino() || !root.ends_with("shown"),
                "{path:?}"
            );
            let mut names = [0; 1000];
            let length = rustix::fs::llistxattr(&path, &mut names).unwrap_or(0);
            let value = |name: &str| {
                let mut value = [0; 1000];
                let length = rustix::fs::lgetxattr(&path, name, &mut value).unwrap();
                (name.to_owned(), value[..length].escape_ascii().to_string())
            };
            let xattrs: BTreeMap<_, _> = str::from_utf8(&names[..length])
                .unwrap()
                .split_terminator('\0')
                .map(value)
                .collect();
            let mut facts =
                format!("{:o} {:?} {:?} {xattrs:?}", found.mode(), owner(&path), mtime(&path));
            if found.is_dir() {
                waiting.push(name.clone());
            } else {
                let first = first_names.entry((found.dev(), found.ino())).or_insert(name.clone());
                let target = fs::read_link(&path).ok();
                facts += &format!(" {} {:x} {target:?} {first:?}", found.nlink(), found.rdev());
            }
            all.insert(name, (facts, if found.is_file() { content(&path) } else { Vec::new() }));
        }
    }
    all
}

#[track_caller]
pub fn assert_same(ours: &str, theirs: &str, case: impl std::fmt::Debug) {
    let [ours, theirs] = [ours, theirs].map(|root| describe(root.as_ref()));
    for path in ours.keys().chain(theirs.keys()) {
        let [ours, theirs] = [&ours, &theirs].map(|it| it.get(path));
        assert_eq!(ours.map(|it| &it.0), theirs.map(|it| &it.0), "{path:?} in case {case:?}");
        assert!(ours == theirs, "the data of {path:?} differs in case {case:?}");
    }
}
