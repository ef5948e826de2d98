//! `diff --patch` and `--stat`, and narrowing them.

use super::*;

/// Files that git treats in ways of its own, and a change to each.
const BEFORE: &str = r#"mkdir -p dir/sub gone/deep was-dir .git; seq 40 > long; printf 'a\nb' > no-end
    printf 'x\r\ny\r\n' > crlf; printf 'caf\351\n' > latin; head -c 3000 /dev/urandom > binary; printf '\0' >> binary
    for f in mode 'a space' dir/sub/f gone/deep/f was-dir/f was-file becomes-link touched .git/index; do echo "$f" > "$f"; done
    ln -s mode link; : > empty"#;
const EDITS: &str = r#"sed -i '1d; 10s/$/x/; 15s/$/y/; 30a new' long; printf 'a\nc' > no-end; printf 'z\r\n' >> crlf
    printf '\033[2J\351\n' >> latin; printf '\0more' >> binary; chmod +x mode; echo 2 >> 'a space'; mv dir moved
    rm -r gone was-dir was-file becomes-link empty; echo f > was-dir; mkdir was-file; echo f > was-file/f
    ln -s long becomes-link; ln -sf long link; touch touched new-empty; echo q > "$(printf 'odd\n"\303\251')"
    printf '\0' > new-binary; echo 2 >> .git/index"#;
const CONTENTS: &str = "find . -path ./.git -prune -o -type l -printf '%p %l\n' -o -type f \
    \\( -perm -100 -printf 'x ' -o -true \\) -exec md5sum {} \\; | sort";

#[test]
fn git_applies_the_patch_in_both_directions() {
    Sandbox::new().run(|f| {
        require_tool("git");
        let lower = f.lower(&[]);
        std::env::set_current_dir(&lower).unwrap();
        sh(&format!("{BEFORE}; cp -a . ../copy"));
        let before = sh(CONTENTS);
        f.mount();
        sh(EDITS);
        let after = sh(CONTENTS);
        let patch = live(f, &["diff", "--patch"]).output().unwrap().stdout;
        f.unmount();
        assert_eq!(unmounted(f, &["diff", "--patch"]).output().unwrap().stdout, patch);
        std::env::set_current_dir(lower.with_file_name("copy")).unwrap();
        write("../patch", patch);
        assert_eq!(sh(&format!("git apply ../patch; {CONTENTS}")), after);
        assert_eq!(sh(&format!("git apply -R ../patch; {CONTENTS}")), before);
    });
}

#[test]
fn a_binary_patch_has_the_object_ids_that_its_repository_uses() {
    Sandbox::new().run(|f| {
        require_tool("git");
        std::env::set_current_dir(f.lower(&[])).unwrap();
        sh("git init -q --object-format=sha256 --separate-git-dir ../repository .; cp -a . ../copy");
        f.mount();
        write("binary", b"\0");
        let patch = live(f, &["diff", "--patch"]).output().unwrap().stdout;
        std::env::set_current_dir(f.lowers[0].with_file_name("copy")).unwrap();
        write("../patch", patch);
        sh("git apply ../patch");
        assert_eq!(read_bytes("binary"), b"\0");
    });
}

#[test]
fn a_name_that_git_refuses_does_not_spoil_the_patch() {
    Sandbox::new().run(|f| {
        require_tool("git");
        f.lower(&[]);
        f.mount();
        sh("echo x | tee plain GIT~1 '.git. ' .git:x; ln -s plain .gitmodules");
        let patch = live(f, &["diff", "--patch"]).output().unwrap().stdout;
        std::env::set_current_dir(&f.root).unwrap();
        write("patch", patch);
        sh("mkdir copy; cd copy; git apply ../patch");
        assert_eq!(tree("copy"), ["plain=x\n"]);
    });
}

#[test]
fn the_table_counts_lines_and_colour_lets_no_file_steer_the_terminal() {
    Sandbox::new().run(|f| {
        f.lower(&["text=1\n2\n", "gone/file=1\n", "touched=1"]);
        f.mount();
        sh(r"printf '1\n\033[2J\n4\n' > text; rm -r gone; touch touched; printf '\0' > binary");
        let table = " binary    | Bin 0 -> 1 bytes\n gone/file | 1 -\n text      | 3 ++-\n \
                     3 files changed, 2 insertions(+), 2 deletions(-)\n";
        assert_eq!(succeed(&mut live(f, &["diff", "--stat"])), table);
        let coloured = succeed(
            live(f, &["diff", "--patch"]).env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR"),
        );
        assert!(coloured.contains("\x1b[31m-2\x1b[0m\n\x1b[32m+\\u{1b}[2J\x1b[0m\n"), "{coloured}");
    });
}

#[test]
fn paths_mean_what_they_mean_where_the_user_stands() {
    Sandbox::new().run(|f| {
        mount_and_work(f);
        let (mountpoint, lower) = (f.mountpoint.clone(), f.lowers[0].clone());
        let narrowed = |dir: &std::path::Path, words: &[&str]| {
            succeed(live(f, &["diff"]).args(words).current_dir(dir))
        };
        let cache = "C /var/cache\nA /var/cache/new\nD /var/cache/old\n";
        assert_eq!(narrowed(&mountpoint.join("var"), &["cache"]), cache);
        assert_eq!(narrowed(&lower.join("etc"), &["../var/cache/"]), cache);
        assert_eq!(narrowed(&f.root, &["var/cache"]), cache);
        assert_eq!(narrowed(&f.root, &["lower0/var/cache"]), cache);
        assert_eq!(narrowed(&mountpoint.join("etc"), &["/var/cache"]), cache);
        assert_eq!(
            narrowed(&mountpoint, &["symlink", "opt/app/lib"]),
            "D /opt/app/lib\nA /symlink\n"
        );
        let rest = narrowed(
            &mountpoint.join("var"),
            &[".", "--exclude", "cache/n*", "--exclude", "alias", "--exclude", "var"],
        );
        assert_eq!(rest, "C /var\nC /var/cache\nD /var/cache/old\n");
        refuses(live(f, &["diff"]).arg("vra"), "vra");
        f.unmount();
        assert_eq!(succeed(&mut unmounted(f, &["diff", "var/cache"])), cache);
    });
}

#[test]
fn a_patch_of_a_run_fits_the_work_tree_that_the_user_is_in() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        require_tool("git");
        populate(&f.root, &["project/src/a=1\n", "project/top=1\n"]);
        std::env::set_current_dir(f.root.join("project")).unwrap();
        sh("git init -q; tricklefs run --keep box -- sh -c 'echo 2 | tee src/a top'
            cd src; tricklefs diff --patch ../box . > ../../patch; git apply ../../patch");
        assert_eq!([read("src/a"), read("top")], ["2\n", "1\n"]);
    });
}
