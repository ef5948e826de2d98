//! File data and fsync, addressed by node: the daemon never hears of an open.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::Need;
use crate::node::Node;
use crate::options::Feature;
use crate::overlay::Overlay;
use crate::sys::{self, Access, Errno, Handle, Result};

/// One copy_file_range does no more, so that `max_dirty` can hold its caller back.
const COPY_AT_ONCE: u64 = 32 << 20;

impl Overlay {
    pub fn read(&self, node: &Node, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut state = node.state();
        (state.paged, state.was_read) = (true, true);
        drop(state);
        self.data(node)?.read_at(buffer, offset)
    }

    pub fn open_for_writing(&self, node: &Arc<Node>) -> Result<Arc<Handle>> {
        if !node.is_file() {
            return Err(if node.is_dir() { Errno::ISDIR } else { Errno::INVAL });
        }
        self.copy_up(node, Need::Data)?;
        self.upper_file(node, Access::Write)
    }

    pub fn write(&self, node: &Arc<Node>, offset: u64, data: &[u8]) -> Result<usize> {
        let written = self.open_for_writing(node)?.write_at(data, offset)?;
        self.track_data(node, offset..offset + written as u64);
        Ok(written)
    }

    /// For data that its writer takes for written already, so that a short write would lose the rest.
    pub fn write_accepted(&self, node: &Arc<Node>, offset: u64, data: &[u8]) -> Result<usize> {
        let mut done = 0;
        while done < data.len() {
            done +=
                self.write(node, offset + done as u64, &data[done..]).inspect_err(|&errno| {
                    if !node.is_removed() {
                        let id = node.upper_id().unwrap_or_else(|_| node.state().number);
                        self.writeback().lost(id, &errno.into());
                    }
                })?;
        }
        Ok(done)
    }

    pub fn fallocate(&self, node: &Arc<Node>, mode: u32, offset: u64, length: u64) -> Result<()> {
        let changed = self.open_for_writing(node)?.fallocate(mode, offset, length);
        self.track_metadata(node);
        changed
    }

    pub fn seek(&self, node: &Node, offset: u64, whence: i32) -> Result<u64> {
        match whence {
            libc::SEEK_DATA => self.data(node)?.seek_data(offset),
            libc::SEEK_HOLE => self.data(node)?.seek_hole(offset),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn has_holes(&self, node: &Node) -> Result<bool> {
        let data = self.data(node)?;
        let size = data.stat()?.size;
        Ok(size > 0 && data.seek_hole(0)? < size)
    }

    /// EXDEV makes the kernel copy by reading and writing.
    pub fn copy_file_range(
        &self,
        (from, from_offset): (&Node, u64),
        (to, to_offset): (&Arc<Node>, u64),
        length: u64,
    ) -> Result<u64> {
        if !self.options.allows(Feature::CopyFileRange) {
            return Err(Errno::XDEV);
        }
        let target = self.open_for_writing(to)?;
        let copied = target
            .copy_range_from(&*self.data(from)?, from_offset, to_offset, length.min(COPY_AT_ONCE))
            .map_err(|errno| match errno {
                Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL => Errno::XDEV,
                other => other,
            })?;
        self.track_data(to, to_offset..to_offset + copied);
        Ok(copied)
    }

    /// Also makes durable the copy-ups and renames that gave the file its place.
    pub fn fsync(&self, node: &Arc<Node>, data_only: bool) -> Result<()> {
        if self.options.volatile || self.is_read_only() || !node.is_upper() {
            return Ok(());
        }
        node.edit_upper(|file| file.expendable = false);
        if node.state().upper.as_ref().is_some_and(|file| file.pending) {
            self.settle(node, Need::Data)?;
        }
        let is_rooted = |node: &Node| node.state().upper.as_ref().is_none_or(|file| file.rooted);
        // The gate keeps a change of the note from slipping in before `rooted` is set.
        let _gate = (!is_rooted(node)).then(|| node.gate.lock());
        self.fsync_alone(node, data_only && is_rooted(node))?;
        let mut synced = vec![node.clone()];
        let mut entry_unsynced = !is_rooted(node);
        if let Some(index) = self.index.as_ref().filter(|_| entry_unsynced && node.state().indexed)
        {
            index.dir.fsync()?;
        }
        for dir in node.ancestors().filter(|dir| dir.is_upper()) {
            let unrooted = !is_rooted(&dir);
            if entry_unsynced || unrooted {
                self.fsync_alone(&dir, false)?;
                synced.push(dir);
            }
            entry_unsynced = unrooted;
        }
        for node in synced {
            node.edit_upper(|file| file.rooted = true);
        }
        Ok(())
    }

    fn fsync_alone(&self, node: &Node, data_only: bool) -> Result<()> {
        let file = match node.is_dir() {
            true => self.readable_dir(node)?,
            false if node.is_file() => self.upper_file(node, Access::Read)?,
            false => return Err(Errno::INVAL),
        };
        let synced = self.writeback().fsync(node.upper_id()?, file.as_fd(), data_only);
        synced.map_err(|error| sys::errno_of(&error))
    }
}
