//! The directories that build tools write to wherever the project is. Under `--overlay` they come
//! from a second overlay, which lies on the first and is discarded.

use std::path::{Path, PathBuf};

use super::program::Environment;

/// Each names a cache.
const VARIABLES: [&str; 11] = [
    "XDG_CACHE_HOME",
    "npm_config_cache",
    "NPM_CONFIG_CACHE",
    "PIP_CACHE_DIR",
    "UV_CACHE_DIR",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "GOCACHE",
    "GOMODCACHE",
    "GRADLE_USER_HOME",
    "CCACHE_DIR",
];
/// In the home directory. A tool would make these, and cannot in a read-only home.
const ALWAYS: [&str; 6] = [".cache", ".npm", ".cargo", ".m2", ".gradle", "go/pkg"];
/// Their tools make these when they are installed, or else use `.cache`.
const IF_PRESENT: [&str; 8] =
    [".rustup", ".yarn", ".local/share/pnpm", ".bun", ".nuget", ".ivy2", ".ccache", ".composer"];

pub struct Cache {
    pub path: PathBuf,
    pub is_made_if_missing: bool,
}

/// With /tmp.
pub fn list(environment: &Environment) -> Vec<Cache> {
    let path_in = |name: &str| environment.get(name).map(Path::new).filter(|it| it.is_absolute());
    let in_home = |name: &&str| Some(path_in("HOME")?.join(name));
    let named = VARIABLES.into_iter().filter_map(path_in).map(Into::into);
    let always = named.chain(ALWAYS.iter().filter_map(in_home)).map(|path| (path, true));
    let present = IF_PRESENT.iter().filter_map(in_home).chain(["/tmp".into()]);
    let all = always.chain(present.map(|path| (path, false)));
    all.map(|(path, is_made_if_missing)| Cache { path, is_made_if_missing }).collect()
}
