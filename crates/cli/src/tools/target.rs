//! One upper layer with its lowers, whether a daemon has them or this command does.

use std::io::Write;
use std::path::PathBuf;

use daemon::client::Daemon;
use fuse_overlay::{Applied, Change, Layers, Options, Outside, Selected, SharedLower};
use host::{Result, ensure};
use image_layers::{Image, Unpacked};
use review::{Choice, Listing, Review};
use sandbox::keep::Keep;

use super::paths::Roots;

pub enum Target {
    Live(Box<Daemon>),
    Unmounted(Box<Unmounted>),
}

pub struct Unmounted {
    pub layers: Layers,
    options: Options,
    /// May hold the lock that keeps `tricklefs run` out.
    keep: Option<Keep>,
    /// Has the locks that keep the layers from being pruned.
    image: Option<Unpacked>,
}

impl Unmounted {
    fn select(&self, choice: &Choice) -> Result<Selected<'_>> {
        choice.select(|selection| self.layers.select(selection))
    }
}

impl Target {
    pub fn unmounted(
        options: Options,
        image: Option<Unpacked>,
        keep: Option<Keep>,
        outside: Option<Outside>,
    ) -> Result<Self> {
        let mut layers = outside.into_iter().fold(Layers::new(&options)?, Layers::helped_by);
        // The user may have built in the real tree since the run.
        if keep.is_some() {
            layers = layers.renewing_times();
        }
        Ok(Self::Unmounted(Box::new(Unmounted { layers, options, keep, image })))
    }

    /// Topmost first.
    pub fn lowers(&self) -> Vec<PathBuf> {
        match self {
            Self::Live(daemon) => {
                daemon.report.status.layout.lowers.iter().map(Into::into).collect()
            }
            Self::Unmounted(unmounted) => unmounted.options.lower_dirs().to_vec(),
        }
    }

    /// The one that was named, or that a keep directory records.
    pub fn image(&self) -> Option<&Image> {
        match self {
            Self::Live(_) => None,
            Self::Unmounted(unmounted) => unmounted.image.as_ref().map(|it| &it.image),
        }
    }

    /// With which this process can read the lower layers.
    pub fn lower_options(&self) -> Result<Options> {
        match self {
            Self::Live(daemon) => {
                ensure!(daemon.report.mount_namespace == daemon::mount_namespace(), Unsupported,
                    "the mount's layers are in another mount namespace";
                    "run this there, or have the container's engine commit it");
                Ok(self.lowers().into_iter().fold(Options::new(), Options::lower))
            }
            Self::Unmounted(unmounted) => Ok(unmounted.options.clone()),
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
                Vec::from_iter(unmounted.options.upper_dir().map(Into::into))
            }
        };
        Roots::new(self.lowers().into_iter().chain(others))
    }

    /// The directories that a keep directory's runs were confined to, if they were.
    pub fn overlaid(&self) -> Result<Vec<PathBuf>> {
        match self {
            Self::Unmounted(unmounted) => {
                unmounted.keep.as_ref().map_or(Ok(Vec::new()), Keep::overlaid)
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
}
