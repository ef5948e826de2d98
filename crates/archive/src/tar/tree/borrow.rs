//! Hard links to the files of earlier layers. No link crosses layers, so each becomes a copy.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use host::fs::{FileType, Handle};
use host::{Context, Error, Result, ensure, failure};
use layer::format::names::CAPABILITY;
use layer::{View, Viewed};

use super::Tree;
use super::nodes::{Content, Id};
use crate::limits;
use crate::tar::index::Extent;

const PIECE: u64 = 256 << 10;

pub(super) fn no_such_file(target: &[u8]) -> Error {
    failure!(InvalidInput, "it has a hard link to {:?}, which is no file of the image",
        String::from_utf8_lossy(target); "build it again, or give all of its layers as one --image")
}

impl Tree {
    pub fn needs_layers_below(&self) -> bool {
        !self.borrowed.is_empty()
    }

    /// Copies what the hard links name to the end of `archive`, which has `length` bytes and grows.
    pub fn borrow(&mut self, below: &View, archive: &Handle, length: &mut u64) -> Result<()> {
        let mut wanted = Vec::from_iter(std::mem::take(&mut self.borrowed));
        wanted.sort_unstable();
        for (target, id) in wanted {
            let path = Path::new(OsStr::from_bytes(&target));
            let original = below.find(path)?.filter(|found| !found.stat.is_dir());
            let original = original.ok_or_else(|| no_such_file(&target))?;
            let copied = self.copy(id, &original, archive, length);
            copied.with_context(|| format!("cannot copy {path:?} from an earlier layer"))?;
        }
        Ok(())
    }

    fn copy(
        &mut self,
        id: Id,
        original: &Viewed,
        archive: &Handle,
        length: &mut u64,
    ) -> Result<()> {
        let (stat, layer) = (original.stat, original.layer);
        let content = match stat.kind {
            FileType::RegularFile => append(original, archive, length)?,
            FileType::Symlink => {
                Content::Symlink(layer.read_link(original.place())?.as_bytes().into())
            }
            kind => Content::Special(kind, stat.rdev),
        };
        self.nodes.set_content(id, content)?;
        let status = self.nodes[id].status;
        for (name, value) in layer.xattrs(original.place())? {
            let is_dropped = name == CAPABILITY && (status.uid, status.gid) != (stat.uid, stat.gid);
            let stored = self.dialect.stored_xattr(name.as_bytes(), stat.kind);
            if let Some(name) =
                stored.filter(|it| !is_dropped && !self.nodes[id].xattrs.contains_key(&**it))
            {
                self.nodes.set_xattr(id, &name, &value)?;
            }
        }
        Ok(())
    }
}

fn append(original: &Viewed, archive: &Handle, end: &mut u64) -> Result<Content> {
    let (data, size, mut extents) = (original.open()?, original.stat.size, Vec::new());
    let mut buffer = vec![0; size.min(PIECE) as usize];
    for range in data.data_ranges(size)? {
        let length = range.end - range.start;
        ensure!(*end + length <= limits::ARCHIVE_BYTES, InvalidInput,
            "with such copies the layer passes the limit of 64 GiB"; "squash the layers");
        extents.push(Extent { offset: range.start, length, position: *end });
        for offset in range.clone().step_by(PIECE as usize) {
            let piece = &mut buffer[..(range.end - offset).min(PIECE) as usize];
            ensure!(data.read_at(piece, offset)? == piece.len(), InvalidInput, "it has shrunk";
                "run `tricklefs cache prune --all`");
            archive.write_all_at(piece, *end)?;
            *end += piece.len() as u64;
        }
    }
    Ok(Content::File { size, extents: extents.into() })
}
