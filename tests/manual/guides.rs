//! The README's commands work, and the manual's links lead somewhere.

use std::path::Path;

use serde_json::json;

use crate::harness::*;
use crate::images::build::{Layout, Tar};

const README: &str = include_str!("../../README.md");

#[test]
fn the_readmes_commands_work() {
    Sandbox::new().run(|f| {
        let blocks = README.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        // Building and testing are what is going on already.
        let script = blocks.collect::<String>();
        let commands: Vec<_> = script.lines().filter(|line| !line.starts_with("cargo ")).collect();
        assert!(commands.len() > 5, "{script}");
        std::env::set_current_dir(&f.root).unwrap();
        Layout::of("served", &[Tar::busybox().file("etc/os-release", "ID=test\n")], json!({}));
        populate(
            "bin",
            &["skopeo=#!/bin/sh\nfor last; do :; done; last=${last#oci:}; cp -r served ${last%:*}"],
        );
        set_mode("bin/skopeo", 0o755);

        let setting = "export PATH=$PWD/bin:$PATH XDG_CACHE_HOME=$PWD/cache";
        let output = sh(&format!("{setting}\n{}", commands.join("\n")));
        assert!(output.starts_with("ID=test\ndiff --git a/greeting b/greeting\n"), "{output}");
        assert_eq!(
            list("demo"),
            ["box", "greeting", "layer.tar.gz", "lower", "merged", "upper", "upper.work"]
        );
        assert_eq!([read("demo/lower/file"), read("demo/upper/file")], ["old\n", "old\nnew\n"]);
    });
}

#[test]
fn every_link_leads_to_a_file() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let inside = |dir: std::path::PathBuf| list(&dir).into_iter().map(move |name| dir.join(name));
    let docs = inside(top.join("docs")).flat_map(inside);
    let pages = docs.chain(["README.md", "CONTRIBUTING.md"].map(|name| top.join(name)));
    for page in pages.filter(|page| page.extension().is_some_and(|kind| kind == "md")) {
        for link in read(&page).split("](").skip(1) {
            let target = link.split([')', '#']).next().unwrap();
            let exists = target.contains("://") || page.with_file_name(target).exists();
            assert!(exists, "{} links to {target}", page.display());
        }
    }
}
