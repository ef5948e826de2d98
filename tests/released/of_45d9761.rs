//! What commit 45d9761 stored still opens. Its binary wrote the archive here.

use super::MERGED;
use crate::harness::*;

const ARCHIVE: &[u8] = include_bytes!("45d9761.tar.gz");

fn unpacked(test: impl FnOnce()) {
    Sandbox::new().user(User::Root).run(|_| {
        populate("/run", &["released/merged/", "programs/bin/"]);
        std::fs::copy(require_tool("busybox"), "/run/programs/bin/sh").unwrap();
        std::env::set_current_dir("/run/released").unwrap();
        write("archive", ARCHIVE);
        sh("tar -xzf archive --xattrs --xattrs-include='*' --warning=no-timestamp");
        test();
    });
}

#[test]
fn an_upper_and_the_workdir_of_a_killed_daemon_open_whole() {
    unpacked(|| {
        // As a power cut leaves a copy whose data was never written.
        sh(
            "cp -p upper/mode times; truncate -s 0 upper/mode; truncate -s 5 upper/mode; touch -r times upper/mode",
        );
        sh("tricklefs -o lowerdir=lower,upperdir=upper,workdir=work merged");
        assert_eq!(tree("merged"), MERGED);
        assert_eq!(mode("merged/mode"), "600");
        sh("tricklefs unmount --wait merged");
        assert_eq!(
            sh("tricklefs check --lower lower --upper upper --work work"),
            "no problem found\n"
        );
    });
}

#[test]
fn a_keep_directory_resumes_and_applies() {
    unpacked(|| {
        let options = read("box/options");
        assert_eq!(
            sh("tricklefs run --keep box -- /bin/sh -c 'cat /moved/sub/file'"),
            "dir/sub/file\n"
        );
        assert_eq!(read("box/options"), options);
        sh("tricklefs apply box");
        assert_eq!(tree("lower"), MERGED);
    });
}
