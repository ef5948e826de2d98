//! A mount outlives its daemon. The core's own tests kill it at each system call of each request.

mod backlog;
mod crashes;
mod traces;
mod upgrades;

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustix::fs::{Dir, OFlags, RenameFlags, XattrFlags};

use crate::harness::*;

const IO_MODES: [&str; 3] = ["io=cached", "io=passthrough", "writeback=1"];

/// Whatever a program can hold on to goes on working after `replace`.
fn open_files_survive(f: &mut Fixture, replace: fn(&mut Fixture)) {
    let many: Vec<_> = (0..300).map(|number| format!("many/{number}=")).collect();
    let lower = f.lower(&["a/b/f=lower", "one=twin", "gone/doomed=still here", "mapped=12345678"]);
    populate(&lower, &many);
    link(lower.join("one"), lower.join("two"));
    f.mount();
    let [moved, twin, mapped] = ["a/b/f", "two", "mapped"].map(|it| open(it, OFlags::RDWR));
    let (directory, doomed) = (File::open("a/b").unwrap(), File::open("gone/doomed").unwrap());
    let (scratch, unnamed) =
        (open("scratch", OFlags::RDWR | OFlags::CREATE), open(".", OFlags::RDWR | OFlags::TMPFILE));
    [&scratch, &unnamed].into_iter().for_each(|file| file.write_all_at(b"before", 0).unwrap());
    write("first", "linked");
    link("first", "second");
    let (linked, mapping) = (open("second", OFlags::RDWR), Mapping::shared(&mapped, 8));
    mapping.store(0, "ab");
    linked.lock().unwrap();
    let mut listing = Dir::read_from(File::open("many").unwrap()).unwrap();
    let mut listed: Vec<_> = listing.by_ref().take(5).collect();
    ["scratch", "gone/doomed", "gone"].into_iter().for_each(remove);
    rename("a", "moved");
    let numbers = || [&moved, &doomed, &scratch, &linked].map(|it| it.metadata().unwrap().ino());
    let before = numbers();

    for _ in 0..2 {
        replace(f);
    }
    [&moved, &twin, &linked].into_iter().for_each(|file| file.write_all_at(b"NEW", 0).unwrap());
    for file in [&scratch, &unnamed] {
        file.write_all_at(b" after", 6).unwrap();
        assert_eq!(read_uncached(file, 0, 12), "before after");
    }
    assert_eq!(read_uncached(&doomed, 0, 10), "still here");
    rustix::fs::mkdirat(&directory, "made", 0o755.into()).unwrap();
    assert!(File::open("first").unwrap().try_lock().is_err());
    listed.extend(listing);
    let mut names: Vec<_> =
        listed.into_iter().map(|it| it.unwrap().file_name().to_owned()).collect();
    names.sort();
    assert!(names.len() == 302 && names.windows(2).all(|pair| pair[0] != pair[1]), "{names:?}");
    assert_eq!(numbers(), before);
    mapping.store(6, "yz");
    succeed(tricklefs().arg("sync").arg(&f.mountpoint));
    assert_eq!(read(f.upper.join("mapped")), "ab3456yz");

    drop((moved, twin, mapped, directory, doomed, scratch, unnamed, linked, mapping));
    let changed = ["moved/b/f=NEWer", "moved/b/made/", "one=twin", "two=NEWn", "mapped=ab3456yz"];
    let others = ["first=NEWked", "second=NEWked"];
    let entries = changed.into_iter().chain(others).chain(many.iter().map(String::as_str));
    f.expect_tree(&entries.collect::<Vec<_>>());
}

/// One round of the requests that would fail, or undo themselves, if they took effect twice.
fn change_everything(directory: &str, round: u64) {
    let at = |name: &str| format!("{directory}/{name}");
    std::fs::create_dir(at("dir")).unwrap();
    let file = open(at("dir/new"), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
    file.write_all_at(b"left", 0).unwrap();
    std::os::unix::fs::symlink("new", at("dir/link")).unwrap();
    link(at("dir/new"), at("left"));
    write(at("right"), "right");
    rename_with(at("left"), at("right"), RenameFlags::EXCHANGE).unwrap();
    assert_eq!([read(at("left")), read(at("right"))], ["right", "left"]);
    rustix::fs::setxattr(at("left"), "user.once", b"", XattrFlags::CREATE).unwrap();
    rustix::fs::removexattr(at("left"), "user.once").unwrap();
    rename(at("dir"), at("moved"));
    rename(at("left"), at("right"));
    for name in ["moved/new", "moved/link", "right"] {
        std::fs::remove_file(at(name)).unwrap();
    }
    std::fs::remove_dir(at("moved")).unwrap();
    assert_eq!(read_uncached(&file, 0, 4), "left");
    append(at("log"), format!("{round}\n"));
}

/// Three programs change names all the time, while `replace` is called `times` times.
fn each_request_takes_effect_once(f: &mut Fixture, times: u32, replace: fn(&mut Fixture)) {
    f.lower(&["0/log=", "1/log=", "2/log="]);
    f.mount();
    let (is_over, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
    let work = |directory: &str| {
        let mut log = String::new();
        for round in (0..).take_while(|_| !is_over.load(SeqCst)) {
            change_everything(directory, round);
            log += &format!("{round}\n");
            rounds.fetch_add(1, SeqCst);
        }
        format!("{directory}/log={log}")
    };
    let expected = std::thread::scope(|scope| {
        let workers = ["0", "1", "2"].map(|directory| scope.spawn(move || work(directory)));
        for _ in 0..times {
            let before = rounds.load(SeqCst);
            eventually("work goes on", || {
                rounds.load(SeqCst) > before || workers.iter().any(|it| it.is_finished())
            });
            replace(f);
        }
        is_over.store(true, SeqCst);
        workers.map(|worker| worker.join().unwrap())
    });
    assert_nothing_is_left_over(f);
    f.expect_tree(&expected);
}

#[track_caller]
fn assert_nothing_is_left_over(f: &Fixture) {
    succeed(tricklefs().arg("sync").arg(&f.mountpoint));
    eventually("no deleted file is kept", || leftovers(f.daemon(), &f.work).is_empty());
}
