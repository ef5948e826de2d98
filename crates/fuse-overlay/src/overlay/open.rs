//! Opening and checking the layers. It takes the same time however large they are.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dashmap::DashMap;
use writeback::Writeback;

use super::Overlay;
use super::backlog::Inheritance;
use crate::error::{Error, Result};
use crate::fds;
use crate::format::Override;
use crate::format::names::Namespace;
use crate::ids::Ids;
use crate::ino::{Numbering, ROOT};
use crate::layer::{Fence, Layer, Reading, Role, StandIn};
use crate::listing::Cookies;
use crate::lower::{Caches, Lower, Lowers};
use crate::node::{State, Table, UpperFile};
use crate::options::{Feature, Options, RedirectDir};
use crate::sys::process::{self, Owner};
use crate::sys::{Access, Errno, FileType, Handle, ResultExt, Stat, XattrFlags, Xattrs};
use crate::upper::{Abilities, Index, Ordering, Predecessors, STATE_DIR, Session, Upper};

const MOST_LAYERS: usize = 2000;
const FEWEST_DESCRIPTORS: u64 = 12;

/// A directory that the user named.
struct Root {
    role: &'static str,
    path: PathBuf,
    handle: Handle,
    stat: Stat,
}

impl Root {
    fn open(role: &'static str, path: &Path) -> Result<Self> {
        let opened = Handle::open_root(path).and_then(|handle| Ok((handle.stat()?, handle)));
        let (stat, handle) = opened.map_err(|errno| {
            let remedy = match errno {
                Errno::NOENT => "create it, or correct the path",
                Errno::NOTDIR => "name a directory; unpack or mount an image first",
                Errno::ACCESS => "give this user access to it",
                _ => "check the path",
            };
            Error::io(format!("cannot open the {role} directory {path:?}"), errno).remedy(remedy)
        })?;
        Ok(Self { role, path: path.into(), handle, stat })
    }

    /// Itself and the directories above it, as far up as we may look.
    fn lineage(&self) -> Vec<(u64, u64)> {
        let mut lineage = vec![self.stat.identity()];
        let up = |dir: &Handle| dir.entry(OsStr::new("..")).open(Access::Path).ok();
        for dir in std::iter::successors(up(&self.handle), up) {
            match dir.place().stat_cached().map(|stat| stat.identity()) {
                Ok(identity) if lineage.last() != Some(&identity) => lineage.push(identity),
                _ => break,
            }
        }
        lineage
    }

    fn must_be_outside(&self, others: &[&Self]) -> Result<()> {
        let lineage = if others.is_empty() { Vec::new() } else { self.lineage() };
        match others.iter().find(|other| lineage.contains(&other.stat.identity())) {
            Some(outer) => Err(Error::new(format!(
                "the {} directory {:?} is, or lies inside, the {} directory {:?}",
                self.role, self.path, outer.role, outer.path
            ))
            .remedy("use separate directories, side by side")),
            None => Ok(()),
        }
    }

    fn into_layer(self, role: Role, reading: &Arc<Reading>) -> Result<Layer> {
        let problem = format!("cannot read the {} directory {:?}", self.role, self.path);
        Layer::new(self.path, self.handle, role, reading.clone())
            .map_err(|errno| Error::io(problem, errno).remedy("check its permissions and its disk"))
    }
}

struct Roots {
    lowers: Vec<Root>,
    upper: Option<Root>,
    work: Option<Root>,
    descriptors: usize,
}

impl Roots {
    fn open(options: &Options) -> Result<Self> {
        let count = options.lowers.len() + options.data_lowers.len();
        if options.lowers.is_empty() {
            return Err(Error::new("no lower directory was given").remedy("add lowerdir=DIR"));
        }
        if count > MOST_LAYERS {
            return Err(Error::new(format!("{count} lower layers are more than {MOST_LAYERS}"))
                .remedy("merge some of them"));
        }
        let (limit, needed) = (process::descriptor_limit(), count as u64 + fds::RESERVE);
        let descriptors = limit.saturating_sub(needed).min(fds::MOST);
        if descriptors < FEWEST_DESCRIPTORS {
            let problem = format!("a limit of {limit} open files is too low for {count} layers");
            return Err(Error::new(problem).remedy(format!("run `ulimit -n {}`", needed + 200)));
        }
        let lowers = options.lowers.iter().chain(&options.data_lowers);
        let roots = Self {
            lowers: lowers.map(|path| Root::open("lower", path)).collect::<Result<_>>()?,
            upper: options.upper.as_deref().map(|path| Root::open("upper", path)).transpose()?,
            work: options.work.as_deref().map(|path| Root::open("work", path)).transpose()?,
            descriptors: descriptors as usize,
        };
        process::grow_descriptor_table(&roots.lowers[0].handle, needed + descriptors);
        if !options.read_only {
            roots.check_writable()?;
        }
        Ok(roots)
    }

    fn check_writable(&self) -> Result<()> {
        let Some(upper) = &self.upper else { return Ok(()) };
        let work = self.work.as_ref().ok_or_else(|| {
            Error::new("an upper directory needs a work directory")
                .remedy("add workdir=DIR, on the same filesystem")
        })?;
        upper.must_be_outside(&[work])?;
        work.must_be_outside(&[upper])?;
        // A rename between two mounts fails even if they are of one filesystem. The kernel checks
        // that first, so this finds it out without changing anything.
        let dot = OsStr::new(".");
        let moved = work.handle.rename(dot, &upper.handle, dot, crate::sys::RenameFlags::empty());
        if upper.stat.dev != work.stat.dev || moved == Err(Errno::XDEV) {
            return Err(Error::new(format!(
                "the upper directory {:?} and the work directory {:?} are on different filesystems or mounts",
                upper.path, work.path
            ))
            .remedy("put them side by side in one directory"));
        }
        self.lowers.iter().try_for_each(|lower| lower.must_be_outside(&[upper, work]))
    }
}

/// What a writable overlay has made and found in its workdir.
struct Workdir {
    session: Arc<Session>,
    predecessors: Predecessors,
}

impl Workdir {
    fn enter(work: &Root) -> Result<Self> {
        let enter = || {
            let state_dir = Arc::new(work.handle.ensure_dir(OsStr::new(STATE_DIR))?);
            let predecessors = Predecessors::find(&state_dir)?;
            Ok(Self { session: Session::begin(&state_dir, predecessors.since)?, predecessors })
        };
        enter().map_err(|errno| cannot_write(&work.path, errno))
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
pub(super) fn withdraw(session: &Session, options: &Options) {
    session.remove().or_log("tidy the workdir");
    let Some(work) = options.work.as_deref().and_then(|path| Handle::locate(path).ok()) else {
        return;
    };
    let in_use = [Errno::NOTEMPTY, Errno::EXIST, Errno::NOENT];
    work.rmdir(OsStr::new(STATE_DIR)).unless(&in_use).or_log("tidy the workdir");
}

/// Who is shown for an owner that the user namespace cannot map, in lower and in upper layers.
fn stand_ins(options: &Options, unmapped: Owner) -> [Option<StandIn>; 2] {
    let ours = Owner::current();
    let pick = |map, overflow, own, forced: bool| {
        let replace = forced || !process::maps_id(map, overflow);
        if replace { own } else { overflow }
    };
    let stand_in = |forced| {
        let shown = Owner {
            uid: pick("uid_map", unmapped.uid, ours.uid, forced),
            gid: pick("gid_map", unmapped.gid, ours.gid, forced),
        };
        (shown != unmapped).then_some(StandIn { unmapped, shown })
    };
    let usual = stand_in(false);
    [if options.unmapped_to_root { stand_in(true) } else { usual }, usual]
}

/// Makes the upper keep owners in an xattr if the options ask for that. It then does so for ever.
fn choose_override(layer: &mut Layer, options: &Options) -> Result<()> {
    let Some(mode) = options.xattr_permissions.filter(|_| layer.owner_override.is_none()) else {
        return Ok(());
    };
    let set = layer.root.stat().and_then(|root| {
        layer.root.set_xattr(mode.xattr(), &Override::of(&root).encode(), XattrFlags::empty())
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
            return Err(Error::new("index=on needs xattrs, which the upper filesystem lacks")
                .remedy("mount with index=off, or move the upper"));
        }
    };
    Ok(dir.map_err(|errno| cannot_write(&work.path, errno))?.map(|dir| Index { dir }))
}

impl Overlay {
    /// `mountpoint` lets a layer that contains it show what the mount is going to cover.
    pub fn open(options: &Options, mountpoint: Option<&Path>) -> Result<Arc<Self>> {
        let roots = Roots::open(options)?;
        let work = roots.work.as_ref().filter(|_| roots.upper.is_some() && !options.read_only);
        let Some(workdir) = work.map(Workdir::enter).transpose()? else {
            return Self::assemble(options, mountpoint, roots, None);
        };
        let opened =
            Self::assemble(options, mountpoint, roots, Some(&workdir)).and_then(|overlay| {
                overlay.recover(&workdir.predecessors.dead).map_err(|errno| {
                    Error::io("cannot recover the upper directory after a crash", errno)
                        .remedy("make room on its disk, or run `tricklefs check --repair`")
                })?;
                Ok(overlay)
            });
        opened.inspect_err(|_| withdraw(&workdir.session, options))
    }

    fn assemble(
        options: &Options,
        mountpoint: Option<&Path>,
        roots: Roots,
        workdir: Option<&Workdir>,
    ) -> Result<Arc<Self>> {
        let Roots { lowers, upper, work, descriptors } = roots;
        let abilities = workdir.zip(work.as_ref()).map(|(workdir, work)| {
            Abilities::probe(&workdir.session, options)
                .map_err(|errno| cannot_write(&work.path, errno))
        });
        let abilities = abilities.transpose()?;
        let index =
            open_index(work.as_ref().filter(|_| options.index && upper.is_some()), abilities)?;
        let trusted = || !options.userxattr && process::is_real_admin();
        let hidden = upper.iter().chain(&work).map(|root| root.stat.identity()).collect();
        let reading = Arc::new(Reading {
            namespace: abilities.and_then(|can| can.markers).unwrap_or_else(|| match trusted() {
                true => Namespace::Trusted,
                false => Namespace::User,
            }),
            follow_redirects: options.redirect_dir != RedirectDir::NoFollow,
            xattrs: Xattrs::new(options.allows(Feature::XattrAt)),
            fence: Fence::new(mountpoint, hidden),
        });

        let upper_stat = upper.as_ref().map(|root| root.stat);
        let lower_stats: Vec<_> = lowers.iter().map(|root| root.stat).collect();
        let numbering = Numbering::new(upper_stat.as_ref(), &lower_stats, options.ino32);
        let overflow = Owner::overflow();
        let [lower_stand_in, upper_stand_in] = stand_ins(options, overflow);
        let mut layers = Vec::new();
        for root in lowers {
            let mut layer = root.into_layer(Role::Lower, &reading)?;
            layer.stand_in = lower_stand_in;
            layers.push(layer);
        }
        let role = if workdir.is_some() { Role::Upper } else { Role::FrozenUpper };
        let mut upper_layer = upper.map(|root| root.into_layer(role, &reading)).transpose()?;
        let (mut serving, mut warnings) = (None, Vec::new());
        if let Some(layer) = &mut upper_layer {
            layer.stand_in = upper_stand_in;
            if workdir.is_some() {
                choose_override(layer, options)?;
                serving = claim_upper(layer, &mut warnings);
            }
        }
        let upper_layer = upper_layer.map(Arc::new);
        let ordering = match () {
            () if options.volatile => Some(Ordering::Moot),
            () => (!options.allows(Feature::OrderedJournal)).then_some(Ordering::Fsync),
        };
        #[cfg(test)]
        let (ordering, descriptors) = (
            ordering.or(options.rigging.ordering),
            options.rigging.descriptors.unwrap_or(descriptors),
        );
        let upper =
            upper_layer.clone().zip(workdir.zip(abilities)).map(|(layer, (workdir, can))| {
                Upper::new(layer, workdir.session.clone(), can, ordering)
            });

        let writeback = Writeback::new(writeback::Config {
            budget: options.budget.clone(),
            share_device: upper_stat.map(|root| root.dev),
            no_cachestat: !options.allows(Feature::Cachestat),
        });
        let caches = Arc::new(Caches::new(descriptors, Cookies::default()));
        let lowers = Lowers::new(layers, options.data_lowers.len(), &caches);
        let table = Table::new(caches.clone(), writeback.clone());
        let root = State {
            number: ROOT,
            lower: Some(Lower::Dir(lowers.root())),
            upper: upper_stat
                .map(|root| UpperFile { id: numbering.number(&root), ..Default::default() }),
            ..State::default()
        };
        Ok(Arc::new_cyclic(|this| Self {
            options: options.clone(),
            root: table.insert(ROOT, FileType::Directory, root),
            table,
            lowers,
            caches,
            numbering,
            ids: Ids::new(&options.uids, &options.gids, overflow),
            index,
            unstored_numbers: DashMap::with_shard_amount(2),
            copy_ups: 0.into(),
            unthrottled_bytes: 0.into(),
            on_renumbering: Default::default(),
            upper_layer,
            upper,
            reading,
            writeback,
            inheritance: workdir
                .map(|work| Inheritance::from(&work.predecessors))
                .unwrap_or_default(),
            serving: serving.into(),
            warnings,
            pause: Default::default(),
            this: this.clone(),
        }))
    }
}

/// Refusing a second daemon would break restarts after a lazy unmount, so this only warns.
fn claim_upper(layer: &Layer, warnings: &mut Vec<String>) -> Option<Handle> {
    let lock = layer.root.place().open(Access::Read).ok()?;
    if lock.share_lock() == Ok(false) {
        warnings.push(format!(
            "another mount is using the upper directory {:?}; neither sees all changes of the other",
            layer.path
        ));
    }
    Some(lock)
}
