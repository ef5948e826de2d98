//! One upper layer with its lowers, whether a daemon has them or this command does.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use daemon::client::Daemon;
use fuse_overlay::{
    Applied, Change, Checkpoint, Layers, Options, Outdated, Outside, Restored, Selected,
    SharedLower,
};
use host::{Result, ensure};
use image_layers::{Cache, Image, Unpacked};
use review::{Choice, Listing, Review};
use sandbox::keep::Keep;

use super::paths::Roots;

pub enum Target {
    Live(Box<Daemon>),
    Unmounted(Box<Unmounted>),
}

/// Layers as a command has found them, before it enters a user namespace.
pub struct Found {
    pub options: Options,
    /// May hold the lock that keeps `tricklefs run` out.
    pub keep: Option<Keep>,
    /// Has the locks that keep the layers from being pruned.
    pub image: Option<Unpacked>,
    pub cache: Option<Cache>,
}

pub struct Unmounted {
    pub layers: Layers,
    found: Found,
    /// What the changes are taken against, in place of the lower layers.
    pub earlier: Option<Box<Self>>,
}

impl Unmounted {
    pub fn new(found: Found, outside: Option<Outside>) -> Result<Box<Self>> {
        let mut layers = outside.into_iter().fold(Layers::new(&found.options)?, Layers::helped_by);
        // The user may have built in the real tree since the run.
        if let Some(keep) = &found.keep {
            layers = layers.renewing_times().with_placeholders(keep.mountpoints()?);
        }
        Ok(Box::new(Self { layers, found, earlier: None }))
    }

    fn select(&self, choice: &Choice) -> Result<Selected<'_>> {
        let earlier = self.earlier.iter().map(|it| &it.layers);
        choice.select(|it| earlier.clone().fold(self.layers.select(it), Selected::against))
    }
}

impl Target {
    /// Topmost first.
    pub fn lowers(&self) -> Vec<PathBuf> {
        match self {
            Self::Live(daemon) => {
                daemon.report.status.layout.lowers.iter().map(Into::into).collect()
            }
            Self::Unmounted(unmounted) => unmounted.found.options.lower_dirs().to_vec(),
        }
    }

    /// The one that was named, or that a keep directory records.
    pub fn image(&self) -> Option<&Image> {
        match self {
            Self::Live(_) => None,
            Self::Unmounted(unmounted) => unmounted.found.image.as_ref().map(|it| &it.image),
        }
    }

    /// With which this process can read the lower layers.
    pub fn lower_options(&self) -> Result<Options> {
        match self {
            Self::Live(daemon) => {
                ensure!(daemon.report.mount_namespace == daemon::mount_namespace(), Unsupported,
                    "the mount's layers are in another mount namespace";
                    "run this there, as under `podman unshare`, or have the container's engine commit it");
                Ok(self.lowers().into_iter().fold(Options::new(), Options::lower))
            }
            Self::Unmounted(unmounted) => Ok(unmounted.found.options.clone()),
        }
    }

    pub fn export(&self, out: &mut dyn Write, latest_mtime: Option<i64>) -> Result<()> {
        match self {
            Self::Live(daemon) => daemon.export(out, latest_mtime),
            Self::Unmounted(unmounted) => unmounted.layers.export(out, latest_mtime),
        }
    }

    pub fn roots(&self) -> Roots {
        let others: Vec<PathBuf> = match self {
            Self::Live(daemon) => {
                let layout = &daemon.report.status.layout;
                layout.mountpoint.iter().chain(&layout.upper).map(Into::into).collect()
            }
            Self::Unmounted(unmounted) => {
                Vec::from_iter(unmounted.found.options.upper_dir().map(Into::into))
            }
        };
        Roots::new(self.lowers().into_iter().chain(others))
    }

    /// The directories that a keep directory's runs were confined to, if they were.
    pub fn overlaid(&self) -> Result<Vec<PathBuf>> {
        match self {
            Self::Unmounted(unmounted) => {
                unmounted.found.keep.as_ref().map_or(Ok(Vec::new()), Keep::overlaid)
            }
            Self::Live(_) => Ok(Vec::new()),
        }
    }

    pub fn changes(&self, choice: &Choice) -> Result<Listing> {
        match self {
            Self::Live(daemon) => daemon.changes(choice),
            Self::Unmounted(unmounted) => Listing::of(&unmounted.select(choice)?),
        }
    }

    pub fn review(&self, choice: &Choice, review: Review, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Live(daemon) => daemon.review(choice, review, out),
            Self::Unmounted(unmounted) => review.write(&unmounted.select(choice)?, out),
        }
    }

    pub fn plan_apply(&self, choice: &Choice, shared: SharedLower) -> Result<Vec<Change>> {
        match self {
            Self::Live(daemon) => daemon.plan_apply(choice, shared),
            Self::Unmounted(unmounted) => Ok(unmounted.select(choice)?.plan_apply(shared)?),
        }
    }

    pub fn apply(&self, choice: &Choice, shared: SharedLower) -> Result<Applied> {
        match self {
            Self::Live(daemon) => daemon.apply(choice, shared),
            Self::Unmounted(unmounted) => Ok(unmounted.select(choice)?.apply(shared)?),
        }
    }

    pub fn discard(&self, choice: &Choice) -> Result<()> {
        match self {
            Self::Live(daemon) => daemon.discard(choice),
            Self::Unmounted(unmounted) => unmounted.select(choice)?.discard(),
        }
    }

    pub fn take_checkpoint(&self, name: Option<&str>) -> Result<String> {
        match self {
            Self::Live(daemon) => daemon.take_checkpoint(name),
            Self::Unmounted(unmounted) => unmounted.layers.checkpoints().take(name),
        }
    }

    pub fn delete_checkpoint(&self, name: &str) -> Result<()> {
        match self {
            Self::Live(daemon) => daemon.delete_checkpoint(name),
            Self::Unmounted(unmounted) => unmounted.layers.checkpoints().delete(name),
        }
    }

    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        match self {
            Self::Live(daemon) => daemon.checkpoints(),
            Self::Unmounted(unmounted) => unmounted.layers.checkpoints().list(),
        }
    }

    pub fn restore(&self, name: &str, outdated: Outdated) -> Result<Restored> {
        match self {
            Self::Live(daemon) => daemon.restore(name, outdated),
            Self::Unmounted(unmounted) => unmounted.layers.checkpoints().restore(name, outdated),
        }
    }

    pub fn undo(&self) -> Result<Restored> {
        match self {
            Self::Live(daemon) => daemon.undo(),
            Self::Unmounted(unmounted) => unmounted.layers.checkpoints().undo(),
        }
    }

    pub fn fork(&self, dir: BorrowedFd<'_>, at: Option<&str>) -> Result<Vec<OsString>> {
        match self {
            Self::Live(daemon) => daemon.fork(dir, at),
            Self::Unmounted(unmounted) => unmounted.layers.checkpoints().fork(dir, at),
        }
    }

    /// `None` for a live mount.
    pub fn found(&self) -> Option<&Found> {
        if let Self::Unmounted(unmounted) = self { Some(&unmounted.found) } else { None }
    }
}
