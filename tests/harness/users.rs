//! The kinds of user that mount overlays.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::{CWD, FileType, Gid, Mode, Uid};

use super::{bind, require_tool, set_mode, skip};

/// The uid and gid of an account that exists only inside sandboxes.
pub const TESTER: u32 = 61_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    /// Real root if that is who runs the tests, else root of a user namespace.
    AnyRoot,
    /// Real root.
    Root,
    /// Root of a user namespace that maps `TESTER` alone.
    SingleId,
    /// Root of a user namespace that maps `TESTER` and 65,536 subordinate ids.
    SubordinateIds,
    /// `TESTER` without a namespace or a capability, mounting through fusermount3.
    Ordinary,
    /// The same, but with no entry in /etc/subuid.
    OrdinaryWithoutSubordinateIds,
}

impl User {
    /// A command that real root starts as this user. A namespace's root gets its own mount namespace.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        if !self.is_tester() {
            return Command::new(program);
        }
        let mut command = Command::new("setpriv");
        command
            .args([format!("--reuid={TESTER}"), format!("--regid={TESTER}")])
            .arg("--clear-groups");
        match self {
            Self::SingleId => command.args(["unshare", "--mount", "--map-root-user"]),
            Self::SubordinateIds => {
                command.args(["unshare", "--mount", "--map-root-user", "--map-auto"])
            }
            _ => &mut command,
        };
        command
            .arg(program)
            .env("USER", "tester")
            .env("LOGNAME", "tester")
            .env("HOME", "/run/home");
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{TESTER}"));
        command
    }

    pub(super) fn is_tester(self) -> bool {
        !matches!(self, Self::AnyRoot | Self::Root)
    }

    pub(super) fn require(self) {
        if self != Self::AnyRoot && !is_real_root() {
            skip("it needs real root");
        }
        match self {
            Self::SubordinateIds => drop(require_tool("newuidmap")),
            Self::OrdinaryWithoutSubordinateIds => {
                cover("subuid", "");
                cover("subgid", "");
            }
            _ => {}
        }
    }
}

/// How many uids this user namespace maps.
pub fn mapped_ids() -> u64 {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap();
    map.lines().map(|line| line.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()).sum()
}

pub fn is_real_root() -> bool {
    rustix::process::geteuid().is_root() && mapped_ids() == u64::from(u32::MAX)
}

/// `unshare`, with the best user namespace that the caller can have if one is needed.
pub fn namespace_launcher() -> Option<Command> {
    fn unshare(user_flags: &[&str]) -> Command {
        let mut command = Command::new("unshare");
        command.args(user_flags).args([
            "--mount",
            "--net",
            "--ipc",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]);
        command
    }
    static USER_FLAGS: LazyLock<Option<&[&str]>> = LazyLock::new(|| {
        let choices: [&[&str]; 3] = [&[], &["--map-root-user", "--map-auto"], &["--map-root-user"]];
        choices
            .into_iter()
            .find(|flags| unshare(flags).arg("true").output().is_ok_and(|run| run.status.success()))
    });
    USER_FLAGS.map(unshare)
}

/// Adds `TESTER` and a `/dev/fuse` that it may open, in this mount namespace only.
pub fn prepare() {
    if !is_real_root() {
        // Control sockets go to the real user's runtime directory.
        let map = fs::read_to_string("/proc/self/uid_map").unwrap();
        let directory = format!("/run/user/{}", map.split_whitespace().nth(1).unwrap());
        fs::create_dir_all(&directory).unwrap();
        return set_mode(directory, 0o700);
    }
    fs::create_dir("/run/etc").unwrap();
    let existing = |name: &str| fs::read_to_string(format!("/etc/{name}")).unwrap();
    cover(
        "passwd",
        &format!("tester:x:{TESTER}:{TESTER}::/run/home:/bin/sh\n{}", existing("passwd")),
    );
    cover("group", &format!("tester:x:{TESTER}:\n{}", existing("group")));
    cover("subuid", "tester:2000000:65536\n");
    cover("subgid", "tester:2000000:65536\n");
    for directory in ["/run/home".to_owned(), format!("/run/user/{TESTER}")] {
        fs::create_dir_all(&directory).unwrap();
        std::os::unix::fs::chown(&directory, Some(TESTER), Some(TESTER)).unwrap();
        set_mode(&directory, 0o700);
    }
    if let Ok(fuse) = rustix::fs::stat("/dev/fuse") {
        rustix::fs::mknodat(
            CWD,
            "/run/etc/fuse",
            FileType::CharacterDevice,
            Mode::empty(),
            fuse.st_rdev,
        )
        .unwrap();
        set_mode("/run/etc/fuse", 0o666);
        bind("/run/etc/fuse", "/dev/fuse");
    }
}

fn cover(name: &str, content: &str) {
    let (copy, original) = (format!("/run/etc/{name}"), format!("/etc/{name}"));
    fs::write(&copy, content).unwrap();
    set_mode(&copy, 0o644);
    if fs::exists(&original).unwrap() {
        bind(copy, original);
    }
}

/// Runs `body` on a thread whose uid and gid are `id`, with these supplementary groups and no capability.
pub fn as_user<T: Send>(id: u32, groups: &[u32], body: impl FnOnce() -> T + Send) -> T {
    let groups: Vec<Gid> = groups.iter().map(|&group| Gid::from_raw(group)).collect();
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    let outcome = std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            rustix::thread::set_thread_groups(&groups).unwrap();
            rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
            rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
            body()
        });
        thread.join()
    });
    outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}
