//! Making new files: in place, or in the workdir until they are complete.

use std::ffi::OsStr;

use super::{Slot, Staged, Upper};
use crate::format::Override;
use crate::sys::process::Owner;
use crate::sys::{Access, Errno, FileType, Handle, Result, ResultExt, Stat, XattrFlags};

pub const SETID: u32 = 0o6000;

#[derive(Clone, Copy)]
pub struct Blueprint<'a> {
    pub kind: FileType,
    pub perm: u32,
    pub owner: Owner,
    pub rdev: u64,
    /// Of a symlink.
    pub target: &'a OsStr,
}

/// A file in the workdir that is being given its data and attributes.
pub struct Draft {
    pub staged: Staged,
    pub handle: Handle,
    /// As it was made.
    pub stat: Stat,
}

impl Blueprint<'_> {
    /// Makes the entry, and returns a regular file open for writing.
    pub fn make(&self, Slot { dir, name }: Slot<'_>) -> Result<Option<Handle>> {
        match self.kind {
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
    pub fn draft(&self, plan: &Blueprint<'_>) -> Result<Draft> {
        let stands_in = self.layer.owner_override.is_some();
        let (kind, perm) = match plan.kind {
            FileType::Directory => (plan.kind, plan.perm & 0o755 | 0o700),
            _ if stands_in => (FileType::RegularFile, plan.perm & 0o755 | 0o600),
            kind => (kind, plan.perm & 0o777 | 0o600),
        };
        let staged = self.session.reserve();
        let slot = staged.slot();
        let handle = match (Blueprint { kind, perm, ..*plan }).make(slot)? {
            Some(file) => file,
            None if kind == FileType::Directory => slot.dir.open_dir(slot.name)?,
            None => slot.place().open(Access::Path)?,
        };
        if stands_in && plan.kind == FileType::Symlink {
            handle.write_all_at(plan.target.as_encoded_bytes(), 0)?;
            if self.ordering() != super::Ordering::Moot {
                handle.fsync()?;
            }
        }
        Ok(Draft { stat: handle.stat()?, staged, handle })
    }

    /// Comes after the data and before the xattrs, since each drops what the next one sets.
    /// An owner that we may not give leaves the file ours, and takes the setid bits from `plan`.
    pub fn give_owner(&self, draft: &Draft, plan: &mut Blueprint<'_>) -> Result<()> {
        if self.layer.owner_override.is_some() {
            return Ok(());
        }
        let uid = Some(plan.owner.uid).filter(|&uid| uid != draft.stat.uid);
        let gid = Some(plan.owner.gid).filter(|&gid| gid != draft.stat.gid);
        let chown = |uid, gid| draft.handle.chown(uid, gid).unless(&[Errno::PERM, Errno::INVAL]);
        if uid.or(gid).is_none() || chown(uid, gid)?.is_some() {
            return Ok(());
        }
        if uid.is_some() && gid.is_some() {
            chown(None, gid)?;
        }
        if plan.kind != FileType::Directory {
            plan.perm &= !SETID;
        }
        Ok(())
    }

    /// Comes after the xattrs. `has_acl` says that one of them has changed the mode.
    pub fn give_mode(&self, draft: &Draft, plan: &Blueprint<'_>, has_acl: bool) -> Result<()> {
        if self.layer.owner_override.is_some() {
            let Blueprint { kind, perm, owner: Owner { uid, gid }, rdev, .. } = *plan;
            self.set_override(&draft.handle, Override { uid, gid, perm, kind, rdev }, has_acl)
        } else if plan.kind != FileType::Symlink && (has_acl || plan.perm != draft.stat.perm) {
            draft.handle.chmod(plan.perm)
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
