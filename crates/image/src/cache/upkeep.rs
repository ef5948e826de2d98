//! Listing and pruning the cache.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use host::{Context, OrLog, Result};
use serde::Serialize;

use super::entry::{Entry, Owners};
use super::{Cache, Facts, KEEPERS, Memo, SOURCES, read_json};
use crate::digest::{Chain, Digest, name_for};
use crate::image::Image;
use crate::limits;

/// One layer in the cache.
#[derive(Debug, Serialize)]
pub struct CachedLayer {
    /// Of its archive, without compression.
    pub digest: String,
    /// The size of that archive.
    pub bytes: u64,
    /// Its plain tar, or the directory that an earlier release unpacked it into.
    #[serde(skip)]
    pub path: PathBuf,
    /// What stands in the way of pruning it.
    #[serde(rename = "use")]
    pub usage: Use,
    /// The sources of the images that have it.
    pub images: Vec<String>,
}

/// Who needs a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    /// A process that is running.
    Mounted,
    /// A file that was given to [`Cache::keep_for`].
    Kept,
    /// Nobody.
    Unused,
}

/// Which layers to remove. A mounted one always stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prune {
    /// The layers that nobody needs.
    Unused,
    /// Kept ones too.
    Unmounted,
}

impl Cache {
    /// Keeps an image's layers for as long as `file`, which is absolute, holds its [`Image::to_json`].
    ///
    /// On the cache's own filesystem the file may be moved. On another, call this again after a move.
    pub fn keep_for(&self, file: &Path) -> Result<()> {
        let by_path = self.root.join(KEEPERS).join(name_for(file.as_os_str().as_encoded_bytes()));
        let keep = || {
            let by_inode = self.root.join(KEEPERS).join(file.metadata()?.ino().to_string());
            match fs::hard_link(file, by_inode) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    log::debug!("cannot link {} into the cache: {error}", file.display());
                }
                _ => {}
            }
            symlink(file, &by_path)
        };
        match keep() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.with_context(|| format!("cannot write {}", by_path.display())),
        }
    }

    /// The images whose layers are the cached ones among `lowers`. Those with the same settings count once.
    pub fn images_with(&self, lowers: &[PathBuf]) -> Result<Vec<Image>> {
        let layers = digests_of(lowers);
        let mut images: Vec<Image> = Vec::new();
        for Memo { image, .. } in self.paths_in(SOURCES)?.iter().filter_map(|path| read_json(path))
        {
            let is_known = |it: &Image| {
                (&it.process, &it.configuration) == (&image.process, &image.configuration)
            };
            // A mount has a repeated layer only in its topmost place.
            let mut seen = HashSet::new();
            let mounted = image.layers.iter().rev().filter(|&layer| seen.insert(layer));
            if mounted.eq(&layers) && !images.iter().any(is_known) {
                images.push(image);
            }
        }
        Ok(images)
    }

    /// An image of the cached layers among `lowers`. It has settings only if just one known image fits.
    pub fn image_of(&self, lowers: &[PathBuf]) -> Result<Image> {
        let mut known = self.images_with(lowers)?;
        let source = known.first().map(Image::reference).unwrap_or_default();
        let layers = digests_of(lowers).into_iter().rev().collect();
        let bare = || Image::new(source, layers, Default::default(), String::new());
        Ok(known.pop().filter(|_| known.is_empty()).unwrap_or_else(bare))
    }

    /// Every layer, largest first.
    pub fn list(&self) -> Result<Vec<CachedLayer>> {
        let mut sources: HashMap<Entry, Vec<String>> = HashMap::new();
        for memo in self.paths_in(SOURCES)?.iter().filter_map(|path| read_json::<Memo>(path)) {
            for entry in self.entries_of(&memo.image) {
                sources.entry(entry).or_default().push(memo.image.source.clone());
            }
        }
        let keepers = self.paths_in(KEEPERS)?;
        let kept = keepers.iter().filter_map(|link| read_keeper(link));
        let kept: HashSet<_> = kept.flat_map(|it| self.entries_of(&it)).collect();
        let mut layers = Vec::new();
        let dirs = self.shelves().map(|shelf| self.paths_in(shelf)).collect::<Result<Vec<_>>>()?;
        for dir in dirs.concat() {
            let name = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let entry = Entry(dir.clone());
            let usage = match entry.lock_unless_used() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) => {
                    return Err(error).with_context(|| format!("cannot lock {}", dir.display()));
                }
                Ok(None) => Use::Mounted,
                Ok(Some(_)) if kept.contains(&entry) => Use::Kept,
                Ok(Some(_)) => Use::Unused,
            };
            let mut images = sources.remove(&entry).unwrap_or_default();
            images.sort();
            images.dedup();
            let facts = read_json::<Facts>(&entry.facts());
            let (digest, bytes) = facts.map_or((name, 0), |it| (it.digest.to_string(), it.bytes));
            layers.push(CachedLayer { digest, bytes, path: entry.content(), usage, images });
        }
        layers.sort_by(|a, b| (b.bytes, &a.path).cmp(&(a.bytes, &b.path)));
        Ok(layers)
    }

    /// Removes layers, and what loads that were killed have left. Returns the layers removed.
    pub fn prune(&self, which: Prune) -> Result<Vec<CachedLayer>> {
        let staging = self.stage()?;
        let mut removed = Vec::new();
        for layer in self.list()? {
            let Some(dir) = layer.path.parent() else { continue };
            if layer.usage == Use::Kept && which == Prune::Unused {
                continue;
            }
            let withdraw = || match Entry(dir.into()).lock_unless_used()? {
                Some(_lock) => {
                    fs::rename(dir, staging.dir.path().join(removed.len().to_string())).map(Some)
                }
                None => Ok(None),
            };
            match withdraw() {
                Ok(Some(())) => removed.push(layer),
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(error).with_context(|| format!("cannot remove {}", dir.display()));
                }
                _ => {}
            }
        }
        // After a power cut, no layer may be back under its name without all of its files.
        self.shelves().try_for_each(|shelf| File::open(shelf)?.sync_all())?;
        let path = staging.dir.path().to_owned();
        staging.dir.close().with_context(|| format!("cannot remove {}", path.display()))?;
        self.forget_the_gone()?;
        Ok(removed)
    }

    fn forget_the_gone(&self) -> Result<()> {
        let has_layer = |memo: Memo| self.entries_of(&memo.image).iter().any(|it| it.0.exists());
        let is_stale = |path: &PathBuf| !read_json(path).is_some_and(has_layer);
        let memos = self.paths_in(SOURCES)?.into_iter().filter(is_stale);
        let is_dead = |it: &PathBuf| matches!(it.try_exists(), Ok(false)) || is_last_link(it);
        let keepers = self.paths_in(KEEPERS)?.into_iter().filter(is_dead);
        for path in memos.chain(keepers) {
            fs::remove_file(&path).or_debug(format_args!("remove {}", path.display()));
        }
        Ok(())
    }

    fn paths_in(&self, part: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let dir = self.root.join(part);
        let list = || fs::read_dir(&dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>();
        list().with_context(|| format!("cannot list {}", dir.display()))
    }

    /// Every place that one of the image's layers may have.
    fn entries_of(&self, image: &Image) -> Vec<Entry> {
        let (mut entries, mut below) = (Vec::new(), Chain::default());
        for layer in &image.layers {
            for owners in [Owners::Real, Owners::Recorded] {
                entries.extend(Entry::unpacked(&self.root, owners, layer, &below));
            }
            entries.extend(Entry::of_image(&self.root, layer, &below));
            entries.push(Entry::of_lower(&self.root, layer));
            below.add(layer);
        }
        entries
    }
}

fn digests_of(lowers: &[PathBuf]) -> Vec<Digest> {
    lowers.iter().filter_map(|it| Some(super::facts_of(it)?.digest)).collect()
}

/// Whether a keeper is a hard link to a file that its keep directory no longer has.
fn is_last_link(keeper: &Path) -> bool {
    keeper.symlink_metadata().is_ok_and(|found| found.is_file() && found.nlink() == 1)
}

fn read_keeper(link: &Path) -> Option<Image> {
    link.metadata().ok().filter(|found| {
        found.is_file() && !is_last_link(link) && found.len() <= 4 * limits::DOCUMENT_BYTES
    })?;
    Image::from_json(&fs::read(link).ok()?).ok()
}
