//! The examples of the README and the guides work. docs/dev/testing.md has the conventions.

use std::process::Command;

use serde_json::json;

use super::{pages, text_of};
use crate::engines::image_archive;
use crate::engines::podman::{Store, on_ext4};
use crate::harness::*;
use crate::images::build::{Layout, Tar};
use crate::images::sif::{make_root, sif};

/// Ends each step's output.
const MARK: &str = "\x1e";
const SKOPEO: &str =
    "#!/bin/sh\nfor last; do :; done; last=${last#oci:}; cp -r $REGISTRY ${last%:*}";
const APT_GET: &[u8] = b"#!/bin/sh\necho Reading; for last; do :; done; ln -s busybox /bin/$last";
/// Building and testing are what is going on already.
const CARGO: &str = r#"#!/bin/sh
    [ "$1" = test ] && exit
    while [ "$1" != -- ]; do shift; done; shift; exec tricklefs "$@""#;

#[derive(Debug)]
struct Step {
    command: String,
    shown: String,
}

fn steps(page: &str) -> Vec<Step> {
    let (parts, mut steps): (Vec<_>, Vec<Step>) = (page.split("```").collect(), Vec::new());
    let blocks = parts.chunks_exact(2).filter(|pair| !pair[0].contains("<!-- not run: "));
    for (language, code) in blocks.map(|pair| pair[1].split_once('\n').unwrap()) {
        let mut add =
            |command: &str| steps.push(Step { command: command.into(), shown: "".into() });
        match (language, code.strip_prefix("# ")) {
            ("sh", _) => add(&format!("set -e\n{code}set +e")),
            ("toml", Some(named)) => {
                let (path, code) =
                    (named.lines().next().unwrap(), code.replace("/usr/bin", "/run/bin"));
                add(&format!("install -Dm644 /dev/stdin {path} <<'END'\n{code}END"));
            }
            ("console", _) => steps.extend(format!("\n{code}").split("\n$ ").skip(1).map(|step| {
                let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
                Step { command: command.into(), shown: shown.trim_end().into() }
            })),
            _ => assert!(["toml", "text"].contains(&language), "a block in {language:?}"),
        }
    }
    steps
}

/// `...` stands for any text.
fn fits(shown: &str, output: &str) -> bool {
    match shown.split_once("...") {
        None => shown == output,
        Some((start, rest)) => output.strip_prefix(start).is_some_and(|output| {
            (0..=output.len()).any(|at| output.get(at..).is_some_and(|end| fits(rest, end)))
        }),
    }
}

/// Follows a page in `home/start`, where the caller has put what the page takes for granted.
fn follow(page: &str, f: &Fixture) {
    let steps = steps(&text_of(page));
    let script = steps.iter().map(|step| format!("{}\necho \"{MARK}$?{MARK}\"\n", step.command));
    let (log, mut shell) = (f.root.join("log"), Command::new("sh"));
    shell.arg("-c").arg(format!("exec >{} 2>&1\n{}", log.display(), String::from_iter(script)));
    let path = format!("{}/bin:{}", f.root.display(), std::env::var("PATH").unwrap());
    shell.env("PATH", path).env("HOME", f.root.join("home")).env_remove("XDG_CONFIG_HOME");
    shell.env_remove("XDG_CACHE_HOME").env("REGISTRY", f.root.join("registry"));
    shell.current_dir(f.root.join("home/start")).status().unwrap();

    let log = read(log);
    let parts: Vec<_> = log.split(MARK).collect();
    assert!(!steps.is_empty() && parts.len() == 2 * steps.len() + 1, "{page} has stopped:\n{log}");
    for (Step { command, shown }, pair) in steps.iter().zip(parts.chunks(2)) {
        let (output, status) = (pair[0].trim_matches('\n'), pair[1]);
        assert_eq!(status != "0", shown.contains("error:"), "{page}: {command}\n{output}");
        assert!(shown.is_empty() || fits(shown, output), "{page}: {command}\n{output}");
    }
}

fn set_up(f: &Fixture) {
    std::env::set_current_dir(&f.root).unwrap();
    populate(".", &["home/start/", &format!("bin/cargo={CARGO}")]);
    sh("chmod +x bin/*");
}

fn serve_debian() {
    let debian = Tar::busybox().add(tar::EntryType::Regular, "bin/apt-get", (0, 0, 0o755), APT_GET);
    Layout::of("registry", &[debian], json!({}));
    write("bin/skopeo", SKOPEO);
    set_mode("bin/skopeo", 0o755);
}

fn as_each_user(page: &str, users: &[User], prepare: fn(), check: fn()) {
    for &user in users {
        Sandbox::new().user(user).run(|f| {
            set_up(f);
            prepare();
            follow(page, f);
            check();
        });
    }
}

const USERS: [User; 3] = [User::AnyRoot, User::Ordinary, User::OrdinaryWithoutSubordinateIds];

#[test]
fn the_readme_works() {
    let prepare = || {
        serve_debian();
        populate("home/start", &["README.md=text", "target/"]);
    };
    as_each_user("README.md", &USERS, prepare, || {
        assert_eq!([read("home/start/README.md"), read("home/start/result")], ["text", "good\n"]);
        assert_missing("home/start/greeting");
    });
}

#[test]
fn the_guide_to_trying_works() {
    as_each_user(
        "docs/guides/try.md",
        &USERS,
        || (),
        || {
            assert_eq!(tree("home/start/project"), ["notes=old\nmine\n", "src/main.c=one\ntwo\n"]);
        },
    );
}

#[test]
fn the_guide_to_images_works() {
    let prepare = || {
        serve_debian();
        let root = make_root(&[".singularity.d/runscript=#!/bin/sh\necho lab"]);
        write("home/start/lab.sif", sif(&root, "{}"));
    };
    as_each_user("docs/guides/images.md", &USERS, prepare, || ());
}

#[test]
fn the_guides_that_need_no_image_work() {
    for page in ["install", "mount", "bench", "troubleshooting"] {
        as_each_user(&format!("docs/guides/{page}.md"), &USERS[..2], || (), || ());
    }
}

#[test]
fn the_guide_to_podman_works() {
    on_ext4(User::Ordinary).run(|f| {
        set_up(f);
        let (settings, image) = (Store::configure(f).settings(), image_archive(&f.root));
        // The import stands for a pull, and has to wait until the page has set the storage up.
        let podman = format!(
            "#!/bin/sh
            podman() {{ CONTAINERS_CONF={settings:?} {:?} \"$@\"; }}
            [ $1 != run ] || podman import {image:?} docker.io/library/debian
            podman \"$@\"",
            require_tool("podman")
        );
        write("bin/podman", podman);
        set_mode("bin/podman", 0o755);
        follow("docs/guides/engines.md", f);
    });
}

#[test]
fn no_guide_is_left_out() {
    let guides =
        pages().into_iter().filter_map(|it| Some(it.strip_prefix("docs/guides/")?.to_owned()));
    let followed = "bench.md engines.md images.md install.md mount.md troubleshooting.md try.md";
    assert_eq!(Vec::from_iter(guides).join(" "), followed);
}

#[path = "../../crates/fuse-overlay/examples/overlay.rs"]
mod example;

#[test]
fn the_librarys_example_works() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        mkdir("example");
        std::env::set_current_dir("example").unwrap();
        example::main().unwrap();
        assert_eq!(tree("lower"), ["file=new"]);
    });
}
