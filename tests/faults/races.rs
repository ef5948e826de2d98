//! Many callers, and even two daemons, on one tree.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{OFlags, RenameFlags};

use crate::harness::*;

const THREADS: usize = 6;

/// Runs `body(round, thread)` on all threads, starting each round together.
fn race(rounds: usize, body: impl Fn(usize, usize) + Sync) {
    for round in 0..rounds {
        let (start, body) = (&Barrier::new(THREADS), &body);
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                scope.spawn(move || {
                    start.wait();
                    body(round, thread);
                });
            }
        });
    }
}

fn in_each_io_mode(body: fn(&mut Fixture)) {
    Sandbox::new().run(body);
    Sandbox::new().option("writeback=1").run(body);
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("io=passthrough").run(body);
}

#[test]
fn first_writers_share_one_copy() {
    in_each_io_mode(|f| {
        let tail = pattern(100_000);
        let entries =
            |head: &str| (0..25).map(|n| format!("{n}/deep/file={head}{tail}")).collect::<Vec<_>>();
        populate(f.lower(&[]), &entries("......"));
        f.mount();
        race(25, |round, thread| {
            let path = format!("{round}/deep/file");
            assert!(thread % 2 == 0 || read(&path).ends_with(&tail));
            open(&path, OFlags::WRONLY)
                .write_all_at(thread.to_string().as_bytes(), thread as u64)
                .unwrap();
        });
        f.expect_tree(&entries("012345"));
    });
}

#[test]
fn one_creator_wins_a_deleted_name() {
    Sandbox::new().run(|f| {
        populate(f.lower(&[]), &(0..40).map(|n| format!("d/{n}=")).collect::<Vec<_>>());
        f.mount();
        (0..40).for_each(|n| remove(format!("d/{n}")));
        let winners = AtomicUsize::new(0);
        race(40, |round, thread| {
            let path = format!("d/{round}");
            let outcome = match thread % 2 {
                0 => fs::create_dir(path),
                _ => try_open(path, OFlags::CREATE | OFlags::EXCL).map(drop),
            };
            match outcome {
                Ok(()) => drop(winners.fetch_add(1, Ordering::Relaxed)),
                refusal => fails(Errno::EXIST, refusal),
            }
        });
        assert_eq!((winners.into_inner(), list("d").len()), (40, 40));
    });
}

#[test]
fn a_write_follows_a_file_that_is_being_moved() {
    in_each_io_mode(|f| {
        populate(f.lower(&[]), &(0..40).map(|n| format!("{n}/a/b/file=...")).collect::<Vec<_>>());
        f.mount();
        let held = |path: &str, flags| {
            (0..40).map(|n| open(format!("{n}/{path}"), flags)).collect::<Vec<_>>()
        };
        let (files, a, b) =
            (held("a/b/file", OFlags::RDWR), held("a", OFlags::PATH), held("a/b", OFlags::PATH));
        race(40, |n, thread| match thread {
            0 => rename(format!("{n}/a"), format!("{n}/x")),
            1 => rustix::fs::renameat(&a[n], "b", &a[n], "y").unwrap(),
            2 => rustix::fs::renameat(&b[n], "file", &b[n], "z").unwrap(),
            _ => files[n].write_all_at(b"!", thread as u64 - 3).unwrap(),
        });
        drop((files, a, b));
        f.expect_tree(&(0..40).map(|n| format!("{n}/x/y/z=!!!")).collect::<Vec<_>>());
    });
}

#[test]
fn a_copy_up_does_not_bring_back_a_deleted_file() {
    in_each_io_mode(|f| {
        let content = pattern(200_000);
        populate(f.lower(&[]), &(0..40).map(|n| format!("{n}/file={content}")).collect::<Vec<_>>());
        f.mount();
        let files: Vec<_> = (0..40).map(|n| open(format!("{n}/file"), OFlags::RDWR)).collect();
        race(40, |n, thread| match thread {
            0 => remove(n.to_string()),
            _ => files[n].write_all_at(b"!", thread as u64).unwrap(),
        });
        files.into_iter().for_each(|file| assert_eq!(read_uncached(&file, 0, 7), " !!!!! "));
        f.expect_tree(&[""; 0]);
    });
}

#[test]
fn readers_see_a_replacement_whole() {
    in_each_io_mode(|f| {
        f.lower(&[&format!("config={}", "0".repeat(9000))]);
        f.mount();
        race(1, |_, thread| {
            for _ in 0..80 {
                if thread < 2 {
                    write(format!("next{thread}"), thread.to_string().repeat(9000));
                    rename(format!("next{thread}"), "config");
                } else {
                    let content = read("config");
                    assert!(content == content[..1].repeat(9000));
                }
            }
        });
    });
}

#[test]
fn chaos_leaves_the_same_tree_in_memory_and_on_disk() {
    in_each_io_mode(|f| {
        f.lower(&["a/a/a=1", "a/b=2", "b/a/b=3", "c/c/c=4"]);
        f.lower(&["a/a/b=5", "a/c/a=6", "b/b=7", "c/a=8"]);
        f.mount();
        race(1, |_, thread| {
            let mut state = thread as u64 + 1;
            let mut pick = |bound: u64| {
                state = state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1_442_695_040_888_963_407);
                (state >> 33) % bound
            };
            for _ in 0..1000 {
                let mut path = || {
                    (0..=pick(3))
                        .map(|_| ["a", "b", "c"][pick(3) as usize])
                        .collect::<Vec<_>>()
                        .join("/")
                };
                let (one, two) = (path(), path());
                let outcome = match pick(10) {
                    0 | 1 => fs::rename(one, two),
                    2 => rename_with(one, two, RenameFlags::EXCHANGE).map_err(Into::into),
                    3 => fs::remove_file(one),
                    4 => fs::remove_dir(one),
                    5 => fs::create_dir(one),
                    6 => fs::hard_link(one, two),
                    7 => fs::write(one, two),
                    8 => try_append(one, "+"),
                    _ => fs::read_dir(one)
                        .and_then(|mut entries| entries.try_for_each(|entry| entry.map(drop))),
                };
                use Errno as E;
                let natural =
                    [E::NOENT, E::EXIST, E::NOTDIR, E::ISDIR, E::NOTEMPTY, E::INVAL, E::PERM];
                let errno = outcome.err().map(|error| Errno::from_io_error(&error).unwrap());
                assert!(errno.is_none_or(|errno| natural.contains(&errno)), "{errno:?}");
            }
        });
        let live = survey(".");
        f.remount();
        assert_eq!(survey("."), live);
    });
}

/// An engine that restarts a container after a lazy unmount does this.
#[test]
fn two_daemons_on_one_upper_warn_and_agree_on_a_copy() {
    Sandbox::new().option("disable=rename_whiteout").run(|f| {
        let tail = pattern(200_000);
        let entries =
            |head: &str| (0..20).map(|n| format!("{n}/file={head}{tail}")).collect::<Vec<_>>();
        populate(f.lower(&[]), &entries("......"));
        f.mount();
        write("held", "unlinked");
        let held = open("held", OFlags::RDONLY);
        remove("held");
        let mut second = f.sibling("second");
        (second.lowers, second.upper, second.work) =
            (f.lowers.clone(), f.upper.clone(), f.work.clone());
        assert!(second.try_mount().unwrap().contains("upper"));
        race(20, |n, thread| {
            let path = [&f.mountpoint, &second.mountpoint][thread % 2].join(format!("{n}/file"));
            open(path, OFlags::WRONLY)
                .write_all_at(thread.to_string().as_bytes(), thread as u64)
                .unwrap();
        });
        second.finish();
        assert_eq!(read_uncached(&held, 0, 99), "unlinked");
        drop(held);
        f.remount();
        f.expect_tree(&entries("012345"));
    });
}

#[test]
fn a_daemon_destroys_nothing_of_another_on_the_same_upper() {
    Sandbox::new().run(|f| {
        f.lower(&["log=lower", "doomed=lower"]);
        f.mount();
        mkdir("empty");
        assert!(list("empty").is_empty());
        assert_eq!(read("doomed"), "lower");
        let log = open("log", OFlags::WRONLY);
        let mut second = f.sibling("second");
        (second.lowers, second.upper, second.work) =
            (f.lowers.clone(), f.upper.clone(), f.work.clone());
        second.try_mount().unwrap();
        let other = |path| second.mountpoint.join(path);
        write(other("empty/precious"), "kept");
        write(other("new"), "another file");
        rename(other("new"), other("log"));
        append(other("doomed"), " and more");
        second.finish();

        fails(Errno::NOTEMPTY, fs::remove_dir(f.mountpoint.join("empty")));
        fails(Errno::STALE, log.write_all_at(b"xxx", 0));
        fs::remove_file(f.mountpoint.join("doomed")).unwrap();
        drop(log);
        f.remount();
        f.expect_tree(&["empty/precious=kept", "log=another file"]);
    });
}
