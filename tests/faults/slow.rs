//! One slow operation holds up no other file. The slow disk is a second mount whose daemon is stopped.

use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::fs::{Advice, OFlags, SeekFrom};
use rustix::process::Signal;

use crate::harness::*;

/// More than the daemon has threads for requests.
const CROWD: usize = 20;

/// Runs `bystander` while `crowd` calls of `slow` wait for the stopped disk. If they held it up, it would hang.
fn while_stalled(
    disk: &Fixture,
    crowd: usize,
    slow: impl Fn(usize) + Sync,
    bystander: impl FnOnce(),
) {
    disk.stop_server();
    thread::scope(|scope| {
        let slow = &slow;
        let waiting: Vec<_> = (0..crowd).map(|n| scope.spawn(move || slow(n))).collect();
        thread::sleep(Duration::from_millis(300));
        bystander();
        let stalled = waiting.iter().all(|thread| !thread.is_finished());
        disk.signal_daemon(Signal::CONT);
        assert!(stalled, "the slow calls did not wait for the disk");
    });
}

fn slow_copy_ups_hold_up_nothing(slow: fn(&str)) {
    Sandbox::new().user(User::Root).timeout(60).run(|f| {
        let (mut disk, content) = (f.sibling("disk"), f.root.join("content"));
        let big = pattern(MIB);
        populate(&content, &(0..CROWD).map(|n| format!("{n}/big={big}")).collect::<Vec<_>>());
        let mut mkfs = Command::new(require_tool("mkfs.ext4"));
        succeed(mkfs.arg("-qd").arg(content).arg(disk.lower(&[]).join("image")).arg("64M"));
        disk.mount();
        succeed(Command::new("mount").args(["-oloop,ro", "image"]).arg(f.lower(&[])));
        f.lower(&["0/neighbour=1", "other/read=2", "other/written=3"]);
        f.mount();
        // The metadata stays cached, and the data must come from the disk.
        let cached = (0..CROWD).map(|n| f.lowers[1].join(format!("{n}/big")));
        for path in cached.chain([disk.mountpoint.join("image")]) {
            rustix::fs::fadvise(open(path, OFlags::RDONLY), 0, None, Advice::DontNeed).unwrap();
        }
        let bystander = || {
            append("0/neighbour", "+");
            append("other/written", "+");
            populate("other", &["dir/new=4"]);
            rename("other/dir", "other/moved");
            assert_eq!(tree("other"), ["moved/new=4", "read=2", "written=3+"]);
        };
        while_stalled(&disk, CROWD, |n| slow(&format!("{n}/big")), bystander);
        assert!((0..CROWD).all(|n| stat(f.upper.join(format!("{n}/big"))).len() >= MIB));
    });
}

#[test]
fn a_slow_copy_up_holds_up_no_other_file() {
    slow_copy_ups_hold_up_nothing(|path| append(path, "+"));
    slow_copy_ups_hold_up_nothing(|path| set_mode(path, 0o600));
}

#[test]
fn a_refresh_that_waits_for_a_hung_read_lets_other_requests_through() {
    Sandbox::new().timeout(30).run(|f| {
        let mut disk = f.sibling("disk");
        disk.lower(&["slow/file=1"]);
        disk.mount();
        f.lowers.push(disk.mountpoint.clone());
        f.allow_lower_changes();
        f.mount();
        populate(".", &["own/"]);
        stat("slow/file");
        let mut refresh = None;
        let bystander = || {
            refresh = Some(tricklefs().arg("refresh").arg(&f.mountpoint).spawn().unwrap());
            for n in 0..5 {
                thread::sleep(Duration::from_millis(100));
                write(format!("own/{n}"), "x");
            }
        };
        while_stalled(&disk, 1, |_| drop(read("slow/file")), bystander);
        assert!(refresh.unwrap().wait().unwrap().success());
    });
}

#[test]
fn a_slow_fsync_holds_up_no_other_file() {
    Sandbox::new().timeout(30).run(|f| {
        let mut disk = f.sibling("disk");
        disk.lower(&[]);
        disk.mount();
        f.move_upper_to(&disk.mountpoint);
        f.lower(&["lower/a=1", "lower/sub/b=2"]);
        f.mount();
        let files: Vec<_> =
            (0..CROWD).map(|n| open(n.to_string(), OFlags::WRONLY | OFlags::CREATE)).collect();
        files.iter().for_each(|file| assert_eq!(rustix::io::write(file, b"x"), Ok(1)));
        assert!(stat("lower").is_dir());
        while_stalled(
            &disk,
            CROWD,
            |n| files[n].sync_all().unwrap(),
            || assert_eq!(tree("lower"), ["a=1", "sub/b=2"]),
        );
    });
}

/// A run of quick requests first leaves one thread to serve them all.
#[test]
fn a_slow_read_brings_the_resting_threads_back() {
    Sandbox::new().timeout(30).run(|f| {
        let mut disk = f.sibling("disk");
        disk.lower(&["slow=1"]);
        disk.mount();
        f.lowers.push(disk.mountpoint.clone());
        f.lower(&["quick=2"]);
        f.mount();
        let (slow, log) =
            (open("slow", OFlags::RDONLY), open("log", OFlags::WRONLY | OFlags::CREATE));
        let uncached = open(disk.mountpoint.join("slow"), OFlags::RDONLY);
        rustix::fs::fadvise(uncached, 0, None, Advice::DontNeed).unwrap();
        let write_then_read = |_| {
            (0..200).for_each(|_| assert_eq!(rustix::io::write(&log, b"x"), Ok(1)));
            assert_eq!(read_uncached(&slow, 0, 1), "1");
        };
        while_stalled(&disk, 1, write_then_read, || assert_eq!(read("quick"), "2"));
    });
}

#[test]
fn hung_reads_and_lookups_hold_up_nothing_however_many() {
    const MANY: usize = 80;
    Sandbox::new().timeout(60).run(|f| {
        let mut disk = f.sibling("disk");
        populate(disk.lower(&[]), &Vec::from_iter((0..MANY).map(|n| format!("slow/{n}/file=1"))));
        disk.mount();
        f.lowers.push(disk.mountpoint.clone());
        f.lower(&["own/quick=2"]);
        f.mount();
        write("own/first", "3");
        // Half of the calls hang in a READ, and the others in a LOOKUP.
        (0..MANY / 2).for_each(|n| assert!(stat(format!("slow/{n}/file")).is_file()));
        let slow = |n| assert_eq!(read(format!("slow/{n}/file")), "1");
        while_stalled(&disk, MANY, slow, || {
            append("own/first", "+");
            assert_eq!([read("own/quick"), read("own/first")], ["2", "3+"]);
        });
    });
}

/// Each seek waits for its file's dirty page, and that for a copy-up on a thread of its own.
#[test]
fn requests_that_wait_for_pages_leave_threads_for_those_pages() {
    const MORE_THAN_THE_POOL: usize = 400;
    Sandbox::new().storage(Storage::Ext4).user(User::Root).option("writeback=1").run(|f| {
        populate(
            f.lower(&[]),
            &Vec::from_iter((0..MORE_THAN_THE_POOL).map(|n| format!("{n}=old"))),
        );
        f.mount();
        let files =
            Vec::from_iter((0..MORE_THAN_THE_POOL).map(|n| open(n.to_string(), OFlags::RDWR)));
        files.iter().for_each(|file| assert_eq!(rustix::io::write(file, b"new"), Ok(3)));
        f.signal_daemon(Signal::STOP);
        thread::scope(|scope| {
            for file in &files {
                scope.spawn(move || assert_eq!(rustix::fs::seek(file, SeekFrom::Hole(0)), Ok(3)));
            }
            thread::sleep(Duration::from_millis(200));
            f.signal_daemon(Signal::CONT);
        });
    });
}

/// The files that are read are in memory, and their neighbours only on the disk that hangs.
#[test]
fn a_guess_waits_for_no_disk() {
    for make in [
        "mkfs.ext4 -b4096 -qd content $0 16M",
        "mksquashfs content $0 -quiet -no-fragments -no-duplicates -no-xattrs",
    ] {
        Sandbox::new().user(User::Root).timeout(30).run(|f| {
            let mut disk = f.sibling("disk");
            std::env::set_current_dir(&f.root).unwrap();
            for name in (10..50).map(|n| format!("content/{n}")) {
                populate(".", &[format!("{name}={}", pattern(8192))]);
                set_xattr(name.as_str(), "user.large", name.repeat(100));
            }
            succeed(Command::new("sh").args(["-ec", make]).arg(disk.lower(&[]).join("image")));
            disk.mount();
            let lower = f.lower(&[]);
            succeed(Command::new("mount").args(["-oloop,ro", "image"]).arg(&lower));
            for name in (0..20).map(|n| lower.join((10 + 2 * n).to_string())) {
                read(&name);
                rustix::fs::listxattr(&name, &mut [0u8; 100]).unwrap();
            }
            f.mount();
            f.allow_lower_changes();
            assert!(list(".").len() >= 40);
            let uncache = |path: std::path::PathBuf| {
                rustix::fs::fadvise(open(path, OFlags::RDONLY), 0, None, Advice::DontNeed).unwrap()
            };
            (0..20).for_each(|n| uncache(lower.join((11 + 2 * n).to_string())));
            uncache(disk.mountpoint.join("image"));
            disk.stop_server();
            (0..20).for_each(|n| assert_eq!(read((10 + 2 * n).to_string()).len(), 8192));
            disk.signal_server(Signal::CONT);
            f.unmount();
            succeed(Command::new("umount").arg(&lower));
        });
    }
}

/// Nobody reads a file of the hung layer, but the daemon guesses that somebody will.
#[test]
fn a_guess_holds_up_no_read_of_a_healthy_layer() {
    for is_nested in [false, true] {
        Sandbox::new().timeout(30).run(|f| {
            let files =
                |first: u32| Vec::from_iter((0..20).map(|n| format!("d/{}=1", first + 2 * n)));
            let mut disk = f.sibling("disk");
            populate(disk.lower(&[]), &files(11));
            disk.mount();
            populate(f.lower(&[]), &files(10));
            if is_nested {
                let names = (0..20).map(|n| format!("d/{}", 11 + 2 * n));
                populate(&f.lowers[0], &files(11));
                names.for_each(|name| bind(disk.mountpoint.join(&name), f.lowers[0].join(&name)));
            } else {
                f.lowers.push(disk.mountpoint.clone());
            }
            f.mount();
            assert_eq!(list("d").len(), 40);
            disk.stop_server();
            (0..20).for_each(|n| assert_eq!(read(format!("d/{}", 10 + 2 * n)), "1"));
            disk.signal_server(Signal::CONT);
        });
    }
}
