//! A keep directory that starts as a copy of another upper.

use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use host::scratch::NewDirs;
use host::{Context, OrLog, Result, ensure};
use image_layers::Image;

use super::{IMAGE, Keep, KeptOptions, LIMITS, OPTIONS, OVERLAID};

/// What a fork's changes were made on.
pub enum Origin<'a> {
    Keep(&'a Keep),
    /// The `lowers` are absolute, and lie above the image.
    Layers {
        lowers: Vec<PathBuf>,
        image: Option<&'a Image>,
    },
}

/// An empty directory, which is left as it was found unless [`Self::fill`] succeeds.
pub struct Fork {
    pub keep: Keep,
    new_path: NewDirs,
}

impl Fork {
    /// Call it before `namespace::enter`.
    pub fn create(dir: &Path) -> Result<Self> {
        let (dir, mut new_path): (PathBuf, _) = (dir.components().collect(), NewDirs::default());
        new_path.make(&dir, 0o700)?;
        let keep = Keep::open(&dir)?;
        keep.lock().inspect_err(|_| new_path.keep())?;
        let name = dir.display();
        let mut entries =
            fs::read_dir(keep.path()).with_context(|| format!("cannot list {name}"))?;
        ensure!(entries.all(|entry| entry.is_ok_and(|it| it.file_name() == "lost+found")),
            InvalidInput, "{name} is not empty"; "name a new directory");
        keep.close_to_others()?;
        Ok(Self { keep, new_path })
    }

    /// `copy` makes the upper and the workdir, and returns the options that they need.
    pub fn fill(
        &mut self,
        origin: Origin,
        copy: impl FnOnce(BorrowedFd<'_>) -> Result<Vec<OsString>>,
    ) -> Result<()> {
        let (keep, others) = (&self.keep, copy(self.keep.dir.as_fd())?);
        let record = || {
            // Without `options`, what a kill leaves is not taken for a run's changes.
            let parts = match origin {
                Origin::Keep(origin) => {
                    let read = |part| Ok((part, origin.read(part)?));
                    [IMAGE, OVERLAID, LIMITS, OPTIONS]
                        .into_iter()
                        .map(read)
                        .collect::<Result<_>>()?
                }
                Origin::Layers { lowers, image } => vec![
                    (IMAGE, image.map(Image::to_json).transpose()?),
                    (OPTIONS, Some(KeptOptions::new(lowers, others).to_line())),
                ],
            };
            for (part, content) in parts.iter().filter(|(_, content)| content.is_some()) {
                keep.write(part, content.as_deref())?;
            }
            Result::<_>::Ok(self.new_path.sync()?)
        };
        let recorded = record().with_context(|| format!("cannot write to {}", keep.name.display()));
        recorded.inspect_err(|_| _ = keep.clear().or_log("remove the fork"))?;
        self.new_path.keep();
        Ok(())
    }
}
