use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::OFlags;
use serde_json::{Value, json};

use super::{CHANGES, live, mount_and_work, refuses, unmounted};
use crate::harness::*;

#[test]
fn every_way_to_name_the_layers_gives_the_same_list() {
    Sandbox::new().run(|f| {
        mount_and_work(f);
        assert_eq!(succeed(&mut live(f, &["diff"])), CHANGES);
        f.unmount();
        let before = Snapshot::take(&f.root);
        assert_eq!(succeed(&mut unmounted(f, &["diff"])), CHANGES);
        let mut by_flags = tricklefs();
        by_flags.args(["diff", "--lower"]).arg(&f.lowers[0]).arg("--upper").arg(&f.upper);
        assert_eq!(succeed(&mut by_flags), CHANGES);
        before.assert_unchanged();
        refuses(&mut live(f, &["diff"]), "neither a tricklefs mount nor");
    });
}

#[test]
fn odd_names_cannot_break_a_line() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        let name = b"a\nD \x1b[1m\\\xff";
        write(OsStr::from_bytes(name), "");
        assert_eq!(succeed(&mut live(f, &["diff"])), "A /a\\nD \\u{1b}[1m\\\\\\xff\n");
        let raw = live(f, &["diff", "-z"]).output().unwrap().stdout;
        assert_eq!(raw, [b"A /", &name[..], b"\0"].concat());
        let list: Value =
            serde_json::from_str(&succeed(&mut live(f, &["diff", "--json"]))).unwrap();
        assert_eq!(list[0]["kind"], "added");
        assert_eq!(list[0]["path_bytes"], json!([b"/", &name[..]].concat()));
    });
}

#[test]
fn a_store_to_a_mapping_is_a_change() {
    Sandbox::new().run(|f| {
        f.lower(&["mapped=old"]);
        f.mount();
        let file = open("mapped", OFlags::RDWR);
        let mapping = Mapping::shared(&file, 3);
        mapping.store(0, "new");
        assert_eq!(succeed(&mut live(f, &["diff"])), "C /mapped\n");
    });
}

#[test]
fn a_rootless_keep_directory_is_listed_exported_and_applied() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        let lower = f.lower(&["data/old/file=1"]);
        std::fs::copy(require_tool("busybox"), lower.join("busybox")).unwrap();
        std::env::set_current_dir(&f.root).unwrap();
        let script = "/busybox mv /data/old /data/new; /busybox chown 5:6 /data/new/file";
        let mut run = tricklefs();
        run.args(["run", "--keep", "kept", "--lower"]).arg(&lower);
        succeed(run.args(["--", "/busybox", "sh", "-ec", script]));
        let changes = "C /data\nA /data/new\nA /data/new/file\nD /data/old\n";
        assert_eq!(sh("tricklefs diff kept"), changes);
        let listing = sh("tricklefs export --output - kept | tar tv --numeric-owner");
        assert!(
            listing.lines().any(|it| it.contains(" 5/6 ") && it.ends_with("file")),
            "{listing}"
        );
        sh("tricklefs check kept; tricklefs apply kept");
        assert_eq!(tree(lower.join("data")), ["new/file=1"]);
        assert_eq!(sh("tricklefs diff kept"), "");
    });
}
