//! From the paths that a user types to paths in the merged tree.

use std::path::{Component, Path, PathBuf};

use fuse_overlay::Change;
use host::{Context, Result, bail, ensure, failure};
use review::Choice;
use terminal::output;

use super::repository;

/// The directories that stand for the root of one tree: its mountpoint and its layers.
pub struct Roots {
    dirs: Vec<PathBuf>,
    /// The working directory outside, and its path in the tree if it has one.
    cwd: Option<(PathBuf, Option<PathBuf>)>,
}

impl Roots {
    pub fn new(dirs: impl IntoIterator<Item = PathBuf>) -> Self {
        let dirs = dirs.into_iter().map(|dir| dir.canonicalize().unwrap_or(dir)).collect();
        let mut roots = Self { dirs, cwd: None };
        roots.cwd = std::env::current_dir().ok().map(|cwd| (cwd.clone(), roots.inside(&cwd)));
        roots
    }

    fn here(&self) -> Option<&Path> {
        self.cwd.as_ref()?.1.as_deref()
    }

    /// The deepest root wins, as the mountpoint may lie inside a lower layer.
    fn inside(&self, path: &Path) -> Option<PathBuf> {
        let rests = self.dirs.iter().filter_map(|root| path.strip_prefix(root).ok());
        rests.min_by_key(|rest| rest.components().count()).map(|rest| Path::new("/").join(rest))
    }

    /// A path that leads into a root from here means that place. Any other starts at the tree's root.
    fn locate(&self, typed: &Path) -> Result<PathBuf> {
        let shown = typed.display();
        let outside = match &self.cwd {
            _ if typed.as_os_str().is_empty() => bail!(Usage, "a PATH is empty"),
            Some((cwd, _)) => cwd.join(typed),
            None => Some(typed.into())
                .filter(|_| typed.is_absolute())
                .context("the working directory is gone")?,
        };
        // A symlink is an entry like any other, unless a slash follows it.
        let is_directory = typed.as_os_str().as_encoded_bytes().ends_with(b"/");
        let mut starts = outside.ancestors().skip(usize::from(!is_directory));
        let resolved = starts.find_map(|start| {
            Some(start.canonicalize().ok()?.join(outside.strip_prefix(start).ok()?))
        });
        let from_root = || {
            without_dots(&Path::new("/").join(typed))
                .filter(|_| typed.is_absolute() || self.here().is_none())
        };
        let found = resolved.and_then(|path| self.inside(&without_dots(&path)?)).or_else(from_root);
        found.ok_or_else(|| failure!(Usage, "{shown} lies outside the layers"))
    }

    /// As in .gitignore, a pattern with a slash in it starts here, and any other fits at any depth.
    fn anchor(&self, pattern: &str) -> Result<String> {
        let pattern = pattern.trim_end_matches('/');
        ensure!(!pattern.is_empty(), Usage, "an --exclude is empty");
        if !pattern.contains('/') || pattern.starts_with("**/") {
            return Ok(format!("**/{pattern}"));
        }
        let literal = pattern.find(['*', '?', '[', '{', '\\']).unwrap_or(pattern.len());
        let (dir, rest) = pattern.split_at(pattern[..literal].rfind('/').map_or(0, |at| at + 1));
        let dir = self.locate(Path::new(if dir.is_empty() { "./" } else { dir }))?;
        let dir = dir
            .to_str()
            .context("--exclude takes no slash in a directory whose path is not UTF-8")?;
        Ok(format!("{}/{rest}", review::escape_glob(dir.trim_end_matches('/'))))
    }

    pub fn choice(&self, paths: &[PathBuf], excluded: &[String]) -> Result<Choice> {
        Ok(Choice {
            paths: paths.iter().map(|path| Ok(self.locate(path)?.into())).collect::<Result<_>>()?,
            excluded: excluded.iter().map(|pattern| self.anchor(pattern)).collect::<Result<_>>()?,
            here: self.here().map(Into::into),
            ..Choice::default()
        })
    }

    /// Whether a patch whose names start at `base` is for a repository that uses SHA-256.
    pub fn uses_sha256(&self, base: &Path) -> bool {
        let in_layers = self.dirs.iter().map(|dir| dir.iter().chain(base.iter().skip(1)).collect());
        let above = self.cwd.iter().flat_map(|(cwd, _)| cwd.ancestors()).map(Into::into);
        in_layers
            .chain(above)
            .find_map(|dir: PathBuf| repository::uses_sha256(&dir))
            .unwrap_or(false)
    }

    /// Where the names in a patch start, so that `git apply` takes it in the working directory.
    pub fn patch_base(&self, changes: impl FnOnce() -> Result<Vec<Change>>) -> Result<PathBuf> {
        let root = PathBuf::from("/");
        let Some((cwd, Some(here))) = &self.cwd else { return Ok(root) };
        let work_tree = cwd.ancestors().find(|dir| dir.join(".git").exists());
        let base = match work_tree.and_then(|dir| self.inside(dir)) {
            Some(top) => top,
            None if cwd == here => here.clone(),
            None => return Ok(root),
        };
        let is_outside = |it: &Change| !it.path.starts_with(&base) && !base.starts_with(&it.path);
        if base != root && changes()?.iter().any(is_outside) {
            let base = output::printable(&base.display().to_string());
            output::note(format!(
                "names start at /, as there are changes outside {base}; a PATH narrows them"
            ));
            return Ok(root);
        }
        Ok(base)
    }
}

/// `None` if it climbs above its start.
fn without_dots(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => plain.pop().then_some(())?,
            other => plain.push(other),
        }
    }
    Some(plain)
}
