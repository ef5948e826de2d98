//! What is measured along every axis, in this order.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{CWD, FallocateFlags, FileType, Mode, OFlags, SeekFrom, XattrFlags};

use crate::axes::{Axis, READS_UPPER};
use crate::site::{Site, sh};

/// Each kind of request is made for this many files.
const SUBJECTS: u32 = 200;

/// How a job grows along an axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Growth {
    None,
    Linear,
    Square,
    /// The job does not grow, and the manual says that its cost does.
    Limit(&'static str),
}

impl fmt::Display for Growth {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => write!(out, "job x1"),
            Self::Linear => write!(out, "job x10"),
            Self::Square => write!(out, "job x100"),
            Self::Limit(why) => write!(out, "limit: {why}"),
        }
    }
}

type Requests = Box<dyn Fn(&Path) -> io::Result<()>>;

pub enum Work {
    /// Is given the directory of the subjects. The daemon's cost counts.
    Requests(Requests),
    /// A script that works in the mount. The daemon's cost counts.
    Program(String),
    /// A script of our commands, whose cost counts too.
    Command(String),
}

pub struct Job {
    pub name: &'static str,
    pub growth: Growth,
    pub prepare: fn(&mut Site),
    pub work: Work,
}

impl Job {
    pub fn new(name: &'static str, growth: Growth, work: Work) -> Self {
        Self { name, growth, prepare: |_| (), work }
    }

    fn after(self, prepare: fn(&mut Site)) -> Self {
        Self { prepare, ..self }
    }
}

pub fn make_subjects(dir: &Path) {
    for n in 0..SUBJECTS {
        fs::write(dir.join(format!("s{n}")), "text\n").unwrap();
        fs::write(dir.join(format!("s{n}.gone")), "text\n").unwrap();
        fs::create_dir(dir.join(format!("s{n}.dir"))).unwrap();
        fs::write(dir.join(format!("s{n}.dir/file")), "text\n").unwrap();
    }
}

fn writable(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// Each is given the path of a lower file, and may add an extension to it.
type Request = (&'static str, fn(&Path) -> io::Result<()>);

const REQUESTS: &[Request] = &[
    ("lookup", |it| fs::metadata(it).map(drop)),
    ("lookup, missing", |it| fs::exists(it.with_extension("missing")).map(drop)),
    ("statx", |it| fs::metadata(it)?.created().map(drop)),
    ("read", |it| fs::read(it).map(drop)),
    ("lseek", |it| Ok(rustix::fs::seek(File::open(it)?, SeekFrom::Hole(0)).map(drop)?)),
    ("readdir", |it| fs::read_dir(it.with_extension("dir"))?.try_for_each(|it| it.map(drop))),
    ("statfs", |it| Ok(rustix::fs::statfs(it).map(drop)?)),
    ("setattr, copy-up", |it| fs::set_permissions(it, Permissions::from_mode(0o600))),
    ("write", |it| writable(it)?.write_all_at(b"more\n", 5)),
    ("fsync", |it| writable(it)?.sync_all()),
    ("truncate", |it| writable(it)?.set_len(8)),
    ("fallocate", |it| {
        Ok(rustix::fs::fallocate(writable(it)?, FallocateFlags::KEEP_SIZE, 0, 8192)?)
    }),
    ("setxattr", |it| Ok(rustix::fs::setxattr(it, "user.a", b"1", XattrFlags::CREATE)?)),
    ("getxattr", |it| Ok(rustix::fs::getxattr(it, "user.a", &mut [0_u8; 8]).map(drop)?)),
    ("listxattr", |it| Ok(rustix::fs::listxattr(it, &mut [0_u8; 64]).map(drop)?)),
    ("removexattr", |it| Ok(rustix::fs::removexattr(it, "user.a")?)),
    ("ioctl", |it| Ok(rustix::fs::ioctl_getflags(File::open(it)?).map(drop)?)),
    ("create", |it| File::create(it.with_extension("new"))?.write_all(b"text\n")),
    ("copy_file_range", |it| fs::copy(it, it.with_extension("copy")).map(drop)),
    ("tmpfile", |it| {
        let flags = OFlags::TMPFILE | OFlags::WRONLY;
        Ok(rustix::fs::open(it.with_extension("dir"), flags, Mode::RUSR).map(drop)?)
    }),
    ("mknod", |it| {
        Ok(rustix::fs::mknodat(CWD, it.with_extension("fifo"), FileType::Fifo, Mode::RUSR, 0)?)
    }),
    ("mkdir", |it| fs::create_dir(it.with_extension("empty"))),
    ("symlink", |it| symlink("target", it.with_extension("symlink"))),
    ("readlink", |it| fs::read_link(it.with_extension("symlink")).map(drop)),
    ("link", |it| fs::hard_link(it, it.with_extension("link"))),
    ("rename", |it| fs::rename(it.with_extension("link"), it.with_extension("renamed"))),
    ("rename, replacing", |it| fs::rename(it.with_extension("new"), it.with_extension("copy"))),
    ("unlink", |it| fs::remove_file(it.with_extension("renamed"))),
    ("unlink, lower", |it| fs::remove_file(it.with_extension("gone"))),
    ("rmdir", |it| fs::remove_dir(it.with_extension("empty"))),
    ("rmdir, lower", |it| fs::remove_dir_all(it.with_extension("dir"))),
];

fn requests(&Axis { layers, path, .. }: &Axis) -> impl Iterator<Item = Job> + use<> {
    REQUESTS.iter().map(move |&(name, request)| {
        let each =
            move |dir: &Path| (0..SUBJECTS).try_for_each(|n| request(&dir.join(format!("s{n}"))));
        let growth = if matches!(name, "fsync" | "rmdir, lower") { path } else { layers };
        Job::new(name, growth, Work::Requests(Box::new(each)))
    })
}

fn synced(_: &mut Site) {
    sh("./t sync m");
}

fn with_one_change(_: &mut Site) {
    sh("date +%N >m/note");
}

pub fn along(axis: &Axis) -> Vec<Job> {
    let command = |name, growth, script: &str| Job::new(name, growth, Work::Command(script.into()));
    let unmounted =
        |name, growth, it| command(name, growth, &format!("./t {it} -o $(cat options)"));
    let Axis { changes, data, nodes, layers, path, .. } = *axis;
    let of_one = if changes == Growth::Linear { READS_UPPER } else { changes };
    let restart = "kill -9 $SERVER; until ./t refresh m /note; do sleep 0.1; done";
    let first = [
        command("sync", Growth::None, "./t sync m").after(|site| {
            synced(site);
            with_one_change(site);
        }),
        command("status", layers, "./t status m"),
        command("tune", layers, "./t tune m max_dirty=2G"),
        command("refresh PATH", layers, "./t refresh m /note"),
        command("refresh", nodes, "./t refresh m"),
        command("upgrade", nodes, "./t upgrade m; ./t refresh m /note").after(synced),
        command("sync, after that", path, "./t sync m"),
        command("restart", nodes, restart),
        command("sync, after that", path, "./t sync m"),
        command("diff", changes, "./t diff m"),
        command("diff PATH", of_one, "./t diff m /note"),
        command("diff --stat", data, "./t diff --stat m"),
        command("diff --patch", data, "./t diff --patch m"),
        command("export", data, "./t export --output - m"),
        command("apply --dry-run", changes, "./t apply --dry-run m"),
        command("apply PATH", of_one, "./t apply m /note"),
        command("checkpoint, the first", changes, "./t checkpoint m a"),
        command("checkpoint", path, "./t checkpoint m b").after(with_one_change),
        command("restore", path, "./t restore m a"),
        command("fork", data, "./t fork m fork"),
        command("discard PATH", of_one, "./t discard m /note").after(with_one_change),
        command(
            "checkpoint --delete",
            changes,
            "for it in a b; do ./t checkpoint m --delete $it; done",
        ),
    ];
    let last = [
        command("unmount", nodes, "./t unmount --wait m").after(|site| {
            synced(site);
            site.held.clear();
        }),
        unmounted("diff, unmounted", changes, "diff"),
        unmounted("check", changes, "check"),
        command("run", layers, "./t run --overlay $PWD/l -- true"),
        command("mount", layers, Site::MOUNT),
        command("tune a cap", of_one, "./t tune m max_size=1T; ./t status m"),
        unmounted("flatten", data, "flatten").after(|site| {
            sh("./t unmount --wait m");
            site.find_server();
        }),
        unmounted("apply", data, "apply"),
    ];
    requests(axis).chain(first).chain((axis.own)()).chain(last).collect()
}
