//! A run's keep directory: what it resumes from, what it records, and undoing that if it never starts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use host::fs::remove_tree;
use host::scratch::NewDirs;
use host::{Context, Result};
use image_layers::Image;

use crate::keep::{self, Keep, KeptOptions, Limits};

/// Locked for one run. Unless [`Self::confirm`] is called, it is left as it was found.
pub struct Kept {
    pub keep: Keep,
    /// `None` for a directory in which no run is recorded.
    pub options: Option<KeptOptions>,
    /// The files that were replaced, with what they held.
    replaced: Vec<(&'static str, Option<Vec<u8>>)>,
    new_parts: Vec<PathBuf>,
    new_path: NewDirs,
}

impl Kept {
    /// Call it before `namespace::enter`.
    pub fn open(dir: &Path) -> Result<Self> {
        let dir: PathBuf = dir.components().collect();
        let mut new_path = NewDirs::default();
        // An upper can hold setuid programs, and directories that anyone may write to.
        new_path.make(&dir, 0o700)?;
        let keep = Keep::open(&dir)?;
        keep.lock().inspect_err(|_| new_path.keep())?;
        let options = keep.options()?;
        if options.is_none() {
            keep.check_unused()?;
        }
        keep.close_to_others()?;
        let mut kept =
            Self { keep, options, replaced: Vec::new(), new_parts: Vec::new(), new_path };
        for part in [keep::UPPER, keep::WORK] {
            let path = kept.keep.path().join(part);
            if path.symlink_metadata().is_err() {
                fs::create_dir(&path)
                    .with_context(|| format!("cannot make {}", dir.join(part).display()))?;
                host::fs::disinherit(&path);
                kept.new_parts.push(path);
            }
        }
        // In a public directory, someone else may have been quicker.
        kept.keep.check_owners()?;
        Ok(kept)
    }

    pub fn has_new_upper(&self) -> bool {
        self.new_parts.iter().any(|part| part.ends_with(keep::UPPER))
    }

    /// Leaves `options` as its last editor did, unless it has to say something else.
    pub fn record(
        &mut self,
        options: &KeptOptions,
        image: Option<&Image>,
        overlaid: &[PathBuf],
        limits: Limits,
    ) -> Result<()> {
        self.replace(keep::IMAGE, image.map(Image::to_json).transpose()?.as_deref())?;
        let list = keep::list_of(overlaid);
        self.replace(keep::OVERLAID, Some(&list[..]).filter(|list| !list.is_empty()))?;
        if self.keep.limits()? != limits {
            let text = Some(limits.to_text()).filter(|text| !text.is_empty());
            self.replace(keep::LIMITS, text.as_ref().map(String::as_bytes))?;
        }
        if self.options.as_ref() != Some(options) {
            self.replace(keep::OPTIONS, Some(&options.to_line()))?;
        }
        let synced = self.new_parts.iter().try_for_each(|dir| File::open(dir)?.sync_all());
        synced.and_then(|()| self.new_path.sync()).with_context(|| self.cannot_write())
    }

    fn replace(&mut self, part: &'static str, content: Option<&[u8]>) -> Result<()> {
        let old = self.keep.read(part)?;
        if old.as_deref() == content {
            return Ok(());
        }
        self.replaced.push((part, old));
        self.keep.write(part, content).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to {}", self.keep.name().display())
    }

    /// The command has started, so all that was made and recorded stays.
    pub fn confirm(&mut self) {
        self.replaced.clear();
        self.new_parts.clear();
        self.new_path.keep();
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let files =
            self.replaced.iter().rev().map(|(part, old)| self.keep.write(part, old.as_deref()));
        let parts = self.new_parts.iter().rev().map(|part| remove_tree(part));
        for error in files.chain(parts).filter_map(Result::err) {
            log::warn!("cannot put {} back as it was: {error}", self.keep.name().display());
        }
    }
}
