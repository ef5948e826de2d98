//! Whom a daemon admits, and how far root's commands believe another user's socket.

use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use serde_json::json;

use super::*;

const TESTERS_BASE: &str = "/tmp/tricklefs-61000";

fn framed(message: &Value) -> Vec<u8> {
    let body = message.to_string().into_bytes();
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

fn next_message(stream: &mut UnixStream) -> std::io::Result<Value> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}

/// Where `TESTER`'s daemon for a device would listen.
fn testers_socket(device: u64, name: &str) -> String {
    let directory = format!("{TESTERS_BASE}/{device}");
    let make = || std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    as_user(TESTER, &[], make).unwrap();
    format!("{directory}/{name}")
}

/// A stand-in for a daemon of `TESTER`, which does `answer` for each request.
fn stand_in(socket: &str, answer: impl Fn(&Value, &mut UnixStream) + Clone + Send + 'static) {
    let listener = as_user(TESTER, &[], || UnixListener::bind(socket)).unwrap();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || {
                while let Ok(request) = next_message(&mut client) {
                    answer(&request, &mut client);
                }
            });
        }
    });
}

/// Gives this report, and calls every other request done.
fn claim(socket: &str, report: Value) {
    stand_in(socket, move |request, client| {
        let answer = if request == "status" { report.clone() } else { "mounted".into() };
        client.write_all(&framed(&json!({"done": answer}))).ok();
    });
}

/// The report of a mount that has gone since.
fn some_report() -> Value {
    mount_with("");
    let report = status("merged");
    ok("unmount --wait merged");
    report
}

#[test]
fn another_user_cannot_answer_for_roots_mount() {
    in_layers(Sandbox::new().user(User::Root), || {
        let daemon = mount_with("");
        let (report, device) = (status("merged"), std::fs::metadata("merged").unwrap().dev());
        claim(&testers_socket(device, "9"), report);
        kill_daemon(daemon);
        refused(&mut command("sync merged"), 1, "dead");
        assert_eq!(states(), ["dead"]);
        ok("unmount merged");
        refused(&mut command("sync merged"), 1, "nothing is mounted");
        refused(&mut command("unmount --wait merged"), 1, "nothing is mounted");
        assert_eq!(status("")[0]["uid"], TESTER);
    });
}

#[test]
fn root_says_nothing_to_a_socket_that_a_user_only_links_to() {
    in_layers(Sandbox::new().user(User::Root), || {
        mkdir("/run/service");
        let service = UnixListener::bind("/run/service/socket").unwrap();
        set_mode("/run/service/socket", 0o666);
        service.set_nonblocking(true).unwrap();
        testers_socket(1, "");
        std::os::unix::fs::symlink("/run/service", format!("{TESTERS_BASE}/2")).unwrap();
        assert_eq!(states(), [""; 0]);
        let (mut client, _) = service.accept().unwrap();
        assert_eq!(rustix::net::sockopt::socket_peercred(&client).unwrap().uid.as_raw(), TESTER);
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_daemon_with_another_protocol_can_be_synced_and_is_asked_for_nothing_new() {
    in_layers(Sandbox::new().user(User::Root), || {
        let mut report = some_report();
        (report["protocol"], report["version"]) = (0.into(), "0.1.0".into());
        claim(&testers_socket(1, "1"), report);
        assert_eq!(status("")[0]["version"], "0.1.0");
        ok("sync --all");
        refused(&mut command("tune --all"), 1, "run `tricklefs upgrade`, or remount");
    });
}

#[test]
fn what_a_daemon_says_stays_text() {
    const STEERING: &str = "\x1b[2J\u{9b}2J\x07\r\n\"} 1";
    in_layers(Sandbox::new().user(User::Root), || {
        let mut report = some_report();
        for field in ["mountpoint", "io", "last_error"] {
            report[field] = format!("/{STEERING}").into();
        }
        report["warnings"] = json!([STEERING]);
        report["container"] = json!({"id": STEERING, "name": STEERING});
        report["requests"] = json!({STEERING: u64::MAX, "lookup": u64::MAX});
        stand_in(&testers_socket(1, "1"), move |request, client| {
            let reply = match request.as_str() {
                Some("status") => json!({"done": report}),
                _ => json!({"failed": STEERING.repeat(100_000)}),
            };
            client.write_all(&framed(&reply)).ok();
        });
        for words in ["status", "status --json", "status --prometheus", "sync --all", "tune --all"]
        {
            let output = command(words).env("CLICOLOR_FORCE", "1").output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(text.contains("2J") && text.len() < 64 << 10, "{words}: {text:.999}");
            for raw in ["\x1b[2J", "\u{9b}", "\x07", "\r", "\n\"}"] {
                assert!(!text.contains(raw), "{words} prints {raw:?}");
            }
        }
    });
}

#[test]
fn a_user_cannot_make_roots_status_large_or_endless() {
    in_layers(Sandbox::new().user(User::Root), || {
        let mut report = some_report();
        let mut padded = |bytes| {
            report["padding"] = "x".repeat(bytes).into();
            framed(&json!({"done": report}))
        };
        let say = |socket: String, bytes: Vec<u8>| {
            stand_in(&socket, move |_, client| drop(client.write_all(&bytes)));
        };
        say(testers_socket(1, "long"), padded(5 << 20));
        assert_eq!(states(), [""; 0]);

        let large = padded(3 << 20);
        (0..12).for_each(|number| say(testers_socket(1, &number.to_string()), large.clone()));
        stand_in(&testers_socket(1, "slow"), |_, client| {
            while client.write_all(&[0, 0, 9]).is_ok() {
                thread::sleep(std::time::Duration::from_millis(500));
            }
        });
        let own = mount_with("");
        let rows = status("");
        let pids = || rows.as_array().unwrap().iter().filter_map(|row| row["pid"].as_u64());
        assert!(pids().any(|pid| pid == u64::from(own)) && pids().count() <= 11, "{rows}");
    });
}

#[test]
fn a_rootless_daemon_admits_root_but_nobody_whom_it_cannot_map() {
    in_layers(Sandbox::new().user(User::Root), || {
        let engine = Namespace::start(User::SingleId.command("sh"), "-o lowerdir=lower merged");
        let socket = socket();
        std::path::Path::new(&socket).ancestors().take(4).for_each(|path| set_mode(path, 0o777));
        let is_answered = |uid| {
            let mut client = as_user(uid, &[], || UnixStream::connect(&socket)).unwrap();
            client
                .write_all(&framed(&"status".into()))
                .and_then(|()| next_message(&mut client))
                .is_ok()
        };
        assert!(is_answered(TESTER) && !is_answered(TESTER + 1));
        std::path::Path::new(&socket).ancestors().take(4).for_each(|path| set_mode(path, 0o700));

        // The directory is root's, so the name alone does not let the user supply root with files.
        refused(&mut command("sync merged"), 0, &format!("a mount of user {TESTER}"));
        refused(&mut command("diff merged"), 1, "nsenter");
        let (pid, merged) = (pid_of(&status("merged")), absolute("merged"));
        sh(&format!("nsenter --target {pid} --mount tricklefs refresh {}", merged.display()));
        engine.end();
    });
}
