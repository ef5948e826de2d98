//! Holes cost nothing.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use super::says;
use crate::harness::*;
use crate::tools::live;

const TIB: u64 = 1 << 40;

fn write_sparse(path: impl AsRef<Path>, size: u64, data: &[u64]) {
    let file = File::create(path).unwrap();
    file.set_len(size).unwrap();
    data.iter().for_each(|&at| file.write_all_at(at.to_string().as_bytes(), at).unwrap());
}

#[test]
fn holes_are_no_backlog() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h").run(|f| {
        write_sparse(f.lower(&[]).join("lastlog"), 50 * MIB, &[0, 40 * MIB]);
        f.mount();
        set_mode("lastlog", 0o600);
        assert_eq!(f.status()["dirty_bytes"], 8192);
    });
}

#[test]
fn a_review_reads_no_hole() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["text=old\n"]);
        for name in ["chmodded", "written"] {
            write_sparse(lower.join(name), TIB, &[0, TIB / 2]);
        }
        f.mount();
        f.allow_lower_changes();
        sh("chmod +x chmodded; echo new >text; echo new 1<>written");
        let (table, _) = says(&mut live(f, &["diff", "--stat"]), 0);
        assert!(table.contains("chmodded | 0\n") && table.contains("written  | Bin"), "{table}");
        let (patch, left_out) = says(&mut live(f, &["diff", "--patch"]), 0);
        assert!(
            patch.contains("new mode 100755")
                && patch.contains("+new")
                && !patch.contains("written")
        );
        assert!(left_out.contains("the change to /written, a sparse file"), "{left_out}");
    });
}

/// GNU tar and our own reader of images are the oracles.
#[test]
fn an_export_leaves_large_holes_out() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut files = vec![(300 * MIB, vec![]), (300 * MIB + 1, vec![300 * MIB - 8])];
        files.extend((0..6).map(|_| {
            let size = rng.u64(300 * MIB..40 << 30);
            (size, (0..rng.u8(1..20)).map(|_| rng.u64(..size - 20)).collect())
        }));
        let name = |number: usize| format!("{}{number}", "long".repeat(number * 8));
        for (number, (size, data)) in files.iter().enumerate() {
            write_sparse(f.upper.join(name(number)), *size, data);
        }
        f.mount();
        succeed(&mut live(f, &["export", "--output", "layer.tar"]));
        assert!(stat(f.root.join("layer.tar")).len() < MIB);
        let (unpacked, image) = (f.root.join("unpacked"), f.root.join("image"));
        [&unpacked, &image].into_iter().for_each(mkdir);
        succeed(Command::new("tar").args(["-xf", "../layer.tar"]).current_dir(&unpacked));
        let mut mount = tricklefs();
        mount.args(["mount", "--image", "layer.tar", "image"]).current_dir(&f.root);
        succeed(mount.env("XDG_CACHE_HOME", f.root.join("cache")));
        for (dir, (number, (size, data))) in [&unpacked, &image]
            .into_iter()
            .flat_map(|dir| files.iter().enumerate().map(move |it| (dir, it)))
        {
            let file = File::open(dir.join(name(number))).unwrap();
            let found = file.metadata().unwrap();
            assert!(found.len() == *size && found.blocks() < 2048, "{found:?}");
            for at in data {
                assert_eq!(read_uncached(&file, *at, at.to_string().len()), at.to_string());
            }
        }
        succeed(tricklefs().args(["unmount", "--wait"]).arg(&image));
    });
}
