//! Nobody gains a privilege through a layer that root mounts. docs/reference/security.md has the rules.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use rustix::fs::OFlags;

use super::as_root;
use crate::harness::*;

const USER: u32 = 54321;
const RECORD: &str = "user.containers.override_stat";

/// A layer whose files, really `owner`'s and of mode `perm`, each claim one privilege.
fn claim_privileges(layer: &Path, owner: u32, perm: u32) {
    set_xattr(layer, RECORD, "0:0:0755");
    let records = [("setid", "0:0:06755"), ("disk", "0:0:0666:block-7-0"), ("capable", "7:8:0750")];
    for (name, record) in records {
        let path = layer.join(name);
        write(&path, "data");
        set_xattr(&path, RECORD, record);
        set_owner(&path, owner, owner);
        set_mode(&path, perm);
    }
    let recorded = format!("user.containers.override_{CAPABILITY}");
    set_xattr(layer.join("capable"), &recorded, capability(None));
}

fn privileges_in(dir: impl AsRef<Path>) -> [bool; 3] {
    let dir = dir.as_ref();
    let capable = try_xattr(dir.join("capable"), CAPABILITY).is_ok();
    assert_eq!(xattr_names(dir.join("capable")).contains(&CAPABILITY.into()), capable);
    let is_device = stat(dir.join("disk")).file_type().is_block_device();
    [stat(dir.join("setid")).mode() & 0o6000 != 0, is_device, capable]
}

#[test]
fn a_users_record_gives_no_more_than_the_user_has() {
    as_root(|f| {
        claim_privileges(&f.lower(&[]), USER, 0o644);
        f.mount();
        assert_eq!((owner("capable"), mode("capable")), ((USER, USER), "750".into()));
        assert_eq!(privileges_in("."), [false; 3]);
        ["setid", "disk", "capable"].iter().for_each(|name| set_times(name, (1, 0)));
        assert_eq!(privileges_in(&f.upper), [false; 3]);
        assert_eq!(owner(f.upper.join("setid")), (USER, USER));
    });
}

#[test]
fn records_are_believed_in_roots_layer_or_on_request() {
    for (real_owner, option) in [(0, "rw"), (USER, "xattr_permissions=2")] {
        as_root(|f| {
            claim_privileges(&f.lower(&[]), real_owner, 0o644);
            f.option(option);
            f.mount();
            assert_eq!((owner("capable"), privileges_in(".")), ((7, 8), [true; 3]));
        });
    }
}

#[test]
fn a_record_that_others_could_have_written_gives_no_privilege() {
    as_root(|f| {
        let lower = f.lower(&["drop-box=secret"]);
        claim_privileges(&lower, 0, 0o666);
        set_mode(lower.join("drop-box"), 0o622);
        set_xattr(lower.join("drop-box"), RECORD, format!("{USER}:0:0644"));
        populate(&lower, &["by-acl=secret", "closed/file=secret"]);
        let write_only = acl(&format!("u::6,u:{USER}:2,g::4,m::6,o::0"));
        set_xattr(lower.join("by-acl"), "system.posix_acl_access", write_only);
        set_xattr(lower.join("by-acl"), RECORD, format!("{USER}:0:0600"));
        set_mode(lower.join("closed"), 0o766);
        set_xattr(lower.join("closed"), RECORD, "0:0:0755");
        f.mount();
        assert_eq!((owner("capable"), privileges_in(".")), ((7, 8), [false; 3]));
        for secret in ["drop-box", "by-acl", "closed/file"] {
            fails(Errno::ACCESS, as_user(USER, &[], || fs::read(secret)));
        }
    });
}

#[test]
fn a_change_that_would_not_be_believed_is_refused() {
    as_root(|f| {
        f.lower(&[]);
        claim_privileges(&f.upper, USER, 0o644);
        f.mount();
        fails(Errno::PERM, std::os::unix::fs::chown("capable", Some(9), None));
        set_mode("capable", 0o600);
        assert_eq!((owner("capable"), mode("capable")), ((USER, USER), "600".into()));
    });
}

#[test]
fn a_replaced_lower_file_is_not_used_on_the_old_permissions() {
    as_root(|f| {
        let names = ["read", "held", "written", "noted", "barred", "granted", "still-public"];
        let lower = f.lower(&[]);
        for name in names {
            write(lower.join(name), "public");
            set_mode(lower.join(name), if name == "written" { 0o666 } else { 0o644 });
        }
        let with_entry =
            |rights, others| acl(&format!("u::6,u:{USER}:{rights},g::4,m::4,o::{others}"));
        set_xattr(lower.join("granted"), "system.posix_acl_access", with_entry(4, 0));
        f.mount();
        f.allow_lower_changes();
        let held = as_user(USER, &[], || names.map(|name| open(name, OFlags::RDONLY)));
        for name in names {
            let new = lower.join("new");
            write(&new, "SECRET");
            set_xattr(&new, "user.note", "SECRET");
            match name {
                "barred" => set_xattr(&new, "system.posix_acl_access", with_entry(0, 4)),
                "granted" => set_mode(&new, 0o640),
                "still-public" => {}
                _ => set_mode(&new, 0o600),
            }
            rename(new, lower.join(name));
        }
        as_user(USER, &[], || {
            for name in ["read", "barred", "granted"] {
                assert!(fs::read(name).is_err(), "{name}");
                fails(Errno::ACCESS, fs::read(name));
            }
            assert!(try_append("written", "x").is_err());
            assert!(try_xattr("noted", "user.note").is_err());
            // Nor does a fresh look at the attributes help a descriptor from before.
            assert!(fs::read("held").is_err());
            fails(Errno::STALE, rustix::io::pread(&held[1], &mut [0; 6], 0));
            assert_eq!(read("still-public"), "SECRET");
        });
        assert_eq!((read("read"), mode("read")), ("SECRET".into(), "600".into()));
        assert_eq!(list(&f.upper), [""; 0]);
    });
}

#[test]
fn a_file_that_replaces_a_symlink_is_not_read_as_its_target() {
    as_root(|f| {
        let lower = f.lower(&["link->public", "private=SECRET"]);
        set_xattr(&lower, RECORD, "0:0:0755");
        f.mount();
        f.allow_lower_changes();
        rustix::fs::lstat("link").unwrap();
        rename(lower.join("private"), lower.join("link"));
        assert!(fs::read_link("link").is_err());
    });
}

#[test]
fn an_open_lower_file_stays_readable_while_it_is_public() {
    as_root(|f| {
        let lower = f.lower(&["public=1", "barred=2"]);
        f.mount();
        f.allow_lower_changes();
        let [public, barred] = ["public", "barred"].map(|name| open(name, OFlags::RDONLY));
        set_mode(lower.join("public"), 0o755);
        let denial = acl(&format!("u::6,u:{USER}:0,g::4,m::4,o::4"));
        set_xattr(lower.join("barred"), "system.posix_acl_access", denial);
        append(lower.join("barred"), "SECRET");
        assert_eq!(rustix::io::pread(public, &mut [0; 1], 0), Ok(1));
        fails(Errno::STALE, rustix::io::pread(barred, &mut [0; 1], 0));
    });
}

#[test]
fn a_replaced_lower_directory_is_not_entered_on_the_old_permissions() {
    as_root(|f| {
        let lower = f.lower(&["dir/", "private/key=SECRET"]);
        set_mode(lower.join("private"), 0o700);
        f.mount();
        f.allow_lower_changes();
        // A statx for the time of birth would make the daemon open the old directory.
        as_user(USER, &[], || rustix::fs::lstat("dir").unwrap());
        rename(lower.join("private"), lower.join("dir"));
        assert!(as_user(USER, &[], || fs::read("dir/key")).is_err());
        assert_eq!((read("dir/key"), mode("dir")), ("SECRET".into(), "700".into()));
    });
}

#[test]
fn a_capability_in_a_users_own_namespace_keeps_no_setgid_bit() {
    as_root(|f| {
        let file = f.lower(&["file=old"]).join("file");
        set_owner(&file, 0, 42);
        set_mode(&file, 0o2666);
        f.mount();
        let user = format!("setpriv --reuid {USER} --regid {USER} --clear-groups");
        sh(&format!("{user} unshare -Ur sh -c 'echo new >> file'"));
        assert_eq!(mode("file"), "666");
    });
}

fn mount_ext4(f: &mut Fixture, format_with: &str, mount_with: &str) -> std::path::PathBuf {
    let disk = f.root.join("disk");
    mkdir(&disk);
    require_tool("mkfs.ext4");
    let at = disk.display();
    sh(&format!("truncate -s 64M {at}.img; mkfs.ext4 -q -b4096 {format_with} {at}.img"));
    let mut mount = Command::new("mount");
    mount.args(["-o", mount_with]).arg(disk.with_extension("img")).arg(&disk);
    if !mount.status().unwrap().success() {
        skip(&format!("the kernel cannot mount ext4 with {mount_with}"));
    }
    f.move_upper_to(&disk);
    set_mode(&f.upper, 0o777);
    f.lower(&[]);
    disk
}

/// Returns how many MiB the user could add to the file before `expected` came.
fn fill_as_user(expected: Errno) -> u64 {
    let chunk = pattern(MIB);
    as_user(USER, &[], || {
        write("file", "");
        let failed = (0..64).find_map(|n| Some((n, try_append("file", &chunk).err()?)));
        let (written, error) = failed.expect("no limit");
        fails(expected, Err::<(), _>(error));
        let more = rustix::fs::FallocateFlags::empty();
        fails(
            expected,
            rustix::fs::fallocate(open("file", OFlags::WRONLY), more, 60 * MIB, 4 * MIB),
        );
        written
    })
}

#[test]
fn no_thread_that_serves_requests_may_exceed_a_quota() {
    // Root of a namespace has every capability, which root of a container may not.
    Sandbox::new().user(User::SingleId).run(|f| {
        f.lower(&["file=1"]);
        f.mount();
        let file = open("file", OFlags::RDWR);
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, MIB).unwrap();
        let tasks = format!("/proc/{}/task", f.daemon());
        let may_exceed = |task: &String| {
            let status = fs::read_to_string(format!("{tasks}/{task}/status")).ok()?;
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
            let serves = ["fuser", "slow-request"]
                .iter()
                .any(|it| field("Name:\t").unwrap().starts_with(it));
            serves.then(|| {
                u64::from_str_radix(field("CapEff:\t").unwrap(), 16).unwrap() & 1 << 24 != 0
            })
        };
        let serving: Vec<_> = list(&tasks).iter().filter_map(may_exceed).collect();
        assert!(serving.len() >= 2 && !serving.contains(&true), "{serving:?}");
    });
}

#[test]
#[ignore = "needs ext4 quotas, which CI's kernel lacks and those of tests/old-kernels have"]
fn a_users_quota_holds_under_roots_daemon() {
    for io in ["io=cached", "io=passthrough"] {
        as_root(|f| {
            let disk = mount_ext4(f, "-O quota", "loop,usrquota");
            let limits = [&USER.to_string(), "0", "4096", "0", "0"];
            succeed(Command::new(require_tool("setquota")).args(limits).arg(disk));
            f.option(io);
            f.mount();
            assert!((3..=4).contains(&fill_as_user(Errno::DQUOT)));
        });
    }
}

#[test]
fn the_reserved_blocks_stay_roots() {
    as_root(|f| {
        mount_ext4(f, "-m 40", "loop");
        f.mount();
        assert!(fill_as_user(Errno::NOSPC) < 36);
        write("roots", pattern(8 * MIB));
    });
}

#[test]
fn apply_does_not_follow_a_directory_out_of_the_upper() {
    as_root(|f| {
        let lower = f.lower(&["a/b/"]);
        populate(&f.upper, &["a/b/file=new"]);
        let outside = f.root.join("outside");
        mkdir(&outside);
        // It stops once it has moved the file, and is therefore in `b`.
        let mut apply = Command::new(require_tool("strace"));
        apply.args(["-fqq", "-o/dev/null", "-einject=/^rename:signal=STOP:when=1", "-P"]);
        apply.arg(f.upper.join("a/b")).args(["tricklefs", "apply", "-o", &f.option_string()]);
        let mut apply = apply.spawn().unwrap();
        f.allow_lower_changes();
        eventually("the file has moved", || lower.join("a/b/file").exists());
        rename(f.upper.join("a/b"), outside.join("b"));
        let stopped = read(format!("/proc/{0}/task/{0}/children", apply.id()));
        eventually("apply has ended", || {
            sh(&format!("kill -CONT {stopped} || true"));
            apply.try_wait().unwrap().is_some()
        });
        apply.wait().unwrap();
        assert_eq!(list(outside), ["b"]);
        assert_eq!(read(lower.join("a/b/file")), "new");
    });
}

#[test]
fn a_user_can_read_roots_upper_although_its_workdir_is_closed() {
    Sandbox::new().user(User::Root).option("userxattr").run(|f| {
        f.lower(&[]);
        f.mount();
        write("new", "root's");
        f.unmount();
        let script =
            r#"tricklefs diff -o "$1"; tricklefs -o "$1,ro" "$2"; cat "$2/new"; umount "$2""#;
        let mut user = User::SingleId.command("sh");
        user.args(["-ec", script, "sh", &f.option_string()]).arg(&f.mountpoint);
        assert_eq!(succeed(&mut user), "A /new\nroot's");
    });
}
