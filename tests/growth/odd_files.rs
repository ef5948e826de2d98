//! One file that cannot be read fails alone.

use std::path::Path;

use rustix::process::Signal;

use super::says;
use crate::harness::*;
use crate::tools::{live, unmounted};

fn xattr_name(number: u32) -> String {
    format!("user.{number:0240}")
}

/// The names then take over 64 KiB, which is more than Linux lists.
fn add_many_xattrs(path: impl AsRef<Path>) {
    (0..300).for_each(|number| set_xattr(&path, &xattr_name(number), "v"));
    fails(Errno::TOOBIG, rustix::fs::listxattr(path.as_ref(), &mut vec![0_u8; 1 << 20][..]));
}

fn on_xfs(body: impl FnOnce(&mut Fixture)) {
    Sandbox::new().user(User::Root).storage(Storage::Xfs).option("flush_age=1h").run(body);
}

#[test]
fn markers_are_found_among_xattrs_too_many_to_list() {
    on_xfs(|f| {
        f.lower(&["emptied/gone=1", "renamed/kept=2", "chmodded=3"]);
        f.option("max_size=100M");
        f.mount();
        sh("rm -r emptied; mkdir emptied; mv renamed moved; echo -n 4 >file; chmod 600 chmodded");
        [".", "emptied", "moved", "file", "chmodded"].into_iter().for_each(add_many_xattrs);
        f.upgrade();
        write("other", "5");
        f.signal_daemon(Signal::KILL);
        f.bury_daemon();
        f.mount();
        succeed(&mut live(f, &["sync"]));
        assert_eq!(
            (list("emptied").len(), read("moved/kept"), read("file")),
            (0, "2".into(), "4".into())
        );
        assert_eq!(xattr("file", &xattr_name(7)), b"v");
        remove("chmodded");
        f.unmount();
        says(&mut unmounted(f, &["check", "--repair"]), 0);
        says(&mut unmounted(f, &["flatten"]), 0);
    });
}

#[test]
fn the_tools_show_such_a_file_and_lose_none_of_its_xattrs() {
    on_xfs(|f| {
        let lower = f.lower(&["kept=1"]);
        f.mount();
        f.allow_lower_changes();
        sh("echo 2 >odd; ln odd twin; echo 3 >plain");
        add_many_xattrs("odd");
        assert_eq!(says(&mut live(f, &["diff"]), 0).0, "A /odd\nA /plain\nA /twin\n");
        let (_, said) = says(&mut live(f, &["export", "--output", "layer.tar"]), 0);
        assert!(said.contains("\"/odd\" are too many to list"), "{said}");
        // A file with two names would have to be copied.
        let (_, said) = says(&mut live(f, &["apply"]), 1);
        assert!(said.contains("\"/odd\"") && said.contains("too many to list"), "{said}");
        succeed(live(f, &["apply"]).arg("/plain"));
        assert_eq!(list(&lower), ["kept", "plain"]);
        remove("twin");
        succeed(&mut live(f, &["apply"]));
        assert_eq!(xattr(lower.join("odd"), &xattr_name(299)), b"v");
        fails(Errno::TOOBIG, try_append("odd", "more"));
        assert_eq!(read("odd"), "2\n");
        remove("odd");
        succeed(&mut live(f, &["apply"]));
        assert_eq!(list(&lower), ["kept", "plain"]);
    });
}

#[test]
fn a_file_with_a_malformed_marker_is_named_and_holds_up_no_other() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["dir/kept=1"]);
        populate(&f.upper, &["dir/odd=2", "dir/plain=3\n"]);
        set_xattr(
            f.upper.join("dir/odd"),
            &format!("{}.overlay.tricklefs", f.namespace()),
            "\x01?",
        );
        f.mount();
        f.allow_lower_changes();
        let (changes, said) = says(&mut live(f, &["diff"]), 0);
        assert_eq!(changes, "C /dir\nA /dir/odd\nA /dir/plain\n");
        assert!(said.contains("cannot read \"/dir/odd\""), "{said}");
        assert!(says(&mut live(f, &["diff", "--patch"]), 0).0.contains("+3"));
        assert!(says(&mut live(f, &["apply"]), 1).1.contains("cannot read \"/dir/odd\""));
        succeed(&mut live(f, &["apply", "--exclude", "odd"]));
        assert_eq!(
            [list(lower.join("dir")).join(" "), list(f.upper.join("dir")).join(" ")],
            ["kept plain", "odd"]
        );
    });
}
