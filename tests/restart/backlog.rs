//! What a successor takes for dirty: all that may be, and little else.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use crate::durability::{barrier, figure};
use crate::harness::*;
use crate::tools::live;

fn dirty(f: &Fixture) -> u64 {
    figure(f, "dirty_inodes")
}

fn write_files(prefix: &str, count: u32) {
    (0..count).for_each(|number| write(format!("{prefix}{number}"), "data"));
}

/// The watermark is in seconds, and errs by one.
fn await_later_watermark(path: &str) {
    let due = SystemTime::UNIX_EPOCH + Duration::from_secs(stat(path).ctime() as u64 + 2);
    std::thread::sleep(due.duration_since(SystemTime::now()).unwrap_or_default());
    std::thread::sleep(Duration::from_millis(20));
}

/// `refresh` waits until the successor has caught up.
fn adopted_after(f: &mut Fixture, replace: fn(&mut Fixture)) -> u64 {
    replace(f);
    succeed(tricklefs().arg("refresh").arg(&f.mountpoint));
    dirty(f)
}

#[test]
fn a_successor_adopts_only_what_came_after_a_barrier_or_a_drained_backlog() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h").run(|f| {
        f.lower(&["dir/"]);
        f.mount();
        write_files("dir/synced", 100);
        barrier(f);
        assert_eq!(adopted_after(f, Fixture::upgrade), 0);
        write_files("dir/drained", 100);
        succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_age=0"));
        eventually("the backlog has drained", || dirty(f) == 0);
        succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_age=1h"));
        await_later_watermark("dir/drained99");
        write_files("late", 10);
        // The files, their directory, and ours in the workdir.
        assert_eq!(adopted_after(f, Fixture::upgrade), 12);
        if kernel_is_at_least(6, 9) {
            assert_eq!(adopted_after(f, Fixture::kill_server), 12);
        }
    });
}

#[test]
fn a_barrier_raises_the_watermark_of_any_mount_and_for_the_next_one() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let mut mounts = ["io=cached", "io=passthrough", "volatile"].map(|option| {
            let mut f = f.sibling(option);
            f.lower(&[]);
            f.option(&format!("flush_age=1h,{option}"));
            f.mount();
            write_files("old", 100);
            f
        });
        await_later_watermark("old99");
        for f in &mut mounts {
            barrier(f);
            write(f.mountpoint.join("new"), "data");
            f.signal_daemon(Signal::KILL);
            f.bury_daemon();
            f.mount();
            let synced = counting(f.daemon(), "fsync", || barrier(f));
            assert!((2..10).contains(&synced), "{synced} fsyncs with {}", f.option_string());
            f.unmount();
        }
    });
}

#[test]
fn a_write_error_keeps_the_watermark_down() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h").run(|f| {
        f.lower(&[]);
        f.mount();
        write_files("file", 3);
        let try_barrier = || live(f, &["sync"]).output().unwrap();
        assert!(!injecting(f.daemon(), "fsync:error=EIO", try_barrier).status.success());
        assert_eq!(adopted_after(f, Fixture::upgrade), 5);
        let said = live(f, &["sync"]).output().unwrap().stderr;
        assert!(String::from_utf8_lossy(&said).contains("writing \"/"), "{said:?}");
    });
}

#[test]
fn the_watermark_rises_once_an_earlier_daemon_has_ended() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=0").run(|f| {
        f.lower(&[]);
        f.mount();
        write("first", "data");
        f.signal_daemon(Signal::KILL);
        f.bury_daemon();
        f.mount();
        write_files("file", 100);
        let threads = || list(format!("/proc/{}/task", f.daemon())).into_iter();
        let name = |task| std::fs::read_to_string(format!("/proc/{}/task/{task}/comm", f.daemon()));
        eventually("the daemon has caught up", || {
            threads().flat_map(name).all(|it| it != "catch-up\n" && it != "flusher\n")
        });
        succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_age=1h"));
        assert_eq!(adopted_after(f, Fixture::upgrade), 0);
    });
}

#[test]
fn a_barrier_covers_a_directory_that_the_mount_cannot_show_or_else_fails() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h,volatile").run(
        |f| {
            f.lower(&[]);
            f.mount();
            populate(&f.upper, &["odd/deeper/file=data"]);
            set_xattr(f.upper.join("odd"), "trusted.overlay.redirect", "/..");
            let try_barrier = || live(f, &["sync"]).output().unwrap();
            assert!(!injecting(f.daemon(), "getdents64:error=EIO", try_barrier).status.success());
            // The root, the three entries below it, and our directory in the workdir.
            assert_eq!(counting(f.daemon(), "fsync", || barrier(f)), 5);
        },
    );
}
