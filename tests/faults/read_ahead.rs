//! Data that the daemon reads ahead, or writes past the cache, never leaves a reader stale bytes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::fs::OFlags;

use crate::harness::*;

const PAGE: usize = 4096;

/// Holds each of the threads that serve requests at the first of the system calls that `at` names.
fn delay_once(f: &Fixture, at: &str) -> Child {
    let tasks = format!("/proc/{}/task", f.daemon());
    let mut serving = list(&tasks);
    serving.retain(|task| {
        fs::read_to_string(format!("{tasks}/{task}/comm"))
            .is_ok_and(|name| name.starts_with("fuser"))
    });
    let mut strace = Command::new(require_tool("strace"));
    let delay = time_limit(1).as_micros() * 3 / 5;
    strace.args(["-o/dev/null", &format!("-einject={at}={delay}:when=1")]).stderr(Stdio::null());
    let strace = strace.args(serving.iter().map(|task| format!("-p{task}"))).spawn().unwrap();
    let is_traced = |task| !read(format!("{tasks}/{task}/status")).contains("TracerPid:\t0");
    eventually("strace has attached", || serving.iter().all(is_traced));
    strace
}

/// Makes eight files, and returns the fourth in the listing. `change` runs on it while the daemon
/// has read it ahead and is held just before it stores the data.
fn while_storing(
    f: &mut Fixture,
    in_upper: bool,
    change: impl FnOnce(&Fixture, &str, &File),
) -> String {
    let old = "o".repeat(2 * PAGE);
    let lower = f.lower(&["d/"]);
    let names = (0..8).map(|n| format!("d/{n}"));
    if !in_upper {
        names.clone().for_each(|name| write(lower.join(name), &old));
    }
    f.option("busy_poll=0");
    f.mount();
    let create = |name: String| {
        let file = open(&name, OFlags::WRONLY | OFlags::CREATE);
        if in_upper {
            file.write_all_at(old.as_bytes(), 0).unwrap();
        }
        (name, file)
    };
    let created: std::collections::HashMap<_, _> = names.map(create).collect();
    let listed = listed_paths("d");
    listed[..2].iter().for_each(|path| drop(read(path)));

    // The threads that serve requests poll only before a store.
    let mut strace = delay_once(f, "/poll:delay_exit");
    thread::scope(|scope| {
        let reader = scope.spawn(|| read(&listed[2]));
        thread::sleep(time_limit(1) / 7);
        assert!(!reader.is_finished(), "nothing is being read ahead");
        change(f, &listed[3], &created[&listed[3]]);
    });
    strace.kill().unwrap();
    strace.wait().unwrap();
    listed[3].clone()
}

#[test]
fn a_store_does_not_overtake_a_write() {
    for in_upper in [false, true] {
        Sandbox::new().run(|f| {
            let new = "n".repeat(PAGE);
            let path = while_storing(f, in_upper, |_, _, file| {
                file.write_all_at(new.as_bytes(), 0).unwrap();
            });
            assert!(read(path) == new + &"o".repeat(PAGE));
        });
    }
}

#[test]
fn a_store_does_not_overtake_a_truncation() {
    Sandbox::new().run(|f| {
        let path = while_storing(f, false, |_, _, file| {
            [1, 2 * PAGE as u64].into_iter().try_for_each(|size| file.set_len(size)).unwrap();
        });
        assert!(read(path).trim_end_matches('\0') == "o");
    });
}

#[test]
fn a_store_does_not_overwrite_a_mapping() {
    Sandbox::new().run(|f| {
        let mut mapping = None;
        let path = while_storing(f, false, |_, path, _| {
            mapping.insert(Mapping::shared(&open(path, OFlags::RDWR), PAGE)).store(0, "new");
        });
        mapping.take().unwrap().sync();
        assert!(read(&path).starts_with("newo") && read(f.upper.join(path)).starts_with("newo"));
    });
}

#[test]
fn a_store_does_not_overtake_a_refresh() {
    Sandbox::new().run(|f| {
        let new = "n".repeat(2 * PAGE);
        let path = while_storing(f, false, |f, path, _| {
            write(f.lowers[0].join(path), &new);
            succeed(tricklefs().arg("refresh").arg(&f.mountpoint));
        });
        f.allow_lower_changes();
        assert!(read(path) == new);
    });
}

#[test]
fn a_read_during_a_direct_write_leaves_no_old_page() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        let writer = open("file", OFlags::WRONLY | OFlags::CREATE);
        writer.write_all_at(b"old", 0).unwrap();
        let reader = open("file", OFlags::RDONLY);
        let content = || {
            let mut bytes = [0; 3];
            reader.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
        };
        let mut strace = delay_once(f, "pwrite64:delay_enter");
        thread::scope(|scope| {
            scope.spawn(|| writer.write_all_at(b"new", 0).unwrap());
            thread::sleep(time_limit(1) / 7);
            content();
        });
        strace.kill().unwrap();
        strace.wait().unwrap();
        assert_eq!(&content(), b"new");
        writer.write_all_at(b"end", 0).unwrap();
        assert_eq!(&content(), b"end");
    });
}

#[test]
fn a_direct_write_and_a_mapping_of_the_same_page_both_last() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        let writer = open("file", OFlags::WRONLY | OFlags::CREATE);
        writer.write_all_at(b"........", 0).unwrap();
        let mapping = Mapping::shared(&open("file", OFlags::RDWR), 8);
        mapping.store(0, "map");
        writer.write_all_at(b"fd", 6).unwrap();
        assert_eq!(mapping.load(0, 8), "map...fd");
        drop((mapping, writer));
        f.expect_tree(&["file=map...fd"]);
    });
}

#[test]
fn a_metadata_only_copy_whose_xattrs_fill_a_block_is_not_read_ahead_as_zeros() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("metacopy=on").run(|f| {
        let entries: Vec<_> = (0..20).map(|number| format!("d/{number}=data")).collect();
        populate(f.lower(&[]), &entries);
        f.mount();
        listed_paths("d").iter().for_each(|path| set_xattr(path, "user.large", [7; 1000]));
        f.unmount();
        f.commit();
        f.mount();
        listed_paths("d").iter().for_each(|path| assert_eq!(read(path), "data"));
    });
}

#[test]
fn a_file_that_was_fetched_ahead_and_then_changed_is_read_as_it_is_now() {
    Sandbox::new().run(|f| {
        let entries: Vec<_> = (0..600).map(|number| format!("d/{number}=old")).collect();
        populate(f.lower(&[]), &entries);
        f.mount();
        let listed = listed_paths("d");
        for (at, path) in listed.iter().enumerate() {
            assert_eq!(read(path), if at >= 90 && at % 7 == 6 { "" } else { "old" });
            // That is past the files that are stored, and among those that wait for the next READ.
            if let Some(ahead) = listed.get(at + 90).filter(|_| at % 7 == 0) {
                write(ahead, "");
            }
        }
    });
}

#[test]
fn listing_ahead_never_asks_another_filesystem() {
    Sandbox::new().user(User::Root).run(|f| {
        let mut inner = f.sibling("inner");
        inner.lower(&[]);
        inner.option("timeout=0");
        inner.mount();
        let entries: Vec<_> = (0..40).map(|number| format!("{number}/mounted/")).collect();
        let lower = f.lower(&[]);
        populate(&lower, &entries);
        f.mount();
        let dirs = listed_paths(".");
        let (walked, skipped) = dirs.split_at(10);
        skipped.iter().for_each(|dir| bind(&inner.mountpoint, lower.join(dir).join("mounted")));
        let asked = inner.requests_during(|| {
            for dir in walked {
                list(dir);
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        skipped.iter().for_each(|dir| unmount(lower.join(dir).join("mounted")));
        assert_eq!(asked.values().sum::<u64>(), 0, "{asked:?}");
        f.unmount();
        inner.finish();
    });
}
