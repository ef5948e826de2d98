//! What the upper filesystem lets this daemon do, found out once by trying.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::format::Note;
use layer::format::names::{Marker, Namespace};

use super::workdir::flag_trusted_markers;
use super::{Abilities, OwnSession, Session};
use crate::options::{Feature, Options};
use crate::sys::{Errno, FileType, Filesystem, Handle, RenameFlags, Result, XattrFlags, process};

/// The whiteout device in the session's directory that all others are links to.
pub const SHARED_WHITEOUT: &str = "whiteout";

/// A full or failing disk says nothing about what the filesystem can do.
fn works(attempt: Result<()>) -> Result<bool> {
    match attempt {
        Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::IO | Errno::NOMEM)) => Err(errno),
        other => Ok(other.is_ok()),
    }
}

impl Abilities {
    /// What the filesystem of `work` is known for, where it is too full to try anything. In doubt
    /// that is the fallback.
    pub fn assume(work: &Handle, session: &OwnSession, options: &Options) -> Result<Self> {
        use Filesystem::{Btrfs, Ext4, Memory, Overlay, Remote, Xfs};
        let filesystem = work.filesystem()?;
        let is_trusted = !options.userxattr && process::is_real_admin();
        let space = if is_trusted { Namespace::Trusted } else { Namespace::User };
        let has_xattrs =
            options.allows(Feature::UpperXattrs) && work.supports_xattr(&space.xattr(Marker::Note));
        if has_xattrs && is_trusted {
            session.flag_trusted_markers()?;
        }
        let whiteout_devices = !options.whiteout_files
            && options.allows(Feature::WhiteoutDevices)
            && !matches!(filesystem, Overlay | Remote);
        let is_known = matches!(filesystem, Ext4 | Xfs | Btrfs | Memory);
        let with_flags = is_known && options.allows(Feature::RenameFlags);
        Ok(Self {
            markers: has_xattrs.then_some(space),
            whiteout_devices,
            rename_whiteout: is_known
                && whiteout_devices
                && options.allows(Feature::RenameWhiteout),
            exchange: with_flags,
            noreplace: with_flags,
            reflink: options.allows(Feature::Reflink),
            copy_file_range: options.allows(Feature::CopyFileRange),
        })
    }

    pub fn probe(session: &Arc<Session>, options: &Options) -> Result<Self> {
        let dir = &session.dir;
        let can_mark = |space: Namespace| {
            let (name, value) = (space.xattr(Marker::Note), Note::default().encode());
            works(dir.set_xattr(&name, &value, XattrFlags::empty()))
        };
        let markers = if !options.allows(Feature::UpperXattrs) {
            None
        } else if !options.userxattr && can_mark(Namespace::Trusted)? {
            flag_trusted_markers(&session.state_dir)?;
            Some(Namespace::Trusted)
        } else {
            can_mark(Namespace::User)?.then_some(Namespace::User)
        };
        let whiteout_devices = !options.whiteout_files
            && options.allows(Feature::WhiteoutDevices)
            && works(dir.mknod(OsStr::new(SHARED_WHITEOUT), FileType::CharacterDevice, 0, 0))?;

        let (staged, whiteout) =
            ([session.reserve(), session.reserve()], OsStr::new(SHARED_WHITEOUT));
        let [moved, other] = staged.each_ref().map(|staged| staged.slot().name);
        let renames = |from, to, flags| works(dir.rename(from, dir, to, flags));
        // The call leaves another whiteout behind, so that the next has two entries to work on.
        let rename_whiteout = whiteout_devices
            && options.allows(Feature::RenameWhiteout)
            && renames(whiteout, moved, RenameFlags::WHITEOUT)?;
        if !rename_whiteout {
            [moved, other]
                .into_iter()
                .try_for_each(|name| dir.create_file(name, 0o600).map(drop))?;
        }
        let with_flags = options.allows(Feature::RenameFlags);
        let partner = if rename_whiteout { whiteout } else { other };
        let exchange = with_flags && renames(moved, partner, RenameFlags::EXCHANGE)?;
        let free = session.reserve();
        let noreplace = with_flags && renames(moved, free.slot().name, RenameFlags::NOREPLACE)?;
        let [reflink, copy_file_range] =
            [Feature::Reflink, Feature::CopyFileRange].map(|feature| options.allows(feature));
        Ok(Self {
            markers,
            whiteout_devices,
            rename_whiteout,
            exchange,
            noreplace,
            reflink,
            copy_file_range,
        })
    }
}
