//! The output of `docker save` and `podman save`.

use host::Result;
use oci_spec::image::Digest;
use serde::Deserialize;

use super::{Blob, Contents, Store, choose};

pub const MANIFEST: &str = "manifest.json";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub fn read(store: &Store, name: Option<&str>) -> Result<Contents> {
    let list: Vec<Listed> = Blob::named(store, MANIFEST, None).parse()?;
    let named = list.into_iter().map(|image| {
        let tags = image.repo_tags.iter().flatten().cloned();
        (tags.chain(config_digest(&image.config).map(|it| it.to_string())).collect(), image)
    });
    let image = choose(named.collect(), name)?;
    let layers = image.layers.unwrap_or_default();
    let config = Blob::named(store, &image.config, config_digest(&image.config));
    Contents::new(config, layers.iter().map(|name| Blob::named(store, name, blob_digest(name))))
}

fn blob_digest(name: &str) -> Option<Digest> {
    name.strip_prefix("blobs/")?.replacen('/', ":", 1).parse().ok()
}

/// The format gives it only as the file's name.
fn config_digest(name: &str) -> Option<Digest> {
    let hex = name.trim_end_matches(".json").trim_start_matches("sha256:");
    blob_digest(name).or_else(|| format!("sha256:{hex}").parse().ok())
}
