//! Reading a regular file, however its layer stores it.

use std::ops::Range;

use host::fs::{Handle, Result, SeekFrom, Stat, bytes_in, data_ranges};

/// Hashes are stored, so this never changes.
const HASHED_PIECE: usize = 64 << 10;
const COMPARED_PIECE: usize = 256 << 10;

pub type DecodingJob = Box<dyn FnOnce() + Send>;

pub trait Data: Send + Sync {
    /// The attributes as they are stored.
    fn stat(&self) -> Result<Stat>;

    /// Like [`Self::stat`], but asks no server.
    fn stat_cached(&self) -> Result<Stat> {
        self.whole_file().map_or_else(|| self.stat(), |file| file.place().stat_cached())
    }

    /// Fills `buffer`, or stops at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize>;

    /// Finds data or a hole, as lseek(2) does.
    fn seek(&self, whence: SeekFrom) -> Result<u64>;

    /// A file of the machine that has just this data. Reflinks and passthrough need one.
    fn whole_file(&self) -> Option<&Handle> {
        None
    }

    /// Fills `buffer` if that needs neither the disk nor a decoder. Only an archive's file does so.
    fn read_cached_at(&self, _buffer: &mut [u8], _offset: u64) -> Result<bool> {
        Ok(false)
    }

    /// Whether reading `range` would have to decompress a block, or to wait for that.
    fn must_decode(&self, _range: Range<u64>) -> bool {
        false
    }

    /// A job for each compressed block in `range` that nobody has asked for yet. Whoever reads a
    /// block before its job has run does the job's work.
    fn decoding_jobs(&self, _range: Range<u64>) -> Vec<DecodingJob> {
        Vec::new()
    }

    /// The parts of the first `size` bytes that are not holes.
    fn data_ranges(&self, size: u64) -> Result<Vec<Range<u64>>> {
        data_ranges(size, |whence| self.seek(whence)).collect()
    }

    /// How many of the first `size` bytes are not holes.
    fn data_bytes(&self, size: u64) -> Result<u64> {
        Ok(bytes_in(&self.data_ranges(size)?))
    }

    /// The [`hash`] of the first `size` bytes.
    fn hash(&self, size: u64) -> Result<u64> {
        let (mut piece, mut hash) = (vec![0; size.min(HASHED_PIECE as u64) as usize], 0);
        // Reading a hole would fill the page cache with zeros.
        let data = (size > HASHED_PIECE as u64).then(|| self.data_ranges(size)).transpose()?;
        for offset in (0..size).step_by(HASHED_PIECE) {
            host::cancel::check()?;
            let wanted = (size - offset).min(HASHED_PIECE as u64) as usize;
            let is_hole = |data: &Vec<Range<u64>>| {
                let next = data.get(data.partition_point(|range| range.end <= offset));
                next.is_none_or(|range| range.start >= offset + wanted as u64)
            };
            let length = match data.as_ref().is_some_and(is_hole) {
                true => {
                    piece.fill(0);
                    wanted
                }
                false => self.read_at(&mut piece[..wanted], offset)?,
            };
            hash = hash_onto(hash, &piece[..length]);
        }
        Ok(hash)
    }

    /// Whether both have one size, and the same bytes wherever `other` has no hole.
    fn has_data_of(&self, other: &dyn Data) -> Result<bool> {
        Ok(self.stat()?.size == other.stat()?.size && self.contains_data_of(other)?)
    }

    /// Like [`Self::has_data_of`], but `other` may be shorter.
    fn contains_data_of(&self, other: &dyn Data) -> Result<bool> {
        let size = other.stat()?.size;
        let [mut ours, mut theirs] =
            [(); 2].map(|()| vec![0; size.min(COMPARED_PIECE as u64) as usize]);
        for range in other.data_ranges(size)? {
            for offset in range.clone().step_by(COMPARED_PIECE) {
                host::cancel::check()?;
                let length = (range.end - offset).min(COMPARED_PIECE as u64) as usize;
                let ours_read = self.read_at(&mut ours[..length], offset)?;
                let theirs_read = other.read_at(&mut theirs[..length], offset)?;
                if ours[..ours_read] != theirs[..theirs_read] {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

fn hash_onto(hash: u64, data: &[u8]) -> u64 {
    data.chunks(HASHED_PIECE).fold(hash, twox_hash::XxHash3_64::oneshot_with_seed)
}

/// The hash by which the baseline knows a file's data.
pub fn hash(data: &[u8]) -> u64 {
    hash_onto(0, data)
}
