//! What a review has to know of the user's git, and of the repository that a patch is for.
//!
//! git is asked for no more than a setting, since the repository's settings may be those of an untrusted run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const LONGEST_FILE: u64 = 1 << 20;

fn read(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file() && found.len() <= LONGEST_FILE)?;
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The text of the user's `core.excludesFile`, or of the file that git reads without that setting.
pub fn patterns_of_user() -> Vec<u8> {
    let asked = Command::new("git")
        .args(["-C", "/", "config", "--null", "--path", "core.excludesFile"])
        .output();
    let named = asked
        .ok()
        .and_then(|it| Some(PathBuf::from(OsStr::from_bytes(it.stdout.strip_suffix(b"\0")?))));
    let set = |name: &str| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let usual = || {
        Some(
            set("XDG_CONFIG_HOME")
                .or_else(|| Some(set("HOME")?.join(".config")))?
                .join("git/ignore"),
        )
    };
    named.or_else(usual).and_then(|path| read(&path)).unwrap_or_default().into()
}

/// Whether the repository of `work_tree` names its objects by SHA-256. `None` if there is none.
pub fn uses_sha256(work_tree: &Path) -> Option<bool> {
    // A submodule or a second work tree has a file that leads to the repository.
    let link = read(&work_tree.join(".git"));
    let dir = work_tree
        .join(link.as_deref().map_or(Some(".git"), |it| it.strip_prefix("gitdir:"))?.trim());
    let common = read(&dir.join("commondir")).map_or(dir.clone(), |other| dir.join(other.trim()));
    let says_so = |line: &str| {
        let setting = line.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
        setting.is_some_and(|(key, value)| {
            key.eq_ignore_ascii_case("objectformat") && value == "sha256"
        })
    };
    Some(read(&common.join("config"))?.lines().any(says_so))
}
