//! Putting the overlay together again from the descriptors of the last server.
//!
//! Nothing is opened by its path, since an engine may have detached the layers. Nothing is created,
//! since the disk may be full.

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::Arc;

use archive::Archive;
use host::{Context, Error, Result};
use layer::Covered;
use layer::format::names::Namespace;

use super::{nameless, names};
use crate::options::Options;
use crate::overlay::{Known, Overlay, Root, Roots, Start, Workdir};
use crate::saved::schema::{self, Fd, UpperLock};
use crate::saved::{SINGLE, Saved, SavedDescriptors};
use crate::sys::{self, Errno};
use crate::upper::{OwnSession, Session};

/// `device` is the `st_dev` of the mount. An error drops no node, which would erase its record.
pub fn restore(
    options: &Options,
    saved: &Saved,
    descriptors: &mut SavedDescriptors,
    device: Option<u64>,
) -> Result<Arc<Overlay>> {
    let failed = |errno| Error::io("cannot restore the layers", errno);
    let roots = restore_roots(options, saved, descriptors).context("cannot restore the layers")?;
    roots.save(saved);
    let (workdir, known) =
        restore_known(saved, descriptors, roots.work.as_ref()).map_err(failed)?;
    let overlay = Overlay::assemble(options, Start::Restart(known), roots, workdir.as_ref(), saved);
    let overlay = ManuallyDrop::new(overlay?);
    device.inspect(|&device| overlay.mounted_as(device));
    let mut finish = || {
        if !overlay.tree.is_read_only() {
            overlay.pending_journal()?.iter().try_for_each(|it| overlay.mend_after_apply(it))?;
        }
        let unreplaced = names::finish_changes(&overlay.tree)?;
        overlay.durability.inherit_own_backlog(&unreplaced)?;
        nameless::restore(&overlay.tree, descriptors)?;
        overlay.tree.put_back_preserved()
    };
    finish().map_err(failed)?;
    if !overlay.tree.is_read_only() {
        overlay.recover_checkpoints()?;
        overlay.tree.writable().and_then(|upper| overlay.baseline.resume(upper)).map_err(failed)?;
    }
    Ok(ManuallyDrop::into_inner(overlay))
}

fn restore_roots(
    options: &Options,
    saved: &Saved,
    descriptors: &mut SavedDescriptors,
) -> Result<Roots> {
    let fds: schema::Roots = saved.get(SINGLE).ok_or(Errno::PROTO)?;
    let mut root =
        |role, (path, fd): (&PathBuf, Fd)| Root::new(role, path, descriptors.handle(fd)?, options);
    let lowers = options.lowers.iter().chain(&options.data_lowers).zip(fds.lowers);
    let opened = lowers.map(|it| root("lower", it)).collect::<sys::Result<Vec<_>>>()?;
    let upper = options.upper.as_ref().zip(fds.upper).map(|it| root("upper", it)).transpose()?;
    let work = options.work.as_ref().zip(fds.work).map(|it| root("work", it)).transpose()?;
    let (mut lowers, blocks) = (Vec::new(), Arc::default());
    for (lower, place) in opened.into_iter().zip(0_u32..) {
        lowers.push(match saved.get(place.into()) {
            Some(schema::Archive { index, known }) => {
                let index = index.map(|fd| descriptors.handle(fd)).transpose()?;
                let archive = Archive::restore(&lower.handle, (index, known), &blocks, place)?;
                lower.serving(archive)?
            }
            None if lower.stat.is_dir() => lower,
            // A drain has let go of the lower layers. It reads only the upper, so any directory will do.
            None => {
                let other = work.as_ref().ok_or(Errno::BADF)?.handle.open_dir(".".as_ref())?;
                Root::new("lower", &lower.path, other, options)?
            }
        });
    }
    let descriptors = Roots::descriptor_budget(options, &lowers)?;
    Ok(Roots { lowers, upper, work, descriptors })
}

fn restore_known(
    saved: &Saved,
    descriptors: &mut SavedDescriptors,
    work: Option<&Root>,
) -> sys::Result<(Option<Workdir>, Known)> {
    let schema::Layers { hidden, covered, abilities } = saved.get(SINGLE).ok_or(Errno::PROTO)?;
    let upper_lock = saved.get(SINGLE).map(|UpperLock(fd)| descriptors.handle(fd)).transpose()?;
    let covered = match covered {
        Some((dir, parent, name)) => Some(Covered { dir: descriptors.handle(dir)?, parent, name }),
        None => None,
    };
    let known = Known { abilities: abilities.map(|it| it.0), covered, upper_lock, hidden };
    let Some(((abilities, since), work)) = abilities.zip(work) else { return Ok((None, known)) };
    let session = match saved.get(SINGLE) {
        Some(schema::Session { dir, state_dir, since, name }) => {
            let (dir, state_dir) = (descriptors.handle(dir)?, descriptors.handle(state_dir)?);
            Session::restore(state_dir, dir, since, name)?.into()
        }
        None => {
            let session = OwnSession::postponed(work.handle.open_dir(".".as_ref())?, Some(since));
            if abilities.markers == Some(Namespace::Trusted) {
                session.flag_trusted_markers()?;
            }
            session
        }
    };
    Ok((Some(Workdir { session: Arc::new(session), predecessors: Default::default() }), known))
}
