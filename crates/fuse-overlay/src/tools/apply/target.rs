//! The topmost lower layer, made writable for one fold.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use crate::durability::Guarantee;
use crate::error::{Error, Result};
use crate::format::names;
use crate::layer::{Layer, Role};
use crate::sys::process::Owner;
use crate::sys::{self, Access, Errno, Handle, RenameFlags, ResultExt, Stat};
use crate::tools::attributes::{SECURITY_LABEL, attributes, same_data};
use crate::tools::{Context, make_durable};
use crate::tree::Tree;
use crate::upper::{
    Abilities, FileSpec, Original, Predecessors, Session, Slot, Staged, TempFile, Upper,
};

/// By its name it is a whiteout, so no mount shows it.
pub const STAGING_DIR: &str = ".wh..wh.tricklefs.1";

/// The part of the layer that lies on one filesystem.
pub struct Target {
    pub lower: Upper,
    pub device: u64,
    /// No journal keeps its changes in order with those of the upper.
    pub needs_fsync: bool,
    /// Holds the staging directory.
    top: Arc<Handle>,
}

fn unfaithful(path: &Path) -> Error {
    Error::new(format!("the lower layer cannot take the owner, mode or xattrs of {path:?}"))
        .remedy("run as root, or keep the lower on a filesystem like the upper's")
}

impl Target {
    pub fn open(tree: &Tree, layer: &Layer, top: &Arc<Handle>) -> Result<Self> {
        let open = || {
            let staging = Arc::new(top.ensure_dir(OsStr::new(STAGING_DIR))?);
            if !staging.try_lock()? {
                return Err(Errno::BUSY);
            }
            Predecessors::find(&staging)?.dead.iter().try_for_each(Session::remove)?;
            let session = Session::begin(&staging, None)?;
            let abilities = Abilities::probe(&session, tree.options())?;
            // In the role of a lower it never widens a mode, which could touch a file of a cache.
            let root = top.open_dir(OsStr::new("."))?;
            let mut own =
                Layer::new(layer.path.clone(), root, Role::Lower, tree.layers.reading.clone())?;
            (own.owner_override, own.stand_in) = (layer.owner_override, layer.stand_in);
            let lower = Upper::new(Arc::new(own), Arc::new(session.into()), abilities);
            let device = top.stat()?.dev;
            let needs_fsync = match Guarantee::of(&lower.layer) {
                Guarantee::Volatile => false,
                Guarantee::Journal => device != tree.upper_layer()?.root.stat()?.dev,
                Guarantee::OrderedMetadata | Guarantee::Unordered => true,
            };
            Ok(Self { lower, device, needs_fsync, top: top.clone() })
        };
        open().map_err(|errno| match errno {
            Errno::BUSY => Error::new(format!("another apply is writing to {:?}", layer.path))
                .remedy("wait for it to end"),
            _ => Error::io(format!("cannot write to the lower layer {:?}", layer.path), errno)
                .remedy("apply needs write access to the topmost lower, and room on its disk"),
        })
    }

    pub fn close(&self) -> sys::Result<()> {
        self.top.remove_tree(OsStr::new(STAGING_DIR))
    }

    /// The directory stays private until [`Self::imitate`].
    pub fn stage_dir(&self) -> sys::Result<(Staged, Handle)> {
        let staged = self.lower.session.reserve()?;
        let dir = staged.slot().dir.ensure_dir(staged.slot().name)?;
        Ok((staged, dir))
    }

    pub fn publish_dir(
        &self,
        staged: Staged,
        dir: &Handle,
        to: Slot<'_>,
        opaque: bool,
    ) -> sys::Result<()> {
        if opaque {
            self.lower.make_opaque(dir)?;
        }
        if names::looks_like_whiteout(to.name) {
            self.lower.mark_ordinary(dir)?;
        }
        if opaque && self.needs_fsync {
            make_durable(&self.lower.layer, dir)?;
        }
        self.lower.rename(staged.slot(), to, RenameFlags::empty())?;
        staged.moved_away();
        self.lower.uncover(to)
    }

    /// Whether the mount would show the same attributes for the upper's `file` and for `copy`.
    fn resembles(&self, tree: &Tree, file: &Handle, copy: &Handle) -> sys::Result<bool> {
        let wanted = attributes(tree, tree.upper_layer()?, file.place())?;
        Ok(wanted.equal_but_for_time(&attributes(tree, &self.lower.layer, copy.place())?))
    }

    /// Gives the lower's directory `to` the owner, mode and xattrs of the upper's `from`.
    /// `before_change` is told of `to` if it has others.
    pub fn imitate(
        &self,
        tree: &Tree,
        from: &Handle,
        to: &Handle,
        path: &Path,
        before_change: &dyn Fn(&Stat),
    ) -> Result<()> {
        let imitate = || {
            if self.resembles(tree, from, to)? {
                return Ok(true);
            }
            before_change(&to.stat()?);
            let (lower, layer) = (&self.lower, tree.upper_layer()?);
            for name in lower.layer.xattr_names(to.place())? {
                let stored = names::stored_xattr(&name, lower.layer.owner_override);
                if let Some(stored) = stored.filter(|_| name != SECURITY_LABEL) {
                    lower.remove_xattr(to, &stored)?;
                }
            }
            let stat = layer.stat(from.place())?;
            let owner = Owner { uid: stat.uid, gid: stat.gid };
            let mut spec = FileSpec {
                kind: stat.kind,
                perm: stat.perm,
                owner,
                rdev: 0,
                target: OsStr::new(""),
            };
            let handle = to.open_dir(OsStr::new("."))?;
            let temp = TempFile { staged: lower.session.reserve()?, stat: to.stat()?, handle };
            lower.give_owner(&temp, &mut spec)?;
            let original = Original { layer, file: from, stat, data: None };
            let has_acl = lower.copy_xattrs(&original, to, &mut spec.perm)?;
            lower.give_mode(&temp, &spec, has_acl)?;
            self.resembles(tree, from, to)
        };
        imitate()
            .doing("set the attributes of", path)?
            .then_some(())
            .ok_or_else(|| unfaithful(path))
    }

    /// Replaces what the lower has at `to` by a durable copy of the upper's `file`.
    pub fn copy_file(&self, tree: &Tree, file: &Handle, to: Slot<'_>, path: &Path) -> Result<()> {
        let copy = || {
            let layer = tree.upper_layer()?;
            let stat = layer.stat(file.place())?;
            let original = Original { layer, file, stat, data: stat.is_file().then_some(file) };
            // Outlives this process, so that a second run links the remaining names to it too.
            let name = OsString::from(format!("links.{}", stat.ino));
            let shared = Slot { dir: &self.lower.session.get()?.state_dir, name: &name };
            let staged = match self.earlier_copy(tree, &original, shared)? {
                Some(earlier) => {
                    let staged = self.lower.session.reserve()?;
                    self.lower.link(&earlier, staged.slot())?;
                    staged
                }
                None => {
                    let ordinary = layer.marks(file.place())?.note.ordinary;
                    let temp =
                        self.lower.copy(&tree.caches.fds, &original, |temp| match ordinary {
                            true => self.lower.mark_ordinary(&temp.handle),
                            false => Ok(()),
                        })?;
                    if !self.resembles(tree, file, &temp.handle)? {
                        return Ok(false);
                    }
                    if temp.stat.is_file() {
                        temp.handle.fsync()?;
                    }
                    if stat.nlink > 1 {
                        shared.dir.unlink(shared.name).found()?;
                        self.lower.link(&temp.handle, shared)?;
                    }
                    temp.staged
                }
            };
            // If both are names of one file, the staged one stays until it is dropped.
            self.lower.rename(staged.slot(), to, RenameFlags::empty()).map(|()| true)
        };
        copy().doing("copy", path)?.then_some(()).ok_or_else(|| unfaithful(path))
    }

    /// The copy made for another name of the file, unless the file has changed since.
    fn earlier_copy(
        &self,
        tree: &Tree,
        original: &Original<'_>,
        shared: Slot<'_>,
    ) -> sys::Result<Option<Handle>> {
        let Some(copy) = shared.place().open(Access::Path).found()? else { return Ok(None) };
        let same = copy.stat()?.mtime == original.stat.mtime
            && self.resembles(tree, original.file, &copy)?
            && match original.data {
                Some(data) => {
                    let readable = copy.place().open(Access::Read).unless(&[Errno::ACCESS])?;
                    readable.map_or(Ok(false), |readable| same_data(data, &readable))?
                }
                None => true,
            };
        Ok(same.then_some(copy))
    }
}

impl Drop for Target {
    /// After an error, only the copies that the next run has to link to stay.
    fn drop(&mut self) {
        let remove = || self.top.rmdir(OsStr::new(STAGING_DIR));
        let removed = self.lower.session.remove().and_then(|()| remove());
        let in_order = [Errno::NOENT, Errno::NOTEMPTY, Errno::EXIST, Errno::ACCESS];
        removed.unless(&in_order).or_log("remove the staging directory from the lower layer");
    }
}
