//! `run --ask`.

use super::terminal::{CTRL_C, on_a_terminal};
use super::*;

const RUN: &str = "tricklefs run --ask --lower lower0";
const ASKED: &str = "[s]how, [a]pply, [k]eep, [d]iscard? ";

#[test]
fn the_changes_are_shown_and_then_applied_or_discarded() {
    on_a_terminal(|mut terminal| {
        terminal.type_until(&format!("{RUN} -- sh -c 'echo one > /a; chown 5 /a'\n"), ASKED);
        terminal.type_until("\n", ASKED);
        terminal.type_until("absolutely not\n", ASKED);
        terminal.type_until("d\n", "prompt>");
        assert_missing("lower0/a");
        assert!(!terminal.type_until(&format!("{RUN} true\n"), "prompt>").contains(ASKED));
        terminal.type_until(&format!("{RUN} -- sh -c 'echo two > /a; exit 3'\n"), ASKED);
        assert!(terminal.type_until("show\n", ASKED).contains("+two"));
        terminal.type_until("A\n", "prompt>");
        assert_eq!((read("lower0/a"), temporary_directories().len()), ("two\n".into(), 0));
        terminal.finish(3);
    });
}

#[test]
fn a_conflict_is_asked_about_again_and_without_an_answer_all_is_kept() {
    on_a_terminal(|mut terminal| {
        for (round, end) in ["k\n", "\x04", CTRL_C].into_iter().enumerate() {
            terminal.type_until(&format!("{RUN} -- sh -c 'echo run > /etc/motd'\n"), ASKED);
            write("lower0/etc/motd", format!("mine {round}"));
            assert!(terminal.type_until("a\n", ASKED).contains("conflict"));
            terminal.type_until(end, "prompt>");
            assert_eq!(sh("cat $TMPDIR/*/upper/etc/motd"), "run\n".repeat(round + 1));
        }
        terminal.finish(130);
    });
}

#[test]
fn changes_to_the_whole_system_can_be_applied() {
    on_a_terminal(|mut terminal| {
        terminal.type_until("tricklefs run --ask -- sh -c 'echo new > note'\n", ASKED);
        terminal.type_until("a\n", "prompt>");
        assert_eq!(read("note"), "new\n");
        terminal.finish(0);
    });
}

#[test]
fn without_a_terminal_nothing_runs() {
    Sandbox::new().run(|f| {
        image(f);
        let (status, stderr) =
            outcome(Command::new("setsid").arg("-w").args(RUN.split(' ')).arg("true"));
        assert!(status == 2 && stderr.contains("terminal"), "{stderr}");
        assert_eq!(temporary_directories(), [""; 0]);
    });
}

#[test]
fn what_the_command_leaves_on_the_terminal_is_no_answer() {
    on_a_terminal(|mut terminal| {
        let script = "touch /a; echo ready; read go; dd iflag=nonblock count=0; /bin/stty raw";
        sh("cp $(command -v stty) lower0/bin");
        terminal.type_until(&format!("{RUN} -- sh -c '{script}'\n"), "ready");
        terminal.type_until("go\na\n", ASKED);
        terminal.type_until("d\r", "prompt>");
        assert_missing("lower0/a");
        assert_eq!(temporary_directories(), [""; 0]);
        terminal.finish(0);
    });
}
