//! One overlay: its layers, its mount and its daemon.

use std::collections::BTreeMap;
use std::env::set_current_dir;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use super::command::{daemons, try_signal};
use super::layers::abridge;
use super::skip::Skip;
use super::storage::{LOWERS, UPPERS, mount_kind};
use super::users::{is_real_root, mapped_ids};
use super::{
    Format, Sandbox, Snapshot, Storage, mkdir, populate, succeed, tree, tricklefs, unmount,
    wait_for_exit,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Tricklefs,
    Kernel,
}

/// Something that not every user or storage has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ability {
    /// Devices and `trusted.` xattrs.
    RealRoot,
    /// Mounting other filesystems, and overriding permissions.
    AnyRoot,
    /// Owners other than the caller.
    OtherIds,
    UpperXattrs,
    /// The device 0:0 on the upper filesystem.
    WhiteoutDevices,
    /// RENAME_EXCHANGE on the upper filesystem.
    Exchange,
    /// A kernel that can send a dead server's requests again.
    Resend,
    /// The names of a lower hard link part at the first change, as they do without `index=on`.
    PartingLinks,
}

/// The public fields may be changed before mounting.
pub struct Fixture {
    /// An empty directory for whatever else the test needs.
    pub root: PathBuf,
    /// Topmost first.
    pub lowers: Vec<PathBuf>,
    pub data_lowers: Vec<PathBuf>,
    pub upper: PathBuf,
    pub work: PathBuf,
    pub mountpoint: PathBuf,
    /// Leave out the upper and work directories.
    pub lowers_only: bool,
    pub options: Vec<String>,
    pub program: Program,
    /// A command to start the daemon through, such as `prlimit --nofile=256`.
    pub wrapper: Vec<String>,
    pub storage: Storage,
    mounted: bool,
    /// The process that serves the mount, and its parent.
    daemon: Option<u32>,
    supervisor: Option<u32>,
    lower_snapshots: Vec<Snapshot>,
}

impl Fixture {
    pub(super) fn new(sandbox: &Sandbox, name: &str) -> Self {
        let program = if std::env::var_os("TRICKLEFS_TEST_KERNEL").is_some() {
            Program::Kernel
        } else {
            Program::Tricklefs
        };
        Self::named(name, sandbox.storage, sandbox.options.clone(), program)
    }

    /// A second overlay with the same storage and options, and no layers yet.
    pub fn sibling(&self, name: &str) -> Self {
        let name = format!("{}-{name}", self.root.file_name().unwrap().display());
        Self::named(&name, self.storage, self.options.clone(), self.program)
    }

    fn named(name: &str, storage: Storage, options: Vec<String>, program: Program) -> Self {
        let root = Path::new(LOWERS).join(name);
        let writable =
            if storage.holds_lowers() { root.clone() } else { Path::new(UPPERS).join(name) };
        let (upper, work, mountpoint) =
            (writable.join("upper"), writable.join("work"), root.join("merged"));
        [&upper, &work, &mountpoint].into_iter().for_each(mkdir);
        Self {
            root,
            lowers: Vec::new(),
            data_lowers: Vec::new(),
            upper,
            work,
            mountpoint,
            lowers_only: false,
            options,
            program,
            wrapper: Vec::new(),
            storage,
            mounted: false,
            daemon: None,
            supervisor: None,
            lower_snapshots: Vec::new(),
        }
    }

    /// Adds a lower on top of those made so far, and returns its path. See `layers` for the entries.
    #[track_caller]
    pub fn lower(&mut self, entries: &[&str]) -> PathBuf {
        let path = self.root.join(format!("lower{}", self.lowers.len()));
        populate(&path, entries);
        self.lowers.insert(0, path.clone());
        path
    }

    /// Puts the upper and work directories under `directory`.
    pub fn move_upper_to(&mut self, directory: impl AsRef<Path>) {
        (self.upper, self.work) =
            (directory.as_ref().join("upper"), directory.as_ref().join("work"));
        mkdir(&self.upper);
        mkdir(&self.work);
    }

    /// Makes the unmounted upper the topmost lower, under a new and empty upper.
    pub fn commit(&mut self) {
        self.lowers.insert(0, self.upper.clone());
        self.move_upper_to(self.upper.with_file_name("next"));
    }

    pub fn option(&mut self, option: &str) {
        self.options.push(option.to_owned());
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.options.iter().any(|given| given == option)
    }

    pub fn disables(&self, feature: &str) -> bool {
        let lists = self.options.iter().filter_map(|option| option.strip_prefix("disable="));
        lists.flat_map(|list| list.split(':')).any(|name| name == feature)
    }

    pub fn can(&self, ability: Ability) -> bool {
        match ability {
            Ability::RealRoot => is_real_root(),
            Ability::AnyRoot => rustix::process::geteuid().is_root(),
            Ability::OtherIds => self.can(Ability::AnyRoot) && mapped_ids() > 60_000,
            Ability::UpperXattrs => {
                self.storage != Storage::Ramfs && !self.disables("upper_xattrs")
            }
            Ability::WhiteoutDevices => {
                !matches!(self.storage, Storage::KernelOverlay | Storage::Fuse)
                    && !self.disables("whiteout_devices")
            }
            Ability::Exchange => !self.disables("rename_flags"),
            Ability::PartingLinks => !self.has_option("index=on"),
            Ability::Resend => super::kernel_is_at_least(6, 9) && !self.disables("resend"),
        }
    }

    /// Without the ability, a test is skipped aloud, unless its row of the matrix names the lack.
    pub fn require(&self, ability: Ability) {
        if !self.can(ability) {
            std::panic::resume_unwind(Box::new(Skip::Lacks(ability)));
        }
    }

    /// The xattr namespace of this mount's markers.
    pub fn namespace(&self) -> &'static str {
        if is_real_root() && !self.has_option("userxattr") { "trusted" } else { "user" }
    }

    /// The kernel's layer format for this user.
    pub fn format(&self) -> Format {
        if self.namespace() == "trusted" { Format::Trusted } else { Format::UserXattr }
    }

    /// The argument of `-o`.
    pub fn option_string(&self) -> String {
        let escape = |path: &PathBuf| {
            path.to_str().unwrap().replace('\\', r"\\").replace(':', r"\:").replace(',', r"\,")
        };
        let mut text =
            format!("lowerdir={}", self.lowers.iter().map(escape).collect::<Vec<_>>().join(":"));
        text.extend(self.data_lowers.iter().map(|layer| format!("::{}", escape(layer))));
        if !self.lowers_only {
            text += &format!(",upperdir={},workdir={}", escape(&self.upper), escape(&self.work));
        }
        text.extend(self.options.iter().map(|option| format!(",{option}")));
        text
    }

    /// Mounts, and makes the mountpoint the current directory.
    #[track_caller]
    pub fn mount(&mut self) {
        if let Err(message) = self.try_mount() {
            panic!("cannot mount {}: {message}", self.option_string());
        }
    }

    /// Either outcome holds what the program wrote to standard error.
    pub fn try_mount(&mut self) -> Result<String, String> {
        assert!(!self.mounted);
        self.lower_snapshots = self
            .lowers
            .iter()
            .chain(&self.data_lowers)
            .map(|lower| Snapshot::take(self.root.join(lower)))
            .collect();
        let warnings = match self.program {
            Program::Tricklefs => self.start_daemon()?,
            Program::Kernel => {
                let defaults = if self.namespace() == "trusted" {
                    "redirect_dir=on,xino=on"
                } else {
                    "userxattr"
                };
                let options = format!("{defaults},{}", self.option_string());
                mount_kind("overlay", &self.mountpoint, &options)
                    .map_err(|errno| errno.to_string())?;
                String::new()
            }
        };
        self.mounted = true;
        set_current_dir(&self.mountpoint).unwrap();
        Ok(warnings)
    }

    fn start_daemon(&mut self) -> Result<String, String> {
        let others = daemons();
        let mut words = self.wrapper.iter().map(String::as_str).chain([super::BINARY]);
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .arg("-o")
            .arg(self.option_string())
            .arg(&self.mountpoint)
            .current_dir(&self.root);
        let output = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        if !output.status.success() {
            return Err(stderr);
        }
        let new: Vec<_> = daemons().into_iter().filter(|pid| !others.contains(pid)).collect();
        self.daemon = new.iter().copied().max();
        self.supervisor = new.iter().copied().min().filter(|_| new.len() > 1);
        assert!(self.daemon.is_some(), "the mount left no daemon: {stderr}");
        Ok(stderr)
    }

    pub fn daemon(&self) -> u32 {
        self.daemon.expect("a daemon was started")
    }

    pub fn supervisor(&self) -> u32 {
        self.supervisor.expect("a supervisor was started")
    }

    /// SIGKILL goes to the supervisor first, so that no other server takes over.
    pub fn signal_daemon(&self, signal: Signal) {
        if signal == Signal::KILL && self.supervisor.is_some() {
            self.kill_supervisor();
        }
        self.signal_server(signal);
    }

    pub fn signal_server(&self, signal: Signal) {
        try_signal(self.daemon(), signal).unwrap();
    }

    /// Makes this mount a disk that hangs, until it gets SIGCONT.
    pub fn stop_server(&self) {
        self.signal_server(Signal::STOP);
        let tasks = format!("/proc/{}/task", self.daemon());
        let has_stopped =
            |task: &String| super::read(format!("{tasks}/{task}/stat")).contains(") T ");
        super::eventually("the server has stopped", || super::list(&tasks).iter().all(has_stopped));
    }

    pub fn kill_supervisor(&self) {
        try_signal(self.supervisor(), Signal::KILL).unwrap();
        wait_for_exit(self.supervisor());
    }

    /// Returns once another server has taken over.
    #[track_caller]
    pub fn kill_server(&mut self) {
        self.signal_server(Signal::KILL);
        self.find_next_server();
    }

    #[track_caller]
    pub fn upgrade(&mut self) {
        succeed(
            Command::new(super::sandbox::BUILT_BINARY)
                .arg("upgrade")
                .arg(&self.mountpoint)
                .current_dir(&self.root),
        );
        self.find_next_server();
    }

    #[track_caller]
    pub fn find_next_server(&mut self) {
        let old = self.daemon;
        super::eventually("another server answers", || {
            self.daemon = self.status()["pid"].as_u64().map(|pid| pid as u32);
            self.daemon.is_some() && self.daemon != old
        });
    }

    /// Unmounts as an engine does, leaving the daemon to drain.
    #[track_caller]
    pub fn unmount_without_waiting(&mut self) {
        set_current_dir(&self.root).unwrap();
        unmount(&self.mountpoint);
        self.mounted = false;
    }

    /// Unmounts, waits for the daemon, and checks that no lower has changed.
    #[track_caller]
    pub fn unmount(&mut self) {
        self.unmount_without_waiting();
        self.daemon.take().into_iter().chain(self.supervisor.take()).for_each(wait_for_exit);
        self.lower_snapshots.drain(..).for_each(|snapshot| snapshot.assert_unchanged());
    }

    /// Clears away the mount of a daemon that was killed.
    pub fn bury_daemon(&mut self) {
        wait_for_exit(self.daemon());
        self.unmount();
    }

    #[track_caller]
    pub fn remount(&mut self) {
        self.unmount();
        self.mount();
    }

    /// For a test that changes a lower on purpose while it is mounted.
    pub fn allow_lower_changes(&mut self) {
        self.lower_snapshots.clear();
    }

    /// Asserts the whole merged tree, both now and after a remount.
    #[track_caller]
    pub fn expect_tree(&mut self, entries: &[impl AsRef<str>]) {
        let abridged = |entry: &str| match entry.split_once('=') {
            Some((path, content)) => format!("{path}={}", abridge(content.as_bytes())),
            None => entry.to_owned(),
        };
        let mut expected: Vec<String> =
            entries.iter().map(|entry| abridged(entry.as_ref())).collect();
        expected.sort();
        assert_eq!(tree(&self.mountpoint), expected, "on the live mount");
        self.remount();
        assert_eq!(tree(&self.mountpoint), expected, "after a remount");
    }

    /// The output of `tricklefs status --json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        let json = succeed(
            tricklefs().args(["status", "--json"]).arg(&self.mountpoint).current_dir(&self.root),
        );
        serde_json::from_str(&json).unwrap()
    }

    /// The FUSE requests that `action` causes, by name. Forgets come at the kernel's whim, and are left out.
    #[track_caller]
    pub fn requests_during(&self, action: impl FnOnce()) -> BTreeMap<String, u64> {
        let count = || {
            serde_json::from_value::<BTreeMap<String, u64>>(self.status()["requests"].take())
                .unwrap()
        };
        let before = count();
        action();
        let mut requests = count();
        requests.iter_mut().for_each(|(name, total)| *total -= before.get(name).unwrap_or(&0));
        requests.retain(|name, total| *total > 0 && !name.contains("forget"));
        requests
    }

    /// Ends a test that passed. It may have unmounted by other means.
    #[track_caller]
    pub fn finish(mut self) {
        if self.mounted && super::is_mounted(&self.mountpoint) {
            self.unmount();
        }
    }
}
