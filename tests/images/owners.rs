//! A root who has no other id gives files away, and the result is real root's.

use fastrand::Rng;
use serde_json::json;
use tar::EntryType::Regular;

use super::*;
use crate::archives::trees::seeds;

fn random_script(random: &mut Rng) -> String {
    let mut script = String::from(
        "set +e; cd /tmp; mkdir d e; touch f d/f; ln -s /tmp/d l; ln -s ../f d/l; ln -s none n; ln f h",
    );
    for _ in 0..40 {
        let path = random
            .choice([
                "f",
                "d",
                "e",
                "d/f",
                "l",
                "l/f",
                "l/l",
                "n",
                "h",
                "/own",
                "../../tmp/e",
                "f/",
                "absent",
                "/proc/self/fd/3",
                "e/new",
                "/etc/motd",
            ])
            .unwrap();
        let owner = random.choice(["0:0", "7", ":9", "7:8", "0:9", "7:0", "70000:70000"]).unwrap();
        let step = match random.u8(..10) {
            0 => format!("chmod {} {path}", random.choice(["6755", "2770", "644"]).unwrap()),
            1 => format!("touch {path}"),
            2 => format!("chown -h {owner} {}", path.replace("/proc/self/fd/3", "f")),
            3 => format!("chown -R {owner} d"),
            _ => format!("chown {owner} {path}"),
        };
        script += &format!("; {step} 3< d/f; echo $?");
    }
    script
}

#[test]
fn random_chowns_give_the_layer_that_real_root_gets() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).timeout(3000).run(|f| {
        // BusyBox's chown names both ids, and takes the one that it is not given from stat.
        crate::run::image(f);
        Layout::of(
            "image",
            &[Tar::busybox().add(Regular, "own", (7, 8, 0o4711), b"old")],
            json!({}),
        );
        write("/run/etc/subuid", "");
        write("/run/etc/subgid", "");
        sh(&format!("install -d -o {TESTER} one"));
        for seed in seeds(4) {
            let script = random_script(&mut Rng::with_seed(seed));
            let result = |user: User, dir: &str| {
                let call = |line: &str| {
                    let mut command = user.command(BINARY);
                    command.env("XDG_CACHE_HOME", f.root.join(dir)).env("SOURCE_DATE_EPOCH", "1");
                    command.args(line.replace('@', dir).split(' '));
                    command
                };
                let statuses = succeed(
                    call("run --lower lower0 --image image --keep @/box sh -c").arg(&script),
                );
                succeed(&mut call("export @/box --output @/layer.tar"));
                statuses + &sh(&format!("tar tvf {dir}/layer.tar --numeric-owner; rm -r {dir}/box"))
            };
            let ours = result(User::OrdinaryWithoutSubordinateIds, "one");
            assert_eq!(ours, result(User::Root, "real"), "{seed}: {script}");
        }
    });
}

#[test]
fn switching_accounts_succeeds_and_a_sandbox_keeps_its_own_ids() {
    for user in [User::OrdinaryWithoutSubordinateIds, User::SingleId] {
        sandbox(user, |_| {
            Layout::of("image", &[Tar::busybox().dir("etc/apt")], json!({}));
            write("real", "");
            let script =
                "su app -c 'echo switched' 2>&-; chown 7:8 /real /dev/shm; grep -c root $APT_CONFIG
                ln -s /dev/stdout /log; chown 7 /log; ! chown 7 /proc/sys/kernel";
            assert_eq!(succeed(&mut shell("--image image -B real:/real", script)), "switched\n1\n");
            let script = "touch a; unshare --map-user=5 --map-group=5 sh -c 'chown 5:5 a && ! chown 6 a'; chown 9 a";
            let (status, stderr) = outcome(&mut shell("--keep box", script));
            assert!(status == 0 && stderr.contains("chown changes no owner"), "{stderr}");
        });
    }
}

#[test]
fn new_files_of_the_images_user_are_saved_as_that_users() {
    sandbox(User::OrdinaryWithoutSubordinateIds, |_| {
        Layout::of("image", &[Tar::busybox()], json!({ "User": "app" }));
        succeed(&mut shell("--image image --keep box", "touch /tmp/new"));
        succeed(&mut command("export box --output layer.tar"));
        assert_eq!(sh("tar tvf layer.tar --numeric-owner | cut -d' ' -f2"), "0/0\n7/8\n");
    });
}
