//! The directory of `tricklefs run --keep`, as docs/dev/format.md describes it.
//!
//! The files in it say which directories a command may write to, so they are believed only if nobody but
//! this user could have written them.

mod fork;
mod limits;
mod mountpoints;
mod options;

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use host::ids::IdKind;
use host::privacy::Trusting::OwnGroup;
use host::privacy::{first_open_to_others, is_us_or_root, others_may_write};
use host::{Context, OrLog, Result, bail, ensure};
use image_layers::Image;
use rustix::process::geteuid;

pub use self::fork::{Fork, Origin};
pub use self::limits::Limits;
pub use self::options::KeptOptions;
use self::options::without_bom;

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
pub const OPTIONS: &str = "options";
pub const IMAGE: &str = "image";
pub const OVERLAID: &str = "overlaid";
pub const LIMITS: &str = "limits";
const MOUNTPOINTS: &str = "mountpoints";
const STAGED: &str = "options.new";
/// `image` has an image's configuration twice.
const LONGEST_FILE: u64 = 32 << 20;

/// A keep directory that is this user's alone.
pub struct Keep {
    dir: File,
    /// As the user named it.
    name: PathBuf,
    /// Leads to `dir`, whatever other users rename.
    path: PathBuf,
}

/// Whether a run has been recorded in `dir`, by whomever.
pub fn is_keep_directory(dir: &Path) -> bool {
    dir.join(OPTIONS).symlink_metadata().is_ok()
}

/// Whether `dir` has all parts of one, which a project's directory does not by chance.
pub fn is_whole_keep_directory(dir: &Path) -> bool {
    is_keep_directory(dir) && [UPPER, WORK].iter().all(|part| dir.join(part).is_dir())
}

/// Each path is ended by a NUL.
pub fn list_of(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
}

pub fn paths_in(list: &[u8]) -> Vec<PathBuf> {
    let paths = list.split(|&byte| byte == 0).filter(|path| path.starts_with(b"/"));
    paths.map(|path| OsStr::from_bytes(path).into()).collect()
}

impl Keep {
    /// Call it before `namespace::enter`, after which other users cannot be told from root.
    pub fn open(name: &Path) -> Result<Self> {
        let cannot_open = || format!("cannot open {}", name.display());
        let real = name.canonicalize().with_context(cannot_open)?;
        let dir = match File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&real) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                bail!(InvalidInput, "{} is not a directory", name.display())
            }
            Err(error) => {
                // The directory's owner is the more useful thing to hear of.
                let owner = real.metadata().with_context(cannot_open)?.uid();
                check_owner(name, owner)?;
                return Err(error).with_context(cannot_open);
            }
            Ok(dir) => dir,
        };
        let path = match leads_only_to(&real, &dir) {
            true => real,
            false => format!("/proc/self/fd/{}", dir.as_raw_fd()).into(),
        };
        let keep = Self { dir, name: name.into(), path };
        keep.check_owners()?;
        Ok(keep)
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whoever made the directory was root in its runs, and owns what root would.
    pub fn check_owners(&self) -> Result<()> {
        let (name, ours) = (self.name.display(), geteuid().as_raw());
        let found = self.dir.metadata()?;
        // Such as the root of a tmpfs, where nobody can replace another's entries.
        let is_public = found.mode() & libc::S_ISVTX != 0 && is_us_or_root(found.uid());
        if !is_public {
            check_owner(&self.name, found.uid())?;
        }
        ensure!(is_public || !others_may_write(&self.path, &found, OwnGroup), PermissionDenied,
            "other users can write to {name}";
            "if you trust what it holds, run `chmod go-w` on it");
        for part in [UPPER, WORK] {
            let found = match self.path.join(part).symlink_metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let could_be_planted = is_public && is_keep_directory(&self.path);
                    ensure!(!could_be_planted, NotFound, "{name}/{part} is missing";
                        "make that directory");
                    continue;
                }
                found => found.with_context(|| format!("cannot examine {name}/{part}"))?,
            };
            ensure!(found.is_dir(), InvalidInput,
                "{name}/{part} is not a directory, and a symlink is not followed";
                "move the directory itself there");
            // A run can give its root directory to one of the user's subordinate ids.
            let is_subordinate = || {
                let ranges = host::accounts::subordinate_ids(IdKind::User);
                ours != 0 && part == UPPER && ranges.iter().any(|it| it.contains(&found.uid()))
            };
            check_owner(&self.name, found.uid())
                .or_else(|error| is_subordinate().then_some(()).ok_or(error))?;
        }
        Ok(())
    }

    /// The upper gets copies of directories such as /tmp, in which anybody could plant a change.
    /// A public directory stays as it is.
    pub fn close_to_others(&self) -> Result<()> {
        let mode = self.dir.metadata()?.mode() & 0o7777;
        if mode & 0o077 == 0 || mode & libc::S_ISVTX != 0 {
            return Ok(());
        }
        rustix::fs::fchmod(&self.dir, rustix::fs::Mode::from_raw_mode(mode & !0o077))
            .with_context(|| format!("cannot close {} to other users", self.name.display()))
    }

    /// Shuts out other users of the directory until this is dropped.
    pub fn lock(&self) -> Result<()> {
        self.locked(self.dir.try_lock())
    }

    /// Shuts out those who would change it.
    pub fn lock_shared(&self) -> Result<()> {
        self.locked(self.dir.try_lock_shared())
    }

    fn locked(&self, outcome: std::result::Result<(), TryLockError>) -> Result<()> {
        match outcome {
            Err(TryLockError::WouldBlock) => {
                let name = self.name.display();
                bail!(InUse, "{name} is in use by another tricklefs"; "wait for that one to end")
            }
            // NFS cannot lock a directory. The mount itself warns of a second daemon.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
        }
    }

    /// What the file `options` says, if it is there.
    pub fn options(&self) -> Result<Option<KeptOptions>> {
        let parsed = self.read(OPTIONS)?.map(|text| KeptOptions::parse(&text)).transpose();
        parsed.with_context(|| format!("cannot use {}", self.name.join(OPTIONS).display()))
    }

    /// The image that its runs were on, if any.
    pub fn image(&self) -> Result<Option<Image>> {
        let parsed = self.read(IMAGE)?.map(|text| Image::from_json(without_bom(&text))).transpose();
        parsed.with_context(|| format!("cannot use {}", self.name.join(IMAGE).display()))
    }

    /// The directories of `run --overlay`.
    pub fn overlaid(&self) -> Result<Vec<PathBuf>> {
        Ok(paths_in(&self.read(OVERLAID)?.unwrap_or_default()))
    }

    pub fn limits(&self) -> Result<Limits> {
        let parsed = Limits::parse(without_bom(&self.read(LIMITS)?.unwrap_or_default()));
        parsed.with_context(|| format!("cannot use {}", self.name.join(LIMITS).display()))
    }

    /// The content of one of the directory's files, if it is there.
    pub fn read(&self, part: &str) -> Result<Option<Vec<u8>>> {
        let (path, shown) = (self.path.join(part), self.name.join(part));
        let read = || {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let file = match File::options().read(true).custom_flags(flags).open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
                    bail!(InvalidInput, "it is a symlink, which is not followed";
                        "put the file itself there")
                }
                file => file?,
            };
            let found = file.metadata()?;
            ensure!(found.is_file(), InvalidInput, "it is not a regular file");
            check_owner(&self.name, found.uid())?;
            ensure!(!others_may_write(&path, &found, OwnGroup), PermissionDenied,
                "other users can write to it";
                "if you trust what it says, run `chmod go-w` on it");
            ensure!(found.len() <= LONGEST_FILE, InvalidInput, "it is longer than 32 MiB");
            let mut content = Vec::new();
            file.take(LONGEST_FILE).read_to_end(&mut content)?;
            Ok(Some(content))
        };
        read().with_context(|| format!("cannot use {}", shown.display()))
    }

    /// Replaces one of the directory's files, or removes it, durably.
    pub fn write(&self, part: &str, content: Option<&[u8]>) -> io::Result<()> {
        let remove = |path: &Path| match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        };
        let (path, staged) = (self.path.join(part), self.path.join(STAGED));
        if let Some(content) = content {
            remove(&staged)?;
            let mut file =
                File::options().write(true).create_new(true).mode(0o644).open(&staged)?;
            file.write_all(content)?;
            file.sync_all()?;
            fs::rename(staged, path)?;
        } else {
            remove(&path)?;
        }
        self.dir.sync_all()
    }

    /// Refuses a directory that has other uses, where `work` may well be someone's work.
    pub fn check_unused(&self) -> Result<()> {
        let name = self.name.display();
        for entry in fs::read_dir(&self.path).with_context(|| format!("cannot list {name}"))? {
            let entry = entry?.file_name();
            let ours = [UPPER, STAGED, "lost+found"].iter().any(|known| entry == *known)
                || ([WORK, IMAGE, OVERLAID, LIMITS, MOUNTPOINTS].iter().any(|part| entry == *part)
                    && self.path.join(UPPER).is_dir());
            ensure!(ours, InvalidInput, "{name} holds other files";
                "give --keep a new or empty directory");
        }
        Ok(())
    }

    fn clear(&self) -> io::Result<()> {
        // Without `options`, what a kill leaves is not taken for a run's changes.
        [OPTIONS, IMAGE, OVERLAID, LIMITS, MOUNTPOINTS]
            .iter()
            .try_for_each(|it| self.write(it, None))?;
        [WORK, UPPER].iter().try_for_each(|part| host::fs::remove_tree(&self.path.join(part)))
    }

    /// Removes the directory with its changes. Call it after `namespace::enter`.
    pub fn remove(self) -> Result<()> {
        self.clear().with_context(|| format!("cannot remove {}", self.name.display()))?;
        // It may be a mount, or hold files of the user's.
        fs::remove_dir(&self.name).or_debug("remove the keep directory");
        Ok(())
    }

    /// An upper that cannot be listed is taken to have some.
    pub fn has_changes(&self) -> bool {
        match fs::read_dir(self.path.join(UPPER)) {
            Ok(mut entries) => entries.next().is_some(),
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }
}

fn check_owner(dir: &Path, owner: u32) -> Result<()> {
    ensure!(owner == geteuid().as_raw(), PermissionDenied,
        "{} is from a run by user {owner}, whose files stand for root's there", dir.display();
        "run this as that user, and unpack an export if another is to have the changes");
    Ok(())
}

/// Whether `path` names `dir`, and no other user can make it name something else.
fn leads_only_to(path: &Path, dir: &File) -> bool {
    let identity = |found: io::Result<Metadata>| found.ok().map(|it| (it.dev(), it.ino()));
    let is_fixed = |parent| matches!(first_open_to_others(parent, OwnGroup), Ok(None));
    path.parent().is_none_or(is_fixed)
        && identity(path.symlink_metadata()).is_some_and(|it| Some(it) == identity(dir.metadata()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_directory_that_others_can_swap_is_followed_and_not_its_name() {
        let parent = tempfile::tempdir().unwrap();
        fs::set_permissions(parent.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let name = parent.path().join("box");
        fs::create_dir_all(name.join(UPPER).join("ours")).unwrap();
        let keep = Keep::open(&name).unwrap();
        fs::rename(&name, parent.path().join("aside")).unwrap();
        fs::create_dir_all(name.join(UPPER).join("theirs")).unwrap();
        assert!(keep.path().join(UPPER).join("ours").exists());
    }
}
