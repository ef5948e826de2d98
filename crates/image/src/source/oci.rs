//! The OCI image layout, in a directory or an archive.

use host::{Result, bail, ensure};
use oci_spec::image::{
    ANNOTATION_REF_NAME, Arch, Descriptor, ImageIndex, ImageManifest, MediaType, Os, Platform,
};

use super::{Blob, Contents, Store, choose};
use crate::limits;

pub const INDEX: &str = "index.json";
const CONTAINERD_NAME: &str = "io.containerd.image.name";
const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";

pub fn read(store: &Store, mut name: Option<&str>) -> Result<Contents> {
    let mut index: ImageIndex = Blob::named(store, INDEX, None).parse()?;
    for _ in 0..limits::NESTED_INDEXES {
        let chosen = choose(for_this_machine(index.manifests())?, name.take())?;
        let kind = chosen.media_type();
        if *kind != MediaType::ImageIndex && kind.to_string() != DOCKER_INDEX {
            let manifest: ImageManifest = blob(store, chosen).parse()?;
            let layers = manifest.layers().iter().map(|layer| blob(store, layer));
            return Contents::new(blob(store, manifest.config()), layers);
        }
        index = blob(store, chosen).parse()?;
    }
    bail!(InvalidInput, "its indexes are nested past the limit of {}", limits::NESTED_INDEXES)
}

fn blob(store: &Store, descriptor: &Descriptor) -> Blob {
    let digest = descriptor.digest();
    let name = format!("blobs/{}/{}", digest.algorithm(), digest.digest());
    let mut blob = Blob::named(store, &name, Some(digest.clone()));
    blob.content = blob.content.and_then(|content| {
        let (found, stated) = (content.len(), descriptor.size());
        ensure!(found == stated, InvalidInput,
            "it is damaged: it has {found} bytes, not {stated}"; "save or fetch the image again");
        Ok(content)
    });
    blob
}

fn names(descriptor: &Descriptor) -> Vec<String> {
    let annotation = |key| descriptor.annotations().as_ref()?.get(key).cloned();
    [CONTAINERD_NAME, ANNOTATION_REF_NAME].into_iter().filter_map(annotation).collect()
}

/// Each image that can run here, once, with its names.
fn for_this_machine(listed: &[Descriptor]) -> Result<Vec<(Vec<String>, &Descriptor)>> {
    ensure!(listed.len() <= limits::INDEX_ENTRIES, InvalidInput,
        "an index passes the limit of 2,000 entries"; "save only the image that is needed");
    let is_native = |it: &Platform| *it.os() == Os::Linux && *it.architecture() == Arch::default();
    let mut usable: Vec<_> =
        listed.iter().filter(|it| it.platform().as_ref().is_none_or(is_native)).collect();
    if usable.is_empty() && !listed.is_empty() {
        let platforms = listed.iter().flat_map(Descriptor::platform).take(20);
        let others: Vec<_> =
            platforms.map(|it| format!("{}/{}", it.os(), it.architecture())).collect();
        bail!(NotFound, "it has no image for linux/{}, only for {}", Arch::default(),
            others.join(", "); "fetch the one for this machine");
    }
    // The oldest variant of an architecture runs on all of its processors.
    let variant = |it: &Descriptor| it.platform().as_ref().map(|it| it.variant().clone());
    usable.sort_by_key(|it| variant(it));
    let mut images: Vec<(Vec<String>, &Descriptor)> = Vec::new();
    for descriptor in usable {
        let own_names = names(descriptor);
        let is_same = |(known_names, known): &&mut (Vec<String>, &Descriptor)| {
            known.digest() == descriptor.digest()
                || known.platform().is_some()
                    && *known_names == own_names
                    && variant(known) != variant(descriptor)
        };
        match images.iter_mut().find(is_same) {
            Some((known_names, known)) if known.digest() == descriptor.digest() => {
                known_names.extend(own_names)
            }
            Some(_) => {}
            None => images.push((own_names, descriptor)),
        }
    }
    images.iter_mut().for_each(|(names, image)| names.push(image.digest().to_string()));
    Ok(images)
}
