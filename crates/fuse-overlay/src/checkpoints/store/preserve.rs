//! Saving a file's content just before the upper loses it.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use foldhash::{HashMap, HashSet};
use layer::Data;
use layer::format::inode_key;
use writeback::FileId;

use super::Store;
use crate::checkpoints::entry::{Content, Entry};
use crate::checkpoints::key::Key;
use crate::checkpoints::manifest::Changes;
use crate::checkpoints::objects::name_of;
use crate::durability::Guarantee;
use crate::sys::{self, Access, Handle, OrLog, Place, RenameFlags, Result, Stat, fsync_dir};
use crate::tree::Tree;
use crate::upper::Staged;

/// A copy of a file's data, which is in the session's directory and on its way to the disk.
pub struct Copy {
    pub staged: Staged,
    pub stat: Stat,
}

impl Copy {
    /// `stat` has the size and the mtime that go with the content.
    pub fn make(tree: &Tree, from: Place<'_>, stat: &Stat) -> Result<(Self, Handle)> {
        let (upper, fds) = (tree.writable()?, &tree.caches.fds);
        let (source, staged) =
            (fds.opening(|| upper.layer.open(from, Access::Read))?, upper.session.reserve()?);
        let slot = staged.slot();
        let file = fds.opening(|| slot.dir.create_file(slot.name, 0o600))?;
        upper.copier.copy_data(&source, &file, stat.size)?;
        file.restore_times(stat)?;
        Ok((Self { stat: file.stat()?, staged }, file))
    }
}

/// Writes a copy so that the next fsync of a directory makes it durable.
pub fn write_out(
    (tree, writeback, guarantee): (&Tree, &writeback::Writeback, Guarantee),
    copy: &Copy,
    file: &Handle,
) -> Result<()> {
    if guarantee != Guarantee::Journal {
        return file.fsync();
    }
    let id = tree.numbering.number(&copy.stat);
    let written = writeback.write_out(id, file.as_fd(), 0..copy.stat.size);
    // The copy is about to be deleted, and its error must not pass to the inode's next file.
    written.map_err(|error| sys::errno_of(&error)).inspect_err(|_| writeback.discard(id))
}

impl Store {
    /// The content that only this inode has, be it a file of the upper or an object.
    pub fn content_in(&self, id: FileId) -> Option<Content> {
        self.objects.content_in(id).or_else(|| {
            let entry = self.history.head.of_inode(id).filter(|entry| entry.has_data())?;
            Some(entry.content).filter(|&content| !self.objects.has(content))
        })
    }

    /// Whether [`Self::touch`] has yet to see the inode.
    pub fn is_untouched(&self, id: FileId) -> bool {
        !self.marks.inodes.contains(&id) && self.history.head.names_of(id).next().is_some()
    }

    /// Notes that the inode is about to change, and whether its content is lost or of no use.
    pub fn touch(&mut self, id: FileId, stat: impl FnOnce() -> Result<Stat>) -> Result<()> {
        if !self.is_untouched(id) {
            return Ok(());
        }
        if let Some(entry) = self.history.head.of_inode(id)
            && entry.has_data()
            && !self.objects.has(entry.content)
            && (!self.history.needs(entry.content) || !self.is_intact(entry, &stat()?))
        {
            self.objects.mark_lost(entry.content)?;
        }
        self.marks.inodes.insert(id);
        Ok(())
    }

    /// Makes a written copy the object. The original may change once the directory is synced.
    pub fn adopt(&mut self, content: Content, copy: Copy) -> Result<()> {
        let slot = copy.staged.slot();
        slot.dir.rename(slot.name, self.objects.dir()?, &name_of(content), RenameFlags::empty())?;
        copy.staged.moved_away();
        self.objects.note(content, self.tree.numbering.number(&copy.stat));
        self.has_unsynced_objects = true;
        Ok(())
    }

    pub fn sync_objects(&mut self) -> Result<()> {
        if self.has_unsynced_objects {
            fsync_dir(self.objects.dir()?)?;
            self.has_unsynced_objects = false;
        }
        Ok(())
    }

    /// Copies the contents that these inodes alone have. The head must be exact.
    pub fn preserve_all(&mut self, ids: impl IntoIterator<Item = FileId>) -> host::Result<()> {
        let head = self.history.head.clone();
        let of_inode = |id| {
            let content = self.content_in(id)?;
            let in_upper = head.holders(content).next().filter(|_| !self.objects.has(content));
            Some((content, in_upper))
        };
        let contents = ids.into_iter().filter_map(of_inode).collect();
        self.copy_all(contents)
    }

    /// Copies the files that programs may write to unseen, as they were `found`.
    pub fn preserve_exposed(&mut self, found: &Changes, ids: &[FileId]) -> host::Result<()> {
        let (head, ids) = (self.history.head.clone(), HashSet::from_iter(ids.iter().copied()));
        let changed = found.iter().filter_map(|(key, entry)| Some((key, entry.as_ref()?)));
        let kept =
            ids.iter().flat_map(|&id| head.names_of(id)).filter(|key| !found.contains_key(key));
        let files = changed.chain(kept.filter_map(|key| Some((key, head.get(key)?))));
        let is_due = |it: &Entry| {
            it.has_data() && ids.contains(&it.stamp.id) && !self.objects.has(it.content)
        };
        let contents = files.filter(|it| is_due(it.1)).map(|it| (it.1.content, Some(it))).collect();
        self.copy_all(contents)
    }

    /// Each content is in the upper's entry that comes with it, or else in its object.
    fn copy_all(
        &mut self,
        contents: BTreeMap<Content, Option<(&Key, &Entry)>>,
    ) -> host::Result<()> {
        if contents.is_empty() {
            return Ok(());
        }
        self.with_places("preserve", |store, places| {
            store.create()?;
            let (tree, objects, mut copies) =
                (store.tree.clone(), store.objects.dir()?.clone(), Vec::new());
            for (content, in_upper) in contents {
                let name = name_of(content);
                let (copy, file) = match in_upper {
                    Some((key, entry)) => {
                        let stat = Stat {
                            size: entry.size,
                            mtime: entry.mtime(),
                            ..places.layer.root_stat
                        };
                        places.at(key, |place| Copy::make(&tree, place, &stat))
                    }
                    None => Copy::make(&tree, objects.entry(&name), &objects.entry(&name).stat()?),
                }?;
                file.start_writeback().or_debug("start writing a copy");
                copies.push((content, copy));
            }
            for (content, copy) in copies {
                let file = copy.staged.slot().place().open(Access::Read)?;
                write_out((&tree, &store.writeback, store.guarantee), &copy, &file)?;
                store.adopt(content, copy)?;
            }
            store.sync_objects()
        })
    }

    /// For files that programs may write to unseen. Returns those that still have their objects' data.
    pub fn compare_with_objects(
        &mut self,
        ids: &[FileId],
    ) -> host::Result<HashMap<FileId, Content>> {
        self.marks.inodes.extend(ids);
        self.with_places("read", |store, places| {
            let (head, mut same) = (&store.history.head, HashMap::default());
            for (id, key) in ids.iter().filter_map(|&id| Some((id, head.names_of(id).next()?))) {
                let Some((entry, stat)) = head.get(key).zip(places.stat(key)?) else { continue };
                if inode_key(&stat) == entry.stamp.inode
                    && entry.fits(&stat)
                    && store.objects.has_data_of(entry)?
                {
                    let name = name_of(entry.content);
                    let object =
                        places.layer.open(store.objects.dir()?.entry(&name), Access::Read)?;
                    let file = places.open(key, Access::Read)?;
                    if object.has_data_of(&file)? && file.has_data_of(&object)? {
                        same.insert(id, entry.content);
                    }
                }
            }
            Ok(same)
        })
    }
}
