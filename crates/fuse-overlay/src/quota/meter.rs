//! What one file is charged, on this upper filesystem.

use std::ops::Range;

use layer::Data;

use super::usage::Usage;
use crate::options::Feature;
use crate::sys::{Access, Errno, Filesystem, Handle, Place, Result, ResultExt, SeekFrom, Stat};
use crate::tree::Tree;
use crate::upper::Upper;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Basis {
    Blocks,
    /// XFS reserves up to as much again past the end of a growing file, and takes it back by itself.
    BlocksOnXfs,
    /// The filesystem reports blocks only some time after the write, as ZFS and NFS do.
    Size,
}

#[derive(Clone, Copy)]
pub struct Meter {
    basis: Basis,
    block: u64,
}

fn reports_blocks_at_once(upper: &Upper) -> Result<bool> {
    const SAMPLE: [u8; 8192] = [1; 8192];
    let staged = upper.session.reserve()?;
    let file = staged.slot().dir.create_file(staged.slot().name, 0o600)?;
    file.write_all_at(&SAMPLE, 0)?;
    Ok(!file.stat()?.may_have_holes())
}

/// What XFS has reserved unasked past `end`. Other blocks beyond the size, as of xattrs, are real.
fn speculative_bytes(file: &Handle, end: u64) -> Result<u64> {
    if file.was_preallocated()? {
        return Ok(0);
    }
    let extents = file.extents_in(end..u64::MAX)?;
    Ok(extents.iter().map(|(range, _)| range.end.saturating_sub(range.start.max(end))).sum())
}

impl Meter {
    pub fn probe(tree: &Tree) -> Result<Self> {
        let upper = tree.writable()?;
        let basis = match upper.layer.filesystem {
            _ if !tree.options().allows(Feature::BlockCounts) => Basis::Size,
            Filesystem::Xfs => Basis::BlocksOnXfs,
            Filesystem::Ext4 | Filesystem::Memory => Basis::Blocks,
            _ if reports_blocks_at_once(upper) == Ok(true) => Basis::Blocks,
            _ => Basis::Size,
        };
        Ok(Self { basis, block: upper.layer.root.statvfs()?.f_frsize.clamp(512, 64 << 10) })
    }

    pub fn block(self) -> u64 {
        self.block
    }

    pub fn charges_holes(self) -> bool {
        self.basis == Basis::Size
    }

    fn round_up(self, bytes: u64) -> u64 {
        bytes.checked_next_multiple_of(self.block).unwrap_or(u64::MAX)
    }

    /// Rounded down, so that a few records cost nothing.
    pub fn whole_blocks(self, bytes: u64) -> Usage {
        Usage::new(bytes / self.block * self.block, 0)
    }

    pub fn round_out(self, range: &Range<u64>) -> Range<u64> {
        range.start - range.start % self.block..self.round_up(range.end)
    }

    pub fn bytes(self, place: Place<'_>, stat: &Stat) -> u64 {
        let (held, sized) = (stat.allocated(), self.round_up(stat.size));
        let speculative = || match place {
            Place::Open(file) if file.access() != Access::Path => speculative_bytes(file, sized),
            _ => speculative_bytes(&place.open(Access::Read)?, sized),
        };
        match self.basis {
            _ if !stat.is_file() => held,
            Basis::Size => sized,
            Basis::BlocksOnXfs if held > sized => {
                held.saturating_sub(speculative().unwrap_or(0)).max(sized)
            }
            _ => held,
        }
    }

    /// What a copy of size `size` takes, with as much of `data` as fits.
    pub fn copy_bytes(self, data: Option<&dyn Data>, size: u64) -> Result<u64> {
        let Some(data) = data.filter(|_| !self.charges_holes()) else {
            return Ok(if self.charges_holes() { self.round_up(size) } else { 0 });
        };
        let source = data.stat()?;
        if !source.may_have_holes() {
            return Ok(self.round_up(size.min(source.size)));
        }
        let ranges = data.data_ranges(size.min(source.size))?;
        Ok(ranges.iter().map(|range| self.round_out(range)).map(|it| it.end - it.start).sum())
    }

    /// The parts of the file that a write to `blocks` would add to its charge, in order.
    pub fn uncharged(self, file: &Handle, blocks: Range<u64>) -> Result<Vec<Range<u64>>> {
        let stat = file.stat()?;
        let (charged, sized) = (self.bytes(file.place(), &stat), self.round_up(stat.size));
        let (mut gaps, mut at) = (Vec::new(), blocks.start);
        if charged == sized && (self.charges_holes() || blocks.start >= sized) {
            at = if self.charges_holes() { sized } else { at };
        } else {
            let is_speculative =
                self.basis == Basis::BlocksOnXfs && file.was_preallocated() == Ok(false);
            let within = at..if is_speculative { blocks.end.min(sized) } else { blocks.end };
            for held in held_ranges(file, &within, (charged == sized).then_some(sized))? {
                let held = self.round_out(&held);
                gaps.push(at..held.start.min(within.end));
                at = at.max(held.end.min(within.end));
            }
        }
        gaps.push(at..blocks.end);
        gaps.retain(|gap| !gap.is_empty());
        Ok(gaps)
    }
}

/// The parts of a file that have blocks and touch `within`. `dense` is its size, if it has as many
/// blocks as that takes.
fn held_ranges(file: &Handle, within: &Range<u64>, dense: Option<u64>) -> Result<Vec<Range<u64>>> {
    if let Ok(extents) = file.extents_in(within.clone()) {
        return Ok(extents.into_iter().map(|(range, _)| range).collect());
    }
    // Without FIEMAP, blocks that fallocate has reserved look like holes.
    let mut held = Vec::from_iter(dense.map(|size| 0..size));
    let mut at = dense.map_or(within.start, |_| within.end);
    while at < within.end
        && let Some(start) = file.seek(SeekFrom::Data(at)).unless(&[Errno::NXIO, Errno::INVAL])?
    {
        at = file.seek(SeekFrom::Hole(start))?.max(start + 1);
        held.push(start..at);
    }
    Ok(held)
}
