//! How a command is told to take only some of the changes.

use std::path::PathBuf;

use fuse_overlay::ChangeKind;
use host::Result;
use review::Choice;
use terminal::output;

use super::repository;
use super::target::Target;

/// The arguments with which `diff`, `apply` and `discard` take part of the changes.
#[derive(clap::Args)]
pub struct PartArgs {
    /// Only this, and all below it: a path from the working directory, or else from the tree's root
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Leave out what matches, and all below it; without a slash, GLOB matches a name at any depth
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Leave out what git ignores
    #[arg(long)]
    gitignore: bool,
}

impl PartArgs {
    pub fn choice(&self, target: &Target) -> Result<Choice> {
        let mut choice = target.roots().choice(&self.paths, &self.exclude)?;
        if target.lowers() == [PathBuf::from("/")] {
            choice.overlaid = target.overlaid()?.into_iter().map(Into::into).collect();
        }
        choice.gitignore = self.gitignore.then(repository::patterns_of_user);
        // A daemon would report a malformed pattern as a failure, not as a wrong command line.
        choice.to_selection().map(|_| choice)
    }

    /// A slip in a glob would take just what was meant to be left out.
    pub fn warn_of_idle_globs(&self, target: &Target, choice: &Choice) -> Result<()> {
        if self.exclude.is_empty() {
            return Ok(());
        }
        let with = |excluded: &[String]| {
            target
                .changes(&Choice { excluded: excluded.to_vec(), ..choice.clone() })
                .map(|it| it.changes)
        };
        let all = with(&[])?;
        // What a deleted directory held is not listed, but can be excluded.
        let has_deletions = all.iter().any(|change| change.kind == ChangeKind::Deleted);
        for (index, glob) in self.exclude.iter().enumerate() {
            if !choice.excludes_any(index, &all)?
                && (!has_deletions || with(&choice.excluded[index..=index])? == all)
            {
                output::warn(format!("--exclude {glob:?} matches no change"));
            }
        }
        Ok(())
    }
}
