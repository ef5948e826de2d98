//! `--image` and `--pull`, to be flattened into a command's arguments.

use std::ffi::OsStr;
use std::path::PathBuf;

use image_layers::Pull;

#[derive(clap::Args)]
pub struct ImageArgs {
    /// An OCI layout or archive, the output of `docker save` or `podman save`, a SIF, a squashfs or a
    /// tar of a root filesystem, or docker://NAME; PATH:NAME picks one of several images
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<PathBuf>,
    /// Read or fetch IMAGE again, even if the cache knows its name
    #[arg(long, requires = "image")]
    pull: bool,
}

impl ImageArgs {
    pub fn reference(&self) -> Option<(&OsStr, Pull)> {
        let pull = if self.pull { Pull::Always } else { Pull::IfMissing };
        Some((self.image.as_ref()?.as_os_str(), pull))
    }
}
