//! One directory merged across the lower layers.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use layer::Probe;
use layer::format::{REDIRECT_MAX, Redirect};

use super::{Lower, LowerDir, LowerEntry, LowerFile, Lowers};
use crate::base::PathKey;
use crate::cache::Key;
use crate::listing::{Listing, Merger};
use crate::sys::{Errno, Name, Result, Stat};

/// Bounds the work of one lookup, which redirects inside redirects could make exponential.
pub(super) struct Effort {
    probes_left: u32,
    nesting_left: u32,
}

impl Default for Effort {
    fn default() -> Self {
        Self { probes_left: 100_000, nesting_left: 128 }
    }
}

fn spend(left: &mut u32) -> Result<()> {
    *left = left.checked_sub(1).ok_or_else(|| {
        log::warn!("giving up on a name whose redirects lead too far");
        Errno::LOOP
    })?;
    Ok(())
}

pub struct Stack {
    pub(super) lowers: Arc<Lowers>,
    /// Topmost first.
    pub(super) dirs: Box<[Arc<LowerDir>]>,
    /// Which of those has the attributes: the first that is not implied, if there is one.
    shown: u16,
    /// What a redirect to this directory says. `None` if that would be too long.
    path: Option<Box<[u8]>>,
    key: PathKey,
    /// The bytes of the topmost directory.
    size: u64,
    wasted_probes: AtomicU64,
}

impl Stack {
    pub(super) fn root(lowers: Arc<Lowers>, dirs: Vec<Arc<LowerDir>>) -> Arc<Self> {
        let is_shown = |dir: &Arc<LowerDir>| !dir.layer_root().is_implied();
        let shown = dirs.iter().position(is_shown).unwrap_or(0);
        Self::new(lowers, (dirs, shown), Some(Box::default()), PathKey::ROOT, 4096)
    }

    fn new(
        lowers: Arc<Lowers>,
        (dirs, shown): (Vec<Arc<LowerDir>>, usize),
        path: Option<Box<[u8]>>,
        key: PathKey,
        size: u64,
    ) -> Arc<Self> {
        let (dirs, shown, wasted_probes) = (dirs.into(), shown as u16, 0.into());
        Arc::new(Self { lowers, dirs, shown, path, key, size, wasted_probes })
    }

    /// The directory whose attributes the merged one has.
    pub fn top(&self) -> &Arc<LowerDir> {
        &self.dirs[usize::from(self.shown)]
    }

    pub fn dirs(&self) -> &[Arc<LowerDir>] {
        &self.dirs
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn key(&self) -> PathKey {
        self.key
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.dirs.len() == other.dirs.len()
            && self.dirs.iter().zip(&other.dirs).all(|(ours, theirs)| ours.is_same_as(theirs))
    }

    pub fn redirect(&self) -> Option<&[u8]> {
        self.path.as_deref()
    }

    pub fn listing(&self) -> Result<Arc<Listing>> {
        let caches = &self.lowers.caches;
        if let Some(listing) = caches.listings.get(Key::of(self)) {
            return Ok(listing);
        }
        let mut merger = Merger::default();
        for (position, dir) in self.dirs.iter().enumerate() {
            let inode = dir.inode()?;
            let entries = caches.fds.opening(|| dir.layer().list(&*inode))?;
            merger.add(entries, position + 1 < self.dirs.len());
        }
        let listing = Arc::new(merger.finish());
        if !self.top().layer().reading().lowers_change {
            caches.listings.insert(Key::of(self), listing.clone(), listing.bytes());
        }
        Ok(listing)
    }

    /// The listing, if it is at hand or would have paid for itself by now.
    fn index(&self) -> Option<Arc<Listing>> {
        self.lowers.caches.listings.get(Key::of(self)).or_else(|| {
            // About this many probes cost as much as a listing.
            let is_due =
                self.wasted_probes.load(Relaxed) > 4 * self.dirs.len() as u64 + self.size / 256;
            (is_due && !self.top().layer().reading().lowers_change).then_some(())?;
            self.wasted_probes.store(0, Relaxed);
            // A directory that cannot be listed may still be searched.
            self.listing().ok()
        })
    }

    /// The first of our directories, from `start` on, that has `name`.
    pub(super) fn search(
        &self,
        name: &OsStr,
        start: usize,
        effort: &mut Effort,
    ) -> Result<Option<(usize, Stat)>> {
        for (position, dir) in self.dirs.iter().enumerate().skip(start) {
            spend(&mut effort.probes_left)?;
            match dir.probe(name, position + 1 < self.dirs.len())? {
                Probe::Found(stat) => return Ok(Some((position, stat))),
                Probe::Whiteout | Probe::Covered => break,
                Probe::Missing => self.wasted_probes.fetch_add(1, Relaxed),
            };
        }
        Ok(None)
    }

    fn search_from_top(&self, name: &OsStr, effort: &mut Effort) -> Result<Option<(usize, Stat)>> {
        let Some(index) = self.index() else { return self.search(name, 0, effort) };
        match index.find(name) {
            Some(listed) => self.search(name, listed.depth, effort),
            None => Ok(None),
        }
    }

    /// Whether an upper layer needs a whiteout to be rid of `name`.
    pub fn has(&self, name: &OsStr) -> Result<bool> {
        match self.index() {
            Some(index) => Ok(index.find(name).is_some()),
            None => Ok(self.search(name, 0, &mut Effort::default())?.is_some()),
        }
    }

    pub fn lookup(self: &Arc<Self>, name: &Name) -> Result<Option<LowerEntry>> {
        self.lookup_within(name, &mut Effort::default())
    }

    /// The attributes of the topmost entry alone. No marker of a directory is read.
    pub fn stat_top(self: &Arc<Self>, name: &Name) -> Result<Option<Stat>> {
        Ok(self.search_from_top(name, &mut Effort::default())?.map(|(_, stat)| stat))
    }

    /// Looks up a path that starts here.
    pub fn walk(self: &Arc<Self>, path: &[OsString]) -> Result<Option<LowerEntry>> {
        self.walk_within(path, &mut Effort::default())
    }

    pub(super) fn walk_within(
        self: &Arc<Self>,
        path: &[OsString],
        effort: &mut Effort,
    ) -> Result<Option<LowerEntry>> {
        spend(&mut effort.nesting_left)?;
        let mut dir = Some(self.clone());
        let mut entry = None;
        for name in path {
            entry = match dir {
                Some(dir) => dir.lookup_within(&name.as_os_str().into(), effort)?,
                None => None,
            };
            dir = entry.as_ref().and_then(|entry| entry.lower.dir()).cloned();
        }
        effort.nesting_left += 1;
        Ok(entry)
    }

    fn lookup_within(
        self: &Arc<Self>,
        name: &Name,
        effort: &mut Effort,
    ) -> Result<Option<LowerEntry>> {
        let Some((position, stat)) = self.search_from_top(name, effort)? else {
            return Ok(None);
        };
        if !stat.is_dir() {
            let file = LowerFile::new(self.clone(), position, name.clone(), &stat);
            return Ok(Some(LowerEntry { lower: Lower::File(file), stat }));
        }
        let (dirs, size) = (self.merge((position, stat), name.clone(), effort)?, stat.size);
        let shown = first_described(&dirs)?;
        let mut stat = match shown {
            0 => stat,
            _ => dirs[shown].layer().stat(dirs[shown].inode()?.place())?,
        };
        if dirs.len() > 1 {
            stat.nlink = 1;
        }
        let path = self.path.as_ref().map(|path| [path, &b"/"[..], name.as_bytes()].concat());
        let path = path.filter(|path| path.len() <= REDIRECT_MAX).map(Into::into);
        let stack = Self::new(self.lowers.clone(), (dirs, shown), path, self.key.child(name), size);
        Ok(Some(LowerEntry { lower: Lower::Dir(stack), stat }))
    }

    /// The directory `name` at `position`, and all that merge with it.
    fn merge(
        &self,
        (mut position, mut stat): (usize, Stat),
        mut name: Name,
        effort: &mut Effort,
    ) -> Result<Vec<Arc<LowerDir>>> {
        let mut dirs = Vec::new();
        loop {
            let parent = &self.dirs[position];
            let dir = parent.child(&name, &stat);
            dirs.push(dir.clone());
            if dir.depth() + 1 >= self.lowers.roots.len() {
                return Ok(dirs);
            }
            let marks = dir.layer().dir_marks(&*parent.inode()?, &name, &*dir.inode()?)?;
            match marks.redirect {
                None if marks.opaque => return Ok(dirs),
                None => {}
                Some(Redirect::Sibling(other)) => name = other.into(),
                Some(Redirect::Absolute(path)) => {
                    let below = self.lowers.root_below(dir.depth()).walk_within(&path, effort)?;
                    if let Some(Lower::Dir(rest)) = below.map(|entry| entry.lower) {
                        dirs.extend_from_slice(&rest.dirs);
                    }
                    return Ok(dirs);
                }
            }
            match self.search(&name, position + 1, effort)? {
                Some(next) if next.1.is_dir() => (position, stat) = next,
                _ => return Ok(dirs),
            }
        }
    }
}

/// The position of the first directory that is not implied. Implied ones all have the same attributes.
fn first_described(dirs: &[Arc<LowerDir>]) -> Result<usize> {
    for (position, dir) in dirs.iter().enumerate().take_while(|_| dirs.len() > 1) {
        if dir.layer().archive.is_none() || !dir.inode()?.is_implied() {
            return Ok(position);
        }
    }
    Ok(0)
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.lowers.caches.listings.remove(Key::of(self));
    }
}
