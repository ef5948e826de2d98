//! The forms that an image comes in, and choosing among several.

use serde_json::{Value, json};

use super::*;

fn layers(motd: &str) -> [Tar; 2] {
    [Tar::busybox(), Tar::default().file("motd", motd)]
}

#[track_caller]
fn motd(image: &str) -> String {
    succeed(&mut command(&format!("run --image {image} -- cat /motd")))
}

#[test]
fn layouts_archives_and_root_filesystems_run_in_every_compression() {
    sandbox(User::AnyRoot, |_| {
        let compressions = [<[u8]>::to_vec, padded_gzip, zstd];
        for (number, compress) in compressions.into_iter().enumerate() {
            let (layout, text) = (Layout("oci"), number.to_string());
            layout.index(&[layout.image(&layers(&text), json!({}), compress)]);
            sh("tar -cf oci.tar -C oci .; rm -rf cache");
            write("archive", compress(&read_bytes("oci.tar")));
            write("root", compress(&Tar::busybox().file("motd", &text).bytes()));
            for image in ["archive", "oci", "oci:oci", "root"] {
                assert_eq!(motd(image), text, "{image}");
            }
            sh("rm -r oci");
        }
        let piped =
            "cat oci.tar | XDG_CACHE_HOME=$PWD/other tricklefs run --image /dev/stdin cat /motd";
        assert_eq!(sh(piped), "2");
    });
}

#[test]
fn an_archive_and_its_layers_may_be_xz_or_bzip2() {
    sandbox(User::AnyRoot, |_| {
        for (name, compress) in [("xz", xz as fn(&[u8]) -> _), ("bzip2", bzip2)] {
            let layout = Layout(name);
            layout.index(&[layout.image(
                &[Tar::default().file("motd", name)],
                json!({}),
                compress,
            )]);
            sh(&format!("tar -cf oci.tar -C {name} ."));
            write("archive", compress(&read_bytes("oci.tar")));
            assert_eq!(tree_of("--image archive"), [format!("motd={name}")]);
        }
    });
}

#[test]
fn what_skopeo_saves_for_docker_runs() {
    sandbox(User::Root, |_| {
        Layout::of("oci", &layers("saved"), json!({}));
        let skopeo = require_tool("skopeo");
        let manifest =
            "--insecure-policy --tmpdir /tmp copy -q oci:oci docker-archive:saved.tar:app:1";
        succeed(Command::new(skopeo).args(manifest.split(' ')));
        assert_eq!([motd("saved.tar"), motd("saved.tar:app:1")], ["saved"; 2]);
        refused("saved.tar:app:2", "/app:1");
        sh(
            "skopeo --insecure-policy copy -q --format v2s2 oci:oci dir:saved; tar -cf dir.tar -C saved .",
        );
        assert_eq!(["saved", "dir:saved", "dir.tar"].map(motd), ["saved"; 3]);
    });
}

#[test]
fn the_platform_is_this_machines_and_several_images_need_a_name() {
    sandbox(User::AnyRoot, |_| {
        let layout = Layout("oci");
        let image = |text| layout.image(&layers(text), json!({}), gzip);
        let on = |text, architecture| {
            with(image(text), "platform", json!({ "os": "linux", "architecture": architecture }))
        };
        let index = |manifests: &[Value]| {
            let index = json!({ "schemaVersion": 2, "manifests": manifests });
            layout.blob("index.v1+json", index.to_string().as_bytes())
        };
        let named = |descriptor, name| {
            with(descriptor, "annotations", json!({ "org.opencontainers.image.ref.name": name }))
        };
        layout.index(&[
            named(index(&[on("foreign", "mips"), on("ours", architecture())]), "multi"),
            named(index(&[on("foreign", "mips")]), "foreign"),
            named(image("plain"), "localhost/plain:latest"),
        ]);
        assert_eq!([motd("oci:multi"), motd("oci:plain")], ["ours", "plain"]);
        refused("oci", "multi, foreign, localhost/plain:latest");
        refused("oci:foreign", "only for linux/mips");
    });
}

#[test]
fn a_registry_is_asked_through_skopeo_once_or_on_request() {
    sandbox(User::AnyRoot, |f| {
        let stand_in = r#"#!/bin/sh
            PATH=/usr/bin:/bin; shift $(($# - 2)); echo "$1" >> asked
            test "${1%@*}" = docker://app || { echo "manifest unknown" >&2; exit 1; }
            layout=${2#oci:}; cp -r served "${layout%:*}""#;
        populate("bin", &[format!("skopeo={stand_in}")]);
        set_mode("bin/skopeo", 0o755);
        let run = |flags: &str, path: &str| {
            let mut command = command(&format!("run --image {flags} -- cat /motd"));
            command.env("PATH", f.root.join(path));
            command
        };
        Layout::of("served", &layers("first"), json!({}));
        assert_eq!(succeed(&mut run("docker://app", "bin")), "first");
        Layout::of("served", &layers("second"), json!({}));
        assert_eq!(succeed(&mut run("docker://app", "bin")), "first");
        assert_eq!(succeed(&mut run("docker://app --pull", "bin")), "second");
        assert_eq!(read("asked"), "docker://app\n".repeat(2));
        assert_eq!(succeed(&mut run("docker://app:1@sha256:0", "bin")), "second");
        assert!(read("asked").ends_with("\ndocker://app@sha256:0\n"));
        for (path, complaint) in [("bin", "manifest unknown"), ("absent", "needs skopeo")] {
            let (status, stderr) = outcome(&mut run("docker://other", path));
            assert!(status == 125 && stderr.contains(complaint), "{stderr}");
        }
    });
}
