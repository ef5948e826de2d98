//! The README's commands work, and the manual's links lead somewhere.

use std::path::Path;

use crate::harness::*;

const README: &str = include_str!("../README.md");

#[test]
fn the_readmes_commands_work() {
    Sandbox::new().run(|f| {
        let blocks = README.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        // Building and testing are what is going on already.
        let script = blocks.collect::<String>().replace("cargo run --release --", "tricklefs");
        let commands: Vec<_> = script.lines().filter(|line| !line.starts_with("cargo ")).collect();
        assert!(commands.len() > 5, "{script}");
        let checkout = f.root.join("checkout");
        populate(&checkout, &["README.md=kept", "other="]);
        std::env::set_current_dir(&checkout).unwrap();

        let output = sh(&format!("set -e\n{}", commands.join("\n")));
        assert!(output.starts_with("other\n"), "{output}");
        assert!(output.lines().any(|line| line.starts_with("A ") && line.ends_with("/greeting")));
        assert_eq!(read("README.md"), "kept");
        assert_eq!(list("demo"), ["box", "image", "layer.tar.gz", "merged", "upper", "upper.work"]);
        assert_eq!([read("demo/image/file"), read("demo/upper/file")], ["old\n", "old\nnew\n"]);
    });
}

#[test]
fn every_link_leads_to_a_file() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let docs = list(top.join("docs")).into_iter().map(|name| top.join("docs").join(name));
    let pages = docs.chain(["README.md", "CONTRIBUTING.md"].map(|name| top.join(name)));
    for page in pages.filter(|page| page.extension().is_some_and(|kind| kind == "md")) {
        for link in read(&page).split("](").skip(1) {
            let target = link.split([')', '#']).next().unwrap();
            let exists = target.contains("://") || page.with_file_name(target).exists();
            assert!(exists, "{} links to {target}", page.display());
        }
    }
}
