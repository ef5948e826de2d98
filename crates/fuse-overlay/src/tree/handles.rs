//! From a node to its file in a layer. Descriptors come and go, so any may have to be reopened.

use std::ops::RangeInclusive;
use std::sync::Arc;

use layer::{AsPlace, Inode, Layer, LayerPlace};

use super::versions::Reading;
use super::{Changing, Tree};
use crate::fds::is_waypoint;
use crate::lower::{LowerFile, Seen};
use crate::node::{Facts, Locator, Node};
use crate::sys::{Access, Errno, Filesystem, Handle, NO_ROOM, Place, Result, ResultExt};
use crate::upper::Staged;

const EXECUTABLE: u32 = 0o111;

impl Tree {
    /// Runs `look` on the file that holds the node's attributes.
    pub fn with_place<T>(
        &self,
        node: &Arc<Node>,
        look: impl FnOnce(&Layer, LayerPlace<'_>) -> Result<T>,
    ) -> Result<T> {
        let lower = {
            let state = node.state();
            state.upper_id().is_none().then(|| state.lower().cloned())
        };
        match lower {
            Some(None) => Err(Errno::STALE),
            Some(Some(lower)) => lower.with_place(look),
            None if node.is_dir() => {
                look(self.upper_layer()?, self.upper_dir(node)?.place().as_place())
            }
            None => {
                let layer = self.upper_layer()?;
                match self.caches.fds.get(node.upper_key()) {
                    Some(handle) => look(layer, handle.place().as_place()),
                    None => self.with_upper_entry(node, |place| look(layer, place.as_place())),
                }
            }
        }
    }

    pub fn place_of<'a>(&'a self, locator: &'a Locator) -> Result<Place<'a>> {
        Ok(match locator {
            Locator::Descriptor { handle, .. } => handle.place(),
            Locator::WorkdirLink(staged) => staged.slot().place(),
            Locator::IndexEntry(name) => self.index().ok_or(Errno::STALE)?.dir.entry(name),
        })
    }

    /// Runs `look` while the node's upper file cannot be renamed or removed.
    fn with_upper_entry<T>(&self, node: &Node, look: impl FnOnce(Place) -> Result<T>) -> Result<T> {
        let mut opened: Option<(Arc<Node>, Result<Arc<Handle>>)> = None;
        loop {
            let state = node.state();
            match state.locator() {
                Some(locator) => return look(self.place_of(locator)?),
                None if state.upper_id().is_none() => return Err(Errno::STALE),
                None => {}
            }
            let link = state.links().first().ok_or(Errno::NOENT)?;
            if let Some((_, dir)) = opened.take_if(|(parent, _)| Arc::ptr_eq(parent, &link.parent))
            {
                return look(dir?.entry(&link.name));
            }
            // Opening the parent locks other nodes, so the link has to be read again afterwards.
            let parent = link.parent.clone();
            drop(state);
            let dir = self.upper_dir(&parent);
            opened = Some((parent, dir));
        }
    }

    pub fn upper_dir(&self, node: &Node) -> Result<Arc<Handle>> {
        let fds = &self.caches.fds;
        let cached = |node: &Node| match node.is_root() {
            true => self.upper_layer().ok().map(|layer| layer.root.clone()),
            false => fds.get(node.upper_key()),
        };
        if let Some(handle) = cached(node) {
            return Ok(handle);
        }
        let layer = self.upper_layer()?;
        let open = |node: &Node| {
            let handle = fds.opening(|| {
                self.with_upper_entry(node, |place| match place {
                    Place::Entry(parent, name) => layer.open_dir(parent, name),
                    Place::Open(held) => layer.open(held.place(), held.access()).map(Arc::new),
                })
            });
            Ok(fds.keep(node.upper_key(), handle?))
        };
        // From the top down, so that no tree is too deep for the stack.
        let closed: Vec<_> = node.ancestors().take_while(|dir| cached(dir).is_none()).collect();
        for (at, ancestor) in closed.iter().enumerate().rev() {
            // An ancestor that is gone has lost this node to a rename, which the last step follows.
            if open(ancestor).is_err() {
                break;
            }
            if let Some(above) = closed.get(at + 1).filter(|_| !is_waypoint(at + 2)) {
                fds.remove(above.upper_key());
            }
        }
        open(node)
    }

    /// An upper directory, open well enough for an fsync.
    pub fn readable_dir(&self, node: &Node) -> Result<Arc<Handle>> {
        let dir = self.upper_dir(node)?;
        match dir.access() {
            Access::Path => self.upper_layer()?.open(dir.place(), Access::Read).map(Arc::new),
            _ => Ok(dir),
        }
    }

    /// Keeps a descriptor open for a file that has no name, even if descriptors are short.
    pub fn hold(&self, handle: Arc<Handle>) -> Box<Locator> {
        Box::new(Locator::Descriptor { handle, _pin: self.caches.fds.pin_anyway() })
    }

    /// What keeps `handle`, the node's upper file, within reach once it has lost a name.
    pub fn locator_for(&self, node: &Node, handle: Arc<Handle>) -> Result<Option<Box<Locator>>> {
        let upper = self.writable()?;
        // NFS gives an open file that loses its name a visible new one.
        let must_close = upper.layer.filesystem == Filesystem::Remote && !node.is_dir();
        let locator = match self.caches.fds.pin().filter(|_| !must_close) {
            Some(pin) => Some(Locator::Descriptor { handle, _pin: pin }),
            None if node.is_dir() => None,
            None => {
                self.caches.fds.remove(node.upper_key());
                let handle = Changing::new(node, handle);
                // A full disk must not keep files from being deleted.
                let link = |staged: Staged| upper.link(&handle, staged.slot()).map(|()| staged);
                Some(match upper.session.reserve().and_then(link) {
                    Ok(in_workdir) => Locator::WorkdirLink(in_workdir),
                    Err(errno) => {
                        let refusal = if NO_ROOM.contains(&errno) { errno } else { Errno::MFILE };
                        let _pin = self.caches.fds.pin_in_need().ok_or(refusal)?;
                        Locator::Descriptor {
                            handle: handle.place().open(Access::Path)?.into(),
                            _pin,
                        }
                    }
                })
            }
        };
        Ok(locator.map(Box::new))
    }

    /// Opens a non-directory's upper file to look at it, unless the cache has it open for as much.
    pub fn open_upper(&self, node: &Node, access: Access) -> Result<Arc<Handle>> {
        Ok(self.open_upper_anew(node, access)?.0)
    }

    /// Also returns the mode of a file that it has just opened for its data.
    fn open_upper_anew(&self, node: &Node, access: Access) -> Result<(Arc<Handle>, Option<u32>)> {
        let cached = self.caches.fds.get(node.upper_key());
        if let Some(handle) = cached.filter(|handle| handle.access() >= access) {
            return Ok((handle, None));
        }
        let layer = self.upper_layer()?;
        let open = || self.with_upper_entry(node, |place| layer.open(place, access));
        let handle = self.caches.fds.opening(open)?;
        let stat = (access > Access::Path).then(|| handle.stat()).transpose()?;
        let id = node.upper_id()?;
        // Another daemon on the same upper may have given the name to another file.
        if stat.is_some_and(|stat| self.numbering.number(&stat) != id) {
            return Err(Errno::STALE);
        }
        Ok((Arc::new(handle), stat.map(|stat| stat.perm)))
    }

    /// Caches the descriptor of an upper file with the mode `perm`. We never hear of a close, so a
    /// program would stay open for writing, and nobody could run it from the upper directory.
    pub fn keep_open(&self, node: &Node, handle: impl Into<Arc<Handle>>, perm: u32) {
        let (handle, fds) = (handle.into(), &self.caches.fds);
        let is_tracked =
            !self.options.volatile && self.upper_layer().is_ok_and(|it| it.filesystem.is_local());
        match handle.access() {
            Access::Write if perm & EXECUTABLE != 0 => {}
            Access::Write if is_tracked => fds.keep_dirty(node.upper_key(), handle),
            _ => drop(fds.keep(node.upper_key(), handle)),
        }
    }

    /// The upper file has been given the mode `perm`.
    pub fn close_if_program(&self, node: &Node, perm: u32) {
        if node.is_file() && perm & EXECUTABLE != 0 {
            self.caches.fds.remove(node.upper_key());
        }
    }

    /// A regular file's upper file, for a change.
    pub fn upper_file<'a>(&self, node: &'a Node, access: Access) -> Result<Changing<'a>> {
        Ok(Changing::new(node, self.open_and_keep(node, access)?))
    }

    /// Like [`Self::open_upper`], and keeps a regular file open for the requests to come.
    pub fn open_and_keep(&self, node: &Node, access: Access) -> Result<Arc<Handle>> {
        let (handle, perm) = self.open_upper_anew(node, access)?;
        if let Some(perm) = perm {
            self.keep_open(node, handle.clone(), perm);
        }
        Ok(handle)
    }

    /// Any type of upper file, open well enough to change its attributes.
    pub fn upper_handle<'a>(&self, node: &'a Node) -> Result<Changing<'a>> {
        Ok(Changing::new(node, self.locate_upper(node)?))
    }

    /// Any type of upper file, open well enough to look at its attributes.
    pub fn locate_upper(&self, node: &Node) -> Result<Arc<Handle>> {
        if node.is_dir() { self.upper_dir(node) } else { self.open_upper(node, Access::Path) }
    }

    /// The device that the file's own layer has it on. This neither waits nor makes a call.
    pub fn device_of(&self, node: &Node) -> Option<u64> {
        match node.try_state()?.lower_file() {
            Some(file) => file.device(),
            None => self.upper_layer().ok().map(|upper| upper.root_stat.dev),
        }
    }

    /// Has `read` read a file's data, whose size it gets, if that is on [its device](Self::device_of)
    /// and within `sizes`. Returns the size. This takes no place in the cache of descriptors.
    pub fn read_once(
        &self,
        node: &Node,
        sizes: RangeInclusive<u64>,
        read: impl FnOnce(&dyn Inode, u64) -> Result<Seen>,
    ) -> Result<Option<u64>> {
        let lower = node.state().lower_file().cloned();
        if let Some(lower) = lower {
            return Ok(
                (sizes.contains(&lower.size()) && lower.read_own_data(read)?).then(|| lower.size())
            );
        }
        let handle = self.open_upper(node, Access::Read)?;
        let size = self.known_size(node).map_or_else(|| handle.stat().map(|it| it.size), Ok)?;
        Ok((sizes.contains(&size) && read(&*handle, size)? != Seen::Nothing).then_some(size))
    }

    /// The file's size, where that is known without a call.
    pub fn known_size(&self, node: &Node) -> Option<u64> {
        let state = node.state();
        match state.upper_id() {
            None => state.lower_file().map(LowerFile::size),
            Some(_) => {
                state.attributes().filter(|_| self.knows(node, Facts::ATTRIBUTES)).map(|it| it.size)
            }
        }
    }

    /// A regular file's data, wherever it is now.
    pub fn data(&self, node: &Node) -> Result<Arc<dyn Inode>> {
        self.begin_reading(node).map(|reading| reading.data)
    }

    pub fn begin_reading(&self, node: &Node) -> Result<Reading> {
        if !node.is_file() {
            return Err(Errno::INVAL);
        }
        let state = node.state();
        let (lower, is_upper) = (state.lower_file().cloned(), state.upper_id().is_some());
        drop(state);
        let data = match &lower {
            Some(lower) => self.lower_data(node, lower)?,
            None => self.open_and_keep(node, Access::Read)?,
        };
        Ok(Reading { data, version: lower.filter(|_| !is_upper) })
    }

    fn lower_data(&self, node: &Node, lower: &LowerFile) -> Result<Arc<dyn Inode>> {
        match self.caches.fds.get_lower(node.lower_key()) {
            Some(handle) => Ok(handle),
            // A crash during a truncation leaves an empty copy that still has its marker.
            None if node.is_upper() && self.locate_upper(node)?.stat()?.size == 0 => {
                Ok(self.open_and_keep(node, Access::Read)?)
            }
            None => {
                let data = lower.open_data().found()?.ok_or(Errno::STALE)?;
                // A node that has left this version meanwhile could not tell a later change to it.
                let state = node.state();
                Ok(match state.lower_file().is_some_and(|it| it.is_same_version(lower)) {
                    true => self.caches.fds.keep_lower(node.lower_key(), data),
                    false => data,
                })
            }
        }
    }
}
