//! The directories of one run: where they come from, and what is left of them afterwards.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use daemon::{Setup, TiedDaemon};
use fuse_overlay::{Change, Options};
use host::accounts::Table;
use host::namespace::Ids;
use host::process::Owner;
use host::scratch::{self, Scratch};
use host::{Context, OrLog, Result};

use super::base::Base;
use super::binds::Bind;
use super::filter::Lacking;
use super::kept::Kept;
use super::mounts::Mounts;
use super::owners::Fate;
use super::plan::MADE;
use super::program::Program;
use super::resolver;
use super::root::MOUNT_POINTS;
use crate::{images, keep};

const MOUNTPOINT: &str = "root";
/// Has the mountpoint, the upper and the workdir of the overlay for /tmp and the caches.
const CACHES: &str = "caches";

pub struct Layers {
    pub base: Base,
    scratch: Scratch,
    /// What init has made in the overlay, for a mount or a home.
    mountpoints: Vec<PathBuf>,
    records_owners: bool,
}

impl Layers {
    pub fn prepare(mut base: Base, ids: Ids) -> Result<Self> {
        if ids != Ids::All {
            base.options.require("unmapped_to_root");
        }
        let scratch = Scratch::new(&scratch::default_parent(), "tricklefs-run")?;
        host::fs::disinherit(scratch.path());
        let mut layers = Self { base, scratch, mountpoints: Vec::new(), records_owners: false };
        fs::create_dir(layers.mountpoint())?;
        if layers.base.kept.is_none() {
            [layers.upper(), layers.work()].iter().try_for_each(fs::create_dir)?;
        }
        if layers.base.kept.as_ref().is_none_or(Kept::has_new_upper)
            && let Some(root) = layers.base.root
        {
            // The overlay's root takes its mode from the upper, which would otherwise follow the umask.
            fs::set_permissions(layers.upper(), Permissions::from_mode(root.perm))?;
        }
        layers.records_owners =
            layers.base.has_foreign_owners && images::can_record_owners(&layers.upper());
        if layers.records_owners {
            layers.base.options.require(images::RECORD_OWNERS);
        }
        Ok(layers)
    }

    fn home(&self) -> &Path {
        self.base.kept.as_ref().map_or(self.scratch.path(), |kept| kept.keep.path())
    }

    fn upper(&self) -> PathBuf {
        self.home().join(keep::UPPER)
    }

    fn work(&self) -> PathBuf {
        self.home().join(keep::WORK)
    }

    pub fn mountpoint(&self) -> PathBuf {
        self.temporary(MOUNTPOINT)
    }

    pub fn temporary(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Adds the upper and the workdir, and the keep directory's options.
    pub fn add_to(&self, mut options: Options) -> Result<Options> {
        self.base.options.configure(&mut options)?;
        let own = [self.home(), self.scratch.path()];
        Ok(own.into_iter().fold(options, Options::hide).upper(self.upper()).work(self.work()))
    }

    /// The image's user, where that is not root and the namespace has only root's ids for it.
    pub fn user_that_root_stands_for(&self, program: &Program) -> Option<Owner> {
        let has_user = program.image.as_ref().is_some_and(|image| !image.user.is_empty());
        if !has_user || program.caller.is_some() || Lacking::here() == Lacking::default() {
            return None;
        }
        let all = self.with_lowers(Options::new().lower(self.upper()));
        // Init reports a user that the image lacks.
        let account =
            program.account(|path| Table(images::read(all.lower_dirs(), path))).ok()??;
        Some(Owner { uid: account.uid, gid: account.gid }).filter(|owner| owner.uid != 0)
    }

    pub fn fate_of_owners(&self) -> Fate {
        match (&self.base.kept, self.base.has_foreign_owners) {
            (None, _) => Fate::Discarded,
            _ if self.records_owners => Fate::Recorded,
            (_, true) => Fate::Lost(
                "the keep directory's filesystem has no user xattrs to record it in; keep the changes on another",
            ),
            (_, false) => Fate::Lost(
                "you have no subordinate ids; only a run on an image or an archive records owners",
            ),
        }
    }

    /// Adds the lowers, among them those that only a mount needs. New files are recorded as the `stand_in`'s.
    pub fn for_mount(&self, mut options: Options, stand_in: Option<Owner>) -> Result<Options> {
        let (mut dirs, image) = (self.base.options.lowers.clone(), self.base.image.as_ref());
        if image.is_some() {
            let resolver = resolver::make_layer(&self.temporary("resolver"), self.base.etc);
            dirs.extend(resolver.context("cannot set up name resolution")?);
        }
        if self.base.has_foreign_owners {
            images::fit_owners(&mut options)?;
        }
        let both = Lacking { users: true, groups: true };
        if let Some(Owner { uid, gid }) =
            stand_in.filter(|_| self.records_owners && Lacking::here() == both)
        {
            options.parse(format!("uidmapping={uid}:0:1,gidmapping={gid}:0:1"))?;
        }
        options = images::stack(options, &dirs, image);
        // A layer of their own keeps the mount points out of the changes.
        if !self.base.has_mount_points {
            let bottom = self.temporary("mount-points");
            MOUNT_POINTS.iter().try_for_each(|name| fs::create_dir_all(bottom.join(name)))?;
            options = options.lower(bottom);
        }
        // With nodev, a device node in a layer leads to no disk.
        options.parse("allow_other,nodev")?;
        // The machine's files change under every run. Only an OPEN can give each open a whole version.
        if dirs.iter().any(|lower| lower == Path::new("/")) {
            options.parse("no_open=off")?;
        }
        if self.base.kept.is_none() {
            options.parse("volatile")?;
        }
        Ok(options)
    }

    /// Under `--overlay`, mounts a second overlay on the first. The call forks.
    pub fn mount_caches(&self) -> Result<Option<TiedDaemon>> {
        if self.base.writable.is_empty() {
            return Ok(None);
        }
        let parts =
            [MOUNTPOINT, keep::UPPER, keep::WORK].map(|name| self.temporary(CACHES).join(name));
        parts.iter().try_for_each(fs::create_dir_all)?;
        let [mountpoint, upper, work] = parts;
        let mut options = Options::new().lower(self.mountpoint()).upper(upper).work(work);
        options.parse("allow_other,nodev,no_open=off,volatile")?;
        let daemon = TiedDaemon::spawn(Setup { options, ..Setup::default() }, &mountpoint);
        daemon.map(Some).context("cannot overlay /tmp and the caches")
    }

    pub fn mounts(&self, binds: &[Bind]) -> Mounts {
        let own = [self.home(), self.scratch.path()].into_iter().flat_map(Path::canonicalize);
        Mounts {
            binds: binds.into(),
            writable: self.base.writable.iter().map(Into::into).collect(),
            discarded: self.temporary(CACHES).join(MOUNTPOINT).into(),
            hidden: own.map(Into::into).collect::<HashSet<_>>().into_iter().collect(),
        }
    }

    /// Call it once init has entered the root, or failed to.
    pub fn note_mountpoints(&mut self) -> Result<()> {
        // An init that fails early has made no list.
        self.mountpoints = keep::paths_in(&fs::read(self.temporary(MADE)).unwrap_or_default());
        self.base.kept.iter().try_for_each(|kept| kept.keep.add_mountpoints(&self.mountpoints))
    }

    pub fn with_lowers(&self, options: Options) -> Options {
        images::stack(options, &self.base.options.lowers, self.base.image.as_ref())
    }

    /// Call it once the overlay is unmounted.
    pub fn remove_mountpoints(&self, options: &Options) -> Result<()> {
        self.base.kept.iter().try_for_each(|kept| kept.keep.remove_mountpoints(options))
    }

    /// Many runs change nothing, and opening the layers again takes a share of a short one's time.
    fn is_upper_empty(&self) -> bool {
        fs::read_dir(self.upper()).is_ok_and(|mut entries| entries.next().is_none())
    }

    fn may_have_steps(&self, options: &Options) -> bool {
        self.base.kept.is_some()
            && (!self.is_upper_empty() || fuse_overlay::has_checkpoints(options))
    }

    /// Gives a keep directory's state a checkpoint, unless it has one. The call forks.
    pub fn begin_step(&self, options: &Options) -> Result<()> {
        if !self.may_have_steps(options) {
            return Ok(());
        }
        // Opening the layers starts threads, after which this process could not fork.
        let child = host::child::fork(|| {
            host::process::raise_descriptor_limit();
            let record = || {
                self.remove_mountpoints(options)?;
                fuse_overlay::Layers::new(options)?.checkpoints().record_step(None)
            };
            record().or_log("take a checkpoint before the command");
            0
        })?;
        Ok(host::child::wait(child).map(drop)?)
    }

    /// What this run has changed, as for [`Self::changes`]. In a keep directory that becomes a step.
    pub fn end_step(&self, options: &Options, command: &str) -> Result<Vec<Change>> {
        if !self.may_have_steps(options) {
            return self.changes(options);
        }
        let step = fuse_overlay::Layers::new(options)?.checkpoints().record_step(Some(command));
        step.or_log("take a checkpoint, so all changes are counted")
            .map_or_else(|| self.changes(options), Ok)
    }

    /// Without the directories that only lie above a change. Call it once the overlay is unmounted.
    pub fn changes(&self, options: &Options) -> Result<Vec<Change>> {
        if self.is_upper_empty() {
            return Ok(Vec::new());
        }
        // An upper that is discarded still has its mountpoints.
        let layers = fuse_overlay::Layers::new(options)?;
        layers.with_placeholders(self.mountpoints.clone()).direct_changes()
    }
}
