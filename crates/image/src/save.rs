//! Writing a whole image as one archive, which is both an OCI layout and what `docker save` writes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use host::{Context, Result};
use serde_json::{Map, Value, json};

use crate::cache;
use crate::digest::{Digest, Digesting};
use crate::image::{Image, Process};
use crate::name::Name;
use crate::source::Platform;

const OCI: &str = "application/vnd.oci.image";
/// In the year 9999, after which JSON has no dates.
const LAST_SECOND: u64 = 253_402_300_799;
/// Has the shell that Apptainer would use read an image's scripts.
const BEST_SHELL: [&str; 4] = [
    "/bin/sh",
    "-c",
    r#"[ ! -x /bin/bash ] || exec /bin/bash --norc "$@"; exec /bin/sh "$@""#,
    "sh",
];

/// Reads a SIF's scripts, and lets the variables that the user gave win over them. No engine says
/// which those are, so they are all that neither the image nor an engine would have set.
fn launcher(process: &Process) -> Vec<String> {
    // Without the alias, a variable that a script has made read-only would stop the others.
    const THEN: &str =
        "alias export='command export'\ncommand eval \"$tricklefs_given\" 2>/dev/null\n";
    let own = process.environment.iter().filter_map(|entry| entry.split_once('='));
    let mut first =
        String::from("tricklefs_given=$(\nunset container HOME HOSTNAME TERM PWD OLDPWD SHLVL\n");
    for (name, value) in
        BTreeMap::from_iter([("PATH", Process::DEFAULT_PATH)].into_iter().chain(own))
    {
        if Process::is_shell_variable(name) {
            let value = value.replace('\'', r"'\''");
            first += &format!("[ \"${name}\" != '{value}' ] || unset {name}\n");
        }
    }
    first += "export -p)\n";
    process.launcher(&BEST_SHELL, &first, THEN)
}

/// A plain tar, which is the first `size` bytes of its file.
struct Layer {
    digest: Digest,
    size: u64,
    file: File,
}

/// An image that is being put together, bottom layer first.
pub struct NewImage {
    base: Option<Image>,
    layers: Vec<Layer>,
    /// How many of them the base has too.
    shared: usize,
    /// The latest mtime in the layers that were added.
    created: Option<u64>,
}

/// Keys match in any case, so each other spelling has to go.
fn take(object: &mut Map<String, Value>, key: &str) -> Value {
    let names = Vec::from_iter(object.keys().filter(|it| it.eq_ignore_ascii_case(key)).cloned());
    names
        .iter()
        .filter_map(|name| object.remove(name))
        .rfind(|it| !it.is_null())
        .unwrap_or_default()
}

fn into_object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap_or_default()
}

impl NewImage {
    /// It has the settings of `base`, and no layer yet.
    pub fn new(base: Option<Image>) -> Self {
        if base.as_ref().is_some_and(|image| !image.is_current()) {
            log::warn!(
                "an earlier release did not record the image's labels, ports and volumes; \
                 to save those, run once more with --image and --pull"
            );
        }
        Self { base, layers: Vec::new(), shared: 0, created: None }
    }

    /// Takes the base's layers as they are, if `lowers` are just those and each is a tar. Returns whether it has.
    pub fn share_layers(&mut self, lowers: &[PathBuf]) -> Result<bool> {
        let tars = lowers.iter().map(|path| {
            let facts = cache::facts_of(path)
                .filter(|it| path.is_file() && it.digest.algorithm() == "sha256")?;
            Some((facts.digest, (facts.bytes, path)))
        });
        let (Some(base), Some(tars)) = (&self.base, tars.collect::<Option<HashMap<_, _>>>()) else {
            return Ok(false);
        };
        if HashSet::<_>::from_iter(&base.layers) != tars.keys().collect() {
            return Ok(false);
        }
        for digest in &base.layers {
            let (size, path) = tars[digest];
            let file =
                File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
            self.layers.push(Layer { digest: digest.clone(), size, file });
        }
        self.shared = self.layers.len();
        Ok(true)
    }

    /// Puts a plain tar on top. One without entries is left out, unless it is the first.
    pub fn add_layer(&mut self, mut file: File) -> Result<()> {
        file.rewind()?;
        let mut archive = tar::Archive::new(&file);
        let mtimes =
            archive.entries_with_seek()?.map_while(|entry| entry.ok()?.header().mtime().ok());
        let latest = mtimes.max();
        let size = file.metadata()?.len();
        if size <= 1024 && !self.layers.is_empty() {
            return Ok(());
        }
        self.created = self.created.max(latest);
        file.rewind()?;
        self.layers.push(Layer { digest: digest_of(&file)?, size, file });
        Ok(())
    }

    fn configuration(&self) -> Value {
        let text = self.base.as_ref().map_or("", |image| &image.configuration);
        let mut all = into_object(crate::json::parse(text.as_bytes()).unwrap_or_default());
        let mut settings = into_object(take(&mut all, "config"));
        let process = self.base.as_ref().map(|it| it.process.clone()).unwrap_or_default();
        let mut entrypoint = launcher(&process);
        entrypoint
            .extend(process.entrypoint.iter().filter(|_| process.entrypoint != [""]).cloned());
        for (key, value) in [
            ("Entrypoint", json!(entrypoint)),
            ("Cmd", json!(process.command)),
            ("Env", json!(process.environment)),
            ("WorkingDir", json!(process.directory)),
            ("User", json!(process.user)),
        ] {
            take(&mut settings, key);
            settings.extend((value != json!([]) && value != "").then(|| (key.into(), value)));
        }
        let old_time = take(&mut all, "created");
        let time =
            |seconds: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_SECOND));
        let created = self
            .created
            .map_or(old_time, |it| humantime::format_rfc3339(time(it)).to_string().into());
        // Engines refuse a history that does not have one step for each layer.
        let mut history: Vec<Value> =
            serde_json::from_value(take(&mut all, "history")).unwrap_or_default();
        if self.shared == 0
            || history.iter().filter(|it| it["empty_layer"] != true).count() != self.shared
        {
            history = vec![json!({ "created": created }); self.shared];
        }
        let step = json!({ "created": created, "created_by": "tricklefs export" });
        history.extend(vec![step; self.layers.len() - self.shared]);
        let digests = Vec::from_iter(self.layers.iter().map(|layer| &layer.digest));
        let native = Platform::native().architecture;
        let architecture =
            Some(take(&mut all, "architecture")).filter(|it| it.is_string() && it != "");
        let rootfs = json!({ "type": "layers", "diff_ids": digests });
        let mut new = json!({
            "architecture": architecture.unwrap_or(native.into()), "os": "linux",
            "created": created, "config": settings, "history": history, "rootfs": rootfs,
        });
        for key in ["author", "variant"] {
            if let value @ Value::String(_) = take(&mut all, key) {
                new[key] = value;
            }
        }
        new
    }

    /// The same layers and settings give the same bytes.
    pub fn write(self, name: &Name, out: &mut dyn Write) -> Result<()> {
        let mut archive = Archive(BufWriter::with_capacity(256 << 10, out));
        let path = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
        let describe = |kind: &str, digest: &Digest, size: u64| json!({ "mediaType": format!("{OCI}.{kind}"), "digest": digest, "size": size });
        let config = self.configuration().to_string();
        let config_digest = digest_of(config.as_bytes())?;
        let layers = self.layers.iter().map(|it| describe("layer.v1.tar", &it.digest, it.size));
        let manifest = json!({
            "schemaVersion": 2, "mediaType": format!("{OCI}.manifest.v1+json"),
            "config": describe("config.v1+json", &config_digest, config.len() as u64),
            "layers": Value::from_iter(layers),
        })
        .to_string();
        let manifest_digest = digest_of(manifest.as_bytes())?;
        let mut entry = describe("manifest.v1+json", &manifest_digest, manifest.len() as u64);
        entry["annotations"] = json!({
            "io.containerd.image.name": name.in_full(), "org.opencontainers.image.ref.name": name.to_string(),
        });
        let index = json!({ "schemaVersion": 2, "mediaType": format!("{OCI}.index.v1+json"), "manifests": [entry] });
        let for_docker = json!([{
            "Config": path(&config_digest), "RepoTags": [name.to_string()],
            "Layers": Value::from_iter(self.layers.iter().map(|layer| path(&layer.digest))),
        }]);
        ["blobs/", "blobs/sha256/"]
            .into_iter()
            .try_for_each(|dir| archive.add(dir, 0, io::empty()))?;
        for (name, text) in [
            ("oci-layout".into(), json!({ "imageLayoutVersion": "1.0.0" }).to_string()),
            ("index.json".into(), index.to_string()),
            ("manifest.json".into(), for_docker.to_string()),
            (path(&manifest_digest), manifest),
            (path(&config_digest), config),
        ] {
            archive.add(&name, text.len() as u64, text.as_bytes())?;
        }
        let mut written = HashSet::new();
        for Layer { digest, size, file } in
            self.layers.iter().filter(|it| written.insert(&it.digest))
        {
            (&*file).rewind()?;
            let mut content = Digesting::like(None, file.take(*size))?;
            archive.add(&path(digest), *size, &mut content)?;
            content.finish(Some(digest)).context("cannot use a layer of the cache").map_err(
                |error| error.remedy("run `tricklefs cache prune --all`, so that it is read again"),
            )?;
        }
        archive.0.write_all(&[0; 1024])?;
        Ok(archive.0.flush()?)
    }
}

fn digest_of(content: impl Read) -> Result<Digest> {
    let mut content = Digesting::like(None, content)?;
    io::copy(&mut content, &mut io::sink())?;
    content.finish(None)
}

/// Not the tar crate's builder, which ends even an archive that has failed.
struct Archive<W>(W);

impl<W: Write> Archive<W> {
    fn add(&mut self, name: &str, size: u64, mut content: impl Read) -> io::Result<()> {
        let (mut header, is_dir) = (tar::Header::new_gnu(), name.ends_with('/'));
        header.set_path(name)?;
        header.set_entry_type(if is_dir {
            tar::EntryType::Directory
        } else {
            tar::EntryType::Regular
        });
        header.set_mode(if is_dir { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_cksum();
        self.0.write_all(header.as_bytes())?;
        io::copy(&mut content, &mut self.0)?;
        self.0.write_all(&[0; 512][..(size.next_multiple_of(512) - size) as usize])
    }
}
