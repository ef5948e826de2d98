//! Ends a test run by saying what it has left out.

mod log;

use std::collections::{BTreeMap, BTreeSet};

fn main() {
    let Ok(text) = std::fs::read_to_string(log::path()) else { return };
    std::fs::remove_file(log::path()).unwrap();
    let (mut all, mut by_reason) = (BTreeSet::new(), BTreeMap::<&str, BTreeSet<&str>>::new());
    for (test, reason) in text.lines().filter_map(|line| line.split_once(' ')) {
        all.insert(test);
        by_reason.entry(reason).or_default().insert(test);
    }
    let mut counts: Vec<_> =
        by_reason.iter().map(|(reason, tests)| (tests.len(), *reason)).collect();
    counts.sort_by_key(|&(count, _)| std::cmp::Reverse(count));

    println!("\n{} integration tests skipped all or part of their work:", all.len());
    let mut tools = Vec::new();
    for (count, reason) in counts {
        match reason.strip_suffix(" is not installed") {
            Some(tool) => tools.push(format!("{count} {tool}")),
            None => println!("  {count} because {reason}"),
        }
    }
    if !tools.is_empty() {
        println!("  for want of a tool: {}", tools.join(", "));
        println!("On Debian, this installs the rest: .ci/install");
    }
}
