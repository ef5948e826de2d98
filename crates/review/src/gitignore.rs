//! The changes that git would ignore, by the files of the merged tree.
//!
//! git itself is not asked, since the tree need not be mounted, and its settings may be an untrusted run's.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use fuse_overlay::{ChangeKind, Entry, FileVersion, Review};
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};
use host::{Context, Result, ensure, failure};
use terminal::output::escape_path;

use crate::index::Index;

const LONGEST_FILE: u64 = 256 << 20;

/// The root of a repository, or of the tree.
#[derive(Default)]
struct Repository {
    tracked: BTreeSet<Vec<u8>>,
    /// Those that count after every `.gitignore`.
    patterns: Vec<Pattern>,
}

/// One of the directories above an entry.
struct Dir {
    path: PathBuf,
    patterns: Vec<Pattern>,
    repository: Option<Repository>,
    has_git: bool,
    /// Its tracked files are not.
    is_ignored: bool,
}

struct Walk<'a> {
    review: &'a Review<'a>,
    of_user: &'a [u8],
    /// Outside a repository, no pattern means these directories.
    around: HashSet<PathBuf>,
    dirs: Vec<Dir>,
}

fn patterns(text: &[u8]) -> Vec<Pattern> {
    gix_ignore::parse(text, false).map(|(pattern, ..)| pattern).collect()
}

/// As for git, a symlink counts for nothing.
fn content(path: &Path, file: Option<FileVersion>) -> Result<Option<Vec<u8>>> {
    let Some(file) = file.filter(|it| it.mode & libc::S_IFMT == libc::S_IFREG) else {
        return Ok(None);
    };
    let shown = escape_path(path);
    ensure!(file.size <= LONGEST_FILE, InvalidInput, "{shown} is larger than 256 MiB";
        "use --exclude in place of --gitignore");
    let mut data = vec![0; file.size as usize];
    file.read_exact_at(&mut data, 0).with_context(|| format!("cannot read {shown}"))?;
    Ok(Some(data))
}

fn below<'a>(dir: &Path, path: &'a Path) -> &'a [u8] {
    path.strip_prefix(dir).unwrap_or(path).as_os_str().as_bytes()
}

impl Walk<'_> {
    /// The lower layers count for a directory that is `deleted`.
    fn read(&self, path: &Path, deleted: bool) -> Result<Option<Vec<u8>>> {
        content(path, if deleted { self.review.lower_file(path) } else { self.review.file(path) }?)
    }

    /// The directory that a file in `dir` names, as `.git` and `commondir` do.
    fn follow(
        &self,
        dir: &Path,
        name: &str,
        prefix: &str,
        deleted: bool,
    ) -> Result<Option<PathBuf>> {
        let Some(text) = self.read(&dir.join(name), deleted)? else { return Ok(None) };
        let text = text.strip_prefix(prefix.as_bytes()).unwrap_or(&text).trim_ascii();
        let mut found = dir.to_owned();
        for component in Path::new(OsStr::from_bytes(text)).components() {
            match component {
                Component::ParentDir => _ = found.pop(),
                other => found.push(other),
            }
        }
        Ok(Some(found.components().collect()))
    }

    fn repository(&self, root: &Path, deleted: bool) -> Result<Option<Repository>> {
        let linked = self.follow(root, ".git", "gitdir:", deleted)?;
        let dir = linked.clone().unwrap_or_else(|| root.join(".git"));
        if self.read(&dir.join("HEAD"), deleted)?.is_none() {
            if linked.is_none() {
                return Ok(None);
            }
            let root = escape_path(root);
            log::warn!(
                "the repository of {root} lies outside the layers, so none of its files counts as tracked"
            );
        }
        let (mut tracked, mut names) = (BTreeSet::new(), vec!["index".to_owned()]);
        for at in 0..2 {
            let Some(path) = names.get(at).map(|name| dir.join(name)) else { break };
            let Some(file) = self.read(&path, deleted)? else { break };
            let index = Index::parse(&file).ok_or_else(|| {
                failure!(InvalidInput, "{} is no index that git 2 writes", escape_path(&path);
                    "use --exclude in place of --gitignore")
            })?;
            tracked.extend(index.paths);
            names.extend(index.shared);
        }
        let common = self.follow(&dir, "commondir", "", deleted)?.unwrap_or(dir);
        let own = self.read(&common.join("info/exclude"), deleted)?.unwrap_or_default();
        Ok(Some(Repository {
            tracked,
            patterns: [patterns(self.of_user), patterns(&own)].concat(),
        }))
    }

    fn enter(&mut self, path: &Path, is_ignored: bool, deleted: bool) -> Result<()> {
        let mut repository = self.repository(path, deleted)?;
        let has_git = repository.is_some();
        if self.dirs.is_empty() {
            repository.get_or_insert_with(|| Repository {
                patterns: patterns(self.of_user),
                ..Repository::default()
            });
        }
        let patterns = patterns(&self.read(&path.join(".gitignore"), deleted)?.unwrap_or_default());
        let is_ignored = is_ignored && repository.is_none();
        self.dirs.push(Dir { path: path.into(), patterns, repository, has_git, is_ignored });
        Ok(())
    }

    /// Whether a pattern ignores an entry of the last directory, and whether it is or holds a tracked file.
    fn judge(&self, path: &Path, is_dir: bool) -> (bool, bool) {
        let says = |dir: &Dir, patterns: &[Pattern]| {
            let name = below(&dir.path, path);
            let last = name.iter().rposition(|&byte| byte == b'/').map(|at| at + 1);
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            let fits = |it: &&Pattern| {
                it.matches_repo_relative_path(
                    name.into(),
                    last,
                    Some(is_dir),
                    Case::Sensitive,
                    mode,
                )
            };
            patterns.iter().rfind(fits).map(|pattern| !pattern.is_negative())
        };
        let mut verdict = self.dirs.last().is_some_and(|dir| dir.is_ignored).then_some(true);
        for dir in self.dirs.iter().rev() {
            verdict = verdict.or_else(|| says(dir, &dir.patterns));
            let Some(Repository { tracked, patterns }) = &dir.repository else { continue };
            let (name, inside) = (below(&dir.path, path), [below(&dir.path, path), b"/"].concat());
            let holds_tracked =
                tracked.range(inside.clone()..).next().is_some_and(|it| it.starts_with(&inside));
            return (
                verdict.or_else(|| says(dir, patterns)) == Some(true),
                tracked.contains(name) || holds_tracked,
            );
        }
        (false, false)
    }

    /// Whether git would ignore `entry`. A directory of the lower layers is entered even so, since
    /// it may hold a repository that the patterns from above do not reach.
    fn visit(&mut self, entry: &Entry) -> Result<bool> {
        while self.dirs.pop_if(|dir| !entry.path.starts_with(&dir.path)).is_some() {}
        let (matches, is_tracked) = self.judge(&entry.path, entry.is_dir);
        let is_in_repository = self.dirs.iter().any(|dir| dir.has_git);
        let is_spared = entry.is_dir && !is_in_repository && self.around.contains(&entry.path);
        let matches = matches && !is_spared;
        if entry.was_dir || entry.is_dir && (!matches || is_tracked) {
            self.enter(&entry.path, matches, !entry.is_dir || entry.kind == ChangeKind::Deleted)?;
        }
        Ok(matches && !is_tracked)
    }
}

/// Each stands for all below it. `of_user` is the text of the user's own file of patterns.
pub fn ignored(
    review: &Review,
    of_user: &[u8],
    around: HashSet<PathBuf>,
) -> Result<HashSet<PathBuf>> {
    let mut walk = Walk { review, of_user, around, dirs: Vec::new() };
    walk.enter("/".as_ref(), false, false)?;
    let (entries, mut visited, mut passed) = (review.entries()?, Vec::new(), None);
    for entry in &entries {
        if passed.is_some_and(|dir| entry.path.starts_with(dir)) {
            continue;
        }
        let is_gits = entry.path.ends_with(".git");
        let matches = !is_gits && walk.visit(entry)?;
        passed = (is_gits || matches && !entry.was_dir).then_some(&entry.path);
        visited.push((entry, matches));
    }
    // Git knows no directories, so one goes with what it holds.
    let (mut ignored, mut with_ignored, mut with_others) =
        (HashSet::new(), HashSet::new(), HashSet::new());
    for (Entry { path, kind, is_dir, is_direct, .. }, matches) in visited.into_iter().rev() {
        let is_own_change = !is_dir || *kind == ChangeKind::Changed && *is_direct;
        let follows_entries = !is_own_change && with_ignored.contains(&**path);
        if (matches || follows_entries) && !with_others.contains(&**path) {
            ignored.insert(path.clone());
            with_ignored.extend(path.parent());
        } else {
            with_others.extend(path.parent());
        }
    }
    Ok(ignored)
}
