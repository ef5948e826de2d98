//! Finding the configuration files, and deciding whether to read them.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use host::privacy::{Trusting, first_open_to_others};
use host::{Error, Result, ensure, failure};
use rustix::process::geteuid;

const MACHINES_FILE: &str = "/etc/tricklefs/config.toml";
const LARGEST_FILE: u64 = 64 << 10;

/// The machine's file, and then the user's.
pub fn locations() -> Vec<PathBuf> {
    let users = config_home().map(|directory| directory.join("tricklefs/config.toml"));
    let mut files: Vec<_> = [MACHINES_FILE.into()].into_iter().chain(users).collect();
    files.dedup();
    files
}

fn config_home() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    // An engine may clear the environment, and mount.fuse3 then sets HOME to /root.
    let is_ours = |home: &PathBuf| home.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw());
    let home = || variable("HOME").filter(is_ours).or_else(|| home_of(host::ids::outer_uid()));
    variable("XDG_CONFIG_HOME").or_else(|| Some(home()?.join(".config")))
}

fn home_of(uid: u32) -> Option<PathBuf> {
    let users = host::accounts::Table::with_user(uid);
    users.find(&uid.to_string())?.home().map(PathBuf::from).filter(|home| home.is_absolute())
}

/// `None` if there is no file, or one that root must not believe.
pub fn read(path: &Path, warnings: &mut Vec<Error>) -> Result<Option<String>> {
    let shown = path.display();
    let failure =
        |error| Error::io(format!("cannot read {shown}"), error).remedy("mend it or remove it");
    match path.metadata().map_err(|error| (error.kind(), error)) {
        Err((ErrorKind::NotFound | ErrorKind::NotADirectory, _)) => return Ok(None),
        // The variable is a leftover of whoever changed to this user.
        Err((ErrorKind::PermissionDenied, _)) if path != Path::new(MACHINES_FILE) => {
            return Ok(None);
        }
        _ => {}
    }
    if is_real_root()
        && let Some(open) = first_open_to_others(path, Trusting::Nobody).map_err(failure)?
    {
        warnings.push(failure!(PermissionDenied,
            "ignoring {shown}, because a user other than root can change {}", open.display();
            "give that to root and run `chmod go-w` on it"));
        return Ok(None);
    }
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).map_err(failure)?;
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(failure)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, InvalidInput, "{shown} is larger than 64 KiB";
        "shorten it");
    let text = String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        before.split(|&byte| byte == b'\n').count()
    });
    let not_text = |line| {
        failure!(InvalidInput, "{shown}:{line}: this is not UTF-8";
            "save the file in that encoding")
    };
    text.map(Some).map_err(not_text)
}

/// The kernel's own files belong to the real root, whichever id it has in this namespace.
fn is_real_root() -> bool {
    geteuid().is_root() && fs::metadata("/proc/sys").map_or(true, |it| it.uid() == 0)
}
