//! Where an image comes from, and which blobs it is made of.

mod docker;
mod oci;
mod platform;
mod registry;
mod store;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use archive::Slice;
use host::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

pub use self::platform::Platform;
use self::store::{Opened, Store, slice_of};
use crate::digest::{Digest, Digesting};
use crate::image::Process;
use crate::json::{self, Object};
use crate::limits;

const REGISTRY: &str = "docker://";
/// skopeo and podman need these before a path, so people type them.
const TRANSPORTS: [&str; 5] = ["oci:", "oci-archive:", "docker-archive:", "dir:", "sif:"];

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
    pub configuration: String,
    platform: Platform,
}

pub fn cannot_use(reference: &OsStr) -> String {
    format!("cannot use the image {}", reference.display())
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
    pub fn reference(&self) -> OsString {
        match self {
            Self::Registry(name) => name.into(),
            Self::Path { path, name: None } => path.into(),
            Self::Path { path, name: Some(name) } => {
                [path.as_os_str(), name.as_ref()].join(":".as_ref())
            }
        }
    }

    /// While this stays the same, the source need not be read again.
    pub fn stamp(&self) -> Option<String> {
        let Self::Path { path, .. } = self else { return self.reference().into_string().ok() };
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
        let mut contents = self.find_image(scratch)?;
        let platform = &contents.platform;
        ensure!(platform.is_linux(), Unsupported, "it is for {platform}, not for Linux");
        if !platform.may_run_here() {
            log::warn!("the image is for {platform}, and this machine is {}", Platform::native());
        }
        // An overlay needs a layer, and `FROM scratch` alone makes none.
        if contents.layers.is_empty() {
            let mut end_marker = tempfile::tempfile_in(scratch)?;
            end_marker.write_all(&[0; 1024])?;
            contents.layers = Contents::of_one_tar(slice_of(end_marker)?).layers;
        }
        Ok(contents)
    }

    fn find_image(&self, scratch: &Path) -> Result<Contents> {
        let (path, name) = match self {
            Self::Registry(name) => (&registry::pull(name, scratch)?, None),
            Self::Path { path, name } => (path, name.as_deref()),
        };
        match Store::open(File::open(path)?, path, scratch, docker::has_list)? {
            Opened::RootFilesystem(_) if name.is_some() => {
                bail!(InvalidInput, "it is a tar of a root filesystem, which has no name";
                    "give the path alone")
            }
            Opened::RootFilesystem(content) => Ok(Contents::of_one_tar(content)),
            Opened::Image(store) if store.has(docker::MANIFEST) => read_saved(&store, name),
            Opened::Image(store) if store.has(oci::INDEX) => oci::read_layout(&store, name),
            Opened::Image(_) => bail!(InvalidInput,
                "it has neither {} nor {}, so it is no image, or one that is cut short",
                oci::INDEX, docker::MANIFEST;
                "a root filesystem in a directory is a layer as it is, for --lower"),
        }
    }
}

/// Docker writes both kinds of list. Only its own has the full names, and only the other has every platform.
fn read_saved(store: &Store, name: Option<&str>) -> Result<Contents> {
    let listed = docker::read(store, name);
    if listed.as_ref().is_ok_and(|it| it.platform.may_run_here()) || !store.has(oci::INDEX) {
        return listed;
    }
    let is_whole = |it: &Contents| it.layers.iter().all(|(blob, _)| blob.content.is_ok());
    match oci::read_layout(store, name) {
        Ok(other) if listed.is_err() || other.platform.may_run_here() && is_whole(&other) => {
            Ok(other)
        }
        _ => listed,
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

    /// What `take` makes of the JSON in it.
    pub fn read<T: DeserializeOwned, U>(self, take: impl FnOnce(T) -> Result<U>) -> Result<U> {
        let parse = || {
            let content = self.content?;
            ensure!(content.size() <= limits::DOCUMENT_BYTES, InvalidInput,
                "it passes the limit of 8 MiB"; "save the image again");
            let (mut input, mut text) =
                (Digesting::like(self.digest.as_ref(), content)?, Vec::new());
            input.read_to_end(&mut text)?;
            input.finish(self.digest.as_ref())?;
            take(json::parse(&text)?)
        };
        parse().with_context(|| format!("cannot use {}", self.label))
    }
}

impl Contents {
    pub fn of_one_tar(content: Slice) -> Self {
        let layer = Blob { label: "it as a tar".into(), content: Ok(content), digest: None };
        Self {
            layers: vec![(layer, None)],
            process: Process::default(),
            configuration: String::new(),
            platform: Platform::default(),
        }
    }

    /// Comes before the layers are opened.
    fn check_count(count: usize) -> Result<()> {
        ensure!(count <= limits::LAYERS, InvalidInput, "its {count} layers pass the limit of {}",
            limits::LAYERS; "squash some of them");
        Ok(())
    }

    fn new(config: Blob, layers: Vec<Blob>) -> Result<Self> {
        config.read(|text: Box<RawValue>| {
            let config: Object = json::parse(text.get().as_bytes())?;
            let rootfs: Object = config.get("rootfs")?;
            let (kind, listed) = (rootfs.text("type")?, rootfs.words("diff_ids")?);
            ensure!(matches!(&*kind, "" | "layers"), Unsupported,
                "its root filesystem is of the type {kind:?}, not \"layers\"";
                "build the image with another builder");
            // Without the list, only the manifest's digests can vouch for the layers.
            let is_vouched_for = listed.is_empty() && layers.iter().all(|it| it.digest.is_some());
            ensure!(listed.len() == layers.len() || is_vouched_for, InvalidInput,
                "it lists {} layers, and its manifest {}", listed.len(), layers.len();
                "save or fetch the image again");
            let digests =
                listed.iter().map(|it| it.parse().map(Some)).collect::<Result<Vec<_>>>()?;
            Ok(Self {
                layers: layers
                    .into_iter()
                    .zip(digests.into_iter().chain(std::iter::repeat(None)))
                    .collect(),
                process: Process::of(&config.get("config")?)?,
                configuration: text.get().into(),
                platform: Platform::of(&config)?,
            })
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
