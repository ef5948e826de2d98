//! Checkpoints and restores under running programs.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::OFlags;

use super::*;

#[test]
fn both_ways_for_every_user_and_disk() {
    let users = [User::AnyRoot, User::SingleId, User::Ordinary].map(|it| Sandbox::new().user(it));
    let disks = [Storage::Ext4, Storage::Xfs, Storage::Btrfs, Storage::KernelOverlay];
    let disks = disks.map(|it| Sandbox::new().user(User::Root).storage(it));
    for sandbox in users.into_iter().chain(disks) {
        sandbox.run(|f| {
            let states = two_states(f);
            call(f, "restore merged first");
            assert_eq!(survey("."), states[0]);
            sh(SECOND);
            f.remount();
            assert_both_restore(f, &states);
        });
    }
}

#[test]
fn programs_do_not_notice_a_checkpoint_and_their_later_stores_are_not_in_it() {
    for option in ["io=cached", "io=passthrough", "writeback=1", "no_open=off"] {
        Sandbox::new().user(User::Root).storage(Storage::Ext4).option(option).run(|f| {
            f.lower(&["lower=12345678"]);
            f.mount();
            write("upper", "12345678");
            link("upper", "twin");
            let files = ["lower", "upper"].map(|it| open(it, OFlags::RDWR));
            let mappings = files.each_ref().map(|it| Mapping::shared(it, 8));
            files[1].lock().unwrap();
            mappings.iter().for_each(|it| it.store(0, "ab"));
            let identity = || ["lower", "upper"].map(|it| (stat(it).ino(), stat(it).nlink()));
            let before = identity();
            call(f, "checkpoint merged first");
            mappings.iter().for_each(|it| it.store(2, "cd"));
            files.iter().for_each(|it| it.write_all_at(b"ef", 4).unwrap());
            assert!(File::open("twin").unwrap().try_lock().is_err());
            call(f, "checkpoint merged second");
            assert_eq!(identity(), before);
            drop((mappings, files));
            for (name, content) in [("first", "ab345678"), ("second", "abcdef78")] {
                call(f, &format!("restore merged {name}"));
                assert_eq!(["lower", "upper", "twin"].map(read), [content; 3], "{option}");
            }
        });
    }
}

#[test]
fn an_open_file_keeps_what_a_restore_replaces() {
    for option in ["io=cached", "io=passthrough", "writeback=1"] {
        Sandbox::new().user(User::Root).storage(Storage::Ext4).option(option).run(|f| {
            f.lower(&["lower=old"]);
            f.mount();
            write("upper", "old");
            call(f, "checkpoint merged first");
            let names = ["lower", "upper", "added"];
            names.iter().for_each(|it| write(it, "new"));
            let files = names.map(|it| open(it, OFlags::RDWR));
            let mappings = files.each_ref().map(|it| Mapping::shared(it, 3));
            call(f, "checkpoint merged second");
            call(f, "restore merged first");
            for (file, mapping) in files.iter().zip(&mappings) {
                assert_eq!((&*mapping.load(0, 3), file.metadata().unwrap().nlink()), ("new", 0));
                file.write_all_at(b"N", 0).unwrap();
                mapping.store(2, "W");
                mapping.sync();
                assert_eq!(read_uncached(file, 0, 3), "NeW");
            }
            assert_eq!(tree("."), ["lower=old", "upper=old"]);
            call(f, "restore merged second");
            assert_eq!(names.map(read), ["new"; 3], "{option}");
        });
    }
}

#[test]
fn an_open_file_that_a_restore_leaves_stays_in_the_tree() {
    Sandbox::new().run(|f| {
        f.lower(&["dir/lower=old"]);
        f.mount();
        write("dir/log", "1");
        let (log, dir) = (open("dir/log", OFlags::RDWR), File::open("dir").unwrap());
        call(f, "checkpoint merged first");
        set_mode("dir/log", 0o600);
        rename("dir/log", "rotated");
        remove("dir/lower");
        call(f, "restore merged first");
        log.write_all_at(b"2", 1).unwrap();
        rustix::fs::mkdirat(&dir, "made", 0o755.into()).unwrap();
        assert_eq!(log.metadata().unwrap().mode() & 0o777, 0o644);
        assert_eq!(tree("."), ["dir/log=12", "dir/lower=old", "dir/made/"]);
    });
}

#[test]
fn a_name_that_comes_back_leads_to_the_file_that_has_stayed() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        sh("echo 1 >one; ln one two; tricklefs checkpoint . first; rm one; stat two");
        call(f, "restore merged first");
        assert_eq!(["one", "two"].map(|it| stat(it).nlink()), [2, 2]);
        let held = File::open("one").unwrap();
        held.lock().unwrap();
        assert!(File::open("two").unwrap().try_lock().is_err());
    });
}

#[test]
fn a_discard_parts_a_lower_file_from_its_links() {
    Sandbox::new().option("index=on").run(|f| {
        let lower = f.lower(&["one=1", "plain=2"]);
        link(lower.join("one"), lower.join("two"));
        f.mount();
        sh("echo -n a >>one; rm one; ln plain new");
        call(f, "discard merged one plain");
        sh("echo -n b >>one; echo -n c >>new");
        f.expect_tree(&["one=1b", "two=1a", "plain=2", "new=2c"]);
    });
}

#[test]
fn an_indexed_file_comes_back_after_all_its_names_were_removed() {
    Sandbox::new().option("index=on").run(|f| {
        let lower = f.lower(&["one=1"]);
        link(lower.join("one"), lower.join("two"));
        f.mount();
        let held = File::open("one").unwrap();
        sh("tricklefs checkpoint . first; rm one two; tricklefs restore . first; echo -n 2 >>one");
        drop(held);
        f.expect_tree(&["one=12", "two=12"]);
    });
}

#[test]
fn a_mount_inside_keeps_its_place() {
    Sandbox::new().user(User::Root).run(|f| {
        f.lower(&["old/", "dir/volume/"]);
        f.mount();
        call(f, "checkpoint merged first");
        sh("mkdir -p new/volume; touch new/file old/file");
        let volumes = ["old", "new/volume"].map(|it| f.mountpoint.join(it));
        volumes.iter().for_each(|it| mount_tmpfs(it, "mode=755"));
        sh("echo -n 1 >old/data; echo -n 2 >new/volume/data");
        call(f, "restore merged first");
        assert_eq!(tree("."), ["dir/volume/", "new/volume/data=2", "old/data=1"]);
        volumes.iter().for_each(unmount);

        sh("rm -r dir; touch dir; tricklefs checkpoint . file; rm dir; mkdir -p dir/volume");
        mount_tmpfs("dir/volume", "mode=755");
        refuses(&mut command(f, "restore merged file"), "mounted on \"/dir/volume\"");
        unmount("dir/volume");
    });
}

#[test]
fn checkpoints_outlast_a_restart_and_an_upgrade() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        let states = two_states(f);
        f.kill_server();
        sh("echo 3 >new; rm edited");
        f.upgrade();
        sh("echo 4 >made/file");
        assert_both_restore(f, &states);
    });
}

#[test]
fn a_live_checkpoint_and_a_restore_cost_what_has_changed() {
    Sandbox::new().user(User::Root).run(|f| {
        f.lower(LOWER);
        populate(&f.upper, &Vec::from_iter((0..2000).map(|it| format!("many/{it}=data"))));
        f.mount();
        sh(FIRST);
        crate::tools::await_next_tick(f);
        call(f, "checkpoint merged first");
        sh(SECOND);
        remove("many/7");
        for line in ["checkpoint merged", "restore merged first"] {
            let looks =
                counting(f.daemon(), "statx,getdents64,openat,openat2", || drop(call(f, line)));
            assert!(looks < 500, "{line}: {looks} calls");
        }
        let copies = "copy_file_range,ioctl,pread64";
        let size = || {
            sh(&format!("du -sk {}", f.work.display()))
                .split('\t')
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        write("large", pattern(4 * MIB));
        let before = size();
        assert!(counting(f.daemon(), copies, || drop(call(f, "checkpoint merged"))) < 10);
        remove("large");
        assert!((before + 4096..before + 4200).contains(&size()));
    });
}
