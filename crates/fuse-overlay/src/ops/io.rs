//! File data, addressed by node: the daemon never hears of an open.

use std::ops::Range;
use std::sync::Arc;

use super::{Need, Writer};
use crate::node::Node;
use crate::options::Feature;
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Result, SeekFrom};
use crate::tree::{Changing, Tree};

/// One copy_file_range does no more, so that `max_dirty` can hold its caller back.
const COPY_AT_ONCE: u64 = 32 << 20;

fn span(offset: u64, length: u64) -> Range<u64> {
    offset..offset.saturating_add(length)
}

impl Overlay {
    pub fn open_for_writing<'a>(&self, node: &'a Arc<Node>) -> Result<Changing<'a>> {
        self.open_for(node, Need::Data)
    }

    fn open_for<'a>(&self, node: &'a Arc<Node>, need: Need) -> Result<Changing<'a>> {
        if !node.is_file() {
            return Err(if node.is_dir() { Errno::ISDIR } else { Errno::INVAL });
        }
        // Without a session, the next mount would not learn of a backlog that a kill leaves.
        self.tree.writable()?.session.get()?;
        self.copy_up(node, need)?;
        self.tree.upper_file(node, Access::Write)
    }

    /// Writes less than all only if the rest cannot be written.
    pub fn write(
        &self,
        node: &Arc<Node>,
        offset: u64,
        data: &[u8],
        writer: Writer,
    ) -> Result<usize> {
        let mut done = 0;
        loop {
            match self
                .with_room(|| self.write_once(node, offset + done as u64, &data[done..], writer))
            {
                Ok(count) if count > 0 && done + count < data.len() => done += count,
                Ok(count) => return Ok(done + count),
                Err(errno) => return if done == 0 { Err(errno) } else { Ok(done) },
            }
        }
    }

    fn write_once(
        &self,
        node: &Arc<Node>,
        offset: u64,
        data: &[u8],
        writer: Writer,
    ) -> Result<usize> {
        let file = match self.open_for(node, Need::Write) {
            Err(Errno::PERM) if node.is_upper() => {
                super::flags::open_to_append(&self.tree, node, offset)?
            }
            file => file?,
        };
        let mut change = self.quota.begin_change(node);
        let fitting = change.reserve_write(&file, span(offset, data.len() as u64))? as usize;
        let written = writer.acts(&self.tree, || file.write_at(&data[..fitting], offset))?;
        file.wrote(offset, written as u64);
        self.durability.track_data(node, offset..offset + written as u64);
        Ok(written)
    }

    /// For data that its writer takes for written already, so that a short write would lose the rest.
    pub fn write_accepted(&self, node: &Arc<Node>, offset: u64, data: &[u8]) -> Result<usize> {
        let _writing = self.durability.begin_page_write(node);
        let writer = Writer::owner_of(&self.tree, node);
        let mut done = 0;
        // After a short write, the next one tells the error.
        while done < data.len() {
            let written = self.write(node, offset + done as u64, &data[done..], writer);
            done += written.inspect_err(|&errno| self.durability.data_lost(node, errno))?;
        }
        Ok(done)
    }

    pub fn fsync(&self, node: &Arc<Node>, data_only: bool) -> Result<()> {
        if self.preserver.is_on() && self.durability.has_record(node) {
            // The file is about to lose its note, which moves its ctime.
            self.before_change(node, false)?;
        }
        self.durability.fsync(node, data_only)
    }

    pub fn fallocate(
        &self,
        node: &Arc<Node>,
        mode: u32,
        offset: u64,
        length: u64,
        writer: Writer,
    ) -> Result<()> {
        let (file, mut change) = (self.open_for_writing(node)?, self.quota.begin_change(node));
        if mode & libc::FALLOC_FL_PUNCH_HOLE as u32 == 0 {
            change.reserve_all(&file, span(offset, length))?;
        }
        let changed = writer.acts(&self.tree, || file.fallocate(mode, offset, length));
        self.durability.track_metadata(node);
        changed.and_then(|()| self.durability.fsync_if_synchronous(node))
    }

    /// EXDEV makes the kernel copy by reading and writing.
    pub fn copy_file_range(
        &self,
        (from, from_offset): (&Node, u64),
        (to, to_offset): (&Arc<Node>, u64),
        length: u64,
        writer: Writer,
    ) -> Result<u64> {
        if !self.options.allows(Feature::CopyFileRange) {
            return Err(Errno::XDEV);
        }
        let (target, mut change) = (self.open_for_writing(to)?, self.quota.begin_change(to));
        let length = change.reserve_write(&target, span(to_offset, length.min(COPY_AT_ONCE)))?;
        let copy = || {
            let source = self.tree.begin_reading(from)?;
            source.confirm()?;
            let whole = source.data.whole_file().ok_or(Errno::XDEV)?;
            let copy = || target.copy_range_from(whole, from_offset, to_offset, length);
            let copied = writer.acts(&self.tree, copy)?;
            self.durability.track_data(to, to_offset..to_offset + copied);
            // The copy is made, so only a known change of the source may fail it.
            let has_changed = source.confirm() == Err(Errno::STALE);
            if has_changed { Err(Errno::STALE) } else { Ok(copied) }
        };
        let copied = copy().map_err(|errno| match errno {
            Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL | Errno::STALE => Errno::XDEV,
            other => other,
        })?;
        self.durability.fsync_if_synchronous(to)?;
        Ok(copied)
    }
}

pub fn read(tree: &Tree, node: &Node, offset: u64, buffer: &mut [u8]) -> Result<usize> {
    match read_once(tree, node, offset, buffer) {
        // A copy-up has saved the old version meanwhile.
        Err(Errno::STALE) if node.is_upper() => read_once(tree, node, offset, buffer),
        count => count,
    }
}

fn read_once(tree: &Tree, node: &Node, offset: u64, buffer: &mut [u8]) -> Result<usize> {
    let reading = tree.begin_reading(node)?;
    // Otherwise it takes another call to tell the end of the file from an error.
    let left = tree.known_size(node).map_or(u64::MAX, |size| size.saturating_sub(offset));
    let length = left.min(buffer.len() as u64) as usize;
    let count = reading.data.read_at(&mut buffer[..length], offset)?;
    reading.confirm().map(|()| count)
}

pub fn seek(tree: &Tree, node: &Node, offset: u64, whence: i32) -> Result<u64> {
    match whence {
        libc::SEEK_DATA => tree.data(node)?.seek(SeekFrom::Data(offset)),
        libc::SEEK_HOLE => tree.data(node)?.seek(SeekFrom::Hole(offset)),
        _ => Err(Errno::INVAL),
    }
}

pub fn has_holes(tree: &Tree, node: &Node) -> Result<bool> {
    let data = tree.data(node)?;
    let size = data.stat()?.size;
    Ok(size > 0 && data.seek(SeekFrom::Hole(0))? < size)
}
