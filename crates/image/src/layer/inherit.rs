//! What a layer's archive leaves to the layers below it.
//!
//! Unpacked over them, a directory without an entry would keep its owner and mode, and a hard link
//! would find its target. In an overlay the topmost directory decides, and no link crosses layers.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use host::{Context, Error, Result};
use layer::format::names;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, fstat, linkat, lstat, mknodat, openat, symlinkat,
};

use super::attributes::{self, Owners, mtime_of, set_mtime};
use super::tree::{IMPLIED, Tree, split};

/// One directory, merged across the layers below. Each of theirs is listed once, when that is first
/// needed, so the work does not grow with the number of layers above it. No path has a symlink in it.
#[derive(Default)]
pub struct Merged {
    /// In the topmost layer that has the directory.
    top: Option<PathBuf>,
    /// The directories that `entries` lacks, bottom first.
    unlisted: Vec<PathBuf>,
    entries: HashMap<OsString, Below>,
}

enum Below {
    Directory(Merged),
    File(PathBuf),
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

impl Merged {
    /// Puts the same directory of one more layer on top.
    pub fn add(&mut self, dir: PathBuf) {
        self.unlisted.push(dir.clone());
        self.top = Some(dir);
    }

    fn entry(&mut self, name: &OsStr) -> io::Result<Option<&mut Below>> {
        for dir in std::mem::take(&mut self.unlisted) {
            let mut found = Vec::new();
            for entry in fs::read_dir(dir)? {
                let entry = entry?;
                let name = entry.file_name();
                match names::hidden_by(&name) {
                    _ if name == names::OPAQUE_FILE => self.entries.clear(),
                    Some(hidden) => drop(self.entries.remove(hidden)),
                    None => found.push((name, entry.path(), entry.file_type()?.is_dir())),
                }
            }
            for (name, path, is_dir) in found {
                let entry = match (self.entries.remove(&name), is_dir) {
                    (_, false) => Below::File(path),
                    (Some(Below::Directory(merged)), true) => merged.under(path),
                    (_, true) => Self::default().under(path),
                };
                self.entries.insert(name, entry);
            }
        }
        Ok(self.entries.get_mut(name))
    }

    fn under(mut self, dir: PathBuf) -> Below {
        self.add(dir);
        Below::Directory(self)
    }

    fn directory(&mut self, name: &OsStr) -> io::Result<Option<&mut Self>> {
        Ok(if let Some(Below::Directory(dir)) = self.entry(name)? { Some(dir) } else { None })
    }

    fn file(&mut self, path: &[&[u8]]) -> io::Result<Option<PathBuf>> {
        let Some((name, rest)) = path.split_first() else { return Ok(None) };
        Ok(match self.entry(OsStr::from_bytes(name))? {
            Some(Below::Directory(dir)) => dir.file(rest)?,
            Some(Below::File(file)) if rest.is_empty() => Some(file.clone()),
            _ => None,
        })
    }
}

/// Gives each directory in `dir` that had no entry the attributes that it has `below`.
pub fn directories(dir: &Path, below: Option<&mut Merged>, owners: Owners) -> Result<()> {
    let mut below = below.filter(|_| !exists(&dir.join(names::OPAQUE_FILE)));
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            continue;
        }
        let (name, own) = (entry.file_name(), File::open(entry.path())?);
        let is_hidden = names::whiteout_file(&name).is_some_and(|it| exists(&dir.join(it)));
        let model = below.as_mut().filter(|_| !is_hidden).map(|below| below.directory(&name));
        let model = model.transpose()?.flatten();
        if mtime_of(&fstat(&own)?) == IMPLIED {
            match model.as_ref().and_then(|model| model.top.as_ref()) {
                Some(model) => attributes::copy(&File::open(model)?, &own, owners)?,
                None => set_mtime(&own, Timespec::default())?,
            }
        }
        drop(own);
        directories(&entry.path(), model, owners)?;
    }
    Ok(())
}

/// Makes each pair's first path a copy of the file that the second names `below`.
pub fn links(tree: &mut Tree, links: &[(Vec<u8>, Vec<u8>)], below: &mut Merged) -> Result<()> {
    // For each target, and each link that may be another's target: where this layer has the copy.
    let mut copies: HashMap<Vec<&[u8]>, Vec<&[u8]>> = HashMap::new();
    for (link, target) in links {
        let (path, target_path) = (split(link)?, split(target)?);
        let Some((&name, parent)) = path.split_last() else { continue };
        if tree.find(parent, name)?.is_some() {
            continue;
        }
        let earlier = copies.get(&target_path).and_then(|copy| copy.split_last());
        let earlier = earlier.map(|(&name, parent)| {
            Ok::<_, Error>(tree.find(parent, name)?.map(|(dir, _)| (dir, name)))
        });
        if let Some((old_dir, old_name)) = earlier.transpose()?.flatten() {
            linkat(&old_dir, old_name, tree.enter(parent)?, name, AtFlags::empty())?;
        } else {
            let original = below.file(&target_path)?.with_context(|| {
                let [link, target] = [link, target].map(|it| String::from_utf8_lossy(it));
                format!(
                    "the entry {link:?} is a hard link to {target:?}, which is no file of the image"
                )
            })?;
            let owners = tree.owners;
            copy_file(&original, tree.enter(parent)?, name, owners)?;
            copies.insert(target_path, path.clone());
        }
        copies.insert(path.clone(), path.clone());
    }
    Ok(())
}

fn copy_file(original: &Path, dir: &File, name: &[u8], owners: Owners) -> Result<()> {
    let stat = lstat(original)?;
    let (kind, mode) = (FileType::from_raw_mode(stat.st_mode), Mode::from_raw_mode(stat.st_mode));
    match kind {
        FileType::RegularFile => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut copy = File::from(openat(dir, name, flags, Mode::RUSR | Mode::WUSR)?);
            let mut original = File::open(original)?;
            io::copy(&mut original, &mut copy)?;
            return attributes::copy(&original, &copy, owners);
        }
        FileType::Symlink => symlinkat(fs::read_link(original)?, dir, name)?,
        _ => mknodat(dir, name, kind, mode, stat.st_rdev)?,
    }
    attributes::copy_special(&stat, dir, name)
}
