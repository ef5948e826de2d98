//! An image's programs open /dev/stdout, whoever they are and whatever it is.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde_json::json;

use super::*;
use crate::run::EVERY_USER;
use crate::run::terminal::Terminal;

const SCRIPT: &str = "echo 1; echo 2 > /dev/stdout; echo 3 >&2; echo 4 > /dev/stderr; sh -c 'echo 5 > /proc/1/fd/1' >&-";
const SAID: &str = "1\n2\n3\n4\n5\ntricklefs: nothing changed\n";

#[test]
fn a_pipe_a_file_and_a_socket_get_every_line_in_order() {
    for user in EVERY_USER {
        sandbox(user, |_| {
            for name in ["app", "root"] {
                Layout::of("image", &[Tar::busybox()], json!({ "User": name }));
                let run_into = |sink: OwnedFd| {
                    let mut command = shell("--image image", SCRIPT);
                    assert!(
                        command
                            .stderr(sink.try_clone().unwrap())
                            .stdout(sink)
                            .status()
                            .unwrap()
                            .success()
                    );
                };
                let (pipe, sockets) = (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
                let ends: [(Box<dyn Read>, OwnedFd); 2] =
                    [(Box::new(pipe.0), pipe.1.into()), (Box::new(sockets.0), sockets.1.into())];
                for (source, sink) in ends {
                    run_into(sink);
                    assert_eq!(std::io::read_to_string(source).unwrap(), SAID);
                }
                run_into(std::fs::File::create("log").unwrap().into());
                assert_eq!(read("log"), SAID);
            }
        });
    }
}

#[test]
fn so_does_a_terminal() {
    sandbox(User::Ordinary, |_| {
        Layout::of("image", &[Tar::busybox()], json!({ "User": "app" }));
        let mut terminal = Terminal::open();
        let shown = terminal
            .type_until(&format!("tricklefs run --image image sh -ec \"{SCRIPT}\"\n"), "prompt>");
        assert!(shown.contains("1\r\n2\r\n3\r\n4\r\n5\r\n"), "{shown}");
        terminal.finish(0);
    });
}

#[test]
fn output_that_does_not_fit_is_a_failure_and_a_reader_that_leaves_is_none() {
    sandbox(User::AnyRoot, |_| {
        Layout::of("image", &[Tar::busybox()], json!({}));
        mkdir("small");
        mount_tmpfs("small", "size=4k");
        let log = std::fs::File::create("small/log").unwrap();
        let (status, stderr) = outcome(shell("--image image", "busybox seq 2000").stdout(log));
        // 141 if the command writes again after the failure.
        assert!([125, 141].contains(&status) && stderr.contains("No space"), "{status}: {stderr}");
        let (reader, writer) = UnixStream::pair().unwrap();
        drop(reader);
        assert_eq!(
            outcome(shell("--image image", "busybox yes").stdout(OwnedFd::from(writer))).0,
            141
        );
    });
}
