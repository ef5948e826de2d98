//! What a layer's archive leaves to the layers below it.
//!
//! Unpacked over them, a directory without an entry would keep its owner and mode, and a hard link
//! would find its target. In an overlay the topmost directory decides, and no link crosses layers.

use std::collections::HashMap;
use std::ffi::OsStr;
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

/// The directories of one path in the layers below, topmost first. No path has a symlink in it.
struct Merged(Vec<PathBuf>);

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn is_opaque(dir: &Path) -> bool {
    exists(&dir.join(names::OPAQUE_FILE))
}

fn has_whiteout(dir: &Path, name: &OsStr) -> bool {
    names::whiteout_file(name).is_some_and(|whiteout| exists(&dir.join(whiteout)))
}

impl Merged {
    /// Each layer's `name`, down to the layer that hides the rest.
    fn entries(&self, name: &OsStr) -> Vec<(PathBuf, fs::FileType)> {
        let mut entries = Vec::new();
        for dir in &self.0 {
            let path = dir.join(name);
            entries.extend(path.symlink_metadata().ok().map(|found| (path, found.file_type())));
            if is_opaque(dir) || has_whiteout(dir, name) {
                break;
            }
        }
        entries
    }

    fn directory(&self, name: &OsStr) -> Self {
        let entries = self.entries(name).into_iter();
        Self(entries.take_while(|(_, kind)| kind.is_dir()).map(|(path, _)| path).collect())
    }

    fn file(&self, path: &[&[u8]]) -> Option<PathBuf> {
        let (name, parent) = path.split_last()?;
        let descend = |dir: Self, name: &&[u8]| dir.directory(OsStr::from_bytes(name));
        let dir = parent.iter().fold(Self(self.0.clone()), descend);
        let (path, kind) = dir.entries(OsStr::from_bytes(name)).into_iter().next()?;
        (!kind.is_dir()).then_some(path)
    }
}

/// Gives each directory in `dir` that had no entry the attributes that it has `below`.
pub fn directories(dir: &Path, below: &[PathBuf], owners: Owners) -> Result<()> {
    let below = Merged(if is_opaque(dir) { Vec::new() } else { below.to_vec() });
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            continue;
        }
        let (name, own) = (entry.file_name(), File::open(entry.path())?);
        let models = if has_whiteout(dir, &name) { Vec::new() } else { below.directory(&name).0 };
        if mtime_of(&fstat(&own)?) == IMPLIED {
            match models.first() {
                Some(model) => attributes::copy(&File::open(model)?, &own, owners)?,
                None => set_mtime(&own, Timespec::default())?,
            }
        }
        drop(own);
        directories(&entry.path(), &models, owners)?;
    }
    Ok(())
}

/// Makes each pair's first path a copy of the file that the second names `below`.
pub fn links(tree: &mut Tree, links: &[(Vec<u8>, Vec<u8>)], below: &[PathBuf]) -> Result<()> {
    let below = Merged(below.to_vec());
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
            let original = below.file(&target_path).with_context(|| {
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
