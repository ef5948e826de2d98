//! Indexes and manifests: the OCI image layout, and the directory that skopeo calls `dir:`.

use std::collections::HashMap;

use host::{Result, bail, ensure};

use super::platform::Platform;
use super::{Blob, Contents, Store, choose};
use crate::digest::Digest;
use crate::json::Object;
use crate::limits;

pub const INDEX: &str = "index.json";
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// Marks an attestation, and the like.
const REFERENCE_TYPE: &str = "vnd.docker.reference.type";
const IMAGE_TYPES: [&str; 8] = [
    "",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.v1+prettyjws",
    "application/vnd.docker.container.image.v1+json",
];

/// An entry of an index that is an image, or another index.
struct Listed {
    descriptor: Object,
    digest: String,
    names: Vec<String>,
    platform: Platform,
}

pub fn read_layout(store: &Store, name: Option<&str>) -> Result<Contents> {
    let mut images = group(Blob::named(store, INDEX, None).read(|index| entries(&index))?);
    let may_run_here = |image: &[Listed]| image.iter().any(|it| it.platform.may_run_here());
    if name.is_none() && images.iter().any(|(_, image)| may_run_here(image)) {
        images.retain(|(_, image)| may_run_here(image));
    }
    let image = choose(images, name)?;
    // An image that was saved alone is meant, whatever it is for.
    let chosen = if let [only] = &image[..] { only } else { for_this_machine(&image)? };
    descend(store, blob(store, &chosen.descriptor)?)
}

/// From an index or a manifest to this machine's image.
pub fn descend(store: &Store, mut document: Blob) -> Result<Contents> {
    for _ in 0..limits::NESTED_INDEXES {
        let found: Object = document.read(Ok)?;
        let listed = entries(&found)?;
        if listed.is_empty() {
            return read_manifest(store, &found);
        }
        document = blob(store, &for_this_machine(&listed)?.descriptor)?;
    }
    bail!(InvalidInput, "its indexes are nested past the limit of {}", limits::NESTED_INDEXES)
}

fn read_manifest(store: &Store, manifest: &Object) -> Result<Contents> {
    ensure!(manifest.get::<Vec<Object>>("fsLayers")?.is_empty(), Unsupported,
        "its manifest is of Docker's schema 1"; "convert it with `skopeo copy --format oci`");
    let config: Object = manifest.get("config")?;
    ensure!(!config.text("digest")?.is_empty(), NotFound, "it holds no image");
    let layer = |descriptor: &Object| {
        ensure!(!descriptor.text("mediaType")?.ends_with("+encrypted"), Unsupported,
            "its layers are encrypted"; "decrypt it with `skopeo copy --decryption-key`");
        blob(store, descriptor)
    };
    let layers = manifest.get::<Vec<Object>>("layers")?;
    Contents::check_count(layers.len())?;
    Contents::new(blob(store, &config)?, layers.iter().map(layer).collect::<Result<_>>()?)
}

fn blob(store: &Store, descriptor: &Object) -> Result<Blob> {
    let digest: Digest = descriptor.text("digest")?.parse()?;
    let in_layout = format!("blobs/{}/{}", digest.algorithm(), digest.hex());
    let mut in_dir =
        ["", ".manifest.json", ".tar"].map(|end| digest.hex().to_owned() + end).into_iter();
    let name = if store.has(&in_layout) { None } else { in_dir.find(|name| store.has(name)) };
    let mut blob = Blob::named(store, &name.unwrap_or(in_layout), Some(digest));
    let stated: i64 = descriptor.get("size")?;
    blob.content = blob.content.and_then(|content| {
        let found = content.size();
        ensure!(stated <= 0 || found == stated as u64, InvalidInput,
            "it is damaged: it has {found} bytes, not {stated}"; "save or fetch the image again");
        Ok(content)
    });
    Ok(blob)
}

/// The specification has readers pass over what they do not know.
fn entries(index: &Object) -> Result<Vec<Listed>> {
    let (descriptors, mut listed) = (index.get::<Vec<Object>>("manifests")?, Vec::new());
    ensure!(descriptors.len() <= limits::INDEX_ENTRIES, InvalidInput,
        "an index passes the limit of 2,000 entries"; "save only the image that is needed");
    for descriptor in descriptors {
        let annotations: Object = descriptor.get("annotations")?;
        let kinds = [descriptor.text("mediaType")?, descriptor.text("artifactType")?];
        if kinds.iter().all(|kind| IMAGE_TYPES.contains(&&**kind))
            && annotations.text(REFERENCE_TYPE)?.is_empty()
        {
            let mut names =
                NAMES.iter().map(|key| annotations.text(key)).collect::<Result<Vec<_>>>()?;
            names.retain(|name| !name.is_empty());
            let platform = Platform::of(&descriptor.get("platform")?)?;
            listed.push(Listed { digest: descriptor.text("digest")?, descriptor, names, platform });
        }
    }
    Ok(listed)
}

/// The images of a layout, with their names. The entries of one have the same names, or the same
/// digest, or no name and a platform.
fn group(listed: Vec<Listed>) -> Vec<(Vec<String>, Vec<Listed>)> {
    let (mut images, mut by_key) = (Vec::<(Vec<String>, Vec<Listed>)>::new(), HashMap::new());
    for entry in listed {
        let by_name =
            (!entry.names.is_empty() || entry.platform.is_stated()).then(|| entry.names.clone());
        let keys = Vec::from_iter(by_name.into_iter().chain([vec![entry.digest.clone()]]));
        let at = keys.iter().find_map(|key| by_key.get(key).copied()).unwrap_or(images.len());
        by_key.extend(keys.into_iter().map(|key| (key, at)));
        images.resize_with(images.len().max(at + 1), Default::default);
        let (names, entries) = &mut images[at];
        names.extend(entry.names.iter().cloned());
        if entries.iter().all(|known| known.digest != entry.digest) {
            names.push(entry.digest.clone());
            entries.push(entry);
        }
    }
    images
}

/// The oldest variant of an architecture runs on all of its processors. Of equals, the first counts.
fn for_this_machine(listed: &[Listed]) -> Result<&Listed> {
    let usable = listed.iter().filter(|it| it.platform.may_run_here());
    if let Some(best) = usable.min_by_key(|it| (!it.platform.is_stated(), &it.platform.variant)) {
        return Ok(best);
    }
    let others: Vec<_> = listed.iter().take(20).map(|it| it.platform.to_string()).collect();
    bail!(NotFound, "it has no image for {}, only for {}", Platform::native(), others.join(", ");
        "fetch the one for this machine")
}
