//! Checks of the filesystem that would hold an upper layer.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use fuse_overlay::Mount;
use host::scratch::Scratch;
use host::{Error, Result, ensure, failure, mount_table};
use rustix::fs::{CWD, FileType, Mode, RenameFlags, XattrFlags};
use terminal::output;

use super::finding::Finding;
use super::finding::Verdict::{Limit, Problem};

struct Ability {
    name: &'static str,
    /// Gets an empty directory.
    attempt: fn(&Path) -> io::Result<()>,
    without: &'static str,
    remedy: &'static str,
}

const LOCAL_DISK: &str = "put upper layers on ext4, XFS or btrfs";

const ABILITIES: [Ability; 6] = [
    Ability {
        name: "whiteouts",
        attempt: |dir| {
            let kind = FileType::CharacterDevice;
            Ok(rustix::fs::mknodat(CWD, dir.join("whiteout"), kind, Mode::empty(), 0)?)
        },
        without: "deletions are kept as .wh. files, which kernel overlay does not read",
        remedy: LOCAL_DISK,
    },
    Ability {
        name: "xattrs",
        attempt: |dir| Ok(rustix::fs::setxattr(dir, "user.trial", b"y", XattrFlags::empty())?),
        without: "renaming a lower directory may give EXDEV, and setxattr gives ENOTSUP",
        remedy: LOCAL_DISK,
    },
    Ability {
        name: "RENAME_WHITEOUT",
        attempt: |dir| rename(dir, RenameFlags::WHITEOUT),
        without: "renaming a lower file takes two steps",
        remedy: LOCAL_DISK,
    },
    Ability {
        name: "RENAME_EXCHANGE",
        attempt: |dir| rename(dir, RenameFlags::EXCHANGE),
        without: "replacing a large file by rename waits for the disk",
        remedy: LOCAL_DISK,
    },
    Ability {
        name: "reflink",
        attempt: |dir| {
            File::create(dir.join("source"))?.write_all(&[1; 8192])?;
            let clone = File::create(dir.join("clone"))?;
            Ok(rustix::fs::ioctl_ficlone(clone, File::open(dir.join("source"))?)?)
        },
        without: "a copy-up copies the data",
        remedy: "for instant copy-ups, keep all layers on one XFS or btrfs filesystem",
    },
    Ability {
        name: "cachestat",
        attempt: |dir| host::unwritten(File::create(dir.join("file"))?, &(0..0)).map(drop),
        without: "files written behind the daemon's back count as wholly dirty",
        remedy: "use Linux 6.5 or later, and a seccomp profile that allows the call",
    },
];

fn rename(dir: &Path, flags: RenameFlags) -> io::Result<()> {
    let (from, to) = (dir.join("from"), dir.join("to"));
    File::create(&from)?;
    File::create(&to)?;
    Ok(rustix::fs::renameat_with(CWD, from, CWD, to, flags)?)
}

pub fn examine(dir: &Path) -> Vec<Finding> {
    let scratch = match Scratch::new(dir, "tricklefs-doctor") {
        Ok(scratch) => scratch,
        Err(error) => {
            let problem = error.remedy("choose a directory that you can write to");
            return vec![Finding::new("filesystem", Problem, Err(problem))];
        }
    };
    let abilities = ABILITIES.iter().map(|Ability { name, attempt, without, remedy }| {
        let place = scratch.path().join(name);
        let outcome = fs::create_dir(&place).and_then(|()| attempt(&place)).map_err(
            |error| failure!(Unsupported, "{}, so {without}", Error::from(error); "{remedy}"),
        );
        Finding::new(name, Limit, outcome.map(|()| "supported".to_owned()))
    });
    let ordering =
        Mount::check_ordering(dir).map(|()| "a large rename does not wait for the disk".to_owned());
    let own = [
        Finding::new("filesystem", Limit, describe(dir)),
        Finding::new("ordering", Limit, ordering),
    ];
    own.into_iter().chain(abilities).collect()
}

fn describe(dir: &Path) -> Result<String> {
    let kind = mount_table::kind_at(dir)
        .map_err(|error| Error::io("cannot read the mount table", error).remedy("mount /proc"))?;
    let volume = rustix::fs::statvfs(dir)?;
    let is_on_disk = !matches!(kind.as_str(), "tmpfs" | "ramfs");
    ensure!(is_on_disk, Unsupported, "{kind}, so nothing survives a restart"; "{LOCAL_DISK}");
    Ok(format!("{kind}, {} free", output::size(volume.f_bavail * volume.f_frsize)))
}
