//! The differences in docs/reference/semantics.md that no other module shows, and that page's list of tests.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::fs::OFlags;

use crate::harness::*;

#[test]
fn each_documented_difference_names_a_test_that_exists() {
    let listing = succeed(Command::new(std::env::current_exe().unwrap()).arg("--list"));
    let lines: Vec<&str> =
        include_str!("../../docs/reference/semantics.md").lines().chain([""]).collect();
    let is_row = |pair: &&[&str]| {
        (pair[0].starts_with("| ") || pair[0].starts_with("- ")) && !pair[1].starts_with("|---")
    };
    let rows: Vec<&str> = lines.windows(2).filter(is_row).map(|pair| pair[0]).collect();
    assert!(rows.len() > 20);
    for row in rows {
        let names = row.rsplit_once("<!-- ").map_or("", |(_, rest)| rest);
        for name in names.trim_end_matches([' ', '-', '>', '|']).split(", ") {
            assert!(
                listing.contains(&format!("::{name}: test")),
                "there is no test {name:?}, as named in {row}"
            );
        }
    }
}

#[test]
fn a_change_made_directly_in_a_layer_is_not_noticed() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["file=old"]);
        f.mount();
        f.allow_lower_changes();
        assert_missing("late");
        assert_eq!(mode("file"), "644");
        write(lower.join("late"), "");
        set_mode(lower.join("file"), 0o600);
        assert_missing("late");
        assert_eq!(mode("file"), "644");
    });
}

#[test]
fn reading_does_not_move_the_atime() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["lower=1"]);
        populate(&f.upper, &["upper=2"]);
        set_times(lower.join("lower"), (5, 0));
        set_times(f.upper.join("upper"), (5, 0));
        f.mount();
        // The check on lowers has read the file.
        set_times(lower.join("lower"), (5, 0));
        f.allow_lower_changes();
        write("new", "3");
        set_times("new", (5, 0));
        assert_eq!(tree("."), ["lower=1", "new=3", "upper=2"]);
        f.unmount();
        let paths = [lower.join("lower"), f.upper.join("upper"), f.upper.join("new")];
        assert_eq!(paths.map(|path| stat(path).atime()), [5; 3]);
    });
}

#[test]
fn a_merged_directory_has_one_link() {
    Sandbox::new().run(|f| {
        f.lower(&["merged/a/", "single/a/"]);
        f.lower(&["merged/b/"]);
        f.mount();
        assert_eq!(["merged", "single"].map(|name| stat(name).nlink()), [1, 3]);
        f.option("static_nlink");
        f.remount();
        assert_eq!(stat("single").nlink(), 1);
    });
}

#[test]
fn a_directory_too_deep_for_a_redirect_is_on_another_device() {
    Sandbox::new().run(|f| {
        let deep = |levels: usize| vec!["n".repeat(249); levels].join("/");
        f.lower(&[&format!("{}/leaf=", deep(16))]);
        f.mount();
        fails(Errno::XDEV, fs::rename(deep(16), "surfaced"));
        rename(deep(15), "surfaced");
        f.remount();
        assert_eq!(list(format!("surfaced/{}", deep(1))), ["leaf"]);
    });
}

#[test]
fn a_directory_without_room_for_a_redirect_is_on_another_device() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let path = vec!["n".repeat(200); 3].join("/");
        set_xattr(f.lower(&[&format!("{path}/leaf=")]).join(&path), "user.bulk", [0; 900]);
        f.mount();
        for number in 0.. {
            if try_set_xattr(&path, &format!("user.{number}"), [0; 200]).is_err() {
                break;
            }
        }
        fails(Errno::XDEV, fs::rename(&path, "surfaced"));
    });
}

#[test]
fn lowers_inside_one_another_share_their_numbers() {
    Sandbox::new().run(|f| {
        let outer = f.lower(&["inner/file="]);
        f.lowers.insert(0, outer.join("inner"));
        f.mount();
        assert_eq!(stat("file").ino(), stat("inner/file").ino());
    });
}

#[test]
fn without_privilege_special_files_have_no_markers() {
    Sandbox::new().user(User::SingleId).option("index=on").run(|f| {
        let lower = f.lower(&["first->target"]);
        link(lower.join("first"), lower.join("second"));
        f.mount();
        fails(Errno::INVAL, std::os::unix::fs::symlink("target", ".wh.name"));
        set_times("first", (1000, 0));
        assert_ne!(mtime("second"), (1000, 0));
    });
}

#[test]
fn an_ordinary_user_cannot_copy_up_what_it_cannot_read() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        let lower = f.lower(&["file=secret"]);
        f.mount();
        f.allow_lower_changes();
        set_mode(lower.join("file"), 0o200);
        fails(Errno::ACCESS, try_append("file", "more"));
    });
}

#[test]
fn reflinks_are_not_offered() {
    Sandbox::new().user(User::Root).storage(Storage::Xfs).run(|f| {
        f.lower(&["source=data"]);
        f.mount();
        let (source, target) =
            (open("source", OFlags::RDONLY), open("target", OFlags::WRONLY | OFlags::CREATE));
        fails(Errno::OPNOTSUPP, rustix::fs::ioctl_ficlone(target, source));
    });
}

#[test]
fn device_nodes_open_only_with_the_dev_option() {
    Sandbox::new().user(User::Root).run(|f| {
        let null = stat("/dev/null").rdev();
        make_node(f.lower(&[]).join("null"), rustix::fs::FileType::CharacterDevice, null).unwrap();
        f.mount();
        fails(Errno::ACCESS, fs::read("null"));
        f.option("dev");
        f.remount();
        assert_eq!(read("null"), "");
    });
}

#[test]
fn noacl_and_noxattrs_switch_their_features_off() {
    Sandbox::new().option("noacl").run(|f| {
        f.lower(&["file=", "replaced/old="]);
        f.mount();
        fails(
            Errno::OPNOTSUPP,
            try_set_xattr("file", ACCESS_ACL, acl("u::6,u:0:6,g::4,m::6,o::4")),
        );
        set_xattr("file", "user.k", "v");
        f.option("noxattrs=1");
        f.remount();
        fails(Errno::OPNOTSUPP, try_xattr("file", "user.k"));
        fails(Errno::OPNOTSUPP, try_set_xattr("file", "user.k", "w"));
        sh("rm -r replaced; mkdir replaced");
        f.expect_tree(&["file=", "replaced/"]);
    });
}

#[test]
fn ino32_t_keeps_numbers_short_and_distinct() {
    Sandbox::new().option("ino32_t").run(|f| {
        for name in ["a=", "b="] {
            let lower = f.lower(&[]);
            mount_tmpfs(&lower, "mode=755");
            populate(lower, &[name]);
        }
        f.mount();
        let numbers = ["a", "b"].map(|name| stat(name).ino());
        assert!(
            numbers[0] != numbers[1] && numbers.iter().all(|&number| number < 1 << 32),
            "{numbers:?}"
        );
    });
}

#[test]
fn an_ordinary_user_owns_its_copy_of_anothers_file() {
    Sandbox::new().user(User::Root).run(|f| {
        set_mode(f.lower(&["shared=1"]).join("shared"), 0o4666);
        [&f.upper, &f.work, &f.mountpoint].iter().for_each(|path| set_owner(path, TESTER, TESTER));
        let script = r#"tricklefs -o "$1" "$2"; touch "$2/shared""#;
        succeed(
            User::Ordinary
                .command("sh")
                .args(["-ec", script, "sh", &f.option_string()])
                .arg(&f.mountpoint),
        );
        let copy = f.upper.join("shared");
        assert_eq!(
            (read(&copy), owner(&copy), mode(&copy)),
            ("1".into(), (TESTER, TESTER), "666".into())
        );
    });
}
