//! The configuration files.

use super::*;

const MACHINE: &str = "/etc/tricklefs/config.toml";
const USER: &str = "/run/config/tricklefs/config.toml";

fn configure(path: &str, text: impl AsRef<[u8]>) {
    std::fs::create_dir_all(std::path::Path::new(path).parent().unwrap()).unwrap();
    write(path, text);
}

/// The budget of a mount that is made with these words.
fn budget_of(words: &str) -> String {
    ok(&format!("{words} merged"));
    let budget = ok("tune merged");
    ok("unmount --wait merged");
    budget
}

#[test]
fn defaults_lose_to_the_command_line_and_overrides_win() {
    in_layers(Sandbox::new(), || {
        let defaults = "flush_inflight = '1M'\nflush_rate = '1M'\nflush_iops = 1000";
        configure_machine(&format!(
            "[overrides]\nfsync = true\nflush_age = '7s'\n[defaults]\n{defaults}"
        ));
        configure(
            USER,
            "\u{feff}[defaults]\r\n\r\nflush_rate = '2M'\r\nflush_age = 2\r\nflush_iops = 2000\r\n",
        );
        let expected = "flush_inflight=1M,flush_rate=2M,flush_iops=3000,flush_age=7s,";
        for words in [
            &format!("-o {LAYERS},flush_iops=3000,flush_age=3s"),
            "mount --lower lower --upper upper --work work --flush-iops 3000 --flush-age 3s",
        ] {
            let budget = budget_of(words);
            assert!(budget.starts_with(expected), "{words}: {budget}");
        }
        mount_with(",volatile");
        assert_eq!(status("merged")["volatile"], false);

        let report: Value = serde_json::from_str(&ok("doctor --json")).unwrap();
        let findings = report["configuration"].as_array().unwrap();
        let detail =
            |key| findings.iter().filter(move |it| it["check"] == key).map(|it| &it["detail"]);
        assert!(detail("flush_rate").eq([&format!("'2M', from [defaults] at {USER}:3")]));
        assert!(detail("flush_age").eq([&format!("'7s', from [overrides] at {MACHINE}:3")]));
    });
}

#[test]
fn a_run_gets_them_too() {
    in_layers(Sandbox::new(), || {
        configure(USER, "[overrides]\nro = true");
        let output = command("run -o rw -- mkdir /made").output().unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("Read-only file system"),
            "{output:?}"
        );
    });
}

#[test]
fn an_unknown_key_warns_and_a_broken_file_stops_the_mount() {
    in_layers(Sandbox::new(), || {
        let mount = || command(&format!("-o {LAYERS} merged"));
        for (text, warning) in [
            (
                "[defaults]\nflush-rate = '8M'",
                ":2: ignoring unknown key 'flush-rate'; did you mean flush_rate?",
            ),
            ("\n[override]\nfsync = true", ":2: ignoring 'override'; did you mean overrides?"),
            ("flush_rate = '8M'", ":1: ignoring 'flush_rate'; options go under [defaults]"),
        ] {
            configure(USER, text);
            refused(&mut mount(), 0, &format!("{USER}{warning}"));
            assert!(ok("status merged").contains(warning));
            let report: Value = serde_json::from_str(&ok("doctor --json")).unwrap();
            let findings = report["configuration"].as_array().unwrap();
            let finding = findings.iter().find(|it| it["verdict"] == "limit").unwrap();
            let remedy = finding["remedy"].as_str().unwrap();
            assert!(remedy.starts_with(warning.split_once("; ").unwrap().1), "{remedy}");
            ok("unmount --wait merged");
        }
        for (text, reason) in [
            (&b"[defaults]\nmax_dirty = 8M"[..], ":2: "),
            (b"[defaults]\n\nmax_dirty = 'lots'", ":3: "),
            (b"\xff\xfe[\0d\0", ":1: this is not UTF-8"),
            (&[b'#'; 100_000], " is larger than"),
        ] {
            configure(USER, text);
            refused(&mut mount(), 2, &format!("{USER}{reason}"));
            assert!(!is_mounted(absolute("merged")));
        }
        let doctor = command("doctor").output().unwrap();
        assert!(!doctor.status.success() && String::from_utf8_lossy(&doctor.stdout).contains(USER));
        // Commands that mount nothing are not held up.
        ok("diff --lower lower --upper upper --work work");
    });
}

#[test]
fn root_reads_no_file_that_another_user_can_change() {
    in_layers(Sandbox::new().user(User::Root), || {
        for opening in [
            "chmod g+w config.toml",
            "chown 61000 config.toml",
            "chmod o+w .",
            "chown 61000 ..",
            "mkdir -m 777 open; mv config.toml open; ln -s open/config.toml .",
            "mkdir -m 777 open; mv config.toml real; ln -s ../real open; ln -s open/real config.toml",
        ] {
            configure(USER, "[defaults]\nflush_rate = '8M'");
            sh(&format!("cd /run/config/tricklefs; {opening}"));
            refused(&mut command(&format!("-o {LAYERS} merged")), 0, "other than root can change");
            assert!(ok("tune merged").contains("flush_rate=off"), "{opening}");
            sh("tricklefs unmount --wait merged; rm -r /run/config");
        }
        configure("/tmp/managed/config.toml", "[defaults]\nflush_rate = '8M'");
        sh("mkdir /run/config; ln -s ../../tmp/managed/ /run/config/tricklefs");
        assert!(budget_of(&format!("-o {LAYERS}")).contains("flush_rate=8M"));
    });
}

#[test]
fn a_rootless_engine_finds_its_users_file_without_the_environment() {
    in_layers(Sandbox::new().user(User::SingleId), || {
        configure("/run/home/.config/tricklefs/config.toml", "[defaults]\nflush_rate = '8M'");
        for home in [None, Some(("HOME", "/root"))] {
            succeed(command(&format!("-o {LAYERS} merged")).env_clear().envs(home));
            assert!(ok("tune merged").contains("flush_rate=8M"), "{home:?}");
            ok("unmount --wait merged");
        }
    });
}
