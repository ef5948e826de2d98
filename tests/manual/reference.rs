//! The help and the reference leave nothing out.

use std::process::Command;

use fuse_overlay::Options;

use super::text_of;
use crate::harness::{list, read, succeed};

fn output_of(words: &[&str]) -> String {
    succeed(Command::new(env!("CARGO_BIN_EXE_tricklefs")).args(words).env_remove("COLUMNS"))
}

/// From the man pages, which come by another way than the overview.
fn commands() -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    output_of(&["generate", "man", dir.path().to_str().unwrap()]);
    let name = |page: String| Some(page.strip_prefix("tricklefs-")?.strip_suffix(".1")?.to_owned());
    let commands = list(&dir).into_iter().filter_map(name).filter(|name| !name.contains('-'));
    let commands: Vec<_> = commands.collect();
    assert!(commands.contains(&"mount".into()));
    commands
}

#[test]
fn the_generated_pages_are_current() {
    let dir = tempfile::tempdir().unwrap();
    output_of(&["generate", "reference", dir.path().to_str().unwrap()]);
    assert_eq!(list(&dir), ["commands.md", "metrics.md", "options.md"]);
    for name in list(&dir) {
        assert!(
            read(dir.path().join(&name)) == text_of(&format!("docs/reference/{name}")),
            "{name} is outdated; run `cargo run -- generate reference docs/reference`"
        );
    }
}

#[test]
fn every_command_is_in_one_group_and_has_examples() {
    let overview = output_of(&["--help"]);
    for name in commands() {
        assert_eq!(overview.matches(&format!("\n  {name} ")).count(), 1, "{name}: {overview}");
        assert!(output_of(&[&name, "--help"]).contains("Examples:"), "{name} has no examples");
    }
}

#[test]
fn the_help_has_the_options_that_engines_pass_with_their_values() {
    let help = output_of(&["mount", "--help"]);
    for form in ["lowerdir=DIR[:DIR]...", "upperdir=DIR", "uidmapping=DISK:", "ro, rw", "volatile"]
    {
        assert!(help.lines().any(|line| line.trim_start().starts_with(form)), "{form}: {help}");
    }
}

#[test]
fn the_budgets_defaults_are_as_stated_and_run_names_its_flags_in_brief() {
    let (page, help) = (text_of("docs/reference/options.md"), output_of(&["run", "--help"]));
    for setting in writeback::Budget::default().to_string().split(',') {
        let (name, value) = setting.split_once('=').unwrap();
        let line = page.lines().find(|line| line.starts_with(&format!("- `{name}="))).unwrap();
        assert!(line.ends_with(&format!("(default {value})")), "{line}");
        let flag = format!("--{}", name.replace('_', "-"));
        assert!(help.contains(&flag) && !help.contains(&format!("{flag} <")), "{help}");
    }
}

#[test]
fn every_feature_that_can_be_disabled_is_in_the_manual() {
    let refusal = Options::new().parse("disable=?").unwrap_err().to_string();
    let page = text_of("docs/reference/requirements.md");
    for feature in refusal.split_once("one of ").unwrap().1.split(", ") {
        assert!(page.contains(&format!("`{feature}`")), "the page lacks the feature {feature}");
    }
}
