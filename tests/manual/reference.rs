//! The help and docs/reference/commands.md leave nothing out.

use std::process::Command;

use fuse_overlay::Options;

use crate::harness::succeed;

const MANUAL: &str = include_str!("../../docs/reference/commands.md");

fn help(words: &[&str]) -> String {
    succeed(Command::new(env!("CARGO_BIN_EXE_tricklefs")).args(words).arg("--help"))
}

fn commands() -> Vec<String> {
    let help = help(&[]);
    let lines = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    let commands: Vec<String> = names.filter(|&name| name != "help").map(Into::into).collect();
    assert!(commands.contains(&"mount".into()), "{help}");
    commands
}

/// Whether `word` occurs whole, in a code span or block.
fn mentions(text: &str, word: &str) -> bool {
    let code = text.split('`').skip(1).step_by(2);
    code.flat_map(|code| code.split([' ', '=', '[', ']', ',', '\n'])).any(|found| found == word)
}

/// The part of the manual under the heading that ends with `title`.
fn section(title: &str) -> &'static str {
    let has_title = |section: &&str| section.lines().next().unwrap().ends_with(title);
    MANUAL.split("\n#").find(has_title).unwrap_or_else(|| panic!("no heading for {title}"))
}

#[test]
fn every_mount_option_is_in_the_manual() {
    let (_, reference) = MANUAL.split_once("\n## Mount options").unwrap();
    for (name, _) in Options::known() {
        assert!(mentions(reference, name), "docs/reference/commands.md lacks the option {name}");
    }
}

#[test]
fn the_help_has_the_options_that_engines_pass_with_their_values() {
    let help = help(&["mount"]);
    for form in ["lowerdir=DIR[:DIR]...", "upperdir=DIR", "uidmapping=DISK:", "ro, rw", "volatile"]
    {
        assert!(help.lines().any(|line| line.trim_start().starts_with(form)), "{form}: {help}");
    }
}

#[test]
fn every_feature_that_can_be_disabled_is_in_the_manual() {
    let refusal = Options::new().parse("disable=?").unwrap_err().to_string();
    for feature in refusal.split_once("one of ").unwrap().1.split(", ") {
        assert!(mentions(MANUAL, feature), "docs/reference/commands.md lacks the feature {feature}");
    }
}

#[test]
fn every_command_has_examples_and_its_flags_are_in_the_manual() {
    let pages = commands().into_iter().map(|name| (help(&[&name]), format!(" {name}")));
    for (help, title) in pages.chain([(help(&["-f"]), " fuse-overlayfs form".into())]) {
        assert!(help.contains("Examples:"), "the help of{title} has no examples");
        let words = help
            .lines()
            .flat_map(|line| line.split_whitespace().take_while(|it| it.starts_with('-')));
        for flag in words.map(|word| word.trim_end_matches([',', '.'])).filter(|it| it.len() > 1) {
            let documented =
                mentions(section(&title), flag) || mentions(section(" Shared flags"), flag);
            assert!(documented, "docs/reference/commands.md lacks {flag} under{title}");
        }
    }
}
