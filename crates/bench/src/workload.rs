//! The files that scenarios read and write.
//!
//! Nothing here asks a mount for a birth time, as `std::fs::metadata` and `std::fs::read` do: some
//! builds of fuse-overlayfs never answer that.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, statat, unlinkat};

pub const MIB: usize = 1 << 20;

/// The lower with nothing in it.
pub const EMPTY: &str = "empty";
/// The lower with one file of each of [`FILE_SIZES`], named after its size.
pub const SIZED: &str = "sized";
/// The lower that holds a [`Tree`].
pub const TREE: &str = "tree";

/// The lower with files that begin as shared libraries do.
pub const LIBRARIES: &str = "libraries";
pub const LIBRARY_COUNT: usize = 16;

pub const FILE_SIZES: [(usize, &str, &str); 4] = [
    (1, "1", "1 B"),
    (1 << 10, "1k", "1 KiB"),
    (10 << 10, "10k", "10 KiB"),
    (100 << 10, "100k", "100 KiB"),
];

/// Data that a compressing filesystem cannot shrink.
pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 1_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..MIB).map(|_| next()).collect()
});

#[derive(Clone, Copy)]
pub struct Scale(pub f64);

impl Scale {
    pub fn of(self, usual: usize) -> usize {
        ((usual as f64 * self.0).round() as usize).max(1)
    }
}

pub fn timed<E>(work: impl FnOnce() -> Result<(), E>) -> Result<Duration, E> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// Runs `work` on every item at once.
pub fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> io::Result<R> + Sync,
) -> io::Result<Vec<R>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(joined).collect()
    })
}

pub fn joined<R>(thread: std::thread::ScopedJoinHandle<R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Creates a file and writes it in pieces of up to 1 MiB.
pub fn fill(path: &Path, size: usize) -> io::Result<File> {
    let mut file = File::create(path)?;
    for start in (0..size).step_by(MIB) {
        file.write_all(&NOISE[..MIB.min(size - start)])?;
    }
    Ok(file)
}

/// Something like a source tree: small files, twenty to a directory, two levels deep.
pub struct Tree {
    pub files: usize,
}

impl Tree {
    pub fn lower(scale: Scale) -> Self {
        Self { files: scale.of(4000) }
    }

    pub fn path_of(root: &Path, index: usize) -> PathBuf {
        root.join(format!("package{}/module{}/file{index}", index / 200, index / 20))
    }

    /// Calls `finish` on each file before it is closed.
    pub fn create(&self, root: &Path, finish: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        const SIZES: [usize; 7] = [200, 900, 1500, 3000, 5000, 9000, 24000];
        for index in 0..self.files {
            let path = Self::path_of(root, index);
            for (files, level) in [(200, 2), (20, 1)] {
                if let Some(directory) = path.ancestors().nth(level).filter(|_| index % files == 0)
                {
                    fs::create_dir(directory)?;
                }
            }
            finish(&fill(&path, SIZES[index % SIZES.len()])?)?;
        }
        Ok(())
    }
}

/// Makes the lowers, and writes them out so that no contender pays for that.
pub fn make_lowers(scale: Scale, with_tree: bool) -> io::Result<()> {
    [EMPTY, SIZED, TREE].into_iter().try_for_each(fs::create_dir)?;
    for (size, name, _) in FILE_SIZES {
        fill(&Path::new(SIZED).join(name), size)?.sync_all()?;
    }
    if with_tree {
        const THREADS: usize = 32;
        let tree = Tree::lower(scale);
        tree.create(TREE.as_ref(), |_| Ok(()))?;
        in_parallel(0..THREADS, |first| {
            let mut indexes = (first..tree.files).step_by(THREADS);
            indexes
                .try_for_each(|index| File::open(Tree::path_of(TREE.as_ref(), index))?.sync_all())
        })?;
    }
    Ok(())
}

pub fn make_libraries(scale: Scale) -> io::Result<()> {
    fs::create_dir(LIBRARIES)?;
    (0..LIBRARY_COUNT).try_for_each(|index| {
        let library = fill(&Path::new(LIBRARIES).join(format!("lib{index}.so")), scale.of(MIB))?;
        library.write_all_at(b"\x7fELF", 0)?;
        library.sync_all()
    })
}

/// Stats and visits `name` after all below it, with the system calls of `find`. std would also ask
/// for the time of birth, which costs a FUSE request.
fn walk(
    dir: BorrowedFd,
    name: &Path,
    visit: &mut dyn FnMut(BorrowedFd, &Path, FileType) -> io::Result<()>,
) -> io::Result<()> {
    let kind = FileType::from_raw_mode(statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
    if kind.is_dir() {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let child = openat(dir, name, flags, Mode::empty())?;
        for entry in Dir::read_from(&child)?.collect::<Result<Vec<_>, _>>()? {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                walk(child.as_fd(), name.as_ref(), visit)?;
            }
        }
    }
    visit(dir, name, kind)
}

/// Lists every directory and stats every entry, as `find -ls` does. Returns the number of files.
pub fn count_files(root: &Path) -> io::Result<usize> {
    let mut files = 0;
    walk(CWD, root, &mut |_, _, kind| {
        files += usize::from(kind.is_file());
        Ok(())
    })?;
    Ok(files)
}

pub fn unwritten_bytes(file: impl AsFd) -> io::Result<u64> {
    host::unwritten(file, &(0..0)).map(|bytes| bytes.dirty + bytes.in_flight)
}

/// The same of all files in a tree.
pub fn unwritten_below(root: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    walk(CWD, root, &mut |dir, name, kind| {
        if kind.is_file() {
            bytes += unwritten_bytes(openat(dir, name, OFlags::CLOEXEC, Mode::empty())?)?;
        }
        Ok(())
    })?;
    Ok(bytes)
}

/// Stats and removes every entry, as `rm -r` does.
pub fn remove(root: &Path) -> io::Result<()> {
    walk(CWD, root, &mut |dir, name, kind| {
        Ok(unlinkat(dir, name, if kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
    })
}

/// Opens a file, asks its size, reads it and closes it.
pub fn read_whole(path: &Path, buffer: &mut [u8]) -> io::Result<()> {
    let mut file = File::open(path)?;
    let size = usize::try_from(rustix::fs::fstat(&file)?.st_size).unwrap_or(usize::MAX);
    io::Read::read_exact(&mut file, buffer.get_mut(..size).ok_or(io::ErrorKind::FileTooLarge)?)
}
