//! Lists and settings as real programs write them, which engines take.

use serde_json::{Value, json};

use super::*;

fn says(word: &str) -> [Tar; 1] {
    [Tar::default().file("who", word)]
}

fn on(descriptor: Value, architecture: &str) -> Value {
    with(descriptor, "platform", json!({ "os": "linux", "architecture": architecture }))
}

fn index(layout: &Layout, manifests: &[Value]) -> Value {
    layout.blob("index.v1+json", json!({ "manifests": manifests }).to_string().as_bytes())
}

fn path_of(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))
}

fn changed(layers: &[Tar], change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let mut config = serde_json::from_slice(&configuration(layers, json!({}))).unwrap();
    change(&mut config);
    config.to_string().into()
}

#[test]
fn a_docker_save_gives_this_machines_platform_if_it_has_that() {
    sandbox(User::AnyRoot, |_| {
        let layout = Layout("saved");
        let ours = on(layout.image(&says("native"), json!({}), gzip), architecture());
        let config = changed(&says("foreign"), |it| it["architecture"] = "mips".into());
        let other = on(layout.image_with(&says("foreign"), &config, gzip), "mips");
        layout.index(&[index(&layout, &[other.clone(), ours.clone()])]);
        let manifest =
            |of| serde_json::from_str::<Value>(&read(format!("saved/{}", path_of(of)))).unwrap();
        let layers = [path_of(&manifest(&other)["layers"][0])];
        let listed = json!([{ "Config": path_of(&manifest(&other)["config"]), "Layers": layers }]);
        write("saved/manifest.json", listed.to_string());
        assert_eq!(tree_of("--image saved"), ["who=native"]);
        remove(format!("saved/{}", path_of(&manifest(&ours)["layers"][0])));
        assert_eq!(tree_of("--image saved"), ["who=foreign"]);
    });
}

#[test]
fn of_an_index_the_first_image_for_this_machine_counts() {
    sandbox(User::AnyRoot, |_| {
        let layout = Layout("image");
        let image = |word| on(layout.image(&says(word), json!({}), gzip), std::env::consts::ARCH);
        let attestation = json!({ "vnd.docker.reference.type": "attestation-manifest" });
        let listed = [
            with(image("attestation"), "annotations", attestation),
            with(image("signature"), "artifactType", "application/vnd.example".into()),
            with(image("unknown"), "mediaType", "application/xml".into()),
            with(image("anywhere"), "platform", Value::Null),
            image("first"),
            image("second"),
        ];
        layout.index(&[index(&layout, &listed)]);
        assert_eq!(tree_of("--image image"), ["who=first"]);
        layout.index(&[&listed[..3], &listed[4..]].concat());
        assert_eq!(tree_of("--image image"), ["who=first"]);
    });
}

#[test]
fn only_the_settings_in_use_have_to_make_sense() {
    sandbox(User::Root, |_| {
        let (layout, layers) = (Layout("image"), [Tar::busybox()]);
        let config = changed(&layers, |it| {
            it["config"] = json!({ "user": "app", "ENV": ["WORD=set"], "Cmd": "id", "Entrypoint": null, "Labels": [1] });
            (it["created"], it["history"]) = (5.into(), "LATIN-1".into());
            it["rootfs"] = json!({ "Type": "layers" });
        });
        let at = config.windows(7).position(|it| it == b"LATIN-1").unwrap();
        layout.index(&[layout.image_with(
            &layers,
            &[&config[..at], b"\xe9", &config[at..]].concat(),
            gzip,
        )]);
        assert!(succeed(&mut command("run --image image")).starts_with("uid=7"));
        assert_eq!(succeed(&mut shell("--image image", "echo $WORD")), "set\n");
        for (key, value, complaint) in [
            ("config", json!({ "User": 7 }), "\"User\""),
            ("rootfs", json!({ "type": "snapshots" }), "snapshots"),
            ("os", json!("windows"), "not for Linux"),
        ] {
            layout.index(&[layout.image_with(
                &layers,
                &changed(&layers, |it| it[key] = value),
                gzip,
            )]);
            refused("image", complaint);
        }
    });
}

#[test]
fn an_image_without_layers_is_an_empty_tree() {
    sandbox(User::AnyRoot, |_| {
        Layout::of("image", &[], json!({}));
        populate("above", &["f=1"]);
        assert_eq!(
            [tree_of("--image image"), tree_of("--lower above --image image")],
            [&[][..], &["f=1"]]
        );
    });
}

#[test]
fn a_root_filesystem_may_have_a_manifest_of_its_own() {
    sandbox(User::AnyRoot, |_| {
        write(
            "site.tar",
            Tar::default().file("manifest.json", "{}").file("package.json", "1").bytes(),
        );
        assert_eq!(tree_of("--image site.tar"), ["manifest.json={}", "package.json=1"]);
    });
}
