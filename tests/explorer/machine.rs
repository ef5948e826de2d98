//! A disk with an overlay on it, on which steps are taken. Each thread of the explorer has one.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::device::{Backing, Device};
use super::filesystems::Filesystem;
use super::log::Image;
use super::tree::{Tree, make_layer, read_tree};
use super::workloads::{Step, Workload};
use crate::harness::*;

/// What the steps run on.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub filesystem: Filesystem,
    pub workload: &'a Workload,
    /// Mount options besides the workload's.
    pub options: &'a str,
    /// No overlay: a careful program takes the steps on the filesystem itself.
    pub plain: bool,
}

/// What a step that did not fail says about durability.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    AsPromised,
    /// The daemon met a write error, and this step has no way to report it.
    Unknown,
}

pub struct Machine {
    pub device: Device,
    root: PathBuf,
    disk: PathBuf,
    merged: PathBuf,
    blank: HashMap<Filesystem, Image>,
    daemons: Vec<u32>,
}

fn run(arguments: &[&str], mountpoint: &Path, rest: &[&str]) -> io::Result<Vec<u8>> {
    stdout_of(tricklefs().args(arguments).arg(mountpoint).args(rest).output()?)
}

fn stdout_of(output: std::process::Output) -> io::Result<Vec<u8>> {
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
    }
}

/// A program that another thread is starting holds our descriptors for a moment.
fn unmount_if_mounted(mountpoint: &Path) {
    eventually("a mount is unused", || nix::mount::umount(mountpoint) != Err(nix::Error::EBUSY));
}

impl Machine {
    pub fn new(root: PathBuf, backing: Backing) -> Self {
        let (disk, merged) = (root.join("disk"), root.join("merged"));
        [&disk, &merged].into_iter().for_each(mkdir);
        let device = Device::attach(backing);
        Self { device, root, disk, merged, blank: HashMap::new(), daemons: Vec::new() }
    }

    pub fn lower(&self, setup: Setup) -> PathBuf {
        match (setup.plain, setup.workload.lower_on_disk) {
            (true, _) => self.upper(),
            (false, true) => self.disk.join("lower"),
            (false, false) => self.root.join("lower"),
        }
    }

    pub fn upper(&self) -> PathBuf {
        self.disk.join("upper")
    }

    fn view(&self, setup: Setup) -> PathBuf {
        if setup.plain { self.upper() } else { self.merged.clone() }
    }

    /// Mounts a new filesystem with the workload's layers, all durable. Returns their merged tree.
    pub fn install(&mut self, setup: Setup) -> Tree {
        self.switch_off();
        let filesystem = setup.filesystem;
        let blank = self.blank.entry(filesystem).or_insert_with(|| filesystem.make(&self.device));
        self.device.load(blank.clone());
        filesystem.mount(&self.device, &self.disk).unwrap();
        let lower = self.lower(setup);
        if lower.exists() {
            remove(&lower);
        }
        make_layer(&lower, setup.workload.lower);
        make_layer(&self.upper(), setup.workload.upper);
        mkdir(self.disk.join("work"));
        self.sync_disk().unwrap();
        let mut tree = read_tree(&lower).unwrap();
        tree.extend(read_tree(&self.upper()).unwrap());
        tree
    }

    /// Starts up from `image`, as far as the filesystem.
    pub fn boot(&mut self, setup: Setup, image: Image) -> Result<(), String> {
        self.switch_off();
        self.device.load(image);
        setup.filesystem.repair(&self.device)?;
        setup.filesystem.mount(&self.device, &self.disk)
    }

    /// Kills the daemons, and unmounts the disk cleanly.
    pub fn switch_off(&mut self) {
        self.end_daemons(Signal::KILL);
        unmount_if_mounted(&self.disk);
        // Another worker's child may have inherited a file there, and holds it until its exec.
        let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::EXCL;
        eventually("the disk is free", || {
            crate::harness::try_open(&self.device.path, flags).is_ok()
        });
    }

    pub fn end_daemons(&mut self, signal: Signal) {
        // A supervisor that outlived its server for a moment has started another.
        while let live @ [_, ..] = &self.live_daemons()[..] {
            for &pid in live {
                let sent = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
                assert!(matches!(sent, Ok(()) | Err(Errno::SRCH)));
            }
            live.iter().copied().for_each(wait_for_exit);
        }
        self.daemons.drain(..).for_each(wait_for_exit);
        unmount_if_mounted(&self.merged);
    }

    fn live_daemons(&self) -> Vec<u32> {
        let option = format!("log_file={},", self.log_file().display());
        let is_ours = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.contains(&option))
        };
        daemons().into_iter().filter(is_ours).collect()
    }

    pub fn mount(&mut self, setup: Setup) -> io::Result<()> {
        if setup.plain {
            return Ok(());
        }
        write(self.log_file(), "");
        let options = format!(
            "lowerdir={},upperdir={disk}/upper,workdir={disk}/work,log_file={},flush_age=1h,busy_poll=0,{},{}",
            self.lower(setup).display(),
            self.log_file().display(),
            setup.workload.options,
            setup.options,
            disk = self.disk.display(),
        );
        let mounted = match setup.workload.steps.contains(&Step::Syncfs) {
            true => stdout_of(mount_fuseblk(&options, &self.merged)),
            false => run(&["-o", &options], &self.merged, &[]),
        };
        self.daemons.extend(self.live_daemons());
        mounted.map(drop)
    }

    fn log_file(&self) -> PathBuf {
        self.root.join("log")
    }

    /// Whether the last mount had something to repair.
    pub fn has_warned(&self) -> bool {
        read(self.log_file()).to_lowercase().contains("warn")
    }

    pub fn tree(&self, setup: Setup) -> Result<Tree, String> {
        read_tree(&self.view(setup))
    }

    pub fn commit(&self, setup: Setup) -> io::Result<()> {
        setup.filesystem.commit(&self.device, &self.disk)
    }

    pub fn sync_disk(&self) -> io::Result<()> {
        rustix::fs::syncfs(File::open(&self.disk)?)?;
        self.device.sync()
    }

    /// Takes a step that works on files. `None` for any other. `data` is what it writes.
    pub fn call(&self, setup: Setup, step: Step, data: &[u8]) -> Option<io::Result<()>> {
        let at = |path| self.view(setup).join(path);
        let writable = |path| File::options().write(true).open(at(path));
        let fsync = |path| File::open(at(path))?.sync_all();
        Some(match step {
            Step::Create(path, _) => fs::write(at(path), data),
            Step::Write(path, offset, _) => {
                writable(path).and_then(|file| file.write_all_at(data, offset as u64))
            }
            Step::Shorten(path, size) => writable(path).and_then(|file| file.set_len(size as u64)),
            Step::Chmod(path, mode) => fs::set_permissions(at(path), Permissions::from_mode(mode)),
            Step::Chown(path, owner) => lchown(at(path), Some(owner), None),
            Step::Mkdir(path) => fs::create_dir(at(path)),
            Step::Rename(from, to) if setup.plain => {
                fsync(from).and_then(|()| fs::rename(at(from), at(to)))
            }
            Step::Rename(from, to) => fs::rename(at(from), at(to)),
            Step::Link(from, to) => fs::hard_link(at(from), at(to)),
            Step::Remove(path) if at(path).is_dir() => fs::remove_dir_all(at(path)),
            Step::Remove(path) => fs::remove_file(at(path)),
            Step::Fsync(path) => fsync(path),
            Step::SyncDisk => self.sync_disk(),
            Step::Apply if !setup.plain => run(&["apply"], &self.merged, &[]).map(drop),
            Step::Checkpoint(name) => run(&["checkpoint"], &self.merged, &[name]).map(drop),
            Step::DeleteCheckpoint(name) => {
                run(&["checkpoint"], &self.merged, &["--delete", name]).map(drop)
            }
            Step::Restore(name) => run(&["restore"], &self.merged, &[name]).map(drop),
            Step::Discard => run(&["discard"], &self.merged, &[]).map(drop),
            _ => return None,
        })
    }

    /// Takes a step that `call` does not.
    pub fn command(&mut self, setup: Setup, step: Step) -> io::Result<Outcome> {
        match step {
            _ if setup.plain => self.sync_disk()?,
            Step::Barrier => drop(run(&["sync"], &self.merged, &[])?),
            Step::UnmountWait => drop(run(&["unmount", "--wait"], &self.merged, &[])?),
            Step::Syncfs => rustix::fs::syncfs(File::open(&self.merged)?)?,
            Step::Flusher => return self.let_flusher_finish(),
            Step::Unmount => {
                self.unmount();
                if self.device.first_failure().is_some() {
                    return Ok(Outcome::Unknown);
                }
            }
            Step::Remount => {
                unmount_if_mounted(&self.merged);
                self.mount(setup)?;
            }
            Step::Restart => {
                let server = self.status()?["pid"].as_i64().unwrap() as i32;
                kill_process(Pid::from_raw(server).unwrap(), Signal::KILL)?;
                eventually("another server answers", || {
                    self.status().is_ok_and(|it| {
                        it["pid"].as_i64().is_some_and(|it| it != i64::from(server))
                    })
                });
                self.daemons.extend(self.live_daemons());
            }
            Step::Pause => std::thread::sleep(std::time::Duration::from_secs(2)),
            Step::KillAndRemount => {
                self.end_daemons(Signal::KILL);
                self.mount(setup)?;
            }
            _ => unreachable!("{step:?} works on files"),
        }
        Ok(Outcome::AsPromised)
    }

    /// Waits until the daemons have drained.
    pub fn unmount(&mut self) {
        unmount_if_mounted(&self.merged);
        self.daemons.drain(..).for_each(wait_for_exit);
    }

    pub fn checkpoints(&self) -> io::Result<Vec<String>> {
        let listed: Vec<Value> =
            serde_json::from_slice(&run(&["log", "--json"], &self.merged, &[])?)?;
        Ok(listed.iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect())
    }

    pub fn restore(&self, name: &str) -> io::Result<()> {
        run(&["restore"], &self.merged, &[name]).map(drop)
    }

    fn status(&self) -> io::Result<Value> {
        Ok(serde_json::from_slice(&run(&["status", "--json"], &self.merged, &[])?)?)
    }

    fn let_flusher_finish(&self) -> io::Result<Outcome> {
        run(&["tune"], &self.merged, &["flush_age=0"])?;
        let mut status = Value::Null;
        eventually("nothing is dirty", || {
            status = self.status().unwrap();
            status["dirty_inodes"] == 0
        });
        run(&["tune"], &self.merged, &["flush_age=1h"])?;
        Ok(if status["errors"] == 0 { Outcome::AsPromised } else { Outcome::Unknown })
    }
}
