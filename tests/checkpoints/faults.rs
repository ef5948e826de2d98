//! Kills, a full disk, the cap, and other programs in the upper.

use super::*;
use crate::tools::await_next_tick;

#[test]
fn a_server_that_is_killed_during_a_restore_leaves_the_old_state_or_the_new() {
    Sandbox::new().user(User::Root).run(|f| {
        f.require(Ability::Resend);
        let states = two_states(f);
        for fault in ["fsync:when=1", "linkat:when=2", "unlinkat:when=4", "utimensat:when=1"] {
            let fault = format!("{fault}:signal=KILL");
            injecting(f.daemon(), &fault, || command(f, "restore merged first").output().unwrap());
            f.find_next_server();
            eventually("the kernel has caught up", || {
                list(f.work.join("tricklefs.1"))
                    .iter()
                    .all(|it| !f.work.join("tricklefs.1").join(it).join("restoring").exists())
            });
            assert!(states.contains(&survey(".")), "{fault}: {:#?}", survey("."));
            call(f, "restore merged second");
            assert_eq!(survey("."), states[1]);
        }
        assert_both_restore(f, &states);
    });
}

#[test]
fn on_a_full_disk_a_write_fails_and_a_checkpoint_can_still_be_deleted() {
    Sandbox::new().user(User::Root).run(|f| {
        Storage::Ext4.mount(f.root.join("small"), 16);
        f.move_upper_to(f.root.join("small"));
        let states = two_states(f);
        write("large", pattern(2 * MIB));
        call(f, "checkpoint merged large");
        let fill = || sh("cd ../small; cat /dev/zero >>ballast || true; sync ballast; for n in $(seq 99); do echo >more$n || break; done; true");
        fill();
        let before = survey(".");
        fails(Errno::NOSPC, try_append("large", "more"));
        let restored = command(f, "restore merged first").output().unwrap().status.success();
        assert_eq!(survey("."), if restored { states[0].clone() } else { before });
        fill();
        call(f, "checkpoint merged --delete large");
        sh("rm ../small/ballast");
        assert_both_restore(f, &states);
    });
}

#[test]
fn checkpoints_count_against_the_cap() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("max_size=8M").run(|f| {
        f.lower(&[]);
        f.mount();
        let used = |f: &Fixture| f.status()["upper_bytes"].as_u64().unwrap() / MIB;
        write("file", pattern(5 * MIB));
        call(f, "checkpoint merged first");
        fails(Errno::NOSPC, try_append("file", "needs a second copy"));
        remove("file");
        assert_eq!((used(f), log(f, "merged")[0]["bytes"].as_u64()), (5, Some(5 * MIB)));
        fails(Errno::NOSPC, std::fs::write("other", pattern(5 * MIB)));
        remove("other");
        f.remount();
        assert_eq!(used(f), 5);
        call(f, "checkpoint merged --delete first");
        assert_eq!(used(f), 0);
    });
}

#[test]
fn what_another_program_has_destroyed_in_the_upper_is_not_restored_as_if_it_were_whole() {
    let edits = [
        "echo other >>file",
        "rm file",
        "touch -r file ../times; echo 9 >file; touch -r ../times file",
    ];
    for edit in edits {
        Sandbox::new().run(|f| {
            f.lower(&[]);
            f.mount();
            sh("echo 1 >file; echo 1 >other; tricklefs checkpoint . first; echo 2 >other");
            f.unmount();
            await_next_tick(f);
            sh(&format!("cd {}; {edit}", f.upper.display()));
            await_next_tick(f);
            assert_eq!(
                command(f, "check LAYERS").output().unwrap().status.code(),
                Some(4),
                "{edit}"
            );
            f.mount();
            refuses(&mut command(f, "restore merged first"), "\"/file\"");
            assert_eq!(read("other"), "2\n");
            call(f, "restore --force merged first");
            assert_eq!(read("other"), "1\n");
        });
    }
}

#[test]
fn our_own_changes_of_a_ctime_are_not_taken_for_anothers() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h").run(|f| {
        f.lower(&["copied=lower"]);
        f.mount();
        sh("chmod 600 copied; echo 1 >one; ln one two; tricklefs checkpoint . first");
        let first = survey(".");
        // The workdir holds a link to the replaced file until the drain has ended.
        write("large", pattern(3 * MIB));
        rename("large", "two");
        f.remount();
        await_next_tick(f);
        std::fs::File::open("copied").unwrap().sync_all().unwrap();
        await_next_tick(f);
        call(f, "restore merged first");
        assert_eq!(survey("."), first);
    });
}
