//! `--bind`: a part of this machine that the command sees as it is, and really writes to.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use host::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    /// Without symlinks.
    pub(super) source: OsString,
    /// Absolute.
    pub(super) target: OsString,
    pub(super) is_read_only: bool,
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The source, the target if there is one, and whether it is read-only.
fn split(text: &[u8]) -> (&Path, Option<&Path>, bool) {
    let (paths, is_read_only) = match text.strip_suffix(b":ro") {
        _ if path_of(text).exists() => (text, false),
        Some(paths) => (paths, true),
        None => (text.strip_suffix(b":rw").unwrap_or(text), false),
    };
    // A name may have colons, so the longest source that exists is meant.
    let colons = || (0..paths.len()).filter(|&at| paths[at] == b':');
    let mut ends = colons().chain([paths.len()]).rev();
    let end = ends.find(|&end| path_of(&paths[..end]).exists()).or_else(|| colons().next());
    let (source, rest) = paths.split_at(end.unwrap_or(paths.len()));
    (path_of(source), rest.get(1..).filter(|it| !it.is_empty()).map(path_of), is_read_only)
}

impl Bind {
    /// Reads `SRC[:DST][:ro]`, or several with commas between them, as Apptainer does.
    pub fn parse_list(text: &OsStr) -> Result<Vec<Self>> {
        let text = text.as_bytes();
        let is_bind = |part: &[u8]| split(part).0.exists();
        let mut parts = Vec::from_iter(text.split(|&byte| byte == b','));
        let source = split(text).0;
        let has_own_comma = source.exists() && source.as_os_str().as_bytes().contains(&b',');
        if has_own_comma && !parts.iter().all(|part| is_bind(part)) {
            parts = vec![text];
        }
        let parse = |part| {
            Self::parse(part).with_context(|| format!("cannot bind {}", path_of(text).display()))
        };
        parts.into_iter().map(parse).collect()
    }

    fn parse(text: &[u8]) -> Result<Self> {
        const FORM: &str = "write SRC[:DST][:ro]";
        let (typed, target, is_read_only) = split(text);
        ensure!(typed != Path::new(""), Usage, "its source is empty"; "{FORM}");
        let source = typed.canonicalize().with_context(|| typed.display().to_string())?;
        let target: PathBuf = match target {
            Some(target) if target.as_os_str().as_bytes().contains(&b':') => {
                bail!(Usage, "it has an option other than ro or rw"; "{FORM}")
            }
            Some(target) if target.is_relative() => {
                bail!(Usage, "{} is no absolute path", target.display(); "{FORM}")
            }
            Some(target) => target.components().collect(),
            None if typed.components().any(|it| it == Component::ParentDir) => source.clone(),
            None => std::path::absolute(typed)?.components().collect(),
        };
        Ok(Self { source: source.into(), target: target.into(), is_read_only })
    }
}

#[test]
fn a_source_may_have_colons_and_commas() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path().canonicalize().unwrap().display().to_string();
    ["a", "b", "12:30", "x,y", "n:ro"]
        .iter()
        .for_each(|name| std::fs::write(format!("{dir}/{name}"), "").unwrap());
    let parsed = |text: &str| {
        let show = |it: Bind| {
            let (source, target) = (it.source.display(), it.target.display());
            format!("{source} {target} {}", it.is_read_only).replace(&dir, "@")
        };
        let binds = Bind::parse_list(text.replace('@', &dir).as_ref());
        binds.map(|binds| binds.into_iter().map(show).collect::<Vec<_>>().join(", ")).ok()
    };
    for (text, meaning) in [
        ("@/a", "@/a @/a false"),
        ("@/a:ro", "@/a @/a true"),
        ("@/a::ro", "@/a @/a true"),
        ("@/a:/in/:rw", "@/a /in false"),
        ("@/12:30:/in:ro", "@/12:30 /in true"),
        ("@/n:ro", "@/n:ro @/n:ro false"),
        ("@/x,y:/in", "@/x,y /in false"),
        ("@/a:/in:ro,@/b", "@/a /in true, @/b @/b false"),
    ] {
        assert_eq!(parsed(text).as_deref(), Some(meaning), "{text}");
    }
    for text in ["", ":/in", "@/absent", "@/a:in", "@/a:/in:z", "@/a:/in:ro,z", "@/a:/in,@/absent"]
    {
        assert_eq!(parsed(text), None, "{text}");
    }
}
