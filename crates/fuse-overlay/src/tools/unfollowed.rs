//! Refusing an upper whose markers this process would misread.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use host::{Error, Result, ensure, failure};
use layer::format::names::{Marker, Namespace};

use super::Context;
use crate::node::Node;
use crate::options::Options;
use crate::sys::process::{self, Owner};
use crate::sys::{self, FileType, Handle, Place, ResultExt};
use crate::tree::Tree;
use crate::upper::had_trusted_markers;

fn written_with_privilege() -> Error {
    failure!(PermissionDenied,
        "the upper layer was written by root or another user, whose markers only root can read";
        "run this as root, or add -o userxattr if that mount had it")
}

/// `trusted.` xattrs are not refused to others: they just seem to be absent.
fn may_miss_markers(options: &Options) -> bool {
    !options.userxattr && !process::is_real_admin()
}

pub(super) fn refuse_privileged_workdir(options: &Options) -> Result<()> {
    let work = options.work.as_deref().and_then(|path| Handle::locate(path).ok());
    match may_miss_markers(options) && work.is_some_and(|work| had_trusted_markers(&work)) {
        true => Err(written_with_privilege()),
        false => Ok(()),
    }
}

/// A whiteout belongs to whoever mounted, whichever overlay that was. A rename leaves one.
fn has_foreign_whiteout(tree: &Tree, dir: &Handle, whiteouts: &[OsString]) -> bool {
    let is_foreign = |name: &OsString| {
        dir.entry(name).stat_cached().is_ok_and(|stat| {
            stat.kind == FileType::CharacterDevice && stat.uid != Owner::current().uid
        })
    };
    tree.layers.reading.namespace != Namespace::Trusted
        && !tree.options().userxattr
        && whiteouts.iter().any(is_foreign)
        && may_miss_markers(tree.options())
}

/// Whether the upper entry has a redirect that only `userxattr` would follow.
pub(super) fn ignores_redirect(tree: &Tree, place: Place<'_>) -> sys::Result<bool> {
    let layer = tree.upper_layer()?;
    let has = |name: &OsStr| layer.stored_xattr(place, name).map(|value| value.is_some());
    Ok(tree.layers.reading.namespace == Namespace::Trusted
        && has(&Namespace::User.xattr(Marker::Redirect))?
        && !has(&Namespace::Trusted.xattr(Marker::Redirect))?
        && !layer.marks(place)?.opaque)
}

/// Taking a renamed directory for an empty one would lose its content. `dir` is the upper's.
pub(super) fn refuse_misread_markers(
    tree: &Tree,
    dir: &Handle,
    whiteouts: &[OsString],
    path: &Path,
) -> Result<()> {
    if has_foreign_whiteout(tree, dir, whiteouts) {
        return Err(written_with_privilege());
    }
    ensure!(!ignores_redirect(tree, dir.place()).doing("read", path)?, PermissionDenied,
        "{path:?} was renamed by a mount without privilege";
        "if you trust its user, add -o userxattr");
    Ok(())
}

pub(super) fn dangling(path: &Path) -> Error {
    failure!(InvalidInput, "{path:?} was renamed from a directory that no lower layer has";
        "name all the lowers, or give it up with `tricklefs check --repair --force`")
}

/// Also refuses a directory whose origin is gone.
pub(super) fn refuse_unfollowed_redirect(tree: &Tree, dir: &Node, path: &Path) -> Result<()> {
    if !dir.is_upper() {
        return Ok(());
    }
    let read = || {
        let (layer, handle) = (tree.upper_layer()?, tree.upper_dir(dir)?);
        let marks = layer.marks(handle.place())?;
        let is_renamed =
            marks.redirect.is_some() && !marks.opaque && !layer.has_opaque_file(&*handle)?;
        let may_be_foreign = tree.layers.reading.namespace != Namespace::Trusted;
        let whiteouts = if may_be_foreign { layer.list(&*handle)?.whiteouts } else { Vec::new() };
        Ok((handle, whiteouts, is_renamed))
    };
    let Some((handle, whiteouts, is_renamed)) = read().found().doing("read", path)? else {
        return Ok(());
    };
    refuse_misread_markers(tree, &handle, &whiteouts, path)?;
    if is_renamed && dir.stack().is_none() { Err(dangling(path)) } else { Ok(()) }
}

pub(super) fn lost_markers(path: &Path) -> Error {
    failure!(InvalidInput, "{path:?} was renamed or replaced, and the xattr that said so is lost";
        "use the original upper, or copy it with its xattrs, as `cp -a` does")
}
