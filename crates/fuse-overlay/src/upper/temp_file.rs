//! Making new files: in place, or in the workdir until they are complete.

use std::ffi::OsStr;

use layer::format::Override;

use super::{Slot, Staged, Upper};
use crate::sys::process::Owner;
use crate::sys::{Access, Errno, FileType, Handle, Result, ResultExt, Stat, XattrFlags};

pub const SETID: u32 = 0o6000;

#[derive(Clone, Copy)]
pub struct FileSpec<'a> {
    pub kind: FileType,
    pub perm: u32,
    pub owner: Owner,
    pub rdev: u64,
    /// The target of a symlink.
    pub target: &'a OsStr,
}

/// A file in the workdir that is being given its data and attributes.
pub struct TempFile {
    pub staged: Staged,
    pub handle: Handle,
    /// The file's attributes when it was created.
    pub stat: Stat,
}

impl FileSpec<'_> {
    /// Makes the entry, and returns a regular file open for writing. `is_local` says that the
    /// directory is known to be on a local filesystem.
    pub fn make(&self, Slot { dir, name }: Slot<'_>, is_local: bool) -> Result<Option<Handle>> {
        match self.kind {
            FileType::RegularFile if is_local => {
                return dir.create_local_file(name, self.perm).map(Some);
            }
            FileType::RegularFile => return dir.create_file(name, self.perm).map(Some),
            FileType::Directory => dir.mkdir(name, self.perm)?,
            FileType::Symlink => dir.symlink(name, self.target)?,
            kind => dir.mknod(name, kind, self.perm, self.rdev)?,
        }
        Ok(None)
    }
}

impl Upper {
    /// Makes the file writable for us, whatever its mode is going to be.
    pub fn temp_file(&self, spec: &FileSpec<'_>) -> Result<TempFile> {
        let stands_in = self.layer.owner_override.is_some();
        let (kind, perm) = match spec.kind {
            FileType::Directory => (spec.kind, spec.perm & 0o755 | 0o700),
            _ if stands_in => (FileType::RegularFile, spec.perm & 0o755 | 0o600),
            kind => (kind, spec.perm & 0o777 | 0o600),
        };
        let staged = self.session.reserve()?;
        let slot = staged.slot();
        let handle = match (FileSpec { kind, perm, ..*spec })
            .make(slot, self.layer.filesystem.is_local())?
        {
            Some(file) => file,
            None if kind == FileType::Directory => slot.dir.open_dir(slot.name)?,
            None => slot.place().open(Access::Path)?,
        };
        if stands_in && spec.kind == FileType::Symlink {
            handle.write_all_at(spec.target.as_encoded_bytes(), 0)?;
        }
        Ok(TempFile { stat: handle.stat()?, staged, handle })
    }

    /// Call it after writing the data and before setting xattrs, since a write clears setid bits and
    /// a chown clears capabilities. If we may not give that owner, the file stays ours. `spec` then
    /// says so, and loses its setid bits.
    pub fn give_owner(&self, temp: &TempFile, spec: &mut FileSpec<'_>) -> Result<()> {
        if self.layer.owner_override.is_some() {
            return Ok(());
        }
        let uid = Some(spec.owner.uid).filter(|&uid| uid != temp.stat.uid);
        let gid = Some(spec.owner.gid).filter(|&gid| gid != temp.stat.gid);
        let chown = |uid, gid| temp.handle.chown(uid, gid).unless(&[Errno::PERM, Errno::INVAL]);
        if uid.or(gid).is_none() || chown(uid, gid)?.is_some() {
            return Ok(());
        }
        spec.owner.uid = temp.stat.uid;
        if uid.is_none() || gid.is_none() || chown(None, gid)?.is_none() {
            spec.owner.gid = temp.stat.gid;
        }
        if spec.kind != FileType::Directory {
            spec.perm &= !SETID;
        }
        Ok(())
    }

    /// Call it after setting the xattrs. `has_acl` says that one of them has changed the mode.
    pub fn give_mode(&self, temp: &TempFile, spec: &FileSpec<'_>, has_acl: bool) -> Result<()> {
        if self.layer.owner_override.is_some() {
            let FileSpec { kind, perm, owner: Owner { uid, gid }, rdev, .. } = *spec;
            self.set_override(&temp.handle, Override { uid, gid, perm, kind, rdev }, has_acl)
        } else if spec.kind != FileType::Symlink && (has_acl || spec.perm != temp.stat.perm) {
            temp.handle.chmod(spec.perm)
        } else {
            Ok(())
        }
    }

    pub fn set_override(&self, file: &Handle, shown: Override, has_acl: bool) -> Result<()> {
        let mode = self.layer.owner_override.ok_or(Errno::OPNOTSUPP)?;
        self.set_xattr(file, mode.xattr(), &shown.encode(), XattrFlags::empty())?;
        if !has_acl {
            return Ok(());
        }
        // The ACL's mask is the real mode's group bits, and the kernel checks against that.
        let ours = if shown.kind == FileType::Directory { 0o700 } else { 0o600 };
        file.chmod(shown.perm & 0o777 | ours)
    }
}
