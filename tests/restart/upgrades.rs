//! `tricklefs upgrade`

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::{IO_MODES, each_request_takes_effect_once, open_files_survive};
use crate::harness::*;

#[test]
fn open_files_survive_in_each_io_mode() {
    for option in IO_MODES.into_iter().chain(["disable=resend"]) {
        let sandbox = Sandbox::new().user(User::Root).storage(Storage::Ext4).option(option);
        sandbox.run(|f| open_files_survive(f, Fixture::upgrade));
    }
}

#[test]
fn open_files_survive_without_privilege() {
    for user in [User::Ordinary, User::SingleId] {
        Sandbox::new().user(user).run(|f| open_files_survive(f, Fixture::upgrade));
    }
}

#[test]
fn no_request_is_lost_whether_or_not_the_kernel_can_resend() {
    for option in ["restart=on", "disable=resend"] {
        let sandbox = Sandbox::new().user(User::Root).storage(Storage::Ext4).option(option);
        sandbox.run(|f| each_request_takes_effect_once(f, 6, Fixture::upgrade));
    }
}

#[test]
fn both_processes_run_the_new_binary() {
    Sandbox::new().run(|f| {
        let new = f.root.join("new");
        std::fs::copy(BINARY, &new).unwrap();
        f.lower(&["file=data"]);
        f.mount();
        let said = succeed(Command::new(&new).args(["upgrade", "--all"]).current_dir("/"));
        assert_eq!(
            said,
            format!("{}: version {}\n", f.mountpoint.display(), env!("CARGO_PKG_VERSION"))
        );
        let runs = |pid| std::fs::metadata(format!("/proc/{pid}/exe")).unwrap().ino();
        assert_eq!(Vec::from_iter(daemons().into_iter().map(runs)), [stat(&new).ino(); 2]);
        let status = f.status();
        assert_eq!([&status["upgrades"], &status["restarts"]], [1, 0]);
        assert_eq!(read("file"), "data");
    });
}

/// Returns what `command` says, after checking that the same server still serves.
fn refusal(f: &Fixture, command: &mut Command) -> String {
    let output = command.arg("upgrade").arg(&f.mountpoint).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert_eq!((read("file"), &f.status()["pid"]), ("data".into(), &f.daemon().into()));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_binary_that_cannot_start_changes_nothing() {
    Sandbox::new().user(User::Root).run(|f| {
        let new = f.root.join("new");
        std::fs::copy(BINARY, &new).unwrap();
        f.lower(&["file=data"]);
        // The command may run this binary, and the daemon may not.
        set_owner(&new, 1, 1);
        set_mode(&new, 0o700);
        f.wrapper = ["setpriv", "--bounding-set=-dac_override"].map(Into::into).into();
        f.mount();
        let said = refusal(f, &mut Command::new(&new));
        assert!(said.contains("cannot be started") && said.contains("goes on serving"), "{said}");
    });
}

#[test]
fn root_without_its_capabilities_may_not_ask() {
    Sandbox::new().user(User::Root).run(|f| {
        f.lower(&["file=data"]);
        f.mount();
        let said = refusal(f, Command::new("setpriv").args(["--bounding-set=-all", BINARY]));
        assert!(said.contains("less privilege"), "{said}");
    });
}

#[test]
fn a_mount_without_a_supervisor_needs_a_remount() {
    Sandbox::new().option("restart=off").run(|f| {
        f.lower(&["file=data"]);
        f.mount();
        assert!(refusal(f, &mut tricklefs()).contains("remount"));
    });
}

/// What a daemon gives the new binary on trial, in the words of saved-state format 6.
const MANIFEST: &str = r#"{"format":7,"version":"0.2.0","options":
    {"lists":[{"Unix":[114,111]}],"unknown":0,"lowers":[{"Unix":[47]}],"hidden":[],"upper":null,
    "work":null,"source":null,"whiteout_files":false},"patience":"UntilDurable",
    "stop":{"OnHangup":7},"history":{"restarts":1,"upgrades":2},"state":9,"can_resend":true,
    "device":44,"log":{"file":5,"syslog":true,"debug":false},"locks":[6],"warnings":["one"],
    "holds_syncs":true}"#;

#[test]
fn a_manifest_of_this_format_passes_the_trial_and_one_of_another_is_refused() {
    Sandbox::new().run(|f| {
        let trial = |manifest: &str| {
            write(f.root.join("manifest"), manifest);
            let manifest = std::fs::File::open(f.root.join("manifest")).unwrap();
            tricklefs().args(["--resume", "trial"]).stdin(manifest).output().unwrap()
        };
        let passed = trial(MANIFEST);
        assert!(passed.status.success() && passed.stdout == b"can resume\n", "{passed:?}");
        let refused = trial(r#"{"format":3,"version":"0.1.0","options":"of another shape"}"#);
        let said = String::from_utf8_lossy(&refused.stderr);
        assert_eq!(refused.status.code(), Some(1));
        assert!(
            said.contains("0.1.0 saves its state in format 3") && said.contains("remount"),
            "{said}"
        );
    });
}
