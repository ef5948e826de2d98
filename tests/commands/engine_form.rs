//! The command line of fuse-overlayfs, in each of its spellings.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use super::*;

#[test]
fn every_spelling_mounts() {
    in_layers(Sandbox::new(), || {
        symlink(BINARY, "fuse-overlayfs").unwrap();
        for line in [
            format!("tricklefs -o {LAYERS}, merged/"),
            format!("tricklefs -o{LAYERS},,volatile,private ./merged"),
            format!("tricklefs merged -o {LAYERS}"),
            format!("tricklefs overlay merged -o {LAYERS},dev,suid"),
            format!("tricklefs status merged -o rw,{LAYERS},dev,suid"),
            "tricklefs -o lowerdir+=lower/ -o upperdir=upper/ -o workdir=work/ merged".into(),
            "tricklefs -o lowerdir=/dev/fd/7,upperdir=upper,workdir=work merged 7<lower".into(),
            format!("env -i ./fuse-overlayfs -o {LAYERS} merged"),
        ] {
            assert_eq!(sh(&format!("{line} 2>&1")), "", "{line}");
            assert_eq!(read("merged/file"), "old", "{line}");
            write("merged/new", &line);
            assert_eq!(read("upper/new"), line);
            ok("unmount --wait merged");
        }
    });
}

#[test]
fn mount_8_and_fstab_find_it() {
    in_layers(Sandbox::new().user(User::Root), || {
        require_tool("mount.fuse3");
        // mount(8) drops PATH, so the helper looks only in the usual places.
        mount_tmpfs("/usr/local/bin", "mode=755");
        symlink(BINARY, "/usr/local/bin/tricklefs").unwrap();
        let here = absolute(".");
        let here = here.display();
        sh(&format!("mount -t fuse.tricklefs image merged -o lowerdir={here}/lower"));
        assert_eq!(read("merged/file"), "old");
        sh("umount merged");

        let options = format!("defaults,nofail,noexec,x-note=1,lowerdir={here}/lower");
        write("fstab", format!("image {here}/merged fuse.tricklefs {options} 0 0\n"));
        assert_eq!(sh("mount --fstab fstab -a 2>&1; mount --fstab fstab -a 2>&1"), "");
        let (source, kind, flags) = mount_entry("merged");
        assert_eq!((&*source, &*kind), ("image", "fuse.tricklefs"));
        assert!(flags.contains(&"noexec".into()), "{flags:?}");
        sh("umount merged");
        assert!(!is_mounted(absolute("merged")), "the second `mount -a` mounted it again");
    });
}

#[test]
fn a_descriptor_that_is_already_mounted_is_served() {
    in_layers(Sandbox::new(), || {
        let device = open("/dev/fuse", rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NONBLOCK);
        let serve = |device: &File| {
            let mut serve = command(&format!("-f -o allow_other,{LAYERS},noacl /dev/fd/0"));
            serve.stdin(device.try_clone().unwrap());
            serve
        };
        refused(&mut serve(&device), 1, "not mounted");
        refused(&mut serve(&File::open("lower/file").unwrap()), 1, "not the FUSE device");
        refused(&mut command(&format!("-o {LAYERS} /dev/fd/99")), 1, "/dev/fd/99");

        let data = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
        let flags = nix::mount::MsFlags::empty();
        nix::mount::mount(Some("engine"), "merged", Some("fuse"), flags, Some(&*data)).unwrap();
        let mut daemon = serve(&device).spawn().unwrap();
        drop(device);
        append("merged/file", " and new");
        assert_eq!(read("upper/file"), "old and new");
        unmount("merged");
        assert!(daemon.wait().unwrap().success());
    });
}

#[test]
fn paths_may_hold_separators_and_any_bytes() {
    in_layers(Sandbox::new(), || {
        let (lower, merged) = (OsStr::from_bytes(b"a:b,c\xff"), OsStr::from_bytes(b"m \n\xfe"));
        rename("lower", lower);
        rename("merged", merged);
        succeed(
            tricklefs().arg("-o").arg(OsStr::from_bytes(b"lowerdir=a\\:b\\,c\xff")).arg(merged),
        );
        assert_eq!(read(std::path::Path::new(merged).join("file")), "old");
        assert!(ok("status").ends_with("/m \\n\u{fffd}\n"));
        assert!(ok("status --prometheus").contains("/m \\n\u{fffd}\","));
        succeed(command("unmount --wait").arg(merged));
    });
}

#[test]
fn an_unknown_option_warns_and_a_bad_value_stops_the_mount() {
    in_layers(Sandbox::new(), || {
        refused(&mut command(&format!("-o {LAYERS},index=maybe merged")), 2, "index=maybe");
        refused(&mut command("-o upperdir=upper,workdir=work merged"), 2, "lowerdir");
        assert!(!is_mounted(absolute("merged")));
        refused(&mut command(&format!("-o {LAYERS},volatil merged")), 0, "did you mean volatile?");
        ok("unmount --wait merged");
    });
}

#[test]
fn a_mistyped_command_gets_a_suggestion() {
    in_layers(Sandbox::new(), || {
        for (line, meant) in
            [("stauts merged", "status"), ("mont merged -o lowerdir=lower", "mount")]
        {
            let output = command(line).output().unwrap();
            assert_eq!(output.status.code(), Some(2), "{line}");
            assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("'{meant}'")));
            assert!(!is_mounted(absolute("merged")));
        }
    });
}

#[test]
fn the_environment_can_ask_for_whiteout_files() {
    in_layers(Sandbox::new(), || {
        let mut mount = command(&format!("-o {LAYERS} merged"));
        succeed(mount.env("FUSE_OVERLAYFS_DISABLE_OVL_WHITEOUT", "yes"));
        remove("merged/file");
        assert_eq!(list("upper"), [".wh.file"]);
    });
}
