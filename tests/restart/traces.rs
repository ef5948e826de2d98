//! A kill at the worst moment of a request leaves nothing that a program could notice.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{IFlags, OFlags, ioctl_setflags};
use rustix::process::Signal;

use super::assert_nothing_is_left_over;
use crate::harness::*;

fn on_ext4(body: impl FnOnce(&mut Fixture)) {
    Sandbox::new()
        .user(User::Root)
        .storage(Storage::Ext4)
        .option("max_size=32M,flush_age=1h,busy_poll=0")
        .run(|f| {
            f.require(Ability::Resend);
            f.lower(&[]);
            f.mount();
            body(f);
        });
}

/// Runs `body`, and kills the server as one of its threads begins its `nth` such call. Returns
/// whether one got so far.
fn killed_at(f: &mut Fixture, call: &str, nth: u32, body: impl FnOnce()) -> bool {
    let restarts = f.status()["restarts"].take();
    injecting(f.daemon(), &format!("{call}:signal=KILL:when={nth}"), body);
    let was_killed = f.status()["restarts"] != restarts;
    was_killed.then(|| f.find_next_server()).is_some()
}

#[track_caller]
fn assert_is_empty(f: &Fixture) {
    assert_nothing_is_left_over(f);
    let used = || ["upper_bytes", "upper_inodes"].map(|name| f.status()[name].as_u64().unwrap());
    eventually("only the root is charged", || used() == [4096, 0]);
}

#[test]
fn a_reply_that_was_counted_and_never_sent_keeps_no_file() {
    on_ext4(|f| {
        let work = || {
            mkdir("dir");
            write("dir/file", "data");
            link("dir/file", "dir/twin");
            assert_eq!(list("dir").len(), 2);
            drop(open("dir", OFlags::WRONLY | OFlags::TMPFILE));
            remove("dir");
        };
        let kills = (1..).take_while(|&nth| {
            let was_killed = killed_at(f, "writev", nth, work);
            assert_is_empty(f);
            was_killed
        });
        assert!(kills.count() > 5);
    });
}

#[test]
fn a_forget_that_was_read_and_never_counted_keeps_no_file() {
    on_ext4(|f| {
        write("file", pattern(MIB));
        let file = open("file", OFlags::PATH);
        remove("file");
        injecting(f.daemon(), "read:delay_exit=60s", || {
            drop(file);
            std::thread::sleep(time_limit(1) / 10);
            f.signal_server(Signal::KILL);
        });
        f.find_next_server();
        assert_is_empty(f);
    });
}

#[test]
fn a_large_rename_keeps_no_link() {
    on_ext4(|f| {
        for (call, nth) in
            [("linkat", 1), ("linkat", 2), ("renameat2", 1), ("unlinkat", 1), ("writev", 1)]
        {
            write("old", "old");
            write("new", vec![7; 3 << 20]);
            let old = open("old", OFlags::PATH);
            assert!(killed_at(f, call, nth, || rename("new", "old")), "{call}");
            assert_eq!(
                (old.metadata().unwrap().nlink(), stat("old").len()),
                (0, 3 * MIB),
                "{call}"
            );
            drop(old);
            remove("old");
            assert_is_empty(f);
        }
    });
}

#[test]
fn a_write_to_an_append_only_file_is_made_once() {
    on_ext4(|f| {
        write("log", "first;");
        let mut log = File::options().append(true).open("log").unwrap();
        ioctl_setflags(&log, rustix::fs::ioctl_getflags(&log).unwrap() | IFlags::APPEND).unwrap();
        let mut expected = String::from("first;");
        // The WRITE may follow a GETXATTR or a GETATTR.
        for nth in 1..=3 {
            killed_at(f, "writev", nth, || log.write_all(b"next;").unwrap());
            expected += "next;";
            assert_eq!([read("log"), read(f.upper.join("log"))], [&*expected; 2]);
        }
        assert!(f.status()["restarts"] != 0);
        fails(Errno::PERM, std::fs::write("log", "first;"));
    });
}
