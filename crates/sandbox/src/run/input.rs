//! Standard input that is a file or a directory: through /dev/stdin, the command could reopen it for writing.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::Path;

use host::OrLog;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::mount::{UnmountFlags, unmount};

use super::root::bind_read_only;

/// A stand-in for standard input through which nothing can be changed.
pub struct GuardedInput(File);

impl GuardedInput {
    /// Returns `None` where standard input can be passed on as it is. `spare` is a free name for a mount point.
    pub fn open(spare: &Path) -> io::Result<Option<Self>> {
        let original = fstat(io::stdin())?;
        let read_only = fcntl_getfl(io::stdin())? & OFlags::ACCMODE == OFlags::RDONLY;
        match FileType::from_raw_mode(original.st_mode) {
            FileType::Directory => return Ok(Some(Self(File::open("/dev/null")?))),
            FileType::RegularFile if read_only && original.st_nlink > 0 => {}
            _ => return Ok(None),
        }
        let name = fs::read_link("/proc/self/fd/0")?;
        let same_file = |path: &Path| {
            rustix::fs::stat(path).is_ok_and(|found| {
                (found.st_dev, found.st_ino) == (original.st_dev, original.st_ino)
            })
        };
        // Someone with other rights opened it for us; the command has no more than we do.
        if !same_file(&name) || File::open(&name).is_err() {
            return Ok(None);
        }
        File::create(spare)?;
        bind_read_only(&name, spare)?;
        let reopened = File::open(spare);
        unmount(spare, UnmountFlags::DETACH)?;
        let mut file = reopened?;
        file.seek(SeekFrom::Start(rustix::fs::tell(io::stdin())?))?;
        Ok(Some(Self(file)))
    }

    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for GuardedInput {
    /// The caller's next reader goes on where the command stopped.
    fn drop(&mut self) {
        rustix::fs::tell(&self.0)
            .and_then(|offset| rustix::fs::seek(io::stdin(), rustix::fs::SeekFrom::Start(offset)))
            .or_debug("hand back the position in stdin");
    }
}
