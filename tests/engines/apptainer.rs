//! Apptainer without setuid, which finds tricklefs under the name `fuse-overlayfs`.

use std::process::Command;

use super::{CHANGED, CHANGES, REPORT, ROOT_TYPE, image_archive};
use crate::harness::*;

#[test]
#[ignore = "needs apptainer, which CI does not install"]
fn apptainer_keeps_changes_in_an_overlay_directory() {
    Sandbox::new().user(User::Ordinary).storage(Storage::Ext4).run(|f| {
        populate(&f.root, &[&format!("bin/fuse-overlayfs->{BINARY}"), "overlay/"]);
        image_archive(&f.root);
        populate(
            f.root.join("image"),
            &["usr/bin/", "dev/", "proc/", "sys/", "etc/", "tmp/", "var/tmp/", "root/"],
        );
        let path = format!("{}/bin:{}", f.root.display(), std::env::var("PATH").unwrap());
        write(f.root.join("apptainer.conf"), "enable overlay = driver\n");
        let exec = |script: &str| {
            let mut command = Command::new(require_tool("apptainer"));
            command.env("PATH", &path).current_dir(&f.root).args([
                "--config",
                "apptainer.conf",
                "exec",
            ]);
            succeed(command.args([
                "--fakeroot",
                "--contain",
                "--overlay",
                "overlay",
                "image",
                "/bin/sh",
                "-ec",
                script,
            ]))
        };
        assert!(exec(ROOT_TYPE).starts_with("fuse"));
        exec(CHANGES);
        assert_eq!(exec(REPORT), CHANGED);
        // fuse-overlayfs would have left the move to `mv`.
        assert_eq!(
            xattr(f.root.join("overlay/upper/data/arrived"), "user.overlay.redirect"),
            b"/data/moved"
        );
    });
}
