//! What common operations cost in FUSE requests, which is most of what they cost in time.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use rustix::fs::{Advice, OFlags};

use crate::harness::*;

/// Asserts that no kind of request was sent more often than allowed. Kinds that are not named are not allowed.
#[track_caller]
fn assert_at_most(requests: BTreeMap<String, u64>, allowed: &[(&str, u64)]) {
    let limit =
        |name: &str| allowed.iter().find(|(kind, _)| *kind == name).map_or(0, |(_, limit)| *limit);
    assert!(
        requests.iter().all(|(name, &count)| count <= limit(name)),
        "sent {requests:?}, allowed {allowed:?}"
    );
}

fn open_stat_read_close(path: &str) {
    let mut file = open(path, OFlags::RDONLY);
    let mut content = vec![0; rustix::fs::fstat(&file).unwrap().st_size as usize];
    file.read_exact(&mut content).unwrap();
    assert_eq!(file.read(&mut [0]).unwrap(), 0);
}

/// Asserts that `action` needs the daemon at first, and no longer once it has run twice.
#[track_caller]
fn assert_free_when_warm(f: &Fixture, action: impl Fn()) {
    assert!(!f.requests_during(&action).is_empty(), "nothing was counted");
    action();
    assert_at_most(f.requests_during(|| (0..10).for_each(|_| action())), &[]);
}

#[test]
fn a_warm_open_stat_read_and_close_costs_no_request() {
    for user in [User::AnyRoot, User::SingleId, User::Ordinary] {
        Sandbox::new().user(user).option("no_open=on").run(|f| {
            f.lower(&["usr/lib/small=content", &format!("usr/lib/large={}", pattern(100_000))]);
            f.mount();
            write("usr/new", "content");
            for path in ["usr/lib/small", "usr/lib/large", "usr/new"] {
                assert_free_when_warm(f, || open_stat_read_close(path));
            }
        });
    }
}

#[test]
fn a_warm_read_costs_another_user_no_request_either() {
    Sandbox::new().user(User::Root).option("no_open=on").run(|f| {
        f.lower(&["file=content"]);
        f.mount();
        let reads = || as_user(TESTER, &[], || (0..50).for_each(|_| open_stat_read_close("file")));
        reads();
        // The command that counts has the kernel fetch the root's attributes, and so its ACL, anew.
        // An older kernel cannot mount the overlay one level down, and asks at each path.
        let acl_reads = if kernel_is_at_least(6, 15) { 1 } else { 50 };
        assert_at_most(f.requests_during(reads), &[("getxattr", acl_reads)]);
    });
}

#[test]
fn warm_misses_symlinks_and_listings_cost_no_request() {
    Sandbox::new().run(|f| {
        f.lower(&["d/file=", "link->d/file"]);
        f.lower(&["d/other="]);
        f.mount();
        assert_free_when_warm(f, || assert_missing("d/missing"));
        assert_free_when_warm(f, || assert!(std::fs::read_link("link").is_ok()));
        assert_free_when_warm(f, || assert_eq!(list("d"), ["file", "other"]));
    });
}

#[test]
fn a_walk_needs_no_request_per_file() {
    Sandbox::new().run(|f| {
        populate(f.lower(&[]), &(0..1000).map(|n| format!("d/file{n}=")).collect::<Vec<_>>());
        f.mount();
        let requests = f.requests_during(|| {
            for name in list("d") {
                rustix::fs::lstat(format!("d/{name}")).unwrap();
            }
        });
        assert!(requests.values().sum::<u64>() < 60, "{requests:?}");
    });
}

/// Lists 300 files, reads those that `choose` picks, and returns how many of them cost a READ and
/// how many others are then in the cache.
fn cost_of_reading(f: &mut Fixture, choose: fn(Vec<String>) -> Vec<String>) -> (u64, u64) {
    populate(f.lower(&[]), &(0..300).map(|n| format!("d/{n}=d/{n}")).collect::<Vec<_>>());
    f.mount();
    let reads_of = |paths: &[String]| {
        let requests = f.requests_during(|| paths.iter().for_each(|it| assert_eq!(&read(it), it)));
        requests.get("read").copied().unwrap_or(0)
    };
    let mut listed = listed_paths("d");
    let chosen = choose(listed.clone());
    let reads = reads_of(&chosen);
    // Going backwards makes the daemon guess nothing more.
    listed.retain(|path| !chosen.contains(path));
    listed.reverse();
    (reads, listed.len() as u64 - reads_of(&listed))
}

#[test]
fn files_that_are_read_in_turn_are_read_ahead() {
    let by_name = |mut paths: Vec<String>| {
        paths.sort();
        paths
    };
    for order in [std::convert::identity, by_name] {
        Sandbox::new().run(|f| {
            let (reads, _) = cost_of_reading(f, order);
            assert!(reads < 30, "{reads} reads");
        });
    }
    Sandbox::new().option("disable=read_ahead").run(|f| {
        assert_eq!(cost_of_reading(f, std::convert::identity).0, 300);
    });
}

#[test]
fn little_is_read_ahead_in_vain() {
    Sandbox::new().run(|f| {
        let (_, unused) = cost_of_reading(f, |paths| paths.into_iter().step_by(7).collect());
        assert!(unused <= 10, "{unused} files");
    });
    Sandbox::new().run(|f| {
        let (_, unused) = cost_of_reading(f, |paths| paths[..10].into());
        assert!(unused <= 20, "{unused} files");
    });
}

/// Walks 100 directories of 6 files, and one of 100 that comes first. Reads those of the files that
/// `choose` picks, and returns the number of READs and of other files that are then in the cache.
fn cost_of_reading_a_tree(f: &mut Fixture, choose: fn(usize) -> bool) -> (u64, u64) {
    let large = (0..100).map(|n| format!("t/a/{n:02}"));
    let small = (0..600).map(|n| format!("t/b/{}/{}/{}", n / 60, n / 6 % 10, n % 6));
    let paths: Vec<_> = large.chain(small).collect();
    populate(f.lower(&[]), &paths.iter().map(|it| format!("{it}={it}")).collect::<Vec<_>>());
    f.mount();
    sh("find t >/dev/null");
    let reads_of = |paths: &[(usize, &String)]| {
        let requests =
            f.requests_during(|| paths.iter().for_each(|it| assert_eq!(&read(it.1), it.1)));
        requests.get("read").copied().unwrap_or(0)
    };
    let (chosen, mut others): (Vec<_>, Vec<_>) =
        paths.iter().enumerate().partition(|&(n, _)| n < 100 || choose(n));
    let reads = reads_of(&chosen);
    // Going backwards soon makes the daemon guess nothing more.
    others.reverse();
    (reads, others.len() as u64 - reads_of(&others))
}

#[test]
fn reading_ahead_follows_a_walk_into_the_next_directories() {
    Sandbox::new().run(|f| {
        let (reads, _) = cost_of_reading_a_tree(f, |_| true);
        assert!(reads < 40, "{reads} reads");
    });
    Sandbox::new().run(|f| {
        let (_, unused) = cost_of_reading_a_tree(f, |n| (n - 100) / 6 % 5 == 0);
        assert!(unused <= 20, "{unused} files");
    });
    Sandbox::new().run(|f| {
        let (_, unused) = cost_of_reading_a_tree(f, |n| (n - 100) % 6 == 0);
        assert!(unused <= 200, "{unused} files");
    });
}

#[test]
fn a_huge_directory_is_not_sorted_on_a_guess() {
    for (size, reads) in [(20, None), (2000, Some(&1))] {
        Sandbox::new().run(|f| {
            let walked: Vec<_> = (0..200).map(|n| format!("t/a{}/{n:03}", n / 50)).collect();
            let next = (0..size).map(|n| format!("t/b/{n:04}"));
            let entries: Vec<_> = walked.iter().cloned().chain(next).map(|it| it + "=x").collect();
            populate(f.lower(&[]), &entries);
            f.mount();
            sh("find t >/dev/null");
            f.requests_during(|| walked.iter().for_each(|path| drop(read(path))));
            assert_eq!(f.requests_during(|| drop(read("t/b/0000"))).get("read"), reads);
        });
    }
}

/// Mounts, and lets the kernel find out which requests the daemon does without.
fn mount_warm(f: &mut Fixture) {
    f.mount();
    write("d/warm-up", "x");
    open_stat_read_close("d/warm-up");
    list("d");
    stat("d");
}

#[test]
fn creating_a_file_costs_a_lookup_a_create_and_its_writes() {
    for sandbox in [Sandbox::new(), Sandbox::new().option("disable=direct_create")] {
        sandbox.run(|f| {
            f.lower(&["d/"]);
            mount_warm(f);
            let requests = f.requests_during(|| {
                let mut file = open("d/new", OFlags::WRONLY | OFlags::CREATE);
                (0..3).for_each(|_| file.write_all(b"line\n").unwrap());
            });
            // Before a first write through its cache, the kernel looks for capabilities to drop.
            let direct = !f.disables("direct_create");
            let getxattr = ("getxattr", u64::from(!direct));
            assert_at_most(requests, &[("lookup", 1), ("create", 1), ("write", 3), getxattr]);
        });
    }
}

#[test]
fn a_logger_costs_one_write_a_line() {
    Sandbox::new().run(|f| {
        f.lower(&["d/log=first\n"]);
        mount_warm(f);
        let mut log = open("d/log", OFlags::WRONLY | OFlags::APPEND);
        let mut line = || {
            log.write_all(b"line\n").unwrap();
            rustix::fs::fadvise(&log, 0, None, Advice::DontNeed).unwrap();
        };
        line();
        assert_at_most(
            f.requests_during(|| (0..50).for_each(|_| line())),
            &[("write", 50), ("getxattr", 1)],
        );
    });
}

#[test]
fn removing_and_renaming_cost_one_request_and_the_parents_attributes() {
    Sandbox::new().run(|f| {
        f.lower(&["d/a=", "d/b=", "d/c="]);
        mount_warm(f);
        assert_at_most(
            f.requests_during(|| std::fs::remove_file("d/a").unwrap()),
            &[("unlink", 1), ("getattr", 1)],
        );
        assert_at_most(
            f.requests_during(|| rename("d/b", "d/c")),
            &[("rename", 1), ("lookup", 1), ("getattr", 1)],
        );
    });
}

#[test]
fn large_writes_are_not_split() {
    Sandbox::new().run(|f| {
        f.lower(&["d/"]);
        mount_warm(f);
        let requests = f.requests_during(|| write("d/big", vec![1; 8 * MIB as usize]));
        assert!((1..=9).contains(&requests["write"]), "{requests:?}");
    });
}

fn writes_for_a_hundred_appends(f: &mut Fixture) -> u64 {
    f.lower(&["d/"]);
    mount_warm(f);
    let requests = f.requests_during(|| {
        let mut log = open("d/log", OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND);
        (0..100).for_each(|_| log.write_all(b"line\n").unwrap());
    });
    f.expect_tree(&["d/warm-up=x", &format!("d/log={}", "line\n".repeat(100))]);
    requests.get("write").copied().unwrap_or(0)
}

#[test]
fn passthrough_writes_bypass_the_daemon() {
    let sandbox = Sandbox::new().user(User::Root).storage(Storage::Ext4).option("io=passthrough");
    let expected = if kernel_is_at_least(6, 9) { 0 } else { 100 };
    sandbox.run(|f| assert_eq!(writes_for_a_hundred_appends(f), expected));
}

#[test]
fn the_writeback_cache_gathers_small_writes() {
    Sandbox::new().option("writeback=1").run(|f| {
        let writes = writes_for_a_hundred_appends(f);
        // The kernel's own writeback may send the page early, the more often the slower the machine.
        assert!(writes <= 10, "{writes} writes");
    });
}

#[test]
fn a_large_replacement_that_no_mapping_has_changed_keeps_its_pages() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h").run(|f| {
        f.lower(&["target=old"]);
        f.mount();
        // On a busy machine the daemon may give up looking, and drop the pages.
        eventually("a replacement is read from the cache", || {
            let file = open("new", OFlags::CREATE | OFlags::RDWR);
            std::os::unix::fs::FileExt::write_all_at(&file, &vec![7; 33 << 20], 0).unwrap();
            rename("new", "target");
            !f.requests_during(|| drop(read_bytes("target"))).contains_key("read")
        });
    });
}

#[test]
fn passthrough_without_privilege_warns_and_uses_the_default() {
    Sandbox::new().user(User::SingleId).option("io=passthrough").run(|f| {
        f.lower(&["d/file=content"]);
        assert!(f.try_mount().unwrap().contains("passthrough"));
        assert_free_when_warm(f, || open_stat_read_close("d/file"));
    });
}
