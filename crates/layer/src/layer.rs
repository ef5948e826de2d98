//! What the stored attributes of a layer's entries mean.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use host::fs::{Access, Errno, FileType, Filesystem, Result, ResultExt, Stat, nanoseconds};
use host::process::Owner;

use crate::exclusions::Exclusions;
use crate::format::names::{self, Namespace};
use crate::format::{Malformed, Override, OwnerOverride, digest};
use crate::trust::{OverrideTrust, TrustLevel};
use crate::{ArchiveFacts, AsPlace, Inode, LayerPlace, MappedIds, temporary_mode};

/// How one mount reads all of its layers.
pub struct Reading {
    /// With `Trusted`, markers that any user could have set lead nowhere.
    pub namespace: Namespace,
    pub follow_redirects: bool,
    /// The lower layers may change without a `refresh`, so no listing of them is relied on.
    pub lowers_change: bool,
    pub trust: OverrideTrust,
    pub exclusions: Exclusions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Lower,
    /// An upper that this mount only reads.
    FrozenUpper,
    Upper,
}

/// Shows the owner that a user namespace cannot map as another.
#[derive(Clone, Copy, Debug)]
pub struct StandIn {
    pub unmapped: Owner,
    pub shown: Owner,
}

/// Reads the entries of one layer, of any kind. Callers bring the inodes.
pub struct Layer {
    pub path: PathBuf,
    pub filesystem: Filesystem,
    pub archive: Option<ArchiveFacts>,
    /// For an archive, whose owners no kernel has translated.
    pub mapped_ids: Option<MappedIds>,
    pub owner_override: Option<OwnerOverride>,
    pub stand_in: Option<StandIn>,
    /// The layer's root is opaque. Kernel overlay ignores its own marker there, and so do we.
    pub hides_all_below: bool,
    /// As it was when the layer was opened.
    pub root_stat: Stat,
    pub role: Role,
    pub(crate) reading: Arc<Reading>,
    pub(crate) temporary_modes: temporary_mode::TemporaryModes,
}

/// Linux lists no more than 64 KiB of names, and XFS, btrfs and tmpfs store more.
fn marker_names(LayerPlace { inode, entry }: LayerPlace<'_>) -> Result<Vec<OsString>> {
    let present = |name: OsString| Some(inode.xattr_at(entry, &name).transpose()?.map(|_| name));
    match inode.xattr_names_at(entry) {
        Err(Errno::TOOBIG) => names::of_overlays().filter_map(present).collect(),
        listed => listed,
    }
}

impl Layer {
    pub fn new(path: PathBuf, root: &dyn Inode, role: Role, reading: Arc<Reading>) -> Result<Self> {
        let on_root = marker_names(root.place())?;
        let marked = |mode: &OwnerOverride| on_root.iter().any(|name| name == mode.xattr());
        let mut layer = Self {
            path,
            hides_all_below: false,
            filesystem: root.filesystem()?,
            archive: root.archive(),
            mapped_ids: None,
            owner_override: OwnerOverride::ALL.into_iter().find(marked),
            stand_in: None,
            root_stat: root.stat()?,
            role,
            reading,
            temporary_modes: temporary_mode::TemporaryModes::default(),
        };
        let marker = OsStr::new(names::FOREIGN_OPAQUE);
        layer.hides_all_below = role == Role::Lower
            && (layer.has_opaque_file(root)?
                || on_root.iter().any(|name| name == marker)
                    && layer
                        .stored_xattr(root.place(), marker)?
                        .is_some_and(|value| value == b"y"));
        Ok(layer)
    }

    pub fn standing_in(self, stand_in: Option<StandIn>) -> Self {
        Self { stand_in, ..self }
    }

    pub fn reading(&self) -> &Arc<Reading> {
        &self.reading
    }

    /// With the owner, mode and type that the layer means, which may not be those on the disk.
    pub fn stat(&self, place: impl AsPlace) -> Result<Stat> {
        self.interpret(place, self.real_stat(place)?)
    }

    /// Changes with an entry's data, mode or owner, but not when it is renamed or linked. That of a
    /// directory leaves out the owner's permissions, which `apply` may have to add.
    pub fn fingerprint(&self, stat: &Stat) -> u64 {
        // A server may renumber its inodes.
        let ino = if self.filesystem == Filesystem::Remote { 0 } else { stat.ino };
        let (perm, size, mtime) = match stat.is_dir() {
            true => (stat.perm & !0o700, 0, 0),
            false => (stat.perm, stat.size, nanoseconds(stat.mtime) as u64),
        };
        digest(&[ino, size, mtime, perm.into(), stat.uid.into(), stat.gid.into()])
    }

    fn real_stat(&self, place: impl AsPlace) -> Result<Stat> {
        let place = place.as_place();
        self.with_true_modes(|| match place.entry {
            // A temporary mode on the file itself would show in the result.
            Some(_) => self.with_access_to(place.inode.place(), || place.stat()),
            None => place.stat(),
        })
    }

    pub(crate) fn interpret(&self, place: impl AsPlace, real: Stat) -> Result<Stat> {
        let mut stat = self.with_stand_in(real);
        if let Some(mode) = self.owner_override
            && let Some(value) = self.stored_xattr(place, mode.xattr())?
        {
            let record = Override::parse(&value).map_err(|why| self.refuse(place, why))?;
            self.trust_level(place, &real)?.limit(record, &stat).apply(&mut stat);
        }
        Ok(stat)
    }

    /// Whether `record` would be shown as it is, if the file had it.
    pub fn would_believe(&self, place: impl AsPlace, record: Override) -> Result<bool> {
        let real = place.as_place().stat()?;
        Ok(self.trust_level(place, &real)?.limit(record, &self.with_stand_in(real)) == record)
    }

    fn trust_level(&self, place: impl AsPlace, real: &Stat) -> Result<TrustLevel> {
        let Some(mode) = self.owner_override else { return Ok(TrustLevel::Nothing) };
        self.reading.trust.trust_level(mode, real, || self.access_acl(place))
    }

    pub fn access_acl(&self, place: impl AsPlace) -> Result<Option<Vec<u8>>> {
        let acl = self.stored_xattr(place, OsStr::new(names::ACCESS_ACL));
        Ok(acl.unless(&[Errno::OPNOTSUPP])?.flatten())
    }

    fn with_stand_in(&self, mut stat: Stat) -> Stat {
        self.mapped_ids.iter().for_each(|ids| ids.limit_owner(&mut stat));
        if let Some(StandIn { unmapped, shown }) = self.stand_in {
            if stat.uid == unmapped.uid {
                stat.uid = shown.uid;
            }
            if stat.gid == unmapped.gid {
                stat.gid = shown.gid;
            }
        }
        stat
    }

    /// Logs why one entry cannot be served, and gives the error for it.
    pub fn refuse(&self, place: impl AsPlace, Malformed(why): Malformed) -> Errno {
        let layer = self.path.display();
        log::warn!("cannot use {:?} of layer {layer}: {why}", place.as_place().describe());
        Errno::IO
    }

    /// Where our own mount has the name, this opens the directory that the mount covers.
    pub fn open_subdir(&self, dir: &dyn Inode, name: &OsStr) -> Result<Arc<dyn Inode>> {
        self.with_access_to(dir.entry(name), || {
            match self.reading.exclusions.covered_at(dir, name)? {
                Some(covered) => Ok(covered as _),
                None => dir.open_dir_at(name),
            }
        })
    }

    pub fn read_link(&self, place: impl AsPlace) -> Result<OsString> {
        let place @ LayerPlace { inode, entry } = place.as_place();
        if self.owner_override.is_none() || !place.stat()?.is_file() {
            return self.with_access_to(place, || inode.read_link_at(entry));
        }
        let mut target = vec![0; libc::PATH_MAX as usize - 1];
        let file = self.with_access_to(place, || inode.open_at(entry, Access::Read))?;
        // Another file may have taken the name, and its content is not for everyone.
        if self.stat(file.place())?.kind != FileType::Symlink {
            return Err(Errno::STALE);
        }
        let length = file.read_at(&mut target, 0)?;
        target.truncate(length);
        Ok(OsString::from_vec(target))
    }

    pub fn stored_xattr(&self, place: impl AsPlace, name: &OsStr) -> Result<Option<Vec<u8>>> {
        let place = place.as_place();
        let value = self.with_access_to(place, || place.inode.xattr_at(place.entry, name))?;
        Ok(match &self.mapped_ids {
            Some(ids) if names::is_acl(name) => value.map(|acl| ids.limit_acl(&acl)),
            _ => value,
        })
    }

    /// The names of the markers and of the recorded owner that an entry has, and maybe others.
    pub fn marker_names(&self, place: impl AsPlace) -> Result<Vec<OsString>> {
        let place = place.as_place();
        self.with_access_to(place, || marker_names(place))
    }

    /// An xattr by the name that programs know. They never see a marker.
    pub fn xattr(&self, place: impl AsPlace, name: &OsStr) -> Result<Option<Vec<u8>>> {
        let Some(stored) = names::stored_xattr(name, self.owner_override) else { return Ok(None) };
        // A name that is too long once escaped cannot have been stored.
        let value = self.stored_xattr(place, &stored).unless(&[Errno::RANGE])?.flatten();
        Ok(if value.is_some() && self.disbelieves(place, &stored)? { None } else { value })
    }

    pub fn xattr_names(&self, place: impl AsPlace) -> Result<Vec<OsString>> {
        let (mut shown, at) = (Vec::new(), place.as_place());
        for stored in self.with_access_to(at, || at.inode.xattr_names_at(at.entry))? {
            if let Some(name) = names::shown_xattr(&stored, self.owner_override)
                && !self.disbelieves(place, &stored)?
            {
                shown.push(name);
            }
        }
        Ok(shown)
    }

    /// All xattrs by the names that programs know, but the label that the machine's policy gives.
    ///
    /// Where the names cannot be listed, these are the xattrs that grant rights, and
    /// [`names::UNLISTED`] with a value that changes whenever the others may have.
    pub fn xattrs(&self, place: impl AsPlace) -> Result<BTreeMap<OsString, Vec<u8>>> {
        let mut xattrs = BTreeMap::new();
        let mut listed = self.xattr_names(place);
        if listed == Err(Errno::TOOBIG) {
            let stat = self.real_stat(place)?;
            let version = digest(&[stat.ino, nanoseconds(stat.ctime) as u64]);
            xattrs.insert(names::UNLISTED.into(), version.to_le_bytes().into());
            let known = [names::ACCESS_ACL, names::DEFAULT_ACL, names::CAPABILITY];
            listed = Ok(known.map(Into::into).into());
        }
        for name in listed?.into_iter().filter(|it| it != names::SECURITY_LABEL) {
            xattrs.extend(self.xattr(place, &name)?.map(|value| (name, value)));
        }
        Ok(xattrs)
    }

    /// Whether `stored` stands for an xattr that the file's real owner could not have set.
    fn disbelieves(&self, place: impl AsPlace, stored: &OsStr) -> Result<bool> {
        Ok(names::is_recorded(stored)
            && self.trust_level(place, &self.real_stat(place)?)? < TrustLevel::Privileges)
    }
}
