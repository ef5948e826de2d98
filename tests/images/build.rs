//! Making images, good and bad, without an engine.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::harness::*;

pub const MTIME: i64 = 1_500_000_000;

/// A layer's archive, whose names are not checked.
#[derive(Clone, Default)]
pub struct Tar(Vec<u8>);

impl Tar {
    /// A shell with its applets, a user `app` (7:8, also in group 9) and a /tmp.
    pub fn busybox() -> Self {
        let program = read_bytes(require_tool("busybox"));
        let tar = Self::default().dir("bin").add(
            EntryType::Regular,
            "bin/busybox",
            (0, 0, 0o755),
            &program,
        );
        let applets =
            "sh cat echo id ls stat touch env grep ip rm sed chown chgrp chmod mkdir ln mv su tty"
                .split(' ');
        applets
            .fold(tar, |tar, name| tar.link(EntryType::Symlink, &format!("bin/{name}"), "busybox"))
            .dir("etc")
            .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:7:8::/home/app:/bin/sh\n")
            .file("etc/group", "root:x:0:\nstaff:x:8:\nextra:x:9:other,app\n")
            .add(EntryType::Directory, "tmp", (0, 0, 0o1777), b"")
    }

    pub fn header(
        kind: EntryType,
        name: &str,
        (uid, gid, mode): (u64, u64, u32),
        size: u64,
    ) -> Header {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_uid(uid);
        header.set_gid(gid);
        header.set_mode(mode);
        header.set_size(size);
        header.set_mtime(MTIME as u64);
        header
    }

    pub fn raw(mut self, mut header: Header, data: &[u8]) -> Self {
        header.set_cksum();
        self.0.extend([header.as_bytes(), data].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn add(self, kind: EntryType, name: &str, owner: (u64, u64, u32), data: &[u8]) -> Self {
        self.raw(Self::header(kind, name, owner, data.len() as u64), data)
    }

    pub fn file(self, name: &str, content: &str) -> Self {
        self.add(EntryType::Regular, name, (0, 0, 0o644), content.as_bytes())
    }

    pub fn dir(self, name: &str) -> Self {
        self.add(EntryType::Directory, name, (0, 0, 0o755), b"")
    }

    pub fn link(self, kind: EntryType, name: &str, target: &str) -> Self {
        let mut header = Self::header(kind, name, (3, 4, 0o777), 0);
        header.set_link_name_literal(target).unwrap();
        self.raw(header, b"")
    }

    /// Records for the entry that follows.
    pub fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(records.iter().copied()).unwrap();
        self.0.extend(builder.get_ref());
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        [&self.0[..], &[0; 1024]].concat()
    }
}

pub fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// Two frames with a skippable one between them, as in zstd:chunked.
pub fn zstd(data: &[u8]) -> Vec<u8> {
    let frame = |part| filtered("zstd", part);
    let (first, second) = data.split_at(700);
    [frame(first), b"\x50\x2a\x4d\x18\x01\0\0\0x".to_vec(), frame(second)].concat()
}

fn filtered(program: &str, data: &[u8]) -> Vec<u8> {
    write("plain", data);
    Command::new(require_tool(program)).args(["-1c", "plain"]).output().unwrap().stdout
}

pub fn xz(data: &[u8]) -> Vec<u8> {
    filtered("xz", data)
}

/// With the zeros that bsdtar adds.
pub fn bzip2(data: &[u8]) -> Vec<u8> {
    [filtered("bzip2", data), vec![0; 100]].concat()
}

/// Two members, and the zeros that bsdtar adds.
pub fn padded_gzip(data: &[u8]) -> Vec<u8> {
    let (first, second) = data.split_at(700);
    [gzip(first), gzip(second), vec![0; 3000]].concat()
}

pub fn hex_digest(data: &[u8]) -> String {
    Sha256::digest(data).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn configuration(layers: &[Tar], config: Value) -> Vec<u8> {
    let digests: Vec<_> =
        layers.iter().map(|it| format!("sha256:{}", hex_digest(&it.bytes()))).collect();
    let rootfs = json!({ "type": "layers", "diff_ids": digests });
    json!({ "architecture": architecture(), "os": "linux", "config": config, "rootfs": rootfs })
        .to_string()
        .into()
}

/// An OCI layout in the directory of this name.
pub struct Layout(pub &'static str);

impl Layout {
    /// One with a single image.
    pub fn of(name: &'static str, layers: &[Tar], config: Value) -> Self {
        let layout = Self(name);
        layout.index(&[layout.image(layers, config, gzip)]);
        layout
    }

    /// Returns its descriptor.
    pub fn blob(&self, kind: &str, data: &[u8]) -> Value {
        let (dir, hex) = (Path::new(self.0).join("blobs/sha256"), hex_digest(data));
        std::fs::create_dir_all(&dir).unwrap();
        write(dir.join(&hex), data);
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({ "mediaType": kind, "digest": format!("sha256:{hex}"), "size": data.len() })
    }

    pub fn image(&self, layers: &[Tar], config: Value, compress: fn(&[u8]) -> Vec<u8>) -> Value {
        self.image_with(layers, &configuration(layers, config), compress)
    }

    pub fn image_with(
        &self,
        layers: &[Tar],
        config: &[u8],
        compress: fn(&[u8]) -> Vec<u8>,
    ) -> Value {
        let config = self.blob("config.v1+json", config);
        let layers: Vec<_> =
            layers.iter().map(|it| self.blob("layer.v1.tar", &compress(&it.bytes()))).collect();
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        self.blob("manifest.v1+json", manifest.to_string().as_bytes())
    }

    pub fn index(&self, manifests: &[Value]) {
        write(format!("{}/oci-layout", self.0), r#"{"imageLayoutVersion":"1.0.0"}"#);
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        write(format!("{}/index.json", self.0), index.to_string());
    }
}

pub fn with(mut descriptor: Value, key: &str, value: Value) -> Value {
    descriptor[key] = value;
    descriptor
}
