//! What a patch has to know of the git repository that it is for.
//!
//! git itself is not asked, since the repository's settings may be those of an untrusted run.

use std::fs;
use std::path::Path;

const LONGEST_FILE: u64 = 1 << 20;

fn read(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file() && found.len() <= LONGEST_FILE)?;
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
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
