//! A daemon is killed while one of its threads waits for a request that only it could answer.

use std::io::Write;

use rustix::fs::{Advice, OFlags, fadvise};

use super::*;

/// The tail of the file is being read from a disk that hangs, and `touch` has the daemon wait for that page.
const GET_STUCK: &str = "dd if=$0 of=/dev/null count=1; stat $0 >&2; echo ready; read go
    dd if=$0 of=/dev/null skip=2000 & sleep 0.2; touch -c $0 || true; wait";

fn hanging_disk(f: &mut Fixture) -> Fixture {
    let mut disk = f.sibling("disk");
    disk.lower(&[&format!("big={}", pattern(MIB))]);
    disk.mount();
    disk
}

/// Returns the server, which cannot exit.
fn get_stuck_and_kill(mut command: Child, disk: &Fixture) -> (Child, u32) {
    let status = || {
        let all = succeed(tricklefs().args(["status", "--json"]).current_dir("/"));
        let all: Vec<serde_json::Value> = serde_json::from_str(&all).unwrap();
        all.into_iter().find(|it| it["pid"] != disk.daemon()).unwrap()
    };
    let server = status()["pid"].as_u64().unwrap() as u32;
    let big = open(disk.mountpoint.join("big"), OFlags::RDONLY);
    fadvise(&big, 0, None, Advice::DontNeed).unwrap();
    big.metadata().unwrap();
    disk.stop_server();
    command.stdin.as_mut().unwrap().write_all(b"go\n").unwrap();
    let tasks = format!("/proc/{server}/task");
    let is_stuck = |task: &String| {
        let field =
            |name| std::fs::read_to_string(format!("{tasks}/{task}/{name}")).unwrap_or_default();
        field("comm") == "slow-request\n" && field("stat").contains(") D ")
    };
    eventually("a thread is stuck", || list(&tasks).iter().any(is_stuck));
    let parent = host::process::parent_of(server).unwrap();
    for pid in [parent, server] {
        try_signal(pid, Signal::KILL).unwrap();
    }
    disk.signal_server(Signal::CONT);
    (command, server)
}

#[test]
fn a_run_frees_its_command() {
    for user in [User::AnyRoot, User::SingleId] {
        Sandbox::new().user(user).timeout(30).run(|f| {
            if !f.can(Ability::RealRoot) && !kernel_is_at_least(6, 16) {
                skip("without fusectl, that needs Linux 6.16");
            }
            let disk = hanging_disk(f);
            image(f);
            let mut command = run(
                &["--lower", "lower0", "--lower", disk.mountpoint.to_str().unwrap()],
                GET_STUCK,
            );
            command.arg("/big");
            let (mut run, server) = get_stuck_and_kill(started(command), &disk);
            assert_eq!(run.wait().unwrap().code(), Some(125));
            wait_for_exit(server);
        });
    }
}

#[test]
fn unmount_frees_the_callers() {
    Sandbox::new().user(User::Root).timeout(30).run(|f| {
        let disk = hanging_disk(f);
        f.lowers.push(disk.mountpoint.clone());
        f.mount();
        std::env::set_current_dir(&f.root).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", GET_STUCK, "merged/big"]);
        let (mut shell, server) = get_stuck_and_kill(started(command), &disk);
        succeed(tricklefs().args(["unmount", "--lazy", "merged"]));
        shell.wait().unwrap();
        wait_for_exit(server);
        assert!(!is_mounted(&f.mountpoint));
    });
}
