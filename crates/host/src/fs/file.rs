//! The data of regular files.

use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io;

use super::{Errno, Extent, Handle, Result, call};
use crate::sys;

impl Handle {
    /// Fills `buffer`, or stops at the end of the file.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut done = 0;
        while done < buffer.len() {
            match call("pread", || io::pread(self, &mut buffer[done..], offset + done as u64))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    /// Fills `buffer` if all of it is in memory, and else only sends for it. tmpfs knows no such reads.
    pub fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> Result<bool> {
        let nowait = io::ReadWriteFlags::NOWAIT;
        let read = || io::preadv2(self, &mut [IoSliceMut::new(buffer)], offset, nowait);
        let count = match call("preadv2", read) {
            Err(Errno::OPNOTSUPP) => self.read_at(buffer, offset)?,
            Err(Errno::AGAIN) => return Ok(false),
            count => count?,
        };
        Ok(count == buffer.len())
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.stat()?.size as usize];
        let length = self.read_at(&mut bytes, 0)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Writes as much as fits, and fails only if nothing does.
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<usize> {
        let mut done = 0;
        while done < data.len() {
            match call("pwrite", || io::pwrite(self, &data[done..], offset + done as u64)) {
                Ok(0) | Err(_) if done > 0 => break,
                Ok(0) => return Err(Errno::IO),
                Ok(count) => done += count,
                Err(errno) => return Err(errno),
            }
        }
        Ok(done)
    }

    pub fn write_all_at(&self, data: &[u8], offset: u64) -> Result<()> {
        let mut done = 0;
        while done < data.len() {
            done += self.write_at(&data[done..], offset + done as u64)?;
        }
        Ok(())
    }

    pub fn truncate(&self, size: u64) -> Result<()> {
        call("ftruncate", || fs::ftruncate(self, size))
    }

    pub fn fallocate(&self, mode: u32, offset: u64, length: u64) -> Result<()> {
        let flags = FallocateFlags::from_bits_retain(mode);
        call("fallocate", || fs::fallocate(self, flags, offset, length))
    }

    pub fn fsync(&self) -> Result<()> {
        call("fsync", || fs::fsync(self))
    }

    /// Sends the dirty pages on their way, so that little is left for an fsync.
    pub fn start_writeback(&self) -> Result<()> {
        call("sync_file_range", || sys::start_writeback(self.as_fd()))
    }

    /// Drops the clean pages, so that the next look at the file sees what the disk has.
    pub fn drop_cached_pages(&self) -> Result<()> {
        call("fadvise", || fs::fadvise(self, 0, None, fs::Advice::DontNeed))
    }

    pub fn seek(&self, whence: SeekFrom) -> Result<u64> {
        call("lseek", || fs::seek(self, whence))
    }

    pub fn extents(&self) -> Result<Vec<(Range<u64>, Extent)>> {
        self.extents_in(0..u64::MAX)
    }

    /// The extents that touch `range`.
    pub fn extents_in(&self, range: Range<u64>) -> Result<Vec<(Range<u64>, Extent)>> {
        call("fiemap", || sys::extents(self.as_fd(), range.clone(), false))
    }

    /// Writes the data, and tells whether the filesystem has entered all of it in its metadata. It
    /// flushes no cache. On btrfs that step comes a moment after the pages count as written.
    pub fn settle_extents(&self) -> Result<bool> {
        let extents = call("fiemap", || sys::extents(self.as_fd(), 0..u64::MAX, true))?;
        Ok(extents.iter().all(|(_, state)| *state != Extent::Delayed))
    }

    pub fn was_preallocated(&self) -> Result<bool> {
        call("fsgetxattr", || sys::was_preallocated(self.as_fd()))
    }

    pub fn reflink_from(&self, source: &Self) -> Result<()> {
        call("ficlone", || fs::ioctl_ficlone(self, source))
    }

    /// May copy less than `length`.
    pub fn copy_range_from(&self, source: &Self, from: u64, to: u64, length: u64) -> Result<u64> {
        let length = length.min(1 << 30) as usize;
        call("copy_file_range", || {
            let (mut from, mut to) = (from, to);
            fs::copy_file_range(source, Some(&mut from), self, Some(&mut to), length)
        })
        .map(|copied| copied as u64)
    }

    /// The type and bytes of the file's handle, as `name_to_handle_at(2)` gives them.
    pub fn export_handle(&self) -> Result<(i32, Vec<u8>)> {
        call("name_to_handle_at", || sys::export_handle(self.as_fd()))
    }

    pub fn filesystem_uuid(&self) -> Result<[u8; 16]> {
        call("getfsuuid", || sys::filesystem_uuid(self.as_fd()))
    }
}
