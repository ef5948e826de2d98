//! Images that are damaged, too large, or that try to leave their layer.

use serde_json::json;
use tar::EntryType::{Link, Regular, Symlink, XHeader};

use super::*;

#[test]
fn damage_to_any_blob_is_found_and_named() {
    sandbox(User::AnyRoot, |_| {
        Layout::of("image", &[Tar::default().file("file", &"x".repeat(9000))], json!({}));
        let blobs = list("image/blobs/sha256");
        assert_eq!(blobs.len(), 3);
        for name in blobs {
            let path = format!("image/blobs/sha256/{name}");
            let whole = read_bytes(&path);
            let mut flipped = whole.clone();
            flipped[whole.len() / 2] ^= 1;
            for damaged in [&flipped[..], &whole[..whole.len() - 1]] {
                write(&path, damaged);
                refused("image", &name);
            }
            remove(&path);
            refused("image", &name);
            write(&path, whole);
        }
        assert_eq!((cached(), list("cache/tricklefs/staging.1").len()), (Vec::new(), 1));
    });
}

#[test]
fn a_layer_cannot_take_the_place_of_another_in_the_cache() {
    sandbox(User::AnyRoot, |_| {
        let layout = Layout("image");
        let swap = |_: &[u8]| Tar::default().file("file", "forged").bytes();
        layout.index(&[layout.image(&[Tar::default().file("file", "real")], json!({}), swap)]);
        refused("image", "damaged");
        assert_eq!(cached(), []);
    });
}

#[test]
fn what_is_no_image_gets_a_reason() {
    sandbox(User::AnyRoot, |_| {
        let root = Tar::default().dir("etc").file("etc/a", "1").bytes();
        populate(".", &["empty=", "text=FROM debian\n", "directory/etc/"]);
        write("headers-only", &root[..1024]);
        write("no-end", &root[..1536]);
        write("short.gz", &gzip(&root)[..2000]);
        write("root.xz", b"\xfd7zXZ\0\0");
        refused("debian", "docker://");
        refused("empty", "empty");
        refused("text", "not a tar archive");
        refused("directory", "--lower");
        refused("headers-only", "cut short");
        refused("no-end", "cut short");
        refused("short.gz", "short.gz");
        refused("root.xz", "cut short");
        assert_eq!(cached(), []);
    });
}

#[test]
fn no_entry_reaches_outside_its_layer() {
    for user in [User::AnyRoot, User::Ordinary] {
        sandbox(user, |f| {
            populate("outside", &["file=original"]);
            let before = Snapshot::take("outside");
            let outside = f.root.join("outside").display().to_string();
            let climbing = format!("../../../../../../../../..{outside}");
            let file = format!("{outside}/file");
            for (layer, complaint) in [
                (Tar::default().file(&format!("{climbing}/file"), "x"), "out of the layer"),
                (Tar::default().link(Link, "l", &format!("{climbing}/file")), "out of the layer"),
                (Tar::default().link(Link, "l", &file), "no file of the image"),
                (
                    Tar::default().link(Symlink, "s", &outside).link(Link, "l", "s/file"),
                    "no file of",
                ),
                (Tar::default().link(Symlink, "s", "s").file("s/file", ""), "loop"),
                (Tar::default().file("dir/.wh...", ""), "whiteout"),
            ] {
                Layout::of("image", &[layer], json!({}));
                refused("image", complaint);
            }
            let layer = Tar::busybox()
                .link(Symlink, "absolute", &outside)
                .file("absolute/one", "1")
                .link(Symlink, "relative", &climbing)
                .file("relative/two", "2")
                .file(&format!("{outside}/three"), "3")
                .link(Symlink, "replaced", &file)
                .file("replaced", "4");
            Layout::of("image", &[layer], json!({}));
            assert_eq!(
                succeed(&mut shell("--image image", &format!("cat {outside}/* /replaced"))),
                "1324"
            );
            before.assert_unchanged();
        });
    }
}

#[test]
fn an_image_past_a_limit_is_refused_before_its_data_is_read() {
    sandbox(User::AnyRoot, |_| {
        let declaring =
            |kind, size| Tar::default().raw(Tar::header(kind, "big", (0, 0, 0o644), size), b"");
        let named = |name: String| Tar::default().pax(&[("path", name.as_bytes())]).file("x", "");
        for (layers, limit) in [
            (vec![declaring(Regular, 65 << 30)], "64 GiB"),
            (vec![declaring(XHeader, 1 << 30)], "1 MiB"),
            (vec![named("n".repeat(5000))], "4,095"),
            (vec![named("d/".repeat(300) + "f")], "limit of 256"),
            (vec![Tar::default(); 501], "limit of 500"),
        ] {
            Layout::of("image", &layers, json!({}));
            refused("image", limit);
        }
        sh("truncate -s 1G image/index.json");
        refused("image", "8 MiB");
    });
}
