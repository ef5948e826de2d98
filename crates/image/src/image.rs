//! What is remembered of an image once its layers are unpacked.

use host::{Result, ensure};
use oci_spec::image::{Config, Digest};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// Enough to find an image's layers in the cache, or to unpack them again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    version: u32,
    /// Where it came from: `docker://NAME`, or an absolute path and perhaps `:NAME`.
    pub source: String,
    /// The digests of the layers without their compression, bottom first.
    pub(crate) layers: Vec<Digest>,
    /// How to run it.
    pub process: Process,
}

/// An image's defaults for the program that runs in it. Each is empty where the image has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The start of every command line.
    pub entrypoint: Vec<String>,
    /// The rest of it, unless the user gives another.
    pub command: Vec<String>,
    /// Each as `NAME=VALUE`.
    pub environment: Vec<String>,
    /// The working directory.
    pub directory: String,
    /// `USER` or `USER:GROUP`, by name or number.
    pub user: String,
}

impl Image {
    pub(crate) fn new(source: String, layers: Vec<Digest>, process: Process) -> Self {
        Self { version: VERSION, source, layers, process }
    }

    /// Reads what [`Self::to_json`] wrote.
    pub fn from_json(text: &[u8]) -> Result<Self> {
        let image: Self = serde_json::from_slice(text)?;
        ensure!(image.version == VERSION, Unsupported, "a newer version of this program wrote it");
        ensure!(!image.layers.is_empty(), InvalidInput, "it names no layer");
        Ok(image)
    }

    /// The form in which it is stored.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        Ok((serde_json::to_string_pretty(self)? + "\n").into_bytes())
    }

    /// Whether the two hold the same files.
    pub fn has_layers_of(&self, other: &Self) -> bool {
        self.layers == other.layers
    }
}

impl Process {
    pub(crate) fn of(config: &Config) -> Self {
        Self {
            entrypoint: config.entrypoint().clone().unwrap_or_default(),
            command: config.cmd().clone().unwrap_or_default(),
            environment: config.env().clone().unwrap_or_default(),
            directory: config.working_dir().clone().unwrap_or_default(),
            user: config.user().clone().unwrap_or_default(),
        }
    }
}
