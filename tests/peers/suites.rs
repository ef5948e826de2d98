//! pjdfstest and fsx, from `cargo install pjdfstest fsx`.

use std::process::Command;

use crate::harness::*;

const PJDFSTEST_CONFIG: &str = r#"
features = { posix_fallocate = {}, rename_ctime = {}, utime_now = {}, utimensat = {} }
settings = { naptime = 0.015, allow_remount = false }
dummy_auth = { entries = [["tester", "tester"], ["daemon", "daemon"]] }
"#;

const FSX_CONFIG: &str = "
flen = 600000
[weights]
close_open = 1
copy_file_range = 4
fdatasync = 0.2
fsync = 0.2
invalidate = 2
posix_fadvise = 2
posix_fallocate = 2
punch_hole = 2
sendfile = 2
truncate = 4
";

fn pjdfstest(f: &mut Fixture) {
    let mut command = Command::new(require_tool("pjdfstest"));
    f.lower(&["suite/"]);
    populate(&f.root, &[&format!("config.toml={PJDFSTEST_CONFIG}"), "elsewhere/"]);
    f.mount();
    command.arg("-c").arg(f.root.join("config.toml")).arg("-p").arg(f.mountpoint.join("suite"));
    let output =
        command.arg("-s").arg(f.root.join("elsewhere")).env("NO_COLOR", "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("\nSummary"), "{report}{}", String::from_utf8_lossy(&output.stderr));
    assert!(report.lines().filter(|line| line.ends_with(" ok")).count() > 300, "{report}");
    // Its character devices have the number 0:0, which no overlay can store.
    let failed: Vec<_> = report
        .lines()
        .filter(|line| line.ends_with("FAILED") && !line.contains("::char "))
        .collect();
    assert!(failed.is_empty(), "{failed:#?}\n{report}");
}

fn fsx(f: &mut Fixture) {
    let mut command = Command::new(require_tool("fsx"));
    f.lower(&["subject=from the lower"]);
    write(f.root.join("config.toml"), FSX_CONFIG);
    f.mount();
    succeed(
        command
            .args(["-N", "5000", "-S", "7", "-f"])
            .arg(f.root.join("config.toml"))
            .arg("-P")
            .arg(&f.root)
            .arg("subject"),
    );
    let content = read_bytes("subject");
    f.remount();
    assert!(read_bytes("subject") == content);
}

fn on_ext4(option: &str) -> Sandbox {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option(option)
}

#[test]
fn pjdfstest_passes() {
    on_ext4("io=cached").run(pjdfstest);
}

#[test]
fn pjdfstest_passes_with_passthrough() {
    on_ext4("io=passthrough").run(pjdfstest);
}

#[test]
fn fsx_passes() {
    ["io=cached", "io=passthrough", "writeback=1"]
        .into_iter()
        .for_each(|option| on_ext4(option).run(fsx));
}
