//! Where a file has data.

use std::ops::Range;

use rustix::fs::SeekFrom;
use rustix::io::{Errno, Result};

/// The parts of a file's first `size` bytes that are not holes, found through its `seek`.
///
/// A filesystem that cannot tell has no holes. The first error ends the list.
pub fn data_ranges(
    size: u64,
    seek: impl Fn(SeekFrom) -> Result<u64>,
) -> impl Iterator<Item = Result<Range<u64>>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let range = match (offset < size).then(|| seek(SeekFrom::Data(offset)))? {
            Ok(start) if start < size => {
                let start = start.max(offset);
                seek(SeekFrom::Hole(start)).map(|end| start..end.clamp(start + 1, size))
            }
            Ok(_) | Err(Errno::NXIO) => return None,
            Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(offset..size),
            Err(errno) => Err(errno),
        };
        offset = range.as_ref().map_or(size, |range| range.end);
        Some(range)
    })
}

/// The sum of the lengths.
pub fn bytes_in(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}
