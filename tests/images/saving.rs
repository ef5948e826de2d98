//! `export --tag`.

use serde_json::{Value, json};

use super::podman::{private_podman, random_layers};
use super::*;
use crate::archives::squash;
use crate::archives::trees::{assert_same, seeds};

fn configuration_of(archive: &str) -> Value {
    let member = |name: &str| {
        serde_json::from_str::<Value>(&sh(&format!("tar xOf {archive} {name}"))).unwrap()
    };
    member(member("manifest.json")[0]["Config"].as_str().unwrap())
}

#[test]
fn podman_loads_the_tree_that_the_mount_shows_whatever_its_base() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).timeout(3000).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        let podman = private_podman();
        for seed in seeds(4) {
            Layout::of("image", &random_layers(seed), json!({}));
            populate("top", &["extra=1"]);
            let base = ["--image image", "--image root.sqsh", "--lower top --image root.sqsh", "--lower root.sqsh"];
            let base = base[seed as usize % 4];
            showing("--image image", || squash("shown", "root.sqsh", "-comp lz4"));
            showing(&format!("{base} --upper changes"), || {
                sh("cd shown; rm -rf a; mkdir a; mkdir -p new/dir; echo 1 > new/f; ln new/f new/g; chown 5:6 new/f");
                succeed(&mut command("export shown --tag example.org/lab:2 --output live.tar"));
                let theirs = sh(&format!("{podman} load -qi live.tar >&2; {podman} image mount example.org/lab:2"));
                assert_same("shown", theirs.trim(), seed);
            });
            succeed(&mut command(&format!("export {base} --upper changes -t example.org/lab:2 -o later.tar")));
            assert!(read_bytes("live.tar") == read_bytes("later.tar"), "{seed}");
            sh(&format!("{podman} image umount --all; rm -r image root.sqsh changes changes.work cache"));
        }
    });
}

#[test]
fn the_base_keeps_its_layers_and_all_its_settings() {
    sandbox(User::OrdinaryWithoutSubordinateIds, |_| {
        let settings = json!({
            "cmd": ["cat", "/note"], "Env": ["PATH=/bin"], "Labels": { "a": "b" },
            "ExposedPorts": { "80/tcp": {} }, "StopSignal": "SIGQUIT",
        });
        let twice = Tar::default().file("twice", "");
        Layout::of("image", &[Tar::busybox(), twice.clone(), twice], settings.clone());
        let mut flags = "--image image".to_owned();
        for round in 1..3 {
            succeed(&mut shell(
                &format!("{flags} --keep box{round} -e A=1"),
                &format!("echo {round} >> /note"),
            ));
            sh("rm -rf image");
            succeed(&mut command(&format!("export box{round} --tag lab --output {round}.tar.gz")));
            flags = format!("--image {round}.tar.gz:lab");
        }
        assert_eq!(succeed(&mut command(&format!("run {flags}"))), "1\n2\n");
        let [first, second] = ["1.tar.gz", "2.tar.gz"].map(configuration_of);
        assert_eq!(second["config"].to_string().to_lowercase().len(), settings.to_string().len());
        assert_eq!(second["config"]["Labels"], settings["Labels"]);
        let layers = |it: &Value| it["rootfs"]["diff_ids"].as_array().unwrap().clone();
        assert_eq!(layers(&first)[0], format!("sha256:{}", hex_digest(&Tar::busybox().bytes())));
        assert_eq!(layers(&second)[..4], layers(&first));
        assert_eq!(second["history"].as_array().unwrap().len(), 5);
    });
}

#[test]
fn what_makes_no_image_is_refused() {
    sandbox(User::AnyRoot, |_| {
        Layout::of("image", &[Tar::busybox()], json!({}));
        succeed(&mut shell("--keep system", "touch new"));
        succeed(&mut shell("--keep box --image image", "touch new"));
        sh(
            "printf x | dd of=$(echo cache/tricklefs/layers.2/*/layer.tar) bs=1 seek=9000 conv=notrunc",
        );
        for (line, expected, complaint) in [
            ("system -t lab", 1, "no image"),
            ("box -t Lab", 2, "lower-case"),
            ("box -t lab", 1, "cache prune"),
        ] {
            let (status, stderr) =
                outcome(&mut command(&format!("export {line} --output lab.tar")));
            assert!(status == expected && stderr.contains(complaint), "{stderr}");
            assert_missing("lab.tar");
        }
        write("root.tar", Tar::busybox().bytes());
        let (status, stderr) =
            outcome(&mut command("export --lower root.tar --upper box/upper -o ./root.tar"));
        assert!(status == 1 && stderr.contains("another name"), "{stderr}");
        assert!(read_bytes("root.tar") == Tar::busybox().bytes());
    });
}
