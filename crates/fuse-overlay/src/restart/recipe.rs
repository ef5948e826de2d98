//! Options in a form that another version can read: as they were typed.

use std::ffi::OsString;
use std::path::PathBuf;

use host::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::options::Options;

/// How to make some [`Options`] again.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    /// The arguments of `Options::parse`, and the number of options in them that were unknown.
    lists: Vec<OsString>,
    unknown: usize,
    /// What can also be set in another way. Paths need not be UTF-8.
    lowers: Vec<OsString>,
    hidden: Vec<OsString>,
    upper: Option<OsString>,
    work: Option<OsString>,
    source: Option<OsString>,
    whiteout_files: bool,
}

impl Recipe {
    /// Fails if the options have a setting that would be lost.
    pub fn of(options: &Options) -> Result<Self> {
        let mut recipe = Self {
            lists: options.given.clone(),
            unknown: 0,
            lowers: options.lowers.iter().map(Into::into).collect(),
            hidden: options.hidden.iter().map(Into::into).collect(),
            upper: options.upper.as_ref().map(Into::into),
            work: options.work.as_ref().map(Into::into),
            source: options.mount.source.clone(),
            whiteout_files: options.whiteout_files,
        };
        let (again, warnings) = recipe.follow()?;
        ensure!(format!("{again:?}") == format!("{options:?}"), Unsupported,
            "the mount's options cannot be passed on"; "remount it");
        recipe.unknown = warnings.len();
        Ok(recipe)
    }

    /// Fails if this version lacks an option that the other knew.
    pub fn options(&self) -> Result<Options> {
        let (options, warnings) = self.follow()?;
        ensure!(
            warnings.len() <= self.unknown,
            Unsupported,
            "it would be {}",
            warnings.join(", and ")
        );
        Ok(options)
    }

    fn follow(&self) -> Result<(Options, Vec<String>)> {
        let (mut options, mut warnings) = (Options::new(), Vec::new());
        for list in &self.lists {
            warnings.extend(options.parse(list)?);
        }
        options.lowers = self.lowers.iter().map(PathBuf::from).collect();
        options.hidden = self.hidden.iter().map(PathBuf::from).collect();
        options.upper = self.upper.as_ref().map(PathBuf::from);
        options.work = self.work.as_ref().map(PathBuf::from);
        options.mount.source.clone_from(&self.source);
        options.whiteout_files = self.whiteout_files;
        Ok((options, warnings))
    }
}
