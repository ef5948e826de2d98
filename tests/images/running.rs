//! How `run` starts an image, and what a keep directory remembers of it.

use serde_json::json;
use tar::EntryType::{Regular, Symlink};

use super::*;

#[test]
fn the_image_says_what_runs_where_and_with_which_environment() {
    sandbox(User::Ordinary, |_| {
        let config = json!({
            "Entrypoint": ["sh", "-c", "echo $0 $WHO $PWD $HOME $OUTSIDE"],
            "Cmd": ["default"],
            "Env": ["WHO=a=b"],
            "WorkingDir": "/srv/new",
        });
        Layout::of("image", &[Tar::busybox()], config);
        let printed = |line| succeed(command(line).env("OUTSIDE", "leaked"));
        assert_eq!(printed("run --image image"), "default a=b /srv/new /root\n");
        assert_eq!(printed("run --image image -- given"), "given a=b /srv/new /root\n");
        assert_eq!(printed("run --image image --entrypoint echo -- x"), "x\n");
        let config = json!({ "Entrypoint": [""], "Cmd": ["echo", "alone"] });
        Layout::of("reset", &[Tar::busybox()], config);
        assert_eq!(printed("run --image reset"), "alone\n");
        Layout::of("bare", &[Tar::busybox()], json!({}));
        let (status, stderr) = outcome(&mut command("run --image bare"));
        assert!(status == 2 && stderr.contains("no command"), "{stderr}");
    });
}

#[test]
fn the_images_user_runs_it_and_may_change_its_own_files() {
    for user in [User::Root, User::Ordinary, User::OrdinaryWithoutSubordinateIds, User::SingleId] {
        sandbox(user, |_| {
            let layer = Tar::busybox().add(Regular, "own", (7, 8, 0o600), b"old\n");
            Layout::of("image", &[layer], json!({ "User": "app" }));
            let script =
                "echo new >> /own; echo $(id -u) $(id -g) $HOME $(stat -c %u:%g /own) $(cat /own)";
            let printed = succeed(&mut shell("--image image --keep box", script));
            assert_eq!(printed, "7 8 /home/app 7:8 old new\n");
            if matches!(user, User::Root | User::Ordinary) {
                assert_eq!(
                    succeed(&mut shell("--image image", "id -G; ! touch /etc/passwd")),
                    "8 9\n"
                );
            }
            succeed(&mut command("export box --output layer.tar"));
            assert!(sh("tar tvf layer.tar --numeric-owner").starts_with("-rw------- 7/8 "));
            let ours = format!("{}\n", rustix::process::geteuid().as_raw());
            assert_eq!(succeed(&mut shell("--image image --user", "id -u")), ours);
        });
    }
}

#[test]
fn names_resolve_as_outside_and_that_is_no_change() {
    sandbox(User::Root, |_| {
        write("resolv.conf", "nameserver 127.0.0.9\n");
        bind("resolv.conf", "/etc/resolv.conf");
        let layer = Tar::busybox().link(Symlink, "etc/resolv.conf", "/run/systemd/absent");
        Layout::of("image", &[layer], json!({}));
        let script = "cat /etc/resolv.conf; grep -q localhost /etc/hosts; stat -c %Y /etc";
        let output = shell("--image image", script).output().unwrap();
        assert_eq!(output.stdout, format!("nameserver 127.0.0.9\n{MTIME}\n").as_bytes());
        assert_eq!(output.stderr, b"tricklefs: nothing changed\n");
    });
}

#[test]
fn a_keep_directory_remembers_its_image_and_never_changes_it() {
    sandbox(User::Ordinary, |_| {
        Layout::of("image", &[Tar::busybox()], json!({ "Cmd": ["cat", "/note"] }));
        succeed(&mut shell("--image image --keep box", "echo kept > /note"));
        rename("image", "aside");
        write("box/image", format!("\u{feff}{}\r\n", read("box/image")));
        assert_eq!(succeed(&mut command("run --keep box")), "kept\n");
        assert_eq!(succeed(&mut command("diff box")), "A /note\n");
        let (status, stderr) = outcome(&mut command("apply --force box"));
        assert!(status == 1 && stderr.contains("export"), "{stderr}");

        succeed(&mut command("cache prune --all"));
        Layout::of("image", &[Tar::busybox().file("other", "")], json!({}));
        let (status, stderr) = outcome(&mut command("run --keep box"));
        assert!(status == 125 && stderr.contains("another image"), "{stderr}");
        sh("rm -r image; mv aside image");
        assert_eq!(succeed(&mut command("run --keep box")), "kept\n");
    });
}

#[test]
fn flags_win_over_the_images_environment_and_directory() {
    sandbox(User::AnyRoot, |_| {
        let config = json!({ "Env": ["A=image", "B=image", "C=image"], "WorkingDir": "/etc" });
        Layout::of("image", &[Tar::busybox().dir("etc/sub")], config);
        let script = "echo $A/$B/$C/${D-unset} $PWD";
        let printed =
            |flags| succeed(shell(&format!("--image image {flags}"), script).env("B", "ours"));
        assert_eq!(printed("-e A=x=y --env B --env C --env D= -w /tmp"), "x=y/ours/image/ /tmp\n");
        assert_eq!(printed("--env A=1 --env A=2 --workdir sub"), "2/image/image/unset /etc/sub\n");
        for (flags, expected, complaint) in
            [("--workdir /absent", 125, "/absent"), ("--env =1", 2, "no name")]
        {
            let (status, stderr) = outcome(&mut shell(&format!("--image image {flags}"), "true"));
            assert!(status == expected && stderr.contains(complaint), "{stderr}");
        }
    });
}

#[test]
fn with_user_the_caller_has_a_name_and_a_home_and_neither_is_a_change() {
    for user in [User::Ordinary, User::OrdinaryWithoutSubordinateIds] {
        sandbox(user, |_| {
            Layout::of("image", &[Tar::busybox()], json!({}));
            succeed(&mut shell("--image image --keep box", "echo new:x:9:9::/: >> /etc/passwd"));
            let script = "cd; echo $(id -un) $(id -gn) $PWD $(id -u new)";
            assert_eq!(
                succeed(&mut shell("--keep box --user", script)),
                "tester tester /run/home 9\n"
            );
            assert_eq!(succeed(&mut command("diff box")), "C /etc\nC /etc/passwd\n");
            succeed(&mut shell("--keep box", "touch ~/note"));
            assert!(
                succeed(&mut command("diff box"))
                    .ends_with("A /run\nA /run/home\nA /run/home/note\n")
            );
        });
    }
}

#[test]
fn the_umask_and_the_directories_above_leave_no_mark() {
    for user in [User::Root, User::Ordinary, User::OrdinaryWithoutSubordinateIds] {
        Sandbox::new().user(user).storage(Storage::Ext4).run(|f| {
            std::env::set_current_dir(&f.root).unwrap();
            let layers = [Tar::busybox().file("srv/site/page", "hello")];
            Layout::of("image", &layers, json!({ "WorkingDir": "/work/here" }));
            sh("mkdir plain odd; chmod g+s odd");
            let inherited = acl("u::7,u:1234:7,g::0,m::7,o::0");
            set_xattr("odd", "system.posix_acl_default", inherited);
            if user == User::Root {
                set_owner("odd", 0, 1234);
            }
            let script = "umask; echo >> /srv/site/page; mkdir /d; touch /d/f /f
                stat -c '%n %a %u:%g' / /srv /srv/site/page /work /etc/hosts /d /d/f /f";
            let in_dir = |dir: &str, umask: &str| {
                sh(&format!(
                    "umask {umask}; export TMPDIR=$PWD/{dir} XDG_CACHE_HOME=$PWD/{dir}/cache
                    tricklefs run --image image -- sh -c \"{script}\"
                    tricklefs run --image image --keep {dir}/box -- sh -c \"{script}\"
                    SOURCE_DATE_EPOCH=1 tricklefs export {dir}/box --tag a --output - | cksum"
                ))
            };
            let plain = in_dir("plain", "022");
            assert!(plain.starts_with("0022\n/ 755 0:0\n/srv 755 0:0\n"), "{plain}");
            assert_eq!(in_dir("odd", "077"), plain);
        });
    }
}
