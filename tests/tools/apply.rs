use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::process::Signal;

use super::{CHANGES, live, mount_and_work, refuses, unmounted};
use crate::harness::*;

/// Applies on the live mount, and expects the same tree on it, in the lowers and after a remount.
#[track_caller]
fn apply_and_compare(f: &mut Fixture) {
    let expected = survey(".");
    f.allow_lower_changes();
    succeed(&mut live(f, &["apply"]));
    assert!(list(&f.upper).is_empty());
    assert_eq!(survey("."), expected);
    f.remount();
    assert_eq!(survey("."), expected);
}

fn into_the_only_lower(f: &mut Fixture) {
    mount_and_work(f);
    assert_eq!(succeed(&mut live(f, &["apply", "--dry-run"])), CHANGES);
    let expected = survey(".");
    assert_eq!(succeed(&mut live(f, &["diff"])), CHANGES);
    apply_and_compare(f);
    assert_eq!(survey(&f.lowers[0]), expected, "a plain tree, with no whiteout and no marker");
}

#[test]
fn the_only_lower_becomes_the_merged_tree() {
    Sandbox::new().run(into_the_only_lower);
}

#[test]
fn it_works_on_a_disk() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(into_the_only_lower);
}

#[test]
fn it_works_without_any_privilege() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        mount_and_work(f);
        sh("mkdir -p modules/a; echo 1 >modules/a/go; chmod -R a-w modules usr");
        apply_and_compare(f);
        sh("chmod -R u+w modules; rm -r modules/a; chmod a-w modules");
        apply_and_compare(f);
    });
}

#[test]
fn files_are_copied_to_another_filesystem() {
    Sandbox::new().run(|f| {
        let other = f.root.join("other");
        mkdir(&other);
        mount_tmpfs(&other, "mode=755");
        f.move_upper_to(other);
        into_the_only_lower(f);
    });
}

#[test]
fn a_mount_inside_the_lower_takes_its_share() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["home/", "file=1"]);
        mount_tmpfs(lower.join("home"), "mode=755");
        populate(&lower, &["home/edited=1", "home/deleted=2"]);
        f.mount();
        sh("echo 2 >>file; echo 2 >>home/edited; rm home/deleted; mkdir home/new; ln -s x home/new");
        apply_and_compare(f);
        assert_eq!(survey(&lower), survey("."));
    });
}

#[test]
fn the_kernel_reads_the_whiteouts_kept_for_deeper_layers() {
    Sandbox::new().run(|f| {
        f.lower(super::IMAGE);
        f.lower(&["etc/deleted=top"]);
        f.mount();
        sh(super::WORK);
        apply_and_compare(f);
        let expected = tree(".");
        f.unmount();
        f.program = Program::Kernel;
        f.mount();
        assert_eq!(tree("."), expected);
    });
}

#[test]
fn the_mount_may_cover_its_lower() {
    Sandbox::new().run(|f| {
        f.mountpoint = f.lower(super::IMAGE);
        f.mount();
        sh(super::WORK);
        apply_and_compare(f);
    });
}

#[test]
fn files_are_moved_and_their_descriptors_never_reach_the_lower() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["unlinked=kept"]);
        f.mount();
        f.allow_lower_changes();
        let mut file = open("file", OFlags::RDWR | OFlags::CREATE);
        file.write_all(b"old").unwrap();
        let (mapped, unlinked) = (open("file", OFlags::RDWR), open("unlinked", OFlags::RDONLY));
        let (mapping, inode) = (Mapping::shared(&mapped, 3), stat(f.upper.join("file")).ino());
        mapping.store(0, "O");
        remove("unlinked");
        assert_eq!(succeed(&mut live(f, &["apply", "-v"])), "1 file moved, 0 copied, 1 deleted\n");
        assert_eq!(stat(lower.join("file")).ino(), inode);
        file.write_all(b" new").unwrap();
        mapping.store(1, "L");
        mapping.sync();
        assert_eq!((read("file"), read(lower.join("file"))), ("OLd new".into(), "Old".into()));
        assert_eq!(read_uncached(&unlinked, 0, 9), "kept");
    });
}

#[test]
fn a_file_that_is_passed_through_is_copied() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("io=passthrough").run(|f| {
        let lower = f.lower(&[]);
        write(f.upper.join("read"), "old");
        f.mount();
        f.allow_lower_changes();
        if f.status()["io"] != "passthrough" {
            skip("this kernel has no FUSE passthrough");
        }
        let mut writer = open("written", OFlags::RDWR | OFlags::CREATE);
        writer.write_all(b"old").unwrap();
        // While it is open, the next writer would get the same backing file.
        let reader = open("read", OFlags::RDONLY);
        assert_eq!(succeed(&mut live(f, &["apply", "-v"])), "0 files moved, 2 copied, 0 deleted\n");
        writer.write_all(b" late").unwrap();
        append("read", " new");
        assert_eq!(tree(&lower), ["read=old", "written=old"]);
        assert_eq!(tree("."), ["read=old new", "written=old"]);
        assert_eq!(writer.metadata().unwrap().len(), 8);
        assert_eq!(read_uncached(&reader, 0, 9), "old");
    });
}

#[test]
fn shared_lowers_need_force() {
    Sandbox::new().run(|f| {
        write(f.upper.join("new"), "1");
        f.lowers = vec!["/".into()];
        refuses(&mut unmounted(f, &["apply", "--dry-run"]), "--force");
        populate(&f.root, &["overlay/0123/diff/", "overlay/l/SHORT->../0123/diff"]);
        f.lowers = vec![f.root.join("overlay/l/SHORT")];
        refuses(&mut unmounted(f, &["apply"]), "container engine's store");
        f.mount();
        refuses(&mut live(f, &["apply"]), "container engine's store");
        refuses(&mut unmounted(f, &["apply", "--force"]), "is mounted");
        f.unmount();
        succeed(&mut unmounted(f, &["apply", "--force"]));
        assert_eq!(tree(&f.lowers[0]), ["new=1"]);
    });
}

fn a_hundred_actions(f: &mut Fixture) {
    let (workspace, cache) = (f.lower(&["in/", "out/"]), f.root.join("cache"));
    let entries: Vec<_> = (0..10).map(|n| format!("{n}=input {n}")).collect();
    populate(&cache, &entries);
    let state = || {
        let describe = |name: String| cache.join(name);
        Vec::from_iter(
            list(&cache).into_iter().map(describe).map(|it| (read(&it), mode(&it), mtime(&it))),
        )
    };
    let cached = state();
    f.mount();
    f.allow_lower_changes();
    let mut log = String::new();
    for action in 0..100 {
        let (input, fresh) = (action % 10, format!("in/fresh{action}"));
        assert_missing(&fresh);
        for name in [&fresh, "in/reused"] {
            std::fs::remove_file(workspace.join(name)).ok();
            link(cache.join(input.to_string()), workspace.join(name));
        }
        let paths: &[&str] = if action % 2 == 0 { &[] } else { &[&fresh, "in/reused"] };
        succeed(live(f, &["refresh"]).args(paths));

        assert_eq!([read(&fresh), read("in/reused")], [0; 2].map(|_| format!("input {input}")));
        match action % 5 {
            0 => append("in/reused", " and more"),
            1 => set_mode("in/reused", 0o700),
            2 => set_times(&fresh, (1, 1)),
            3 => rename(&fresh, "out/taken"),
            _ => {
                rename("in", "elsewhere");
                mkdir("in");
                remove("elsewhere");
            }
        }
        log += &format!("{action}\n");
        write("out/log.new", &log);
        rename("out/log.new", "out/log");

        let expected = tree(".");
        succeed(&mut live(f, &["apply"]));
        assert!(list(&f.upper).is_empty());
        assert_eq!([tree("."), tree(&workspace)], [expected.clone(), expected], "action {action}");
    }
    assert_eq!(state(), cached);
    assert_eq!(read(workspace.join("out/log")), log);
}

#[test]
fn an_executor_runs_a_hundred_actions_and_its_cache_stays_intact() {
    Sandbox::new().timeout(300).run(a_hundred_actions);
}

#[test]
fn writers_lose_nothing_to_applies_beside_them() {
    Sandbox::new().run(|f| {
        f.lower(&["log="]);
        f.mount();
        f.allow_lower_changes();
        let lines: Vec<_> = (0..1500).map(|n| format!("{n}\n")).collect();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for (n, line) in lines.iter().enumerate() {
                    append("log", line);
                    populate(format!("dir{n}"), &[format!("file={n}")]);
                    if n > 0 {
                        remove(format!("dir{}", n - 1));
                    }
                }
            });
            while !writer.is_finished() {
                succeed(&mut live(f, &["apply"]));
            }
        });
        f.expect_tree(&["dir1499/file=1499".into(), format!("log={}", lines.concat())]);
    });
}

fn count_entries(dir: &Path) -> usize {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| 1 + count_entries(&entry.path())).sum()
}

/// Kills whoever applies, again and again, each time soon after the upper has changed.
fn kill_until_done(f: &mut Fixture, on_live_mount: bool) {
    let image: Vec<_> = (0..600).map(|n| format!("d{}/s{}/f{n}=old {n}", n % 12, n % 5)).collect();
    f.lower(&image[..300].iter().map(String::as_str).collect::<Vec<_>>());
    f.lower(&image[300..].iter().map(String::as_str).collect::<Vec<_>>());
    f.mount();
    sh("mv d0 t; mv d1 d0; mv t d1; mv d2/s0 d0/nested; rm -r d3 d4; mkdir d4; rm d5/*/f1*
        for file in d[6-9]/*/*; do echo new >>$file; done; cp -r d1[01] d4; rm -r d11; echo file >d11");
    let expected = tree(".");
    f.unmount();
    let (mut interruptions, mut random) = (0, 0x2545_f491_u64);
    while !list(&f.upper).is_empty() {
        if on_live_mount {
            f.mount();
            f.allow_lower_changes();
        }
        let entries = count_entries(&f.upper);
        let mut command =
            if on_live_mount { live(f, &["apply"]) } else { unmounted(f, &["apply"]) };
        let mut apply = command.stderr(Stdio::null()).spawn().unwrap();
        while count_entries(&f.upper) == entries && apply.try_wait().unwrap().is_none() {}
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        std::thread::sleep(Duration::from_micros((random >> 33) % 2000));
        if on_live_mount {
            f.signal_daemon(Signal::KILL);
            f.bury_daemon();
        }
        apply.kill().unwrap();
        let status = apply.wait().unwrap();
        // A client may notice that its daemon is gone before it is killed too.
        let lost_daemon = on_live_mount && status.code() == Some(1);
        assert!(
            status.success() || status.signal() == Some(libc::SIGKILL) || lost_daemon,
            "{status}"
        );
        interruptions += usize::from(!list(&f.upper).is_empty());
        assert!(interruptions < 2000, "apply makes no progress");
        f.mount();
        assert_eq!(tree("."), expected, "after {interruptions} interruptions");
        f.unmount();
    }
    assert!(interruptions > 0, "no kill came in time");
    succeed(&mut unmounted(f, &["apply"]));
    succeed(&mut unmounted(f, &["check"]));
    f.lowers_only = true;
    f.mount();
    assert_eq!(tree("."), expected);
}

#[test]
fn a_killed_apply_loses_nothing() {
    Sandbox::new().timeout(300).run(|f| kill_until_done(f, false));
}

#[test]
fn a_daemon_killed_during_an_apply_loses_nothing() {
    Sandbox::new().timeout(300).run(|f| kill_until_done(f, true));
}
