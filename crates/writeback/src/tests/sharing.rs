//! The shared budget, with a mapping of its own for each party as separate processes have.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::share::{CREDIT, Share, map_outward};

fn parties<const N: usize>() -> [Share; N] {
    let directory = tempfile::tempdir().unwrap();
    std::array::from_fn(|_| Share::open(&directory.path().join("budget")).unwrap())
}

#[test]
fn turns_are_exclusive_and_go_round() {
    let (shares, holder, order) = (parties::<4>(), Mutex::new(()), Mutex::new(Vec::new()));
    let party = |number: usize| {
        loop {
            let _turn = shares[number].take_turn();
            let _alone = holder.try_lock().expect("two parties hold the turn");
            thread::sleep(Duration::from_millis(2));
            let mut order = order.lock();
            order.push(number);
            if order.len() >= 200 {
                break;
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|number| drop(scope.spawn(move || party(number)))));
    for number in 0..4 {
        let turns = order.lock().iter().filter(|&&taker| taker == number).count();
        assert!(turns >= 25, "party {number} had {turns} turns of 200");
    }
}

#[test]
fn a_turn_that_is_never_returned_is_taken_over() {
    let [stuck, other] = parties();
    let late = stuck.take_turn();
    let taken_over = other.take_turn();
    let Share::Shared(ledger) = &other else { panic!("not shared") };
    let holder = || ledger.turn.load(std::sync::atomic::Ordering::SeqCst);
    let before = holder();
    drop(late);
    assert_eq!(holder(), before, "the old holder gave away the new one's turn");
    drop(taken_over);
    assert_ne!(holder(), before);
}

#[test]
fn reservations_queue_and_survive_a_clock_set_back() {
    let [first, second] = parties();
    let (now, time) = (Duration::from_secs(10_000), Duration::from_secs(1));
    assert_eq!(first.reserve_at(time, now), Duration::ZERO);
    assert_eq!(second.reserve_at(time, now), time - CREDIT);
    assert_eq!(first.reserve_at(time, now), 2 * time - CREDIT);
    assert_eq!(second.reserve_at(time, now / 2), Duration::ZERO);
}

#[test]
fn only_a_private_plain_file_is_used() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    for (name, mode) in [("public", 0o666), ("private", 0o600), ("linked", 0o600)] {
        fs::write(path(name), "").unwrap();
        fs::set_permissions(path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    symlink("private", path("symlink")).unwrap();
    fs::hard_link(path("linked"), path("other name")).unwrap();
    for name in ["public", "symlink", "linked", "missing/budget"] {
        assert!(Share::open(&path(name)).is_err(), "{name}");
    }
    assert!(Share::open(&path("private")).is_ok());
}

#[test]
fn a_rootless_user_is_known_by_the_outer_id() {
    let map = "         0       1000          1\n         1     100000      65536\n";
    assert_eq!([0, 5, 70_000].map(|uid| map_outward(uid, map)), [Some(1000), Some(100_004), None]);
}
