//! The less common calls that programs expect of a local filesystem.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, IFlags, OFlags, StatxFlags, statx};

use crate::harness::*;

#[test]
fn a_file_handle_opens_no_later_file() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        f.lower(&["lower=1"]);
        f.mount();
        write("first", "1");
        let (number, handles) = (stat("first").ino(), [c"first", c"lower"].map(FileHandle::of));
        assert_eq!(handles[0].open().unwrap().metadata().unwrap().ino(), number);
        append("lower", "+");
        f.remount();
        assert_eq!([c"first", c"lower"].map(FileHandle::of), handles);
        remove("first");
        f.remount();
        write("second", "2");
        assert_eq!(stat("second").ino(), number, "ext4 gives out the lowest free number");
        fails(Errno::STALE, handles[0].open());
    });
}

#[test]
fn a_file_is_born_again_when_it_is_copied_up() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let lower = f.lower(&["old=1"]);
        f.mount();
        if !kernel_is_at_least(6, 6) {
            return assert!(stat("old").created().is_err());
        }
        let born = |path: &std::path::Path| stat(path).created().unwrap();
        write("new", "");
        assert_eq!(born("new".as_ref()), born(&f.upper.join("new")));
        assert_eq!(born("old".as_ref()), born(&lower.join("old")));
        // File times come from a coarse clock.
        std::thread::sleep(Duration::from_millis(20));
        append("old", "+");
        f.remount();
        assert!(born("old".as_ref()) > born(&lower.join("old")));
        f.option("disable=statx");
        f.remount();
        assert!(stat("old").created().is_err());
    });
}

#[test]
fn a_deleted_file_that_fuse2fs_still_keeps_leaves_its_directory_empty() {
    Sandbox::new().user(User::Root).run(|f| {
        let disk = f.root.join("disk");
        mkdir(&disk);
        let (mkfs, fuse2fs) = (require_tool("mkfs.ext4"), require_tool("fuse2fs"));
        let [disk_path, mkfs, fuse2fs] = [&disk, &mkfs, &fuse2fs].map(|path| path.display());
        sh(&format!(
            "truncate -s 16M {disk_path}.img; {mkfs} -q -O ^has_journal {disk_path}.img; \
             {fuse2fs} {disk_path}.img {disk_path} >/dev/null 2>&1"
        ));
        f.move_upper_to(&disk);
        f.lower(&["merged/file=1"]);
        f.mount();
        mkdir("new");
        for dir in ["new", "merged"] {
            write(format!("{dir}/file"), "2");
            // As the flusher may have it, or a close that has yet to reach fuse2fs.
            let _held = File::open(f.upper.join(dir).join("file")).unwrap();
            remove(dir);
        }
        assert_eq!(list("."), [""; 0]);
    });
}

fn flags(path: &str) -> IFlags {
    let shown = rustix::fs::ioctl_getflags(open(path, OFlags::RDONLY)).unwrap();
    shown & (IFlags::NODUMP | IFlags::IMMUTABLE | IFlags::APPEND)
}

fn switch_flag(
    path: impl AsRef<std::path::Path>,
    flag: IFlags,
    on: bool,
) -> rustix::io::Result<()> {
    let file = open(path, OFlags::RDONLY);
    let mut flags = rustix::fs::ioctl_getflags(&file)?;
    flags.set(flag, on);
    rustix::fs::ioctl_setflags(file, flags)
}

#[test]
fn inode_flags_are_kept_in_the_upper() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let lower = f.lower(&["d/file=1", "flagged=2"]);
        switch_flag(lower.join("flagged"), IFlags::NODUMP | IFlags::IMMUTABLE, true).unwrap();
        f.mount();
        for path in ["d/file", "d"] {
            switch_flag(path, IFlags::NODUMP, true).unwrap();
        }
        fails(Errno::OPNOTSUPP, switch_flag("d/file", IFlags::JOURNALING, true));
        assert_eq!(flags("flagged"), IFlags::NODUMP);
        append("flagged", "+");
        f.expect_tree(&["d/file=1", "flagged=2+"]);
        let shown = ["d", "d/file", "flagged"].map(flags);
        assert_eq!(shown, [IFlags::NODUMP, IFlags::NODUMP, IFlags::empty()]);
    });
}

#[test]
fn only_root_protects_a_file_and_then_nobody_changes_it() {
    Sandbox::new().user(User::Root).storage(Storage::Xfs).run(|f| {
        f.lower(&["merged/"]);
        f.mount();
        write("file", "1");
        set_owner("file", TESTER, TESTER);
        for flag in [IFlags::IMMUTABLE, IFlags::APPEND] {
            as_user(TESTER, &[], || fails(Errno::PERM, switch_flag("file", flag, true)));
            append("file", "+");
            switch_flag("file", flag, true).unwrap();
            as_user(TESTER, &[], || fails(Errno::PERM, switch_flag("file", flag, false)));
            fails(Errno::PERM, rustix::io::pwrite(open("file", OFlags::WRONLY), b"x", 0));
            fails(Errno::PERM, fs::write("file", ""));
            fails(Errno::PERM, fs::remove_file("file"));
            assert_eq!(try_append("file", "a").is_ok(), flag == IFlags::APPEND);
            switch_flag("file", flag, false).unwrap();
        }
        fails(Errno::OPNOTSUPP, switch_flag("merged", IFlags::APPEND, true));
        f.expect_tree(&["file=1++a", "merged/"]);
    });
}

#[test]
fn a_mount_can_be_id_mapped() {
    Sandbox::new().user(User::Root).run(|f| {
        f.lower(&["file=1"]);
        f.mount();
        let mut holder = Command::new("unshare");
        holder.args(["-U", "sh", "-c", "echo; read line"]).current_dir("/");
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        holder.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        for map in ["uid_map", "gid_map"] {
            write(format!("/proc/{}/{map}", holder.id()), "0 100000 65536");
        }
        let namespace = File::open(format!("/proc/{}/ns/user", holder.id())).unwrap();
        holder.wait().unwrap();
        let mapped = id_mapped_mount(c".", &namespace);
        if !kernel_is_at_least(6, 12) {
            return fails(Errno::INVAL, mapped);
        }
        let mapped = mapped.unwrap();
        let path = |name: &str| format!("/proc/self/fd/{}/{name}", mapped.as_raw_fd());
        assert_eq!(owner(path("file")), (100_000, 100_000));
        set_owner(path("file"), 100_005, 100_006);
        assert_eq!(owner("file"), (5, 6));
    });
}

#[test]
fn a_remount_makes_the_mount_read_only_and_writable_again() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("noexec,flush_age=1h").run(|f| {
        f.lower(&["file=1"]);
        f.mount();
        let remount = |options: &str| {
            let mut command = tricklefs();
            command.arg("tricklefs").arg(&f.mountpoint).args(["-o", options]);
            String::from_utf8(command.output().unwrap().stderr).unwrap()
        };
        let writer = open("file", OFlags::WRONLY);
        assert!(remount("ro,remount").contains("open for writing"));
        drop(writer);
        append("file", "+");
        assert_eq!(remount("ro,noexec,noatime,remount,user_id=0,group_id=0,allow_other,suid"), "");
        fails(Errno::ROFS, try_append("file", "!"));
        assert_eq!(f.status()["dirty_inodes"], 0);
        let is_noexec = || {
            rustix::fs::statvfs(".").unwrap().f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC)
        };
        // A person names what is to change, and mount(8) all that is to be.
        succeed(tricklefs().args(["-o", "remount,rw"]).arg(&f.mountpoint));
        append("file", "+");
        assert!(is_noexec());
        assert_eq!(remount("rw,remount"), "");
        assert!(!is_noexec());
        f.option("ro");
        f.remount();
        let refused = tricklefs().args(["-o", "remount,rw"]).arg(&f.mountpoint).output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains("was mounted read-only"));
    });
}

#[test]
fn a_program_runs_from_the_upper_directory() {
    Sandbox::new().run(|f| {
        const SCRIPT: &str = "#!/bin/sh\n";
        set_mode(f.lower(&[&format!("copied={SCRIPT}")]).join("copied"), 0o755);
        f.mount();
        append("copied", "true\n");
        write("marked", SCRIPT);
        set_mode("marked", 0o755);
        sh("cp marked created");
        for name in ["copied", "marked", "created"] {
            succeed(&mut Command::new(f.upper.join(name)));
        }
    });
}

#[test]
fn asking_for_atimes_gives_a_warning() {
    Sandbox::new().option("relatime").run(|f| {
        f.lower(&[]);
        assert!(f.try_mount().unwrap().contains("never moves the atime"));
    });
}

#[test]
fn a_draining_daemon_leaves_the_lowers_filesystem_free() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_rate=1M").run(|f| {
        let lower = f.lower(&[]);
        mount_tmpfs(&lower, "mode=755");
        populate(&lower, &["d/file=1"]);
        f.mount();
        append("d/file", pattern(32 * MIB));
        f.unmount_without_waiting();
        eventually("the lower is free", || nix::mount::umount(&lower).is_ok());
        assert_eq!(f.status()["state"], "draining");
        succeed(tricklefs().args(["tune", "--flush-rate", "1G"]).arg(&f.mountpoint));
        wait_for_exit(f.daemon());
        assert_eq!(list(f.work.join("tricklefs.1")), ["baseline"]);
    });
}

/// The mount's root directory within its filesystem, and all that the table says of its options.
fn table_entry(f: &Fixture) -> (String, String) {
    let table = read("/proc/self/mountinfo");
    let line = table.lines().find(|line| line.contains(&format!(" {} ", f.mountpoint.display())));
    let fields: Vec<_> = line.unwrap().split(' ').collect();
    (fields[3].into(), fields[5..].join(" "))
}

#[test]
fn the_mount_is_a_directory_of_its_filesystem() {
    let all = "ro,nosuid,dev,noexec,nosymfollow,sync,strictatime,nodiratime,max_read=65536";
    for options in ["rw", "relatime", all] {
        Sandbox::new().user(User::Root).option(options).run(|f| {
            f.lower(&["merged/file=1"]);
            f.mount();
            let (root, shown) = table_entry(f);
            assert_eq!(root, if kernel_is_at_least(6, 15) { "/merged" } else { "/" });
            // This has the kernel drop the name `merged`, and must not hit the one above.
            succeed(tricklefs().arg("refresh").arg(&f.mountpoint).arg("merged"));
            assert_eq!((table_entry(f).0, stat(".").ino()), (root, 1));
            assert_eq!(read("merged/file"), "1");
            f.option("disable=bind_root");
            f.remount();
            assert_eq!(table_entry(f), ("/".into(), shown));
        });
    }
    Sandbox::new().user(User::Root).option("fsname=image").run(|f| {
        f.lower(&[]);
        f.mount();
        assert_eq!(table_entry(f).0, "/");
    });
}

#[test]
fn a_new_mounts_root_has_its_inode_number_in_the_cache() {
    Sandbox::new().user(User::Root).run(|f| {
        let lower = f.lower(&[]);
        succeed(tricklefs().args(["mount", "--lower"]).arg(lower).arg(&f.mountpoint));
        let cached = statx(CWD, &f.mountpoint, AtFlags::STATX_DONT_SYNC, StatxFlags::INO);
        assert_eq!(cached.unwrap().stx_ino, 1);
        unmount(&f.mountpoint);
    });
}

#[test]
fn mounting_works_where_the_new_mount_calls_are_refused() {
    for call in ["fsopen", "fsmount", "open_tree", "move_mount"] {
        Sandbox::new().user(User::Root).run(|f| {
            let lower = f.lower(&["file=1"]);
            let mut strace = Command::new(require_tool("strace"));
            strace.args(["-Dfo/dev/null", &format!("-einject={call}:error=EACCES")]);
            strace.arg(tricklefs().get_program()).args(["mount", "--lower"]).arg(lower);
            let mounted = strace.arg(&f.mountpoint).stdout(Stdio::null()).stderr(Stdio::null());
            assert!(mounted.status().unwrap().success());
            assert_eq!(
                (table_entry(f).0, read(f.mountpoint.join("file"))),
                ("/".into(), "1".into())
            );
            unmount(&f.mountpoint);
        });
    }
}
