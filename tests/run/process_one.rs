//! What process 1 shows of itself, and `run --as-pid-1`.

use super::*;

#[test]
fn its_streams_can_be_opened_and_nothing_of_it_changes_an_original() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            sh(&format!("mkdir own; cp {BINARY} own"));
            let before = Snapshot::take("own");
            // Opening to append changes nothing, should a library ever be within reach.
            let script = r#"sh -c "echo out > /proc/1/fd/1" > /dev/null; cat /proc/1/root/etc/motd
                test /proc/1/cwd -ef /; touch /proc/1/exe || chmod 700 /proc/1/task/1/exe || echo sealed
                for file in /proc/1/map_files/*; do if true >> $file; then echo $file; fi; done
                ! grep -a SECRET /proc/1/environ"#;
            for flags in ["", "--user"] {
                let line = format!("SECRET=1 own/tricklefs run --lower lower0 {flags} -w / -- sh -ec '{script}'");
                assert_eq!(sh(&line), "out\nhellosealed\n");
            }
            before.assert_unchanged();
        });
    }
}

#[test]
fn the_command_can_be_process_one() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            let as_one = |script| run(&["--lower", "lower0", "--as-pid-1"], script);
            assert_eq!(succeed(&mut as_one("echo $$ /proc/[0-9]*")), "1 /proc/1\n");
            assert_eq!(outcome(&mut as_one("touch /new; exit 9")).0, 9);
            let mut child = started(as_one("trap 'exit 7' TERM; echo ready; sleep 1000 & wait"));
            kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
            assert_eq!(child.wait().unwrap().code(), Some(7));
            let mut killed = started(as_one("echo ready; sleep 1000"));
            killed.kill().unwrap();
            killed.wait_with_output().unwrap();
            for (last, status) in [("absent", 127), ("--workdir=/absent", 125)] {
                let line =
                    ["run", "--lower", "lower0", "--as-pid-1", "--keep", "box", last, "true"];
                assert_eq!(outcome(tricklefs().args(line)).0, status);
                assert_missing("box");
            }
        });
    }
}
