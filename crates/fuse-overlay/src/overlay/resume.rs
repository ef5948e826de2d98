//! Opening an overlay so that another process can take it over, and taking one over.
//!
//! A successor opens nothing by its path, since an engine may have detached the layers, and creates
//! nothing, since the disk may be full.

use std::path::Path;
use std::sync::Arc;

use host::{Error, Result};
use layer::Covered;
use layer::format::names::Namespace;

use super::Overlay;
use super::open::{Start, Workdir};
use super::roots::{Root, Roots};
use crate::durability::OldRecords;
use crate::options::Options;
use crate::saved::{Fact, Inherited, Kind, Reader, Saved, Words};
use crate::sys::{self, Errno, Handle};
use crate::upper::{Abilities, OwnSession, Session};

/// What a first server finds out or opens for itself, and a successor inherits.
pub(super) struct Carried {
    pub abilities: Option<Abilities>,
    pub covered: Option<Covered>,
    pub upper_lock: Option<Handle>,
    /// The identities of the directories that no lower layer shows.
    pub hidden: Vec<(u64, u64)>,
}

fn failed(errno: Errno) -> Error {
    Error::io("cannot take over the layers", errno)
}

pub(super) fn save_roots(saved: &Saved, roots: &Roots) {
    for (position, root) in roots.lowers.iter().enumerate() {
        saved.put(Kind::Lower, position as u64, &Words::new().descriptor(&root.handle));
    }
    for (fact, root) in [(Fact::Upper, &roots.upper), (Fact::Work, &roots.work)] {
        root.iter().for_each(|root| saved.set_fact(fact, Words::new().descriptor(&root.handle)));
    }
}

fn inherit_roots(options: &Options, saved: &Saved, inherited: &mut Inherited) -> Result<Roots> {
    let descriptors = Roots::descriptor_budget(options)?;
    let mut root = |role, path: &Path, record: Option<Reader>| {
        let handle = record.ok_or(Errno::BADF).and_then(|mut it| inherited.handle(it.word()));
        handle.and_then(|handle| Root::new(role, path, handle)).map_err(failed)
    };
    let lowers = options.lowers.iter().chain(&options.data_lowers).zip(0..);
    let lowers = lowers.map(|(path, at)| root("lower", path, saved.get(Kind::Lower, at)));
    let mut lowers = lowers.collect::<Result<Vec<_>>>()?;
    let upper = options.upper.as_ref().map(|path| root("upper", path, saved.fact(Fact::Upper)));
    let work = options.work.as_ref().map(|path| root("work", path, saved.fact(Fact::Work)));
    let (upper, work) = (upper.transpose()?, work.transpose()?);
    // A drain has let go of the lower layers. It reads only the upper, so any directory will do.
    for closed in lowers.iter_mut().filter(|lower| !lower.stat.is_dir()) {
        let other =
            work.as_ref().ok_or(Errno::BADF).and_then(|it| it.handle.open_dir(".".as_ref()));
        *closed = other.and_then(|it| Root::new("lower", &closed.path, it)).map_err(failed)?;
    }
    Ok(Roots { lowers, upper, work, descriptors })
}

impl Overlay {
    /// Has every change saved from now on.
    pub(super) fn save_in(&self, saved: &Arc<Saved>) {
        if let Ok(upper) = self.tree.writable() {
            let words = Words::new().word(upper.abilities.to_bits());
            saved.set_fact(Fact::Abilities, words.word(upper.session.since as u64));
            let saved = saved.clone();
            upper.session.when_begun(move |session| {
                let words = Words::new().descriptor(&session.dir).descriptor(&*session.state_dir);
                saved
                    .set_fact(Fact::Session, words.word(session.since as u64).text(session.name()));
            });
        }
        if let Some(lock) = &*self.upper_lock.lock() {
            saved.set_fact(Fact::UpperLock, Words::new().descriptor(lock));
        }
        if let Some(Covered { parent, name, dir }) = self.tree.layers.reading.exclusions.covered() {
            let words = Words::new().descriptor(&**dir).word(parent.0).word(parent.1);
            saved.set_fact(Fact::Covered, words.text(name));
        }
        let hidden = self.tree.layers.reading.exclusions.hidden();
        let count = Words::new().word(hidden.len() as u64);
        saved.set_fact(
            Fact::Hidden,
            hidden.iter().fold(count, |words, it| words.word(it.0).word(it.1)),
        );
        self.tree.numbering.save_in(saved);
        self.tree.table.save_in(saved);
        self.tree.caches.sightings.save_in(saved);
        self.durability.save_errors_in(saved);
    }

    /// Takes over from a server that has died. `device` is the `st_dev` of the mount. The records
    /// are for [`Durability::catch_up`](crate::durability::Durability::catch_up).
    pub fn resume(
        options: &Options,
        saved: &Arc<Saved>,
        inherited: &mut Inherited,
        device: Option<u64>,
    ) -> Result<(Arc<Self>, OldRecords)> {
        let roots = inherit_roots(options, saved, inherited)?;
        save_roots(saved, &roots);
        let (workdir, carried) = inherit(saved, inherited, roots.work.as_ref()).map_err(failed)?;
        let overlay = Self::assemble(options, Start::Resume(carried), roots, workdir.as_ref())?;
        device.inspect(|&device| overlay.mounted_as(device));
        overlay.save_in(saved);
        overlay.baseline.allow();
        let records = overlay.durability.resume().map_err(failed)?;
        if workdir.is_some() {
            let journal = overlay.pending_journal().map_err(failed)?;
            journal.iter().try_for_each(|it| overlay.mend_after_apply(it)).map_err(failed)?;
        }
        overlay.tree.resume(inherited).map_err(failed)?;
        Ok((overlay, records))
    }
}

fn inherit(
    saved: &Saved,
    inherited: &mut Inherited,
    work: Option<&Root>,
) -> sys::Result<(Option<Workdir>, Carried)> {
    let mut it = saved.fact(Fact::Hidden).ok_or(Errno::PROTO)?;
    let hidden = (0..it.word()).map(|_| (it.word(), it.word())).collect();
    let mut carried = Carried { abilities: None, covered: None, upper_lock: None, hidden };
    if let Some(mut it) = saved.fact(Fact::UpperLock) {
        carried.upper_lock = Some(inherited.handle(it.word())?);
    }
    if let Some(mut it) = saved.fact(Fact::Covered) {
        let (dir, parent) = (Arc::new(inherited.handle(it.word())?), (it.word(), it.word()));
        carried.covered = Some(Covered { dir, parent, name: it.text() });
    }
    let Some((mut it, work)) = saved.fact(Fact::Abilities).zip(work) else {
        return Ok((None, carried));
    };
    let (abilities, since) = (Abilities::from_bits(it.word()), it.word() as i64);
    carried.abilities = Some(abilities);
    let session = match saved.fact(Fact::Session) {
        Some(mut it) => {
            let (dir, state_dir) = (inherited.handle(it.word())?, inherited.handle(it.word())?);
            Session::resume(Arc::new(state_dir), dir, it.word() as i64, it.text())?.into()
        }
        None => {
            let session = OwnSession::postponed(work.handle.open_dir(".".as_ref())?, Some(since));
            if abilities.markers == Some(Namespace::Trusted) {
                session.flag_trusted_markers()?;
            }
            session
        }
    };
    Ok((Some(Workdir { session: Arc::new(session), predecessors: Default::default() }), carried))
}
