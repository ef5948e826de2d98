//! Random stacks of layers show the tree that podman mounts.

use fastrand::Rng;
use serde_json::json;
use tar::EntryType::{Char, Directory, Fifo, Link, Regular, Symlink};

use super::*;
use crate::archives::trees::{assert_same, seeds};

/// One layer, as a builder could have written it: each directory precedes its entries.
struct Builder<'a> {
    tar: Tar,
    random: &'a mut Rng,
    /// This layer's regular files.
    files: Vec<String>,
}

impl Builder<'_> {
    fn add(&mut self, kind: tar::EntryType, path: &str, data: &[u8], link: &str) {
        let random = &mut *self.random;
        let owner = (random.u64(..3), random.u64(..3), random.u32(..0o10000));
        let spelled = format!("{}{path}", random.choice(["", "./", "/"]).unwrap());
        let (time, value) = (format!("{}.{}", random.u32(..), random.u8(..)), [random.u8(1..)]);
        let mut records = vec![("path", spelled.as_bytes()), ("linkpath", link.as_bytes())];
        records.extend(random.bool().then_some(("mtime", time.as_bytes())));
        if matches!(kind, Regular | Directory | Link) && random.bool() {
            records.push((
                if random.bool() { "SCHILY.xattr.user.a" } else { "SCHILY.xattr.user.b" },
                &value,
            ));
        }
        let mut header = Tar::header(kind, "x", owner, data.len() as u64);
        header.set_device_major(1).and(header.set_device_minor(random.u32(..300))).unwrap();
        self.tar = std::mem::take(&mut self.tar).pax(&records).raw(header, data);
    }

    fn fill(&mut self, dir: &str, depth: u32) {
        if depth > 0 && self.random.u8(..6) == 0 {
            self.add(Regular, &format!("{dir}.wh..wh..opq"), b"", "");
        }
        for name in ["a", "b", "c", &"long".repeat(40)] {
            let path = format!("{dir}{name}");
            let kind = match self.random.u8(..14) {
                0..4 => continue,
                4..6 => {
                    self.add(Regular, &format!("{dir}.wh.{name}"), b"", "");
                    continue;
                }
                6..10 if depth < 3 => Directory,
                10 if !self.files.is_empty() => Link,
                11 => self.random.choice([Symlink, Char, Fifo]).unwrap(),
                _ => Regular,
            };
            let data = vec![
                self.random.u8(..);
                if kind == Regular { self.random.usize(..2000) } else { 0 }
            ];
            let link = match kind {
                Link => self.random.choice(&self.files).unwrap().clone(),
                Symlink => "../a".into(),
                _ => String::new(),
            };
            self.add(kind, &path, &data, &link);
            match kind {
                Directory => self.fill(&format!("{path}/"), depth + 1),
                Regular => self.files.push(path),
                _ => {}
            }
        }
    }
}

/// The start of a command line for root's podman, with a store in the working directory.
pub fn private_podman() -> &'static str {
    require_tool("podman");
    // Root's engine keeps caches here, wherever its store is.
    ["/var/lib", "/var/cache"].into_iter().for_each(|dir| mount_tmpfs(dir, "mode=755"));
    "podman --root $PWD/store --runroot $PWD/run --tmpdir $PWD/tmp \
        --storage-driver overlay --events-backend none --cgroup-manager cgroupfs"
}

pub fn random_layers(seed: u64) -> Vec<Tar> {
    let mut random = Rng::with_seed(seed);
    let layer = |_| {
        let mut builder = Builder { tar: Tar::default(), random: &mut random, files: Vec::new() };
        builder.fill("", 0);
        builder.tar
    };
    (0..2 + seed % 4).map(layer).collect()
}

#[test]
fn random_stacks_of_layers_show_the_tree_that_podman_mounts() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).timeout(3000).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        let podman = private_podman();
        for seed in seeds(5) {
            Layout::of("image", &random_layers(seed), json!({}));
            let theirs = sh(&format!("id=$({podman} pull -q oci:image); {podman} image mount $id"));
            showing("--image image", || assert_same("shown", theirs.trim(), seed));
            sh(&format!("{podman} image umount --all; rm -r image"));
        }
    });
}
