//! `tricklefs export --tag`: the lower layers and the changes as a whole image.

use std::io::Write;
use std::path::Path;

use host::{Context, Result, ensure};
use image_layers::{Image, NewImage};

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

fn base_of(target: &Target) -> Result<Option<Image>> {
    if let Some(image) = target.image() {
        return Ok(Some(image.clone()));
    }
    match (target.image_in_cache()?, target.lowers().last()) {
        (None, Some(bottom)) => {
            Ok(image_layers::load_in_place(bottom.as_ref())?.map(|it| it.image))
        }
        (image, _) => Ok(image),
    }
}
