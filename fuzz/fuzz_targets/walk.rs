//! Reading all of an archive, for the targets of both formats.

use std::sync::Arc;

use archive::Archive;
use host::fs::{Access, Errno, FileType, Handle, Result, SeekFrom, Timespec};
use layer::Inode;
use rustix::fs::{MemfdFlags, memfd_create};

#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "each target uses its own")]
pub enum Errors {
    Allowed,
    Forbidden,
}

impl Errors {
    fn check<T>(self, outcome: Result<T>) -> Option<T> {
        let allowed = |errno| self == Self::Allowed && [Errno::IO, Errno::NOENT].contains(&errno);
        outcome
            .inspect_err(|&errno| assert!(allowed(errno) || errno == Errno::TOOBIG, "{errno}"))
            .ok()
    }
}

fn in_memory(bytes: &[u8]) -> Arc<Handle> {
    let file = Handle::adopt(memfd_create("input", MemfdFlags::empty()).unwrap()).unwrap();
    file.write_all_at(bytes, 0).unwrap();
    // Opening waits until a new file's time has passed.
    file.set_times(Timespec::default(), Timespec::default()).unwrap();
    file.into()
}

pub fn open(bytes: &[u8], is_cached: bool) -> Option<Arc<dyn Inode>> {
    let opened = Archive::open(&in_memory(bytes), is_cached, &Arc::default(), 0);
    opened.inspect_err(|error| assert!(!error.to_string().contains('\n'))).ok().map(|it| it.root)
}

/// Directories may share their entries, so a small archive can have more paths than `entries_left`.
pub fn read_all(inode: &dyn Inode, errors: Errors, entries_left: &mut u32) {
    let stat = inode.stat().unwrap();
    for name in errors.check(inode.xattr_names_at(None)).iter().flatten().take(20) {
        assert!(errors.check(inode.xattr_at(None, name)).is_none_or(|value| value.is_some()));
    }
    match stat.kind {
        FileType::Directory => {
            for entry in errors.check(inode.entries()).iter().flatten() {
                let Some(left) = entries_left.checked_sub(1) else { return };
                *entries_left = left;
                if let Some(child) = errors.check(inode.open_at(Some(&entry.name), Access::Read)) {
                    read_all(&*child, errors, entries_left);
                }
            }
        }
        FileType::RegularFile => {
            for offset in [0, stat.size / 2, stat.size.saturating_sub(9)] {
                let mut buffer = [0; 5000];
                inode.decoding_jobs(offset..offset + 5000).into_iter().for_each(|job| job());
                let count = errors.check(inode.read_at(&mut buffer, offset));
                assert!(count.is_none_or(|count| count as u64 == (stat.size - offset).min(5000)));
                for whence in [SeekFrom::Data(offset), SeekFrom::Hole(offset)] {
                    let found = inode
                        .seek(whence)
                        .or_else(|it| if it == Errno::NXIO { Ok(stat.size) } else { Err(it) });
                    assert!(
                        errors.check(found).is_none_or(|it| (offset..=stat.size).contains(&it))
                    );
                }
            }
        }
        FileType::Symlink => drop(errors.check(inode.read_link_at(None))),
        _ => {}
    }
}
