//! Runs a test in namespaces of its own, by starting the test binary again for that one test.
//!
//! There are up to three processes: the one that cargo started, one that prepares the namespaces as
//! (real or mapped) root, and one that has become the user whom the test asks for.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Stdio, exit};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::fs::{Mode, OFlags};

use super::command::time_limit;
use super::skip::{self, MISSING_TOOLS, SYSTEM_PATH, Skip, skip};
use super::storage::{self, bind, mount_tmpfs};
use super::{Ability, BINARY, Fixture, Storage, User, open, users};

pub type Case = (&'static str, fn(&mut Fixture));

const STAGE: &str = "TRICKLEFS_TEST_STAGE";
const CALL: &str = "TRICKLEFS_TEST_CALL";
/// The one just built, even where `TRICKLEFS_TEST_PROGRAM` names another.
pub const BUILT_BINARY: &str = "/run/bin/upgraded";
const TEST_BINARY: &str = "/run/bin/integration";
const SKIP_PREFIX: &str = "skipped because ";
/// Not 0, which the test runner also returns when it has run nothing.
const PASSED: i32 = 76;
const SKIPPED: i32 = 77;

thread_local! {
    /// Tells apart the sandboxes of one test.
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

/// Who runs a test, on what storage, and with which mount options.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub user: User,
    pub storage: Storage,
    pub options: Vec<String>,
    timeout: Duration,
}

impl Sandbox {
    pub fn new() -> Self {
        Self {
            user: User::AnyRoot,
            storage: Storage::Tmpfs,
            options: Vec::new(),
            timeout: time_limit(120),
        }
    }

    pub fn user(self, user: User) -> Self {
        Self { user, ..self }
    }

    pub fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    pub fn option(mut self, option: &str) -> Self {
        self.options.push(option.to_owned());
        self
    }

    pub fn timeout(self, seconds: u64) -> Self {
        Self { timeout: time_limit(seconds), ..self }
    }

    /// Runs `body` in the sandbox. A test may call this several times, always in the same order.
    pub fn run(&self, body: impl FnOnce(&mut Fixture)) {
        self.enter(|| self.with_fixture("test", body));
    }

    /// Runs many cases in one sandbox, each with a fresh fixture, and names all that fail. Cases
    /// may be left out for just the abilities that it `lacks`.
    pub fn run_all(&self, cases: &[Case], lacks: &[Ability]) {
        self.enter(|| {
            let wanted = env::var("TRICKLEFS_TEST_CASE").unwrap_or_default();
            let (mut failed, mut lacking, mut unused) = (Vec::new(), None, lacks.to_vec());
            for &(name, case) in cases.iter().filter(|(name, _)| name.contains(&wanted)) {
                eprintln!("case {name}");
                let Err(payload) = catch_unwind(|| self.with_fixture(name, case)) else { continue };
                match payload.downcast::<Skip>().as_deref() {
                    Ok(Skip::Lacks(ability)) if lacks.contains(ability) => {
                        unused.retain(|it| it != ability)
                    }
                    Ok(Skip::Lacks(ability)) => lacking = Some(format!("it needs {ability:?}")),
                    Ok(Skip::Machine(reason)) => lacking = Some(reason.clone()),
                    Err(_) => failed.push(name),
                }
            }
            assert!(failed.is_empty(), "failed cases: {failed:?}");
            if let Some(reason) = lacking {
                skip(&reason);
            }
            assert!(unused.is_empty() || !wanted.is_empty(), "no case needs {unused:?}");
        });
    }

    fn with_fixture(&self, name: &str, body: impl FnOnce(&mut Fixture)) {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let mut fixture = Fixture::new(self, name);
        body(&mut fixture);
        fixture.finish();
    }

    fn enter(&self, body: impl FnOnce()) {
        let call = CALLS.replace(CALLS.get() + 1).to_string();
        let Ok(stage) = env::var(STAGE) else { return self.supervise(&call) };
        if env::var(CALL).unwrap() != call {
            return;
        }
        start_watchdog(self.timeout);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if stage == "prepare" {
                self.prepare();
            }
            body();
        }));
        let Err(payload) = outcome else { exit(PASSED) };
        let reason = match payload.downcast::<Skip>().map(|skip| *skip) {
            Ok(Skip::Machine(reason)) => reason,
            Ok(Skip::Lacks(ability)) => format!("it needs {ability:?}"),
            Err(failure) => {
                let message = failure.downcast::<String>().unwrap_or_default();
                skip::missed_tool(&message).unwrap_or_else(|| exit(1))
            }
        };
        eprintln!("\n{SKIP_PREFIX}{reason}");
        exit(SKIPPED)
    }

    fn supervise(&self, call: &str) {
        let Some(mut command) = users::namespace_launcher() else {
            return skip::report(&test_name(), "this user cannot make namespaces");
        };
        // A file rather than a pipe, which a stuck process would hold open.
        let mut log = tempfile::tempfile().unwrap();
        // The shell is process 1, and reaps the daemons. A runner in the background ignores signals.
        command
            .args(["env", "--default-signal=HUP,INT,QUIT"])
            .args(["sh", "-c", r#""$@"; exit $?"#, "init"])
            .arg(env::current_exe().unwrap())
            .args(test_arguments());
        command.env(STAGE, "prepare").env(CALL, call).env_remove("XDG_RUNTIME_DIR");
        let (own, built) = (env::var("PATH").unwrap(), skip::built_tools());
        command.env(
            "PATH",
            format!("/run/bin:{own}:{}:{SYSTEM_PATH}:{MISSING_TOOLS}", built.display()),
        );
        command.env("XDG_CONFIG_HOME", "/run/config").env("TMPDIR", "/run/tmp").env("LC_ALL", "C");
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log.try_clone().unwrap());
        let mut child = command.spawn().unwrap();
        let deadline = Instant::now() + self.timeout + Duration::from_secs(10);
        while child.try_wait().unwrap().is_none() {
            if Instant::now() > deadline {
                child.kill().unwrap();
            }
            thread::sleep(Duration::from_millis(5));
        }
        let mut output = Vec::new();
        log.rewind().unwrap();
        log.read_to_end(&mut output).unwrap();
        let output = String::from_utf8_lossy(&output);
        println!("{output}");
        match child.wait().unwrap().code() {
            Some(PASSED) => {}
            Some(SKIPPED) => {
                skip::report(
                    &test_name(),
                    output.lines().find_map(|line| line.strip_prefix(SKIP_PREFIX)).unwrap(),
                );
            }
            code => panic!("failed with {code:?} in {self:?}"),
        }
    }

    /// Returns only if this process is already the wanted user.
    fn prepare(&self) {
        let program = env::var("TRICKLEFS_TEST_PROGRAM");
        let program = program.as_deref().unwrap_or(env!("CARGO_BIN_EXE_tricklefs"));
        let built = (env!("CARGO_BIN_EXE_tricklefs"), BUILT_BINARY);
        let programs = [(program, BINARY), built, ("/proc/self/exe", TEST_BINARY)];
        let programs = programs.map(|(source, target)| (open(source, OFlags::RDONLY), target));
        mount_tmpfs("/run", "mode=755");
        mount_tmpfs("/dev/shm", "mode=1777");
        mount_tmpfs("/run/tmp", "mode=1777");
        fs::create_dir("/run/bin").unwrap();
        for (program, target) in programs {
            File::create(target).unwrap();
            bind(format!("/proc/self/fd/{}", program.as_raw_fd()), target);
        }
        cover_tmp();
        skip::watch_missing_tools();
        if fs::exists("/etc/tricklefs").unwrap() {
            mount_tmpfs("/etc/tricklefs", "mode=755");
        }
        users::prepare();
        if let Err(error) = File::options().read(true).write(true).open("/dev/fuse") {
            skip(&format!("/dev/fuse cannot be opened: {error}"));
        }
        self.storage.prepare();
        env::set_current_dir("/run").unwrap();
        self.user.require();
        if self.user.is_tester() {
            for directory in [storage::LOWERS, storage::UPPERS] {
                std::os::unix::fs::chown(directory, Some(users::TESTER), Some(users::TESTER))
                    .unwrap();
            }
            let status = self
                .user
                .command(TEST_BINARY)
                .args(test_arguments())
                .env(STAGE, "user")
                .status()
                .unwrap();
            exit(status.code().unwrap_or(1));
        }
    }
}

/// Hides the machine's /tmp, where `status` would find the sockets of real mounts. Tools there stay in reach.
fn cover_tmp() {
    let path = env::var_os("PATH").unwrap();
    let tools = env::split_paths(&path).filter(|directory| directory.starts_with("/tmp"));
    let tools: Vec<_> =
        tools.filter_map(|directory| Some((File::open(&directory).ok()?, directory))).collect();
    mount_tmpfs("/tmp", "mode=1777");
    for (hidden, directory) in tools {
        fs::create_dir_all(&directory).unwrap();
        bind(format!("/proc/self/fd/{}", hidden.as_raw_fd()), directory);
    }
}

/// Writes the machine's configuration file, in a bare `/etc` that only this sandbox sees.
pub fn configure_machine(text: &str) {
    super::sh(
        "mkdir /run/own-etc; cp -L /etc/passwd /etc/group /run/own-etc; mount --bind /run/own-etc /etc",
    );
    fs::create_dir("/etc/tricklefs").unwrap();
    fs::write("/etc/tricklefs/config.toml", text).unwrap();
}

fn test_name() -> String {
    thread::current().name().expect("the test runner names its threads").to_owned()
}

fn test_arguments() -> [String; 5] {
    [&test_name(), "--exact", "--nocapture", "--include-ignored", "--quiet"].map(str::to_owned)
}

fn start_watchdog(timeout: Duration) {
    thread::spawn(move || {
        thread::sleep(timeout);
        eprintln!("the test is still running after {timeout:?}");
        // A process that waits for a FUSE reply ignores even SIGKILL; a forced unmount frees it.
        for (mountpoint, kind) in storage::mounts() {
            if kind.starts_with("fuse") && mountpoint.starts_with("/run") {
                let outcome = nix::mount::umount2(&mountpoint, nix::mount::MntFlags::MNT_FORCE);
                eprintln!("aborting {}: {outcome:?}", mountpoint.display());
            }
        }
        exit(1);
    });
}
