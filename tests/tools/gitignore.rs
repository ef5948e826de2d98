//! A review without the noise: `--gitignore`, the folds of `diff --stat`, and `apply --json`.

use fastrand::Rng;

use crate::archives::trees::seeds;
use crate::harness::*;
use crate::run::outcome;

const LAYERS: &str = "--lower lower --upper upper";

fn in_workspace(body: impl FnOnce()) {
    Sandbox::new().timeout(3000).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["lower/", "merged/"]);
        body();
    });
}

fn changing(script: &str) {
    sh(&format!(
        "tricklefs mount {LAYERS} merged; (cd merged; {script}); tricklefs unmount --wait merged"
    ));
}

fn random_path(random: &mut Rng) -> String {
    let dirs: String =
        (0..random.usize(..3)).map(|_| random.choice(["a/", "b/", "logs/"]).unwrap()).collect();
    dirs + random.choice(["x.o", "y.o", "x.c", "é", "{x,y}"]).unwrap()
}

fn random_patterns(random: &mut Rng) -> String {
    let all = [
        "*.o",
        "!x.o",
        "/a",
        "b/",
        "logs",
        "!logs/",
        "a/**/x.*",
        "[xy].c",
        "{x,y}",
        "b/*",
        "!b/a",
        "??",
        "# x.c",
        "\u{feff}*.c",
    ];
    (0..random.usize(..4))
        .map(|_| {
            format!("{}{}", random.choice(all).unwrap(), random.choice(["\n", "\r\n"]).unwrap())
        })
        .collect()
}

#[test]
fn the_files_that_are_left_are_those_that_git_would_add() {
    in_workspace(|| {
        require_tool("git");
        for seed in seeds(8) {
            let mut random = Rng::with_seed(seed);
            let format = ["sha1", "sha256"][seed as usize % 2];
            sh(&format!(
                "rm -rf lower upper upper.work home; mkdir -p home/git; git init -q --object-format={format} lower"
            ));
            let files = |random: &mut Rng, text: &str| {
                let file = |_| {
                    format!(
                        "f='{}'; mkdir -p \"$(dirname \"$f\")\"; echo {text} > \"$f\"\n",
                        random_path(random)
                    )
                };
                (0..15).map(file).collect::<String>()
            };
            let split = if seed % 3 == 0 { "--split-index" } else { "" };
            sh(&format!(
                "cd lower; {} git add -A; git update-index --index-version {} {split}; touch z; git add -N z; mkdir -p a b",
                files(&mut random, "old"),
                2 + seed / 2 % 3
            ));
            for file in [
                "lower/.gitignore",
                "lower/a/.gitignore",
                "lower/.git/info/exclude",
                "home/git/ignore",
            ] {
                write(file, random_patterns(&mut random));
            }
            let run = files(&mut random, "new") + &files(&mut random, "new");
            let theirs = sh(&format!("export XDG_CONFIG_HOME=$PWD/home HOME=$PWD/home
                tricklefs mount {LAYERS} merged; cd merged; {run}
                git ls-files -zco --exclude-standard | xargs -0 grep -lx new | sort
                tricklefs diff --gitignore . > ../live; cd ..; tricklefs unmount --wait merged
                tricklefs diff --gitignore {LAYERS} | cmp - live; tricklefs apply --gitignore {LAYERS}"));
            assert_eq!(sh("cd lower; grep -rlx new * | sort"), theirs, "{seed}");
            assert_eq!(
                sh(&format!(
                    "XDG_CONFIG_HOME=$PWD/home HOME=$PWD/home tricklefs diff --gitignore {LAYERS} | grep -v ^C || true"
                )),
                "",
                "{seed}"
            );
        }
    });
}

#[test]
fn a_directory_goes_with_what_it_holds_and_gits_own_files_stay() {
    in_workspace(|| {
        populate(
            "lower",
            &[
                ".gitignore=logs\n*.o",
                ".git/HEAD=",
                "src/",
                "old/code=",
                "old/.gitignore=.env",
                "old/.env=secret",
            ],
        );
        changing(
            "mkdir .venv .git/logs empty; echo '*' > .venv/.gitignore; touch .venv/a src/a.o .git/logs/HEAD; rm -r old",
        );
        assert_eq!(
            sh(&format!("tricklefs diff --gitignore {LAYERS}")),
            "C /.git\nA /.git/logs\nA /.git/logs/HEAD\nA /empty\nC /old\nD /old/.gitignore\nD /old/code\n"
        );
        write("lower/.git/index", "DIRC\0\0\0\x02\0\0\0\x09 and no more than that");
        let (status, stderr) =
            outcome(tricklefs().args(["apply", "--gitignore"]).args(LAYERS.split(' ')));
        assert!(
            status == 1 && stderr.contains("/.git/index") && stderr.contains("--exclude"),
            "{stderr}"
        );
    });
}

#[test]
fn a_new_directory_is_one_line_unless_a_path_names_it() {
    in_workspace(|| {
        populate("lower", &["p/list=1\n"]);
        changing(
            "cd p; mkdir -p modules/a one; seq 3 > modules/a/x; seq 90 > modules/y; seq 2 | tee list modules.txt one/z",
        );
        let stat = |paths| sh(&format!("tricklefs diff --stat {LAYERS} {paths}"));
        let folded = " p/list        | 1 +\n p/modules.txt | 2 ++\n p/modules/    | new directory, 2 files, 93 lines
 p/one/z       | 2 ++\n 5 files changed, 98 insertions(+), 0 deletions(-)\n";
        assert_eq!([stat(""), stat("p")], [folded; 2]);
        for paths in ["p/modules", "p/modules/a p/modules/y"] {
            assert!(
                stat(paths).starts_with(" p/modules/a/x |  3 ++\n p/modules/y   | 90 +"),
                "{}",
                stat(paths)
            );
        }
    });
}

#[test]
fn apply_tells_a_script_what_it_has_done_or_what_is_in_its_way() {
    in_workspace(|| {
        populate("lower", &["a=old", "b=old"]);
        changing("echo run > a; rm b");
        write("lower/a", "mine");
        let apply = |flags| sh(&format!("tricklefs apply --json {LAYERS} {flags} || echo $?"));
        let [a, b] = [
            r#"{"conflict":true,"kind":"changed","path":"/a"}"#,
            r#"{"kind":"deleted","path":"/b"}"#,
        ];
        assert_eq!(apply(""), format!("[{a},{b}]\n1\n"));
        assert_eq!([apply("--dry-run b"), apply("b")], [(); 2].map(|()| format!("[{b}]\n")));
        assert_eq!(apply("--force"), format!("[{a}]\n"));
        assert_eq!((apply(""), tree("lower")), ("[]\n".into(), vec!["a=run\n".into()]));
    });
}

#[test]
fn patterns_from_above_do_not_reach_into_a_repository_or_hide_the_working_directory() {
    in_workspace(|| {
        let files = [".gitignore=tmp", "tmp/p/.git/HEAD=", "tmp/p/a=1", "tmp/plain/", "tmp/old/"];
        populate("lower", &files);
        changing(
            "cd tmp; echo 2 > p/a; touch plain/b; chmod 700 old; mkdir -p new/.git; touch new/.git/HEAD",
        );
        let listed = |dir| {
            sh(&format!(
                "r=$PWD; cd {dir}; tricklefs diff --gitignore --lower $r/lower --upper $r/upper /"
            ))
        };
        assert_eq!(listed("."), "C /tmp\nC /tmp/p\nC /tmp/p/a\n");
        assert!(listed("lower/tmp/plain").contains("A /tmp/plain/b"));
    });
}
