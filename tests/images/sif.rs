//! Images that are served where they are: a squashfs, and a SIF.

use super::*;
use crate::archives::squash;

/// Where the first descriptor's filesystem type is.
const FILESYSTEM: usize = 4096 + 201;

/// A SIF with a root filesystem and the settings of an OCI image.
pub fn sif(squashfs: &[u8], settings: &str) -> Vec<u8> {
    let mut bytes = vec![0; 8192];
    let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
    put(32, b"SIF_MAGIC\x0001");
    put(88, [2_u64, 4096].map(u64::to_le_bytes).as_flattened());
    let objects =
        [(0x4004_u32, 8192, squashfs.len()), (0x4006, 8192 + squashfs.len(), settings.len())];
    for (at, (kind, start, length)) in [4096, 4096 + 585].into_iter().zip(objects) {
        put(at, &[&kind.to_le_bytes()[..], &[1]].concat());
        put(at + 17, [start, length].map(|it| (it as u64).to_le_bytes()).as_flattened());
    }
    put(FILESYSTEM, [1_u32, 2].map(u32::to_le_bytes).as_flattened());
    put(4096 + 585 + 73, b"oci-config.json");
    [&bytes, squashfs, settings.as_bytes()].concat()
}

pub fn make_root(entries: &[&str]) -> Vec<u8> {
    write("root.tar", Tar::busybox().bytes());
    sh("mkdir -p root; tar -xf root.tar --no-same-owner -C root");
    populate("root", entries);
    sh("chmod -R a+rx root");
    squash("root", "root.sqsh", "-comp lz4 -all-root");
    read_bytes("root.sqsh")
}

#[test]
fn a_sif_runs_with_its_environment_and_its_runscript_and_needs_no_cache() {
    for user in [User::AnyRoot, User::OrdinaryWithoutSubordinateIds] {
        sandbox(user, |_| {
            let root = make_root(&[
                ".singularity.d/env/10-first.sh=export WORD=one",
                ".singularity.d/env/20-absent.sh=source /absent",
                ".singularity.d/env/30-bash.sh=list=(1 2)",
                ".singularity.d/env/90-second.sh=export WORD=\"$WORD two\"",
                ".singularity.d/runscript=#!/bin/sh\necho script $WORD",
            ]);
            write("lab.sif", sif(&root, r#"{"Env": ["OCI=too"], "User": "app", "Cmd": ["no"]}"#));
            let run = |line| succeed(command(line).env("XDG_CACHE_HOME", "/proc/absent"));
            assert_eq!(run("run --image lab.sif --keep box"), "script one two\n");
            assert_eq!(run("run --keep box"), "script one two\n");
            assert_eq!(run("run --image root.sqsh"), "script one two\n");
            let script = "echo $WORD $OCI $(id -u); echo new > /etc/passwd; cat /etc/passwd";
            assert_eq!(succeed(&mut shell("--keep box", script)), "one two too 0\nnew\n");
            assert_eq!((run("diff box"), cached()), ("C /etc\nC /etc/passwd\n".into(), Vec::new()));

            let given = "--keep box --env WORD=a'$b --env OCI --env odd.name=1";
            assert_eq!(
                succeed(shell(given, "echo $WORD $OCI; ! env | grep GIVEN").env("OCI", "mine")),
                "a'$b mine\n"
            );
            succeed(&mut command("export box --tag lab --output lab.tar"));
            assert_eq!(succeed(&mut command("run --image lab.tar")), "script one two\n");
            assert_eq!(
                succeed(&mut shell("--image lab.tar", "echo $OCI; cat /etc/passwd")),
                "too\nnew\n"
            );

            write("lab.sif", sif(&make_root(&["other="]), "{}"));
            let (status, stderr) = outcome(&mut command("run --keep box"));
            assert!(status == 125 && stderr.contains("another image"), "{stderr}");
        });
    }
}

/// The oracle is the SIF itself.
#[test]
fn given_variables_win_over_the_scripts_of_a_saved_sif_too() {
    for shell_of_host in [None, Some("bash"), Some("dash")] {
        sandbox(User::AnyRoot, |_| {
            if let Some(name) = shell_of_host {
                let program = require_tool(name).display().to_string();
                sh(&format!(
                    "mkdir -p root/bin; cp {program} root/bin/bash
                    cp -L --parents $(ldd {program} | grep -o '/[^ ]*') root"
                ));
                if name == "dash" {
                    sh("mv root/bin/bash root/dash");
                }
            }
            let script = "export A=script B=\"$B+\" HOME=/own PATH=/opt:$PATH; readonly AB=1";
            make_root(&[&format!(".singularity.d/env/90-all.sh={script}")]);
            sh("[ ! -e root/dash ] || ln -sf /dash root/bin/sh; rm root.sqsh");
            squash("root", "root.sqsh", "-comp lz4 -all-root");
            let settings = r#"{"Env": ["B=it's \"$odd\"\n", "C=same", "odd.name=1"]}"#;
            write("lab.sif", sif(&read_bytes("root.sqsh"), settings));
            succeed(&mut shell("--image lab.sif --keep box", "true"));
            succeed(&mut command("export box --tag lab --output lab.tar"));
            for given in [
                "",
                " -e A=mine",
                " -e A= -e B=a'\"$b\n\\ -e a-b=1",
                " -e PATH=/bin -e C=1",
                " -e AB=2 -e B=3",
            ] {
                let [original, saved] = ["lab.sif", "lab.tar"].map(|image| {
                    let show = r#"printf '<%s>' "$A" "$B" "$C" "$HOME" "$PATH""#;
                    let output = shell(&format!("--image {image}{given}"), show).output().unwrap();
                    [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap())
                });
                assert!(original[0].contains("</own>"), "{original:?}");
                let expected = [&original[0], "tricklefs: nothing changed\n"];
                assert_eq!(saved, expected, "{given} in {shell_of_host:?}");
                // Only the original complains of a read-only variable.
                assert!(saved == original || given.contains("AB="), "{given}: {original:?}");
            }
        });
    }
}

#[test]
fn a_sif_without_scripts_has_the_settings_of_its_oci_image() {
    sandbox(User::AnyRoot, |_| {
        let settings = r#"{"Env": ["WORD=set"], "Cmd": ["sh", "-c", "echo $WORD"]}"#;
        write("lab.sif", sif(&make_root(&[]), settings));
        assert_eq!(succeed(&mut command("run --image lab.sif")), "set\n");
        assert_eq!(succeed(&mut shell("--lower lab.sif", "grep -c . /etc/group")), "3\n");
    });
}

#[test]
fn a_keep_directory_finds_a_squashfs_whose_path_is_not_text() {
    sandbox(User::AnyRoot, |_| {
        make_root(&[]);
        let script = r#"name=$(printf 'a\377'); mv root.sqsh "$name"; export XDG_CACHE_HOME=$PWD/cache
            tricklefs run --image "$name" --keep box -- touch /new; tricklefs diff box"#;
        assert_eq!(sh(script), "A /new\n");
    });
}

#[test]
fn a_sif_that_cannot_be_served_gets_a_reason() {
    sandbox(User::AnyRoot, |_| {
        let whole = sif(&make_root(&[]), "{}");
        for (at, byte, complaint) in [
            (FILESYSTEM, 5, "encrypted"),
            (FILESYSTEM, 2, "no squashfs"),
            (FILESYSTEM + 4, 3, "without a root filesystem"),
            (95, 1, "4,096"),
            (4096 + 30, 1, "cut short"),
        ] {
            let mut bytes = whole.clone();
            bytes[at] = byte;
            write("lab.sif", bytes);
            refused("lab.sif", complaint);
        }
    });
}

#[test]
fn an_image_needs_no_xattrs_in_the_cache_or_in_the_keep_directory() {
    sandbox(User::SingleId, |f| {
        Storage::Ramfs.mount("home", 0);
        std::env::set_current_dir(f.root.join("home")).unwrap();
        let owned = Tar::busybox().add(tar::EntryType::Regular, "own", (7, 8, 0o600), b"old\n");
        write("root.tar", owned.bytes());
        assert_eq!(succeed(&mut shell("--image root.tar --keep box", "echo new >> /own")), "");
        assert_eq!(succeed(&mut shell("--keep box", "cat /own")), "old\nnew\n");
        assert_eq!(succeed(&mut command("diff box")), "C /own\n");
        assert!(sh("find cache").lines().count() < 20);
    });
}
