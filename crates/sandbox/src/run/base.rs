//! What a run starts from: the command line's layers and image, or else its keep directory's.

use std::path::{Path, PathBuf};

use host::fs::Stat;
use host::{Context, Result, ensure};
use image_layers::{Cache, Unpacked};
use terminal::output;

use super::job::Job;
use super::kept::Kept;
use super::root::MOUNT_POINTS;
use crate::images;
use crate::keep::{KeptOptions, Limits};

#[derive(Default)]
pub struct Base {
    /// The lowers in here lie above the image's.
    pub options: KeptOptions,
    pub image: Option<Unpacked>,
    /// The only directories that can be changed, unless there are none.
    pub writable: Vec<PathBuf>,
    pub limits: Limits,
    /// What the layers have at `/` and at `/etc`.
    pub root: Option<Stat>,
    pub etc: Option<Stat>,
    pub has_mount_points: bool,
    /// See [`images::has_foreign_owners`].
    pub has_foreign_owners: bool,
    /// A kept image's cache, opened outside the user namespace, where its owner shows.
    cache: Option<Cache>,
    pub kept: Option<Kept>,
}

impl Base {
    /// Call it before `namespace::enter`.
    pub fn find(job: &Job) -> Result<Self> {
        let lowers = resolve(job.lowers)?;
        let kept = job.keep.map(Kept::open).transpose()?;
        let mut options = kept.as_ref().and_then(|it| it.options.clone()).unwrap_or_default();
        let earlier_lowers = std::mem::replace(&mut options.lowers, lowers);
        let earlier = kept.as_ref().map(|it| it.keep.limits()).transpose()?.unwrap_or_default();
        let limits = Limits {
            user: job.user.unwrap_or(earlier.user),
            no_net: job.no_net.unwrap_or(earlier.no_net),
        };
        let image = job.image.map(images::load).transpose()?;
        let mut base = Self { options, image, limits, ..Self::default() };
        if let Some(kept) = kept {
            base.resume(&kept, &earlier_lowers)?;
            base.cache = images::cache_of(base.image.as_ref())?;
            base.kept = Some(kept);
        }
        if base.is_empty() {
            base.options.lowers.push("/".into());
        }
        base.look_at_layers()?;
        if !job.writable.is_empty() {
            base.writable =
                job.writable.iter().map(|dir| base.locate(dir)).collect::<Result<_>>()?;
        }
        if base.writable.iter().any(|dir| dir.parent().is_none()) {
            base.writable.clear();
        }
        Ok(base)
    }

    fn look_at_layers(&mut self) -> Result<()> {
        let (lowers, image) = (&self.options.lowers, self.image.as_ref());
        self.has_foreign_owners = images::has_foreign_owners(lowers, image);
        let all = images::stack(fuse_overlay::Options::new(), lowers, image);
        let [a, b, c] = MOUNT_POINTS;
        let [root, etc, mount_points @ ..] =
            images::look_at(all.lower_dirs(), ["", "etc", a, b, c])?;
        (self.root, self.etc) = (root, etc);
        self.has_mount_points = mount_points.iter().all(|it| it.is_some_and(|it| it.is_dir()));
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.options.lowers.is_empty() && self.image.is_none()
    }

    fn resume(&mut self, kept: &Kept, lowers: &[PathBuf]) -> Result<()> {
        let (dir, image) = (kept.keep.name().display(), kept.keep.image()?);
        self.writable = kept.keep.overlaid()?;
        let knows_base = image.is_some() || !lowers.is_empty();
        if self.is_empty() {
            ensure!(
                kept.options.is_some() && knows_base || kept.options.is_none() && !kept.keep.has_changes(),
                InvalidInput,
                "{dir}/options is missing or has no lowerdir=, so nothing says what the changes \
                 in {dir} were made on";
                "name that with --image, or with --lower, which may be /");
            let cannot_resume = |flag| format!("cannot resume {dir} without {flag}");
            self.options.lowers = resolve(lowers).with_context(|| cannot_resume("--lower"))?;
            let image = image.as_ref().map(images::reload).transpose();
            self.image = image.with_context(|| cannot_resume("--image"))?;
        } else if let Some(old) =
            image.filter(|old| !self.image.as_ref().is_some_and(|new| new.image.has_layers_of(old)))
        {
            let source = old.source;
            output::warn(format!("the changes in {dir} were made on another image: {source}"));
        } else if kept.options.is_some() && self.options.lowers != lowers {
            output::warn(format!("the changes in {dir} were made on other lowers: {lowers:?}"));
        }
        Ok(())
    }

    /// The path that a directory of `--overlay` has inside.
    fn locate(&self, dir: &Path) -> Result<PathBuf> {
        let shown = dir.display();
        if self.options.lowers != [Path::new("/")] {
            ensure!(dir.is_absolute(), InvalidInput,
                "with --image or --lower, --overlay takes an absolute path inside, not {shown}";
                "start it with /");
            return Ok(dir.into());
        }
        let path = dir.canonicalize().with_context(|| format!("cannot overlay {shown}"))?;
        ensure!(path.is_dir(), InvalidInput, "cannot overlay {shown}: it is not a directory");
        Ok(path)
    }

    /// Comes before the command, so that no kill leaves changes without their record.
    pub fn record(&mut self) -> Result<()> {
        let Some(kept) = &mut self.kept else { return Ok(()) };
        let image = self.image.as_ref().map(|it| &it.image);
        kept.record(&self.options, image, &self.writable, self.limits)?;
        self.cache.iter().try_for_each(|cache| images::hold_for(cache, &kept.keep))
    }
}

fn resolve(lowers: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let resolve = |lower: &PathBuf| {
        let shown = lower.display();
        let path = lower.canonicalize().with_context(|| format!("cannot use the lower {shown}"))?;
        ensure!(path.is_dir() || path.is_file(), InvalidInput,
            "the lower {shown} is neither a directory nor an archive in a file";
            "a pipe goes with --image");
        Ok(path)
    };
    lowers.iter().map(resolve).collect()
}
