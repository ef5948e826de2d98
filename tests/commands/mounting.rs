//! Attaching and detaching, as each kind of user.

use fuse_overlay::{Mount, Options, State};

use super::*;

#[track_caller]
fn assert_flags(present: &str, absent: &str) {
    let (_, kind, flags) = mount_entry("merged");
    assert_eq!(kind, "fuse.tricklefs");
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    assert!(present.split(' ').all(has) && !absent.split(' ').any(has), "{flags:?}");
    ok("unmount --wait merged");
}

#[test]
fn flags_and_their_defaults() {
    in_layers(Sandbox::new(), || {
        mount_with("");
        assert_flags("rw nodev noatime default_permissions allow_other", "nosuid noexec");
        mount_with("ro,dev,nosuid,noexec,relatime,allow_root");
        assert_flags("ro nosuid noexec relatime default_permissions", "nodev allow_other");
        ok("-o lowerdir=lower merged");
        assert_flags("ro", "rw");
    });
    in_layers(Sandbox::new().user(User::Ordinary), || {
        mount_with(r"noexec,dev,suid,fsname=a\,b");
        assert_eq!(mount_entry("merged").0, "a,b");
        assert_flags("rw nosuid nodev noexec noatime default_permissions", "allow_other");
    });
}

#[test]
fn each_kind_of_user_mounts_syncs_and_unmounts() {
    for user in [User::AnyRoot, User::SingleId, User::SubordinateIds, User::Ordinary] {
        in_layers(Sandbox::new().user(user), || {
            sh("env -i /run/bin/tricklefs mount --lower lower --upper upper --work work merged");
            append("merged/file", " and new");
            ok("sync merged");
            let after = status("merged");
            assert_eq!((&after["dirty_inodes"], &after["copy_ups"]), (&0.into(), &1.into()));

            let held = std::fs::File::open("merged/file").unwrap();
            refused(&mut command("unmount merged"), 1, "--lazy");
            ok("unmount --lazy merged");
            assert!(!is_mounted(absolute("merged")));
            assert_eq!(read_uncached(&held, 0, 11), "old and new");
            drop(held);
            wait_for_exit(pid_of(&after));
            assert_eq!(sockets(), [""; 0]);
        });
    }
}

#[test]
fn fusermount_is_heard_even_if_the_caller_ignores_children() {
    in_layers(Sandbox::new().user(User::Ordinary), || {
        sh(&format!("env --ignore-signal=CHLD tricklefs -o {LAYERS} merged"));
        assert_eq!(read("merged/file"), "old");
        sh("env --ignore-signal=CHLD tricklefs unmount --wait merged");
    });
}

#[test]
fn the_library_handle_mounts_and_unmounts() {
    in_layers(Sandbox::new(), || {
        let mut options = Options::new().lower("lower").upper("upper").work("work");
        options.parse("flush_age=1h").unwrap();
        let mount = Mount::new(&options, "merged").unwrap();
        sh("echo new > merged/file");
        assert!(mount.status().writeback.dirty_inodes > 0);
        mount.sync().unwrap();
        assert_eq!(mount.status().writeback.dirty_inodes, 0);
        mount.unmount().unwrap();
        assert_eq!(mount.state(), State::Draining);
        assert!(mount.drain(None).unwrap());

        // The successor is likely to get the same device number.
        let successor = Mount::new(&options, "merged").unwrap();
        drop(mount);
        assert_eq!(sh("cat merged/file"), "new\n");
        drop(successor);
        assert!(!is_mounted(absolute("merged")));
    });
}

#[test]
fn a_dropped_handle_leaves_no_mount_thread_or_descriptor() {
    in_layers(Sandbox::new(), || {
        let held = || ["task", "fd"].map(|kind| list(format!("/proc/self/{kind}")).len());
        let mut options = Options::new().lower("lower").upper("upper").work("work");
        options.parse("flush_age=1h").unwrap();
        let before = held();
        mkdir("old name/merged");
        let mount = Mount::new(&options, "old name/merged").unwrap();
        sh("cd 'old name/merged'; mkdir dir; echo new > dir/file; cat file");
        rename("old name", "new name");
        drop(mount);
        assert!(!is_mounted(absolute("new name/merged")) && list("new name/merged").is_empty());
        eventually("its threads and descriptors are gone", || held() == before);
        assert_eq!(read("upper/dir/file"), "new\n");
    });
}

#[test]
fn a_user_namespace_mounts_without_the_selinux_context() {
    in_layers(Sandbox::new().user(User::SingleId), || {
        write("filesystems", "nodev\tselinuxfs\n");
        write("label", "unconfined_u:unconfined_r:unconfined_t:s0\0");
        let context = "context=system_u:object_r:container_file_t:s0";
        let said = sh(&format!(
            "mount --bind filesystems /proc/filesystems
             mount --bind label /proc/$$/attr/current 2> /dev/null || true
             exec tricklefs -o {LAYERS},{context} merged 2>&1"
        ));
        assert!(said.contains("in a user namespace"), "{said}");
        assert_eq!(read("merged/file"), "old");
        ok("unmount --wait merged");
    });
}

#[test]
fn mount_creates_the_upper_and_work_directories() {
    in_layers(Sandbox::new(), || {
        populate("top", &["file=top"]);
        set_mode("top", 0o750);
        ok("mount --lower top --lower lower --upper new/changes --flush-rate 8M merged");
        assert_eq!(read("merged/file"), "top");
        assert_eq!(list("new"), ["changes", "changes.work"]);
        assert_eq!(stat("merged").permissions(), stat("top").permissions());
        assert_eq!(status("merged")["budget"]["flush_rate"], 8 << 20);
        ok("unmount --wait merged");
        ok("mount --lower top --upper new/changes -o workdir=elsewhere merged");
        assert_eq!(status("merged")["work"], absolute("elsewhere").to_str().unwrap());
    });
}

#[test]
fn a_failed_mount_says_why_and_changes_nothing() {
    in_layers(Sandbox::new(), || {
        let before = tree(".");
        for (words, status, reason) in [
            ("--lower absent --upper new/upper merged", 1, "absent"),
            ("--lower absent --upper new/upper merged -f", 1, "absent"),
            ("--lower lower/file --upper upper --work work merged", 1, "lower/file"),
            ("--lower lower --upper upper --work upper/work merged", 1, "inside"),
            ("--lower lower --upper upper --work /run/tmp/work merged", 1, "filesystem"),
            ("--lower lower --upper upper --work work absent", 1, "create the directory"),
            ("--lower lower --upper upper --work work lower/file", 1, "Not a directory"),
            ("--lower lower --upper new --max-dirty lots merged", 2, "max_dirty"),
        ] {
            refused(&mut command(&format!("mount {words}")), status, reason);
            assert_eq!(tree("."), before, "{words}");
            assert!(!is_mounted(absolute("merged")), "{words}");
        }
    });
}

#[test]
fn a_missing_device_or_privilege_has_its_remedy() {
    in_layers(Sandbox::new(), || {
        let before = tree(".");
        let mut unprivileged = Command::new("unshare");
        unprivileged.args(["--map-root-user", BINARY, "-o", LAYERS, "merged"]);
        refused(&mut unprivileged, 1, "unshare -Urm");
        mount_tmpfs("/dev", "mode=755");
        let mut without_device = command(&format!("-o {LAYERS} merged"));
        refused(without_device.stdin(std::process::Stdio::piped()), 1, "--device /dev/fuse");
        assert_eq!(tree("."), before);
    });
    in_layers(Sandbox::new().user(User::Ordinary), || {
        let before = tree(".");
        refused(command(&format!("-o {LAYERS} merged")).env("PATH", "/absent"), 1, "fuse3");
        refused(&mut command(&format!("-o {LAYERS} /run/bin")), 1, "a mountpoint of your own");
        assert_eq!(tree("."), before);
    });
}

#[test]
fn unmount_touches_nothing_but_an_overlay() {
    in_layers(Sandbox::new(), || {
        refused(&mut command("unmount merged"), 1, "nothing is mounted on merged");
        mount_tmpfs("merged", "");
        refused(&mut command("unmount merged"), 1, "not a tricklefs mount");
        assert!(is_mounted(absolute("merged")));
    });
}

#[test]
fn unmount_leaves_the_call_to_another_process_unless_it_waits() {
    for (flags, own_calls) in [(&[][..], 0), (&["--lazy"], 0), (&["--wait"], 1)] {
        Sandbox::new().run(|f| {
            f.lower(&[]);
            f.mount();
            std::env::set_current_dir(&f.root).unwrap();
            let mut strace = std::process::Command::new(require_tool("strace"));
            strace.args(["-o", "calls", "-etrace=umount2"]).arg(tricklefs().get_program());
            succeed(strace.arg("unmount").args(flags).arg(&f.mountpoint));
            assert!(!is_mounted(&f.mountpoint));
            assert_eq!(read("calls").matches("umount2(").count(), own_calls, "{flags:?}");
            wait_for_exit(f.daemon());
        });
    }
}
