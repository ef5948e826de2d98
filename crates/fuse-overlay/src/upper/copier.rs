//! Copying a file's data in the cheapest way that works.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use layer::Data;

use crate::sys::{Errno, Handle, Result, ResultExt, Stat};

/// Below this size, looking for holes costs more than it saves.
const DENSE_UP_TO: u64 = 64 << 10;
const BUFFER: u64 = 256 << 10;

pub(super) fn is_small(size: u64, source: &Stat) -> bool {
    size <= DENSE_UP_TO && !source.may_have_holes()
}

/// The last mount from which no data could be taken in some way, which is then not tried again.
#[derive(Default)]
struct Refusal(AtomicU64);

impl Refusal {
    fn covers(&self, source: &Stat) -> bool {
        self.0.load(Relaxed) == !source.mount
    }

    /// Other errors may be about the one file.
    fn note(&self, errno: Errno, from: &dyn Data) {
        if matches!(errno, Errno::XDEV | Errno::OPNOTSUPP | Errno::NOTTY | Errno::NOSYS) {
            from.stat().into_iter().for_each(|source| self.0.store(!source.mount, Relaxed));
        }
    }
}

/// Copies to one filesystem.
pub struct Copier {
    tries_reflinks: bool,
    tries_copied_ranges: bool,
    no_reflinks: Refusal,
    no_copied_ranges: Refusal,
}

impl Copier {
    pub fn new(tries_reflinks: bool, tries_copied_ranges: bool) -> Self {
        let (no_reflinks, no_copied_ranges) = Default::default();
        Self { tries_reflinks, tries_copied_ranges, no_reflinks, no_copied_ranges }
    }

    /// Returns whether `to` shares the blocks of `from` now.
    fn reflink(&self, (from, source): (&dyn Data, &Stat), to: &Handle, size: u64) -> Result<bool> {
        // Whatever keeps a reflink from working either shows again in the copy, or does not matter.
        let share =
            |whole| to.reflink_from(whole).inspect_err(|&it| self.no_reflinks.note(it, from));
        let is_shared = self.tries_reflinks
            && !self.no_reflinks.covers(source)
            && from.whole_file().is_some_and(|whole| share(whole).is_ok());
        if is_shared && to.stat()?.size != size {
            to.truncate(size)?;
        }
        Ok(is_shared)
    }

    /// Returns a hash of the data if it was read, which spares the baseline a second reading.
    pub(super) fn copy_small(
        &self,
        from: &dyn Data,
        to: &Handle,
        stat: &Stat,
    ) -> Result<Option<u64>> {
        let size = stat.size;
        if self.reflink((from, stat), to, size)? {
            return Ok(None);
        }
        let mut data = vec![0; size as usize];
        let length = from.read_at(&mut data, 0)?;
        to.write_all_at(&data[..length], 0)?;
        if length < data.len() {
            return to.truncate(size).map(|()| None);
        }
        Ok(Some(layer::hash(&data)))
    }

    /// Gives `to` the first `size` bytes of `from`, and that size. Holes stay holes.
    pub fn copy_data(&self, from: &dyn Data, to: &Handle, size: u64) -> Result<()> {
        let source = from.stat()?;
        if self.reflink((from, &source), to, size)? {
            return Ok(());
        }
        let wanted = size.min(source.size);
        let mut end = 0;
        if is_small(wanted, &source) {
            end = self.copy_range((from, &source), to, 0..wanted)?;
        } else {
            for range in from.data_ranges(wanted)? {
                end = self.copy_range((from, &source), to, range)?;
            }
        }
        if end == size { Ok(()) } else { to.truncate(size) }
    }

    /// Returns where the copy ends, which is early if `from` has shrunk.
    fn copy_range(
        &self,
        (from, source): (&dyn Data, &Stat),
        to: &Handle,
        range: Range<u64>,
    ) -> Result<u64> {
        let unable = [Errno::XDEV, Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP, Errno::PERM];
        let mut offset = range.start;
        let may_work = self.tries_copied_ranges && !self.no_copied_ranges.covers(source);
        let whole = from.whole_file().filter(|_| may_work);
        while let Some(whole) = whole.filter(|_| offset < range.end) {
            let copied = to.copy_range_from(whole, offset, offset, range.end - offset);
            match copied.inspect_err(|&it| self.no_copied_ranges.note(it, from)).unless(&unable)? {
                None | Some(0) => break,
                Some(copied) => offset += copied,
            }
        }
        let mut buffer = vec![0; (range.end - offset).min(BUFFER) as usize];
        while offset < range.end {
            let length = (range.end - offset).min(BUFFER) as usize;
            let count = from.read_at(&mut buffer[..length], offset)?;
            if count == 0 {
                break;
            }
            to.write_all_at(&buffer[..count], offset)?;
            offset += count as u64;
        }
        Ok(offset)
    }
}
