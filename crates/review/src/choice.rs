//! A selection of changes in the form that can be sent to a daemon.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use fuse_overlay::{Change, Selected, Selection};
use host::{Result, failure};
use serde::{Deserialize, Serialize};

use crate::gitignore;

/// All paths start at the root of the tree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Choice {
    pub paths: Vec<OsString>,
    /// Each is matched against whole paths.
    pub excluded: Vec<String>,
    /// The user's working directory, if that is in the tree.
    pub here: Option<OsString>,
    /// The directories of `run --overlay`.
    pub overlaid: Vec<OsString>,
    /// For `--gitignore`: the text of the user's own file of patterns.
    pub gitignore: Option<Vec<u8>>,
    /// The checkpoint that takes the place of the lower layers.
    pub since: Option<String>,
}

struct Globs(Vec<String>);

impl Globs {
    fn new(patterns: &[String]) -> Result<Self> {
        let malformed = |error| failure!(Usage, "an --exclude is malformed: {error}");
        patterns.iter().try_for_each(fast_glob::validate).map_err(malformed)?;
        Ok(Self(patterns.iter().map(|it| without_needless_escapes(it)).collect()))
    }

    fn is_match(&self, path: &Path) -> bool {
        self.0.iter().any(|glob| fast_glob::glob_match(glob, path.as_os_str().as_encoded_bytes()))
    }
}

/// To fast-glob `\t` is a tab. To a shell and to git it is a `t`.
fn without_needless_escapes(glob: &str) -> String {
    let (mut plain, mut chars) = (String::new(), glob.chars());
    while let Some(first) = chars.next() {
        let escaped = (first == '\\').then(|| chars.next()).flatten();
        plain.extend(Some(first).filter(|_| !escaped.is_some_and(|it| it.is_ascii_alphabetic())));
        plain.extend(escaped);
    }
    plain
}

/// A glob that matches only `text`.
pub fn escape_glob(text: &str) -> String {
    let escaped = |it: char| r"\*?[]{},!".contains(it).then_some('\\').into_iter().chain([it]);
    text.chars().flat_map(escaped).collect()
}

impl Choice {
    /// Whether the excluded glob at `index` matches the path of one of `changes`.
    pub fn excludes_any(&self, index: usize, changes: &[Change]) -> Result<bool> {
        let glob = Globs::new(&self.excluded[index..=index])?;
        Ok(changes.iter().any(|change| glob.is_match(&change.path)))
    }

    /// The chosen changes of a mount or of layers, given the `select` of those.
    pub fn select<'a>(&self, select: impl Fn(Selection) -> Selected<'a>) -> Result<Selected<'a>> {
        let select =
            |selection| self.since.iter().fold(select(selection), |it, name| it.since(name));
        let selected = select(self.to_selection()?);
        let Some(of_user) = &self.gitignore else { return Ok(selected) };
        let ignored =
            selected.review(|review| gitignore::ignored(review, of_user, self.around()))??;
        Ok(select(self.to_selection()?.excluding(move |path| ignored.contains(path))))
    }

    /// `--exclude tmp` does not mean the /tmp in which the whole project lies.
    fn around(&self) -> HashSet<PathBuf> {
        let tops = self.paths.iter().chain(&self.overlaid);
        let above = tops.flat_map(|path| Path::new(path).ancestors().skip(1));
        let around = self.here.iter().flat_map(|here| Path::new(here).ancestors());
        above.chain(around).map(Into::into).collect()
    }

    /// Leaves `gitignore` aside.
    pub fn to_selection(&self) -> Result<Selection> {
        let selection = self.paths.iter().fold(Selection::default(), Selection::path);
        if self.excluded.is_empty() {
            return Ok(selection);
        }
        let globs = Globs::new(&self.excluded)?;
        let spared = self.around();
        let named: HashSet<PathBuf> = self.paths.iter().map(Into::into).collect();
        // Of an excluded directory that is entered for the sake of one PATH, nothing else is taken.
        let is_excluded_inside_a_path = |dir: &&PathBuf| {
            let below_named = dir.ancestors().take_while(|dir| !named.contains(*dir));
            dir.ancestors().any(|dir| named.contains(dir))
                && below_named.into_iter().any(|dir| globs.is_match(dir))
        };
        let passed: HashSet<_> = spared.iter().filter(is_excluded_inside_a_path).cloned().collect();
        Ok(selection.excluding(move |path| {
            let is_beside = path.parent().is_some_and(|dir| passed.contains(dir));
            !spared.contains(path) && (globs.is_match(path) || is_beside && !named.contains(path))
        }))
    }
}

#[test]
fn globs_match_whole_paths_of_any_bytes() {
    use std::os::unix::ffi::OsStrExt;
    let odd = r"/a[1]{b,c}\!*?";
    let below_odd = (format!("{}/*", escape_glob(odd)), format!("{odd}/x"));
    for (glob, path, matches) in [
        ("**/*.log", &b"/.log"[..], true),
        ("**/*.{log,tmp}", b"/a/\xff\n/b.tmp", true),
        ("**/tmp", b"/a/xtmp", false),
        ("**/**/tmp", b"/tmp", true),
        ("**/!x", b"/y", false),
        (r"**/\top\\t", br"/top\t", true),
        ("/a/*", b"/a/b/c", false),
        ("/a/**/[!b]", b"/a/b/b/c", true),
        (&below_odd.0, below_odd.1.as_bytes(), true),
        (&below_odd.0, b"/a1b!yz/x", false),
    ] {
        let path = Path::new(std::ffi::OsStr::from_bytes(path));
        assert_eq!(Globs::new(&[glob.into()]).unwrap().is_match(path), matches, "{glob} {path:?}");
    }
    assert!(Globs::new(&["**/[a".into()]).is_err());
}
