//! Which container a mount belongs to, as far as its engine's paths tell.

use std::fs;
use std::io::{BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// An engine's list of ten thousand containers is well within this.
const LARGEST_FILE: u64 = 32 << 20;
const LONGEST_BRIEF: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: Option<String>,
}

impl Container {
    /// The engine's files are read, so the path must be one of this user's own mounts.
    pub fn of(mountpoint: &Path) -> Option<Self> {
        let names = mountpoint.iter().rev().take(4).map(|name| name.to_str().unwrap_or_default());
        let store = mountpoint.ancestors().nth(3)?;
        match names.collect::<Vec<_>>()[..] {
            ["merged", layer, "overlay", _] => of_podman(store, layer),
            ["merged", layer, "fuse-overlayfs", _] => of_docker(store, layer),
            ["rootfs", id, _, runtime] if runtime.starts_with("io.containerd.runtime.") => {
                Some(Self { id: id.into(), name: None })
            }
            _ => None,
        }
    }

    /// The name, or else the id as engines shorten it. One long name must not widen a whole table.
    pub fn brief(&self) -> &str {
        let brief = self.name.as_deref().unwrap_or(self.short_id());
        &brief[..brief.floor_char_boundary(LONGEST_BRIEF)]
    }

    fn short_id(&self) -> &str {
        let is_digest = self.id.len() == 64 && self.id.bytes().all(|it| it.is_ascii_hexdigit());
        if is_digest { &self.id[..12] } else { &self.id }
    }

    /// Whether `word` is its name or its id, whole or as `status` shortens it.
    pub fn is_called(&self, word: &str) -> bool {
        self.name.as_deref() == Some(word)
            || self.brief() == word
            || word.starts_with(self.short_id()) && self.id.starts_with(word)
    }
}

/// buildah and CRI-O use the same store.
fn of_podman(store: &Path, layer: &str) -> Option<Container> {
    #[derive(Deserialize)]
    struct Listed {
        id: String,
        layer: String,
        names: Option<Vec<String>>,
    }
    let lists = ["containers.json", "volatile-containers.json"].into_iter();
    let lists =
        lists.filter_map(|name| json::<Vec<Listed>>(&store.join("overlay-containers").join(name)));
    let Listed { id, names, .. } = lists.flatten().find(|listed| listed.layer == layer)?;
    Some(Container { id, name: names.into_iter().flatten().next() })
}

fn of_docker(store: &Path, layer: &str) -> Option<Container> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Settings {
        name: String,
    }
    let has_layer = |entry: &fs::DirEntry| {
        let content = open(&entry.path().join("mount-id")).map(std::io::read_to_string);
        content.is_some_and(|content| content.is_ok_and(|it| it == layer))
    };
    let mounts = fs::read_dir(store.join("image/fuse-overlayfs/layerdb/mounts")).ok()?;
    let id = mounts.flatten().find(has_layer)?.file_name().into_string().ok()?;
    let settings = json::<Settings>(&store.join("containers").join(&id).join("config.v2.json"));
    Some(Container { id, name: settings.map(|it| it.name.trim_start_matches('/').into()) })
}

fn json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_reader(BufReader::new(open(path)?)).ok()
}

fn open(path: &Path) -> Option<impl Read + use<>> {
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    Some(file.take(LARGEST_FILE))
}
