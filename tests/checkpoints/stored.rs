//! The files of the checkpoints: copied, damaged, and as version 1 wrote them.

use super::*;

#[test]
fn a_copy_of_the_layers_has_its_checkpoints() {
    Sandbox::new().run(|f| {
        let states = two_states(f);
        f.unmount();
        sh(&format!("mkdir copy; cp -a {} {} copy", f.upper.display(), f.work.display()));
        f.move_upper_to(f.root.join("copy"));
        f.mount();
        sh("echo 3 >new; rm edited");
        assert_both_restore(f, &states);
    });
}

#[test]
fn undo_takes_a_step_back_in_an_archive_that_has_only_whole_seconds() {
    Sandbox::new().run(|f| {
        let states = two_states(f);
        f.unmount();
        let layers = f.upper.parent().unwrap().display();
        sh(&format!(
            "mkdir copy; cp -a {layers}/upper {layers}/work copy
            find copy -printf '@%Ts %p\\n' | xargs -n2 touch -hd"
        ));
        f.move_upper_to(f.root.join("copy"));
        f.mount();
        call(f, "undo merged");
        assert_eq!(survey("."), states[0]);
    });
}

#[test]
fn a_damaged_or_newer_log_is_named_and_stops_no_mount() {
    for (at, cause) in [(100, "is damaged"), (22, "a newer tricklefs")] {
        Sandbox::new().run(|f| {
            let states = two_states(f);
            f.unmount();
            let path = f.work.join("tricklefs.1/checkpoints/log");
            let mut bytes = read_bytes(&path);
            bytes[at] += 1;
            write(&path, bytes);
            f.mount();
            refuses(&mut command(f, "restore merged first"), cause);
            assert_eq!(survey("."), states[1]);
            append("new", "more");
            f.unmount();
            let repaired = command(f, "check --repair --force LAYERS").output().unwrap().status;
            assert_eq!((repaired.success(), path.exists()), (at == 100, at != 100));
        });
    }
}

/// The archive has `two_states` of a mount with `userxattr`, in the format's first version.
#[test]
fn version_1_still_restores() {
    Sandbox::new().user(User::Root).option("userxattr").run(|f| {
        let states = two_states(f);
        f.unmount();
        mkdir("old");
        write("old/archive", include_bytes!("version-1.tar.gz"));
        sh("cd old; tar -xzf archive --xattrs --xattrs-include='*' --warning=no-timestamp");
        f.move_upper_to(f.root.join("old"));
        f.mount();
        assert_both_restore(f, &states);
    });
}
