//! A client that is slow, or goes away.

use std::io::Read;
use std::process::Stdio;

use crate::harness::*;
use crate::tools::live;

#[test]
fn the_daemon_waits_for_a_pager_without_a_time_limit_and_the_mount_does_not() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        write("file", "line\n".repeat(400_000));
        let whole = succeed(&mut live(f, &["diff", "--patch"]));
        let timeouts = counting(f.daemon(), "setsockopt", || {
            let mut diff = live(f, &["diff", "--patch"]).stdout(Stdio::piped()).spawn().unwrap();
            let (mut pager, mut patch) = (diff.stdout.take().unwrap(), vec![0]);
            pager.read_exact(&mut patch).unwrap();
            write("other", "");
            succeed(&mut live(f, &["refresh"]));
            pager.read_to_end(&mut patch).unwrap();
            assert!(diff.wait().unwrap().success() && patch == whole.as_bytes());
        });
        assert_eq!(timeouts, 0);
    });
}

#[test]
fn a_review_ends_when_its_client_has_gone() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&[]);
        write(lower.join("file"), pattern(40 * MIB));
        f.mount();
        set_mode("file", 0o600);
        let has_it_open = || {
            let descriptors = std::fs::read_dir(format!("/proc/{}/fd", f.daemon())).unwrap();
            let mut open = descriptors.flatten().flat_map(|it| std::fs::read_link(it.path()));
            open.any(|it| it == lower.join("file"))
        };
        assert!(!has_it_open());
        // Comparing the two versions would then take longer than the test may.
        injecting(f.daemon(), "pread64:delay_exit=500ms", || {
            let mut diff = live(f, &["diff", "--stat"]).spawn().unwrap();
            eventually("the review has begun", has_it_open);
            diff.kill().unwrap();
            diff.wait().unwrap();
            eventually("the review has ended", || !has_it_open());
        });
    });
}
