//! The output of `docker save` and `podman save`.

use host::Result;
use serde_json::value::RawValue;

use super::{Blob, Contents, Store, choose, oci};
use crate::digest::Digest;
use crate::json::Object;

pub const MANIFEST: &str = "manifest.json";

/// Whether the file is Docker's list of images. Other programs have files of that name too.
pub fn has_list(store: &Store) -> bool {
    let names_config =
        |list: Vec<Object>| list.first().map_or(Ok(String::new()), |it| it.text("Config"));
    Blob::named(store, MANIFEST, None).read(names_config).is_ok_and(|config| !config.is_empty())
}

pub fn read(store: &Store, name: Option<&str>) -> Result<Contents> {
    let manifest = || Blob::named(store, MANIFEST, None);
    // `podman save --format docker-dir` has a registry's manifest there.
    if manifest().read(|text: Box<RawValue>| Ok(text.get().starts_with('{')))? {
        return oci::descend(store, manifest());
    }
    let describe = |image: Object| {
        let (config, mut names) = (image.text("Config")?, image.words("RepoTags")?);
        names.extend(config_digest(&config).map(|digest| digest.to_string()));
        Ok((names, (config, image.words("Layers")?)))
    };
    let images = manifest().read(|list: Vec<Object>| list.into_iter().map(describe).collect())?;
    let (config, layers) = choose(images, name)?;
    Contents::check_count(layers.len())?;
    let layers = layers.iter().map(|name| Blob::named(store, name, blob_digest(name))).collect();
    Contents::new(Blob::named(store, &config, config_digest(&config)), layers)
}

fn blob_digest(name: &str) -> Option<Digest> {
    name.strip_prefix("blobs/")?.replacen('/', ":", 1).parse().ok()
}

/// The format gives it only as the file's name.
fn config_digest(name: &str) -> Option<Digest> {
    let hex = name.trim_end_matches(".json").trim_start_matches("sha256:");
    blob_digest(name).or_else(|| format!("sha256:{hex}").parse().ok())
}
