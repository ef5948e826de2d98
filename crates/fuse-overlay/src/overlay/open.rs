//! Opening and checking the layers. It takes the same time however large they are, a tar aside.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use host::ids::IdKind;
use host::{Error, Result, bail};
use layer::format::Override;
use layer::format::names::Namespace;
use layer::{
    Covered, DirLayer, Exclusions, MappedIds, OverrideTrust, Reading, Role, StandIn,
    has_temporary_modes,
};
use writeback::Writeback;

use super::Overlay;
use super::roots::{Root, Roots};
use crate::checkpoints::Preserver;
use crate::durability::Durability;
use crate::ids::Ids;
use crate::ino::Numbering;
use crate::lower::{Caches, Lowers};
use crate::options::{Feature, Options, RedirectDir};
use crate::quota::{Quota, SavedCount};
use crate::saved::schema::{self, Fd};
use crate::saved::{SINGLE, Saved};
use crate::sys::process::{self, Owner};
use crate::sys::{Errno, Handle, NO_ROOM, OrLog, ResultExt, XattrFlags};
use crate::tree::{LayerSet, Top, Tree};
use crate::upper::{
    Abilities, Baseline, Claim, Index, OwnSession, Predecessors, STATE_DIR, Session, Sharing, Upper,
};

/// What a writable overlay has made and found in its workdir.
pub struct Workdir {
    pub session: Arc<OwnSession>,
    pub predecessors: Predecessors,
}

pub enum Start<'a> {
    Mount { mountpoint: Option<&'a Path> },
    Restart(Known),
}

/// What the first server finds out or opens, and a restart restores.
pub struct Known {
    pub abilities: Option<Abilities>,
    pub covered: Option<Covered>,
    pub upper_lock: Option<Arc<Handle>>,
    /// The identities of the directories that no lower layer shows.
    pub hidden: Vec<(u64, u64)>,
}

impl Known {
    fn save(&self, saved: &Saved, workdir: Option<&Workdir>) {
        let covered =
            self.covered.as_ref().map(|it| (Fd::of(&*it.dir), it.parent, it.name.clone()));
        let abilities = self.abilities.zip(workdir.map(|workdir| workdir.session.since));
        saved.put(SINGLE, &schema::Layers { hidden: self.hidden.clone(), covered, abilities });
        let (Some(workdir), saved) = (workdir, saved.clone()) else { return };
        workdir.session.when_begun(move |session| {
            let [dir, state_dir] = [&session.dir, &session.state_dir].map(Fd::of);
            let (since, name) = (session.since, session.name().into());
            saved.put(SINGLE, &schema::Session { dir, state_dir, since, name });
        });
    }
}

impl Workdir {
    fn enter(work: &Root) -> Result<Self> {
        let enter = || {
            let state_dir = work.handle.ensure_dir(OsStr::new(STATE_DIR)).unless(NO_ROOM)?;
            let state_dir = state_dir.map(Arc::new);
            state_dir.iter().try_for_each(|dir| SavedCount::remove(dir))?;
            let predecessors = state_dir.as_ref().map(Predecessors::find).transpose()?;
            let predecessors = predecessors.unwrap_or_default();
            let begun = state_dir.map(|dir| Session::begin(&dir, predecessors.since));
            let session = match begun.transpose().unless(NO_ROOM)?.flatten() {
                Some(session) => session.into(),
                None => {
                    OwnSession::postponed(work.handle.open_dir(".".as_ref())?, predecessors.since)
                }
            };
            Ok(Self { session: Arc::new(session), predecessors })
        };
        enter().map_err(|errno| cannot_write(&work.path, errno))
    }

    fn abilities(&self, work: &Root, options: &Options) -> Result<Abilities> {
        let probed = self.session.existing().map(|session| Abilities::probe(session, options));
        let assume = || Abilities::assume(&work.handle, &self.session, options);
        let probed = probed.transpose().unless(NO_ROOM);
        let found = probed.and_then(|can| can.flatten().map_or_else(assume, Ok));
        found.map_err(|errno| cannot_write(&work.path, errno))
    }
}

fn cannot_write(path: &Path, errno: Errno) -> Error {
    Error::io(format!("cannot write to {path:?}"), errno).remedy(match errno {
        Errno::NOSPC | Errno::DQUOT => "free some space, or mount with ro",
        Errno::ROFS => "choose a writable filesystem, or mount with ro",
        _ => "give this user write access, or mount with ro",
    })
}

/// Leaves the workdir as it was before `session` began.
pub(super) fn withdraw(session: &OwnSession, options: &Options) {
    let count = session.existing().map_or(Ok(()), |it| SavedCount::remove(&it.state_dir));
    session.remove().and(count).or_log("tidy the workdir");
    let Some(work) = options.work.as_deref().and_then(|path| Handle::locate(path).ok()) else {
        return;
    };
    let in_use = [Errno::NOTEMPTY, Errno::EXIST, Errno::NOENT];
    work.rmdir(OsStr::new(STATE_DIR)).unless(&in_use).or_log("tidy the workdir");
}

/// Who is shown for an owner that the user namespace cannot map, in lower and in upper layers.
fn stand_ins(options: &Options, unmapped: Owner) -> [Option<StandIn>; 2] {
    let ours = Owner::current();
    let pick = |kind: IdKind, overflow, own, forced: bool| {
        let replace = forced || !kind.has(overflow);
        if replace { own } else { overflow }
    };
    let stand_in = |forced| {
        let shown = Owner {
            uid: pick(IdKind::User, unmapped.uid, ours.uid, forced),
            gid: pick(IdKind::Group, unmapped.gid, ours.gid, forced),
        };
        (shown != unmapped).then_some(StandIn { unmapped, shown })
    };
    let usual = stand_in(false);
    [if options.unmapped_to_root { stand_in(true) } else { usual }, usual]
}

/// Makes the upper keep owners in an xattr if the options ask for that. It then does so for ever.
fn choose_override(DirLayer { layer, root }: &mut DirLayer, options: &Options) -> Result<()> {
    let unmarked = Arc::get_mut(layer).filter(|layer| layer.owner_override.is_none());
    let Some((mode, layer)) = options.xattr_permissions.zip(unmarked) else {
        return Ok(());
    };
    let set = root.stat().and_then(|stat| {
        root.set_xattr(mode.xattr(), &Override::of(&stat).encode(), XattrFlags::empty())
    });
    set.map_err(|errno| {
        Error::io(format!("cannot set {:?} on {:?}", mode.xattr(), layer.path), errno)
            .remedy("xattr_permissions=1 needs root, and 2 a filesystem with user xattrs")
    })?;
    layer.owner_override = Some(mode);
    Ok(())
}

fn open_index(work: Option<&Root>, abilities: Option<Abilities>) -> Result<Option<Index>> {
    let Some(work) = work else { return Ok(None) };
    let name = OsStr::new(Index::DIR);
    let dir = match abilities {
        None => work.handle.open_dir(name).found(),
        Some(Abilities { markers: Some(_), .. }) => work.handle.ensure_dir(name).map(Some),
        Some(_) => {
            bail!(Unsupported, "index=on needs xattrs, which the upper filesystem lacks";
                "mount with index=off, or move the upper");
        }
    };
    Ok(dir.map_err(|errno| cannot_write(&work.path, errno))?.map(|dir| Index { dir }))
}

impl Overlay {
    /// `mountpoint` lets a layer that contains it show what the mount is going to cover.
    pub fn open(options: &Options, mountpoint: Option<&Path>) -> Result<Arc<Self>> {
        Self::start(options, mountpoint, &Saved::default())
    }

    /// Like [`Self::open`], and keeps in `saved` what a restart needs.
    pub fn start(options: &Options, mountpoint: Option<&Path>, saved: &Saved) -> Result<Arc<Self>> {
        let roots = Roots::open(options)?;
        roots.save(saved);
        let assemble = |roots, workdir| {
            Self::assemble(options, Start::Mount { mountpoint }, roots, workdir, saved)
        };
        let work = roots.work.as_ref().filter(|_| roots.upper.is_some() && !options.read_only);
        let count = work.zip(roots.upper.as_ref()).filter(|_| options.cap.is_set());
        let count = count.and_then(|(work, upper)| {
            SavedCount::read(&upper.handle, &work.handle.open_dir(OsStr::new(STATE_DIR)).ok()?)
        });
        let Some(workdir) = work.map(Workdir::enter).transpose()? else {
            return assemble(roots, None);
        };
        let opened = assemble(roots, Some(&workdir)).and_then(|overlay| {
            overlay.durability.recover(&workdir.predecessors.dead).map_err(|errno| {
                Error::io("cannot recover the upper directory after a crash", errno)
                    .remedy("make room on its disk, or run `tricklefs check --repair`")
            })?;
            let mend = || match overlay.pending_journal()? {
                Some(journal) if !overlay.shares_upper() => overlay.mend_after_apply(&journal),
                _ => Ok(()),
            };
            mend().map_err(|errno| {
                Error::io("cannot mend the upper directory after an interrupted apply", errno)
                    .remedy("make room on its disk, and try again")
            })?;
            overlay.recover_checkpoints()?;
            if options.cap.is_set() && !overlay.shares_upper() {
                overlay.quota.inherit(count.filter(|_| workdir.predecessors.dead.is_empty()));
            }
            Ok(overlay)
        });
        opened.inspect_err(|_| withdraw(&workdir.session, options))
    }

    pub fn assemble(
        options: &Options,
        start: Start<'_>,
        roots: Roots,
        workdir: Option<&Workdir>,
        saved: &Saved,
    ) -> Result<Arc<Self>> {
        let Roots { lowers, upper, work, descriptors } = roots;
        let known = match start {
            Start::Restart(known) => known,
            Start::Mount { mountpoint } => {
                let abilities = workdir
                    .zip(work.as_ref())
                    .map(|(workdir, work)| workdir.abilities(work, options));
                let others = options.hidden.iter().flat_map(|dir| Handle::locate(dir)?.stat());
                let own = upper.iter().chain(&work).map(|root| root.stat);
                let hidden = own.chain(others).map(|stat| stat.identity()).collect();
                let covered = mountpoint.and_then(Covered::open);
                Known { abilities: abilities.transpose()?, covered, upper_lock: None, hidden }
            }
        };
        known.save(saved, workdir);
        let Known { abilities, covered, upper_lock, hidden } = known;
        let mut claim = upper_lock.map(Claim::with);
        let index =
            open_index(work.as_ref().filter(|_| options.index && upper.is_some()), abilities)?;
        let trusted = || !options.userxattr && process::is_real_admin();
        let overflow = Owner::overflow();
        let reading = Arc::new(Reading {
            namespace: abilities.and_then(|can| can.markers).unwrap_or_else(|| match trusted() {
                true => Namespace::Trusted,
                false => Namespace::User,
            }),
            follow_redirects: options.redirect_dir != RedirectDir::NoFollow,
            lowers_change: options.expects_lower_changes(),
            trust: OverrideTrust::new(options.xattr_permissions.is_some(), overflow),
            exclusions: Exclusions::new(covered, hidden),
        });

        let upper_stat = upper.as_ref().map(|root| root.stat);
        let lower_stats: Vec<_> = lowers.iter().map(|root| root.stat).collect();
        let numbering = Numbering::new(upper_stat.as_ref(), &lower_stats, options.ino32, saved);
        let [lower_stand_in, upper_stand_in] = stand_ins(options, overflow);
        let open_upper = |root: Root| {
            let role = if workdir.is_some() { Role::Upper } else { Role::FrozenUpper };
            let layer = root.layer(&*root.handle, role, &reading)?.standing_in(upper_stand_in);
            Ok::<_, Error>(DirLayer { layer: Arc::new(layer), root: root.handle })
        };
        let (mut upper_layer, mut warnings) = (upper.map(open_upper).transpose()?, Vec::new());
        if let Some((layer, workdir)) = upper_layer.as_mut().zip(workdir) {
            claim = claim.or_else(|| claim_upper(layer, &mut warnings));
            let lock = claim.as_ref().map(|claim| &*claim.lock);
            lock.iter().for_each(|lock| saved.put(SINGLE, &schema::UpperLock(Fd::of(lock))));
            if let Some(session) = workdir.session.existing() {
                restore_modes(layer, &session.state_dir, lock)?;
            }
            choose_override(layer, options)?;
        }
        // An upper that records owners can keep any that an archive has.
        let records_owners = options.xattr_permissions.is_some()
            || upper_layer.as_ref().is_some_and(|it| it.owner_override.is_some());
        let has_archives = lowers.iter().any(|root| root.archive.is_some());
        let mapped_ids = (has_archives && !records_owners).then(|| MappedIds::current(overflow));
        let mut layers = Vec::new();
        for root in &lowers {
            let inode = root.inode();
            let mut layer = root.layer(&*inode, Role::Lower, &reading)?.standing_in(lower_stand_in);
            layer.mapped_ids = layer.archive.and(mapped_ids.clone().flatten());
            layers.push((Arc::new(layer), inode));
        }
        let top_lower = DirLayer { layer: layers[0].0.clone(), root: lowers[0].handle.clone() };
        let top_lower = lowers[0].archive.is_none().then_some(top_lower);
        let baseline = Baseline::new(lower_stats[0]);
        if options.metacopy && abilities.is_some_and(|can| can.markers.is_none()) {
            warnings.push("ignoring metacopy=on: the upper filesystem has no xattrs".into());
        }
        if workdir.is_some_and(|workdir| workdir.session.existing().is_none()) {
            warnings.push("the upper directory's disk is full; delete files to make room".into());
        }
        if options.mount.asks_for_atime() {
            warnings.push("reading never moves the atime, whatever the mount options say".into());
        }
        let top = match (upper_layer, workdir.zip(abilities)) {
            (None, _) => Top::None,
            (Some(layer), None) => Top::ReadOnly(layer),
            (Some(layer), Some((workdir, can))) => {
                Top::Writable(Upper::new(layer, workdir.session.clone(), can, claim))
            }
        };
        #[cfg(test)]
        let descriptors = options.overrides.descriptors.unwrap_or(descriptors);

        let writeback = Writeback::new(writeback::Config {
            budget: options.budget.clone(),
            share_device: upper_stat.map(|root| root.dev),
            no_cachestat: !options.allows(Feature::Cachestat),
        });
        let caches = Arc::new(Caches::new(descriptors, saved));
        let lower_roots = lowers.iter().flat_map(Root::descriptors).cloned().collect();
        let work = work.map(|root| root.handle);
        let lowers = Lowers::new(layers, options.data_lowers.len(), &caches);
        let layers = LayerSet { lowers, top, index, reading };
        let ids = Ids::new(&options.uids, &options.gids, overflow);
        let upper_root = upper_stat.map(|root| numbering.number(&root));
        let mut options = options.clone();
        if options.cap.is_set() && workdir.is_some() && std::mem::take(&mut options.writeback_cache)
        {
            warnings.push("ignoring writeback=1: a write past the cap could not be refused".into());
        }
        let options = Arc::new(options);
        let (shared, tracker) = (options.clone(), writeback.clone());
        let tree = Tree::new(shared, layers, numbering, ids, upper_root, tracker, saved);
        let predecessors = workdir.map(|work| &work.predecessors);
        let preserver = Preserver::new(tree.clone(), work.clone(), writeback.clone());
        let durability = Durability::new(tree.clone(), options.clone(), writeback, predecessors);
        let quota = Quota::new(tree.clone(), options.cap);

        Ok(Arc::new(Self {
            options,
            tree,
            durability,
            baseline,
            work,
            quota,
            preserver,
            copy_ups: 0.into(),
            warnings,
            top_lower,
            lower_roots,
        }))
    }
}

/// Comes before anything reads a mode.
fn restore_modes(layer: &DirLayer, state_dir: &Arc<Handle>, lock: Option<&Handle>) -> Result<()> {
    layer.note_modes_in(state_dir.clone());
    let is_shared = || lock.is_some_and(|lock| lock.share_lock() == Ok(false));
    let restore = |is_noted| if is_noted && !is_shared() { layer.restore_modes() } else { Ok(()) };
    has_temporary_modes(state_dir).and_then(restore).map_err(|errno| {
        Error::io("cannot put back the modes that a killed process has widened in the upper", errno)
    })
}

/// Refusing a second daemon would break restarts after a lazy unmount, so this only warns.
fn claim_upper(layer: &DirLayer, warnings: &mut Vec<String>) -> Option<Claim> {
    let claim = Claim::make(layer)?;
    if claim.sharing != Sharing::Nobody {
        warnings.push(format!(
            "another mount is using the upper directory {:?}; neither sees all changes of the other",
            layer.path
        ));
    }
    Some(claim)
}
