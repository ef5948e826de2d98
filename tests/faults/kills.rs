//! SIGKILL at any moment.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;

use super::{changes, expected_states, populate_subject};
use crate::harness::*;

fn each_change_is_done_or_not_done(parent: &mut Fixture) {
    let (changes, states) = (changes(parent), expected_states(parent));
    let lower = parent.lower(&[]);
    populate_subject(&lower);
    for round in 0..3 * changes.len() {
        let mut f = parent.sibling(&round.to_string());
        f.lowers = vec![lower.clone()];
        f.mount();
        let done = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let worker = scope.spawn(|| {
                for _ in changes.iter().map_while(|change| change(&f.mountpoint).ok()) {
                    done.fetch_add(1, Ordering::SeqCst);
                }
            });
            while done.load(Ordering::SeqCst) < round % changes.len() && !worker.is_finished() {
                std::thread::yield_now();
            }
            std::thread::sleep(Duration::from_micros(round as u64 * 137 % 600));
            f.signal_daemon(Signal::KILL);
        });
        f.bury_daemon();
        f.mount();
        let (done, found) = (done.into_inner(), survey("."));
        let allowed = &states[done..states.len().min(done + 2)];
        let reached = done
            + allowed.iter().position(|state| *state == found).unwrap_or_else(|| {
                panic!(
                    "killed during change {done}, which left {found:#?}\nafter {:#?}",
                    states[done]
                );
            });
        changes[reached..].iter().for_each(|change| change(&f.mountpoint).unwrap());
        assert_eq!(Some(&survey(".")), states.last());
        f.unmount();
        let staged = tree(&f.work)
            .into_iter()
            .filter(|it| it.contains(" bytes, ") && !it.contains("/baseline="));
        assert_eq!(staged.collect::<Vec<_>>(), [""; 0], "copies are left in the workdir");
    }
}

#[test]
fn a_kill_leaves_each_change_done_or_not_done() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(each_change_is_done_or_not_done);
}

#[test]
fn a_kill_is_as_safe_without_privilege_or_rename_whiteout() {
    Sandbox::new()
        .user(User::SingleId)
        .option("disable=rename_whiteout")
        .run(each_change_is_done_or_not_done);
}

#[test]
fn a_kill_loses_no_write_that_has_returned() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let big = pattern(8 * MIB);
        f.lower(&["log=1", "config=old"]);
        f.mount();
        append("log", "2");
        write("next", &big);
        rename("next", "config");
        f.signal_daemon(Signal::KILL);
        f.bury_daemon();
        f.mount();
        f.expect_tree(&["log=12", &format!("config={big}")]);
    });
}
