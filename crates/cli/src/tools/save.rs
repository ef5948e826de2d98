//! `tricklefs export --tag`: the lower layers and the changes as a whole image.

use std::io::Write;
use std::path::Path;

use host::{Context, Result, bail, ensure};
use image_layers::{Cache, Image, NewImage, is_cached_layer};

use super::target::Target;

/// Layers that have to be packed first wait in `spool`, without a name.
pub fn assemble(target: &Target, spool: &Path, latest_mtime: Option<i64>) -> Result<NewImage> {
    let lowers = target.lowers();
    ensure!(!lowers.iter().any(|lower| lower == Path::new("/")), InvalidInput,
        "the changes lie on this machine's own /, which is no image";
        "start from --image, or leave out --tag for the changes alone");
    let options = target.lower_options()?;
    let pack = |write: &dyn Fn(&mut dyn Write) -> Result<()>| {
        let file = tempfile::tempfile_in(spool);
        let mut file = file.with_context(|| format!("cannot write to {}", spool.display()))?;
        write(&mut file).map(|()| file)
    };
    let mut image = NewImage::new(base_of(target)?);
    if !image.share_layers(&lowers)? {
        image.add_layer(pack(&|out| fuse_overlay::export_lowers(&options, out, latest_mtime))?)?;
    }
    image.add_layer(pack(&|out| target.export(out, latest_mtime))?)?;
    Ok(image)
}

/// A mount knows only its layers, so its image is looked up by those.
fn base_of(target: &Target) -> Result<Option<Image>> {
    if let Some(image) = target.image() {
        return Ok(Some(image.clone()));
    }
    let lowers = target.lowers();
    let Some(bottom) = lowers.last() else { return Ok(None) };
    if !is_cached_layer(bottom) {
        return Ok(image_layers::load_in_place(bottom.as_ref())?.map(|it| it.image));
    }
    match &Cache::of_user()?.images_with(&lowers)?[..] {
        [only] => Ok(Some(only.clone())),
        _ => bail!(InvalidInput, "the cache does not tell which image these layers are from";
            "name it with --image, and the changes with --upper"),
    }
}
