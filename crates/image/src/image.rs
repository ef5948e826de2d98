//! What is remembered of an image once its layers are ready to be served.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use host::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::json::Object;

const VERSION: u32 = 2;

/// An image whose layers are ready to be served.
pub struct Unpacked {
    /// What there is to remember of it.
    pub image: Image,
    /// The image's layers, topmost first. Each is an archive, or a directory that an earlier release unpacked.
    pub lowers: Vec<PathBuf>,
    /// No layer is pruned while these are open, in this process or in one that inherits them.
    pub locks: Vec<File>,
}

/// Enough to find an image's layers in the cache, or to read them again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    version: u32,
    /// Where it came from: `docker://NAME`, or an absolute path and perhaps `:NAME`.
    pub source: String,
    /// The same, where that is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source_bytes: Option<Vec<u8>>,
    /// The digests of the layers without their compression, bottom first.
    pub(crate) layers: Vec<Digest>,
    /// How to run it.
    pub process: Process,
    /// The text of its whole configuration, for an image that is made from it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) configuration: String,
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
    /// A directory of the image, whose `*.sh` files add to the environment when a shell reads them.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub environment_scripts: String,
    /// The working directory.
    pub directory: String,
    /// `USER` or `USER:GROUP`, by name or number.
    pub user: String,
}

impl Image {
    pub(crate) fn new(
        reference: OsString,
        layers: Vec<Digest>,
        process: Process,
        configuration: String,
    ) -> Self {
        let source = reference.display().to_string();
        let source_bytes = reference.into_string().err().map(OsString::into_vec);
        Self { version: VERSION, source, source_bytes, layers, process, configuration }
    }

    /// What loads it again.
    pub fn reference(&self) -> OsString {
        self.source_bytes.clone().map_or_else(|| self.source.clone().into(), OsString::from_vec)
    }

    /// Reads what [`Self::to_json`] wrote.
    pub fn from_json(text: &[u8]) -> Result<Self> {
        let image: Self = serde_json::from_slice(text)?;
        ensure!(image.version <= VERSION, Unsupported, "a newer version of this program wrote it");
        ensure!(!image.layers.is_empty(), InvalidInput, "it names no layer");
        Ok(image)
    }

    /// The form in which it is stored.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        Ok((serde_json::to_string_pretty(self)? + "\n").into_bytes())
    }

    /// Whether it is served from its source, and has nothing in a cache.
    pub fn is_in_place(&self) -> bool {
        self.layers.iter().any(Digest::is_of_squashfs)
    }

    /// Version 1 may have another platform's layers, or lack settings whose keys were in another case.
    pub(crate) fn is_current(&self) -> bool {
        self.version == VERSION
    }

    /// Fails unless `found`, which is what its source holds now, has the same files.
    pub fn confirm(&self, found: Unpacked) -> Result<Unpacked> {
        ensure!(found.image.has_layers_of(self), InvalidInput,
            "{} is another image by now", self.source; "name the image with --image");
        Ok(Unpacked { image: self.clone(), ..found })
    }

    /// Whether the two hold the same files.
    pub fn has_layers_of(&self, other: &Self) -> bool {
        self.layers == other.layers
    }
}

impl Process {
    /// What engines set for an image that has no `PATH`.
    pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

    /// Whether a shell can name this variable.
    pub fn is_shell_variable(name: &str) -> bool {
        name.starts_with(|it: char| !it.is_ascii_digit())
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
    }

    /// What goes before a command, so that `shell` runs the lines `first`, reads the
    /// `environment_scripts`, and runs the lines `then`. Empty if there are no scripts.
    pub fn launcher(&self, shell: &[&str], first: &str, then: &str) -> Vec<String> {
        // Apptainer reads them with a shell of its own that has much of bash, and goes on after an error.
        const READ: &str = r#"alias source='command .'
read_all() { for script in "$1"/*.sh; do [ ! -f "$script" ] || command . "$script"; done; }
read_all "$1"; shift"#;
        let script = format!("{first}{READ}\n{then}exec \"$@\"");
        let words =
            shell.iter().copied().chain(["-c", &script, "tricklefs", &self.environment_scripts]);
        words.filter(|_| !self.environment_scripts.is_empty()).map(Into::into).collect()
    }

    pub(crate) fn of(config: &Object) -> Result<Self> {
        Ok(Self {
            entrypoint: config.words("Entrypoint")?,
            command: config.words("Cmd")?,
            environment: config.words("Env")?,
            environment_scripts: String::new(),
            directory: config.text("WorkingDir")?,
            user: config.text("User")?,
        })
    }
}
