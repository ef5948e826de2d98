//! Man pages and shell completions.

use crate::harness::*;

#[test]
fn man_pages_and_completions_follow_the_commands() {
    Sandbox::new().run(|f| {
        let pages = f.root.join("man/man1");
        succeed(tricklefs().args(["generate", "man"]).arg(&pages));
        let overview = read(pages.join("tricklefs.1"));
        assert!(overview.contains("lowerdir") && !overview.contains('\x1b'), "{overview}");
        assert!(read(pages.join("tricklefs-run.1")).contains(r"\-\-keep"));

        let script = r#"source <(tricklefs generate completions bash)
            COMP_WORDS=(tricklefs run --ke) COMP_CWORD=2; _tricklefs tricklefs --ke run; echo "${COMPREPLY[@]}""#;
        let mut bash = std::process::Command::new(require_tool("bash"));
        assert_eq!(succeed(bash.args(["-c", script])), "--keep\n");
    });
}
