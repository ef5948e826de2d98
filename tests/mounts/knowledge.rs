//! What the daemon knows of the upper hides nothing of another daemon's, and destroys nothing of anybody's.

use std::fs;

use rustix::fs::{FileType, OFlags};

use crate::harness::*;

#[test]
fn the_changes_of_a_second_daemon_show_whether_or_not_it_is_still_there() {
    for stays in [true, false] {
        Sandbox::new().run(|f| {
            f.lower(&["merged/lower=1", "merged/gone=1"]);
            f.mount();
            mkdir("new");
            write("merged/own", "1");
            let mut second = f.sibling("second");
            (second.lowers, second.upper) = (f.lowers.clone(), f.upper.clone());
            second.try_mount().unwrap();
            let other = second.mountpoint.clone();
            write(other.join("new/file"), "2");
            append(other.join("merged/lower"), "2");
            remove(other.join("merged/gone"));
            if !stays {
                second.unmount();
            }
            std::env::set_current_dir(&f.mountpoint).unwrap();
            assert_eq!([read("new/file"), read("merged/lower")], ["2", "12"]);
            assert_missing("merged/gone");
            second.finish();
        });
    }
}

#[test]
fn an_entry_that_was_put_in_the_upper_directly_is_never_destroyed() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        for dir in ["removed", "created", "linked", "replaced", "moved"] {
            mkdir(dir);
            write(f.upper.join(dir).join("precious"), "kept");
        }
        write("file", "other");
        mkdir("empty");
        fails(Errno::NOTEMPTY, fs::remove_dir("removed"));
        fails(Errno::NOTEMPTY, fs::rename("empty", "replaced"));
        fails(Errno::EXIST, try_open("created/precious", OFlags::CREATE | OFlags::EXCL));
        fails(Errno::EXIST, fs::hard_link("file", "linked/precious"));
        fails(
            Errno::EXIST,
            rename_with("file", "moved/precious", rustix::fs::RenameFlags::NOREPLACE),
        );
        for dir in ["removed", "created", "linked", "replaced", "moved"] {
            assert_eq!(read(f.upper.join(dir).join("precious")), "kept");
        }
    });
}

#[test]
fn a_whiteout_that_nobody_knew_of_is_in_no_new_files_way() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        for dir in ["written", "removed"] {
            mkdir(dir);
            make_node(f.upper.join(dir).join("file"), FileType::CharacterDevice, 0).unwrap();
        }
        write("written/file", "1");
        fs::remove_dir("removed").unwrap();
        f.expect_tree(&["written/file=1"]);
    });
}

#[test]
fn a_listing_and_a_diff_show_what_was_put_in_the_upper_directly() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        for dir in ["listed", "reviewed"] {
            mkdir(dir);
            write(f.upper.join(dir).join("file"), "1");
        }
        assert_eq!(list("listed"), ["file"]);
        assert!(succeed(tricklefs().arg("diff").arg(&f.mountpoint)).contains("reviewed/file"));
    });
}
