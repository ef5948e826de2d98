//! Where an image comes from, and which blobs it is made of.

mod docker;
mod oci;
mod registry;
mod store;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use host::{Context, Result, bail, ensure};
use oci_spec::image::{Arch, Digest, ImageConfiguration, Os};
use serde::de::DeserializeOwned;

pub use self::store::Slice;
use self::store::{Opened, Store};
use crate::digest::Digesting;
use crate::image::Process;
use crate::limits;

const REGISTRY: &str = "docker://";
/// skopeo and podman need these before a path, so people type them.
const TRANSPORTS: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

pub enum Source {
    Registry(String),
    /// `name` picks one of several images.
    Path {
        path: PathBuf,
        name: Option<String>,
    },
}

/// One file of an image.
pub struct Blob {
    /// What an error calls it.
    pub label: String,
    /// `Err` says why it is not there, which matters only if the cache lacks it too.
    pub content: Result<Slice>,
    pub digest: Option<Digest>,
}

pub struct Contents {
    /// Bottom first, each with the digest that it has without its compression, if that is known.
    pub layers: Vec<(Blob, Option<Digest>)>,
    pub process: Process,
}

impl Source {
    pub fn parse(reference: &OsStr) -> Result<Self> {
        if let Some(name) = reference.to_str().filter(|it| it.starts_with(REGISTRY)) {
            ensure!(name != REGISTRY, InvalidInput, "a name must follow {REGISTRY}");
            return Ok(Self::Registry(name.into()));
        }
        let whole = reference.as_bytes();
        let bare = TRANSPORTS.iter().find_map(|prefix| whole.strip_prefix(prefix.as_bytes()));
        let bare = bare.filter(|_| !Path::new(reference).exists());
        for text in bare.into_iter().chain([whole]) {
            let colons = (0..text.len()).rev().filter(|&at| text[at] == b':');
            for end in [text.len()].into_iter().chain(colons) {
                let path = Path::new(OsStr::from_bytes(&text[..end]));
                if path.exists() {
                    let name = text.get(end + 1..).filter(|name| !name.is_empty());
                    let name = name.map(|name| String::from_utf8_lossy(name).into_owned());
                    // A pipe has no other name.
                    let path = path.canonicalize().unwrap_or_else(|_| path.into());
                    return Ok(Self::Path { path, name });
                }
            }
        }
        match fs::metadata(reference) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => bail!(InvalidInput, "there is no such file or directory";
                "for an image in a registry, put {REGISTRY} first"),
        }
    }

    /// A reference that means the same in any working directory.
    pub fn reference(&self) -> String {
        match self {
            Self::Registry(name) => name.clone(),
            Self::Path { path, name: None } => path.display().to_string(),
            Self::Path { path, name: Some(name) } => format!("{}:{name}", path.display()),
        }
    }

    /// While this stays the same, the source need not be read again.
    pub fn stamp(&self) -> Option<String> {
        let Self::Path { path, .. } = self else { return Some(self.reference()) };
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        let (seconds, nanoseconds) = (file.ctime(), file.ctime_nsec());
        // A write within one tick of the filesystem's clock would leave the ctime as it is.
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let changed = Duration::new(seconds.try_into().ok()?, nanoseconds.try_into().ok()?);
        (SystemTime::UNIX_EPOCH.elapsed().ok()? > changed + tick).then(|| {
            format!("{}:{}:{}:{seconds}.{nanoseconds}", file.dev(), file.ino(), file.len())
        })
    }

    /// `scratch` is an empty directory that outlives the blobs.
    pub fn read(&self, scratch: &Path) -> Result<Contents> {
        let (path, name) = match self {
            Self::Registry(name) => (&registry::pull(name, scratch)?, None),
            Self::Path { path, name } => (path, name.as_deref()),
        };
        match Store::open(File::open(path)?, path, scratch)? {
            Opened::RootFilesystem(_) if name.is_some() => {
                bail!(InvalidInput, "it is a tar of a root filesystem, which has no name";
                    "give the path alone")
            }
            Opened::RootFilesystem(content) => {
                let label = "it as a root filesystem".into();
                let layer = Blob { label, content: Ok(content), digest: None };
                Ok(Contents { layers: vec![(layer, None)], process: Process::default() })
            }
            // Docker writes both kinds of list, and only its own has the full names.
            Opened::Image(store) if store.has(docker::MANIFEST) => docker::read(&store, name),
            Opened::Image(store) if store.has(oci::INDEX) => oci::read(&store, name),
            Opened::Image(_) => bail!(InvalidInput,
                "it has neither {} nor {}, so it is no image, or one that is cut short",
                oci::INDEX, docker::MANIFEST;
                "a root filesystem in a directory is a layer as it is, for --lower"),
        }
    }
}

impl Blob {
    fn named(store: &Store, name: &str, digest: Option<Digest>) -> Self {
        let label = match &digest {
            Some(digest) => format!("the blob {digest}"),
            None => format!("its file {name}"),
        };
        Self { label, content: store.file(name), digest }
    }

    fn parse<T: DeserializeOwned>(self) -> Result<T> {
        let parse = || {
            let content = self.content?;
            ensure!(content.len() <= limits::DOCUMENT_BYTES, InvalidInput,
                "it passes the limit of 8 MiB"; "save the image again");
            let (mut input, mut text) =
                (Digesting::like(self.digest.as_ref(), content)?, Vec::new());
            input.read_to_end(&mut text)?;
            input.finish(self.digest.as_ref())?;
            serde_json::from_slice(&text).context("it is not the JSON that an image has there")
        };
        parse().with_context(|| format!("cannot use {}", self.label))
    }
}

impl Contents {
    fn new(config: Blob, layers: impl ExactSizeIterator<Item = Blob>) -> Result<Self> {
        let count = layers.len();
        ensure!(count > 0, InvalidInput, "it has no layer");
        ensure!(count <= limits::LAYERS, InvalidInput, "its {count} layers pass the limit of {}",
            limits::LAYERS; "squash some of them");
        let label = config.label.clone();
        let config: ImageConfiguration = config.parse()?;
        ensure!(*config.os() == Os::Linux, Unsupported, "it is for {}, not for Linux", config.os());
        if *config.architecture() != Arch::default() {
            let (theirs, ours) = (config.architecture().to_string(), Arch::default());
            log::warn!("the image is for {theirs:?}, and this machine is {ours}");
        }
        let digests = config.rootfs().diff_ids();
        ensure!(digests.len() == count, InvalidInput,
            "{label} lists {} layers, and its manifest {count}", digests.len();
            "save or fetch the image again");
        let pair = |(blob, digest): (Blob, &String)| {
            let digest =
                digest.parse().with_context(|| format!("{label} has a malformed digest"))?;
            Ok((blob, Some(digest)))
        };
        Ok(Self {
            layers: layers.zip(digests).map(pair).collect::<Result<_>>()?,
            process: config.config().as_ref().map(Process::of).unwrap_or_default(),
        })
    }
}

/// The one image that `wanted` names, or the only one. Each comes with its names, best first.
fn choose<T>(mut images: Vec<(Vec<String>, T)>, wanted: Option<&str>) -> Result<T> {
    let names: Vec<_> =
        images.iter().filter_map(|(names, _)| names.first()).take(20).cloned().collect();
    let names = names.join(", ");
    if let Some(wanted) = wanted {
        let is_exact = |name: &String| name == wanted;
        let is_short_for = |name: &String| {
            let forms = [Some(&**name), name.strip_suffix(":latest")].into_iter().flatten();
            let mut starts = forms.filter_map(|form| form.strip_suffix(wanted));
            starts.any(|start| start.is_empty() || start.ends_with(['/', ':']))
        };
        let has_exact = images.iter().any(|(names, _)| names.iter().any(is_exact));
        images.retain(|(names, _)| {
            names.iter().any(|it| if has_exact { is_exact(it) } else { is_short_for(it) })
        });
        ensure!(!images.is_empty(), NotFound, "it has no image named {wanted}, only: {names}");
    }
    ensure!(images.len() <= 1, InvalidInput, "it holds several images";
        "put a colon and one of these names after the path: {names}");
    images.pop().map(|(_, image)| image).context("it holds no image")
}
