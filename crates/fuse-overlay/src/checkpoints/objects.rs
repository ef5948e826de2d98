//! The data that checkpoints have and the upper no longer does: one file for each content.
//!
//! Once a content has an object, the upper's file no longer counts as having it, unless they are one
//! inode. A symlink in place of an object says that the content is gone: another program has destroyed
//! it, or no checkpoint needed it.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use foldhash::HashMap;
use writeback::FileId;

use super::entry::{Content, Entry};
use crate::sys::{Errno, FileType, Handle, NO_ROOM, Place, Result, ResultExt, Stat};
use crate::tree::Tree;
use crate::upper::OBJECTS_DIR;

#[derive(Default)]
pub struct Objects {
    /// `None` until the store is on the disk.
    dir: Option<Arc<Handle>>,
    /// 0 for a content that is lost.
    ids: HashMap<Content, FileId>,
    contents: HashMap<FileId, Content>,
    /// Counts the changes to the directory.
    pub changes: u64,
}

pub fn name_of(content: Content) -> OsString {
    content.to_string().into()
}

impl Objects {
    pub fn open(tree: &Tree, store: &Handle) -> Result<Self> {
        let (upper, dir) =
            (tree.upper_layer()?, Arc::new(store.open_dir(OsStr::new(OBJECTS_DIR))?));
        let mut objects = Self { dir: Some(dir.clone()), ..Self::default() };
        for entry in dir.entries()? {
            let Some(content) = entry.name.to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let stat = match upper.filesystem.is_local() && entry.kind != FileType::Unknown {
                true => Stat { ino: entry.ino, kind: entry.kind, ..upper.root_stat },
                false => dir.entry(&entry.name).stat()?,
            };
            objects.note(content, if stat.is_file() { tree.numbering.number(&stat) } else { 0 });
        }
        Ok(objects)
    }

    pub fn dir(&self) -> Result<&Arc<Handle>> {
        self.dir.as_ref().ok_or(Errno::NOENT)
    }

    pub fn has(&self, content: Content) -> bool {
        self.ids.contains_key(&content)
    }

    /// The content whose object is this inode.
    pub fn content_in(&self, id: FileId) -> Option<Content> {
        self.contents.get(&id).copied()
    }

    pub fn all(&self) -> Vec<(Content, FileId)> {
        self.ids.iter().map(|(&content, &id)| (content, id)).collect()
    }

    pub fn stat(&self, content: Content) -> Result<Option<Stat>> {
        let stat = self.has(content).then(|| self.dir()?.entry(&name_of(content)).stat());
        Ok(stat.transpose().found()?.flatten().filter(Stat::is_file))
    }

    pub fn has_data_of(&self, entry: &Entry) -> Result<bool> {
        Ok(self.stat(entry.content)?.is_some_and(|stat| entry.fits(&stat)))
    }

    /// The content's object has just become the inode `id`.
    pub fn note(&mut self, content: Content, id: FileId) {
        self.ids.insert(content, id).inspect(|old| _ = self.contents.remove(old));
        self.contents.extend((id != 0).then_some((id, content)));
        self.changes += 1;
    }

    /// Makes the upper's file, which is about to lose its name, the object.
    pub fn link(&mut self, content: Content, id: FileId, file: Place<'_>) -> Result<()> {
        match file.parts() {
            (dir, Some(name)) => dir.link(name, self.dir()?, &name_of(content)),
            (file, None) => file.link_self(self.dir()?, &name_of(content)),
        }
        .map(|()| self.note(content, id))
    }

    pub fn mark_lost(&mut self, content: Content) -> Result<()> {
        let marked = self.dir()?.symlink(&name_of(content), OsStr::new("lost"));
        marked.unless(NO_ROOM).unless(&[Errno::EXIST])?;
        self.note(content, 0);
        Ok(())
    }

    pub fn remove(&mut self, content: Content) -> Result<()> {
        self.dir()?.unlink(&name_of(content)).found()?;
        self.ids.remove(&content).inspect(|id| _ = self.contents.remove(id));
        self.changes += 1;
        Ok(())
    }
}
