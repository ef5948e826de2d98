//! One set of layers on a disk of its own, which is the working directory.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, CpuSet, sched_getcpu, sched_setaffinity, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::jobs::{Job, Work};
use crate::meter::{self, Cost, Meter};

/// In our own mount namespace, this is a tmpfs that holds the disk.
const HOME: &str = "/mnt";

/// The commands also find a mount of another namespace by its path, so each run needs its own.
fn disk() -> String {
    format!("disk{}", std::process::id())
}

pub fn enter_namespace() {
    unshare(CloneFlags::CLONE_NEWNS).expect("the benchmark needs root");
    let (none, private) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
    mount(none, "/", none, private, none).unwrap();
    mount(Some("tmpfs"), HOME, Some("tmpfs"), MsFlags::empty(), none).unwrap();
    // Waking another processor costs more than most requests, and whether that happens varies.
    let mut one = CpuSet::new();
    one.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &one).unwrap();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

/// Scripts find the program as `./t`, and the layers' options in the file `options`.
pub struct Site {
    /// How far along its axis the site is.
    pub size: u64,
    /// The directory that has the files for the requests, from the mount's root.
    pub place: PathBuf,
    /// Stay open until the unmount.
    pub held: Vec<File>,
    server: Option<i32>,
}

pub fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// A short path to an open directory, however deep that lies.
pub fn path_of(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}", dir.as_raw_fd()).into()
}

/// Makes the directories that are missing.
pub fn descend(top: &str, path: &Path) -> File {
    path.iter().fold(File::open(top).unwrap(), |dir, name| {
        let child = path_of(&dir).join(name);
        File::open(&child)
            .or_else(|_| fs::create_dir(&child).and_then(|()| File::open(&child)))
            .unwrap()
    })
}

impl Site {
    pub fn new(program: &Path, size: u64, is_in_memory: bool) -> Self {
        std::env::set_current_dir(HOME).unwrap();
        let ext4 =
            "truncate -s 8G image; mkfs.ext4 -q -N 400000 image; mount -o noinit_itable image";
        let mount = if is_in_memory { "mount -t tmpfs tmpfs" } else { ext4 };
        sh(&format!("rm -f image; mkdir -p {0}; {mount} {0}", disk()));
        std::env::set_current_dir(disk()).unwrap();
        sh("mkdir l u w m");
        symlink(program, "t").unwrap();
        let site = Self { size, place: "place".into(), held: Vec::new(), server: None };
        site.set_lowers(&["l".into()]);
        site
    }

    pub fn set_lowers(&self, lowers: &[String]) {
        let options = format!("lowerdir={},upperdir=u,workdir=w", lowers.join(":"));
        fs::write("options", options).unwrap();
    }

    /// The flusher and the polling rest, since their cost goes by the clock.
    pub const MOUNT: &str = "./t -o $(cat options),flush_age=1h,busy_poll=0 m";

    pub fn mount(&mut self) {
        sh(Self::MOUNT);
        self.find_server();
    }

    pub fn find_server(&mut self) {
        let status = Command::new("./t").args(["status", "--json", "m"]).output().unwrap();
        let status: Option<serde_json::Value> = serde_json::from_slice(&status.stdout).ok();
        self.server = status.and_then(|status| status["pid"].as_i64()).map(|pid| pid as i32);
    }

    pub fn measure(&mut self, job: &Job) -> Result<Cost, String> {
        (job.prepare)(self);
        let place = matches!(job.work, Work::Requests(_)).then(|| descend("m", &self.place));
        let before = self.server.map(Meter::from_now);
        let command = match &job.work {
            Work::Command(script) => {
                meter::command(&format!("SERVER={}; {script}", self.server.unwrap_or(i32::MAX)))?
            }
            Work::Program(script) => meter::command(script).map(|_| Cost::default())?,
            Work::Requests(make) => {
                make(&path_of(&place.expect("the place is open"))).map_err(|it| it.to_string())?;
                Cost::default()
            }
        };
        let old = before.as_ref().map_or_else(Cost::default, Meter::read);
        self.find_server();
        let new = self.server.filter(|&pid| before.is_none_or(|before| before.pid != pid));
        Ok(command
            .plus(old)
            .plus(new.map_or_else(Cost::default, |it| Meter::from_start(it).read())))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.held.clear();
        if self.server.is_some() {
            sh("./t unmount --wait m");
        }
        std::env::set_current_dir(HOME).unwrap();
        umount2(&*disk(), MntFlags::MNT_DETACH).unwrap();
    }
}
