//! A private directory in the topmost lower, where entries wait before and after their renames.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use host::{Error, Result};
use layer::{DirLayer, Layer, Role};

use super::widen::with_rights;
use super::{Attempt, permit};
use crate::durability::Guarantee;
use crate::sys::{self, Handle};
use crate::upper::{Abilities, JournalEntry, Session, Upper, random};

/// By its name it is a whiteout, so no mount shows it.
pub const STAGING_DIR: &str = ".wh..wh.tricklefs.1";
/// Each apply has a directory of its own in it, as another upper's may still hold somebody's work.
pub const OWN_PREFIX: &str = "apply.";

/// For the part of the layer that lies on one mount, since no rename leaves that.
pub struct Staging {
    /// The mount and the device.
    key: (u64, u64),
    /// The item of the directory that holds it.
    pub host: usize,
    /// Makes files and markers as they would be made in an upper on this filesystem.
    pub lower: Upper,
    pub session: Arc<Session>,
    /// The session's directory.
    pub dir: Arc<Handle>,
    pub is_beside_upper: bool,
    /// No journal keeps its changes in order with those of the upper.
    pub needs_fsync: bool,
}

impl Staging {
    pub fn unused_name(&self) -> OsString {
        self.session.reserve().keep()
    }
}

impl Attempt<'_> {
    /// The number of the staging directory for an item, which is made if need be.
    pub(super) fn staging_for(&mut self, at: usize) -> Result<usize> {
        let (container, stat) = self.merge.container(at);
        let key = (stat.mount, stat.dev);
        if let Some(number) = self.stagings.iter().position(|staging| staging.key == key) {
            return Ok(number);
        }
        let root =
            self.merge.items[0].real.as_ref().filter(|it| (it.stat.mount, it.stat.dev) == key);
        let suits_root = !self.request.selection.is_narrow()
            && root.is_some_and(|it| permit::check_writable(it).is_ok());
        let host = if suits_root { 0 } else { container };
        let staging = self.open_staging(host, key).map_err(|errno| {
            let path = self.merge.items[host].real_home();
            Error::io(format!("cannot write to {path:?} in the lower layer"), errno)
                .remedy("apply needs write access there, and room on its disk")
        })?;
        self.stagings.push(staging);
        Ok(self.stagings.len() - 1)
    }

    fn open_staging(&self, host: usize, key: (u64, u64)) -> sys::Result<Staging> {
        let (item, tree) = (&self.merge.items[host], self.merge.tree);
        let (path, real_path) = (item.path.clone(), item.real_home().to_owned());
        let (dir, name) =
            (self.real.dir(&real_path)?, OsString::from(format!("{OWN_PREFIX}{:016x}", random())));
        self.journal.append(&[JournalEntry::Staging { path, real_path, name: name.clone() }])?;
        let make = || dir.ensure_dir(OsStr::new(STAGING_DIR));
        let shared = with_rights(self.journal, &[(&dir, [item.real_home(); 2])], make)?;
        let session = Session::begin(&Arc::new(shared.ensure_dir(&name)?), None)?;
        let abilities = Abilities::probe(&session, tree.options())?;
        // In the role of a lower it never widens a mode, which could touch a file of a cache.
        let root = dir.open_dir(OsStr::new("."))?;
        let mut layer =
            Layer::new(self.top.path.clone(), &root, Role::Lower, tree.layers.reading.clone())?;
        (layer.owner_override, layer.stand_in) = (self.top.owner_override, self.top.stand_in);
        let upper_root = &self.upper.layer.root_stat;
        let needs_fsync = match Guarantee::of(layer.filesystem, layer.root_stat.dev) {
            Guarantee::Volatile => false,
            Guarantee::Journal => key.1 != upper_root.dev,
            Guarantee::Transactions | Guarantee::OrderedMetadata | Guarantee::Unordered => true,
        };
        let layer = DirLayer { layer: Arc::new(layer), root: Arc::new(root) };
        let lower = Upper::new(layer, Arc::new(session.clone().into()), abilities, None);
        let is_beside_upper = key == (upper_root.mount, upper_root.dev);
        let dir = Arc::new(session.dir.open_dir(OsStr::new("."))?);
        Ok(Staging { key, host, lower, session, dir, is_beside_upper, needs_fsync })
    }
}
