//! The harness does what the other tests rely on.

use std::panic::catch_unwind;

use crate::harness::*;

#[test]
fn a_failure_in_a_sandbox_fails_the_test() {
    let outcome = catch_unwind(|| Sandbox::new().run(|_| panic!("on purpose")));
    assert!(outcome.is_err());
}

#[test]
fn the_watchdog_ends_a_hang() {
    let outcome = catch_unwind(|| {
        Sandbox::new().timeout(1).run(|_| std::thread::sleep(std::time::Duration::MAX))
    });
    assert!(outcome.is_err());
}

#[test]
fn a_change_to_a_lower_is_noticed() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["d/file=same size"]);
        let snapshot = Snapshot::take(&lower);
        snapshot.assert_unchanged();
        write(lower.join("d/file"), "SAME SIZE");
        assert!(catch_unwind(|| snapshot.assert_unchanged()).is_err());
    });
}

#[test]
fn each_user_has_the_abilities_of_its_kind() {
    let kinds = [
        (User::Root, [true, true, true]),
        (User::SubordinateIds, [false, true, true]),
        (User::SingleId, [false, true, false]),
        (User::Ordinary, [false, false, false]),
    ];
    for (user, expected) in kinds {
        Sandbox::new().user(user).storage(Storage::Ext4).run(|f| {
            assert_eq!(
                [Ability::RealRoot, Ability::AnyRoot, Ability::OtherIds]
                    .map(|ability| f.can(ability)),
                expected
            );
            let file = f.lower(&["file="]).join("file");
            assert_eq!(
                std::os::unix::fs::chown(file, Some(1234), Some(1234)).is_ok(),
                f.can(Ability::OtherIds)
            );
        });
    }
}
