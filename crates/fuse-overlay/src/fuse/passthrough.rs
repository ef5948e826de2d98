//! `io=passthrough`: which open files go straight to a file of a layer.
//!
//! The kernel gives all opens of one inode that overlap the same backing file, or none, so the
//! first decides. The kernel opens that file with each caller's own flags. A writer of a node whose backing
//! file is a lower one is therefore refused, and comes back through another node.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use dashmap::DashMap;
use fuser::FileHandle;
use writeback::FileId;

use super::workarounds::Backing;
use crate::node::Node;
use crate::ops;
use crate::ops::{Need, Writer};
use crate::options::IoMode;
use crate::overlay::Overlay;
use crate::saved::schema::{self, BackingFile};
use crate::sys::{Access, Handle, ReadOnlyMounts, Result};

/// The file handles that we give out say how a file was opened.
pub const UNCOUNTED: FileHandle = FileHandle(0);
/// Created for writing alone, and written past the page cache.
pub const DIRECT: FileHandle = FileHandle(1);
const COUNTED: FileHandle = FileHandle(2);
pub const COUNTED_WRITER: FileHandle = FileHandle(3);
const COUNTED_PROGRAM: FileHandle = FileHandle(4);
/// The open flag by which the kernel says that it is going to execute the file.
const FOR_EXECUTION: i32 = 0x20;

pub fn opens_for_writing(flags: i32) -> bool {
    flags & libc::O_ACCMODE != libc::O_RDONLY
}

pub fn need_of_open(flags: i32) -> Option<Need> {
    if flags & libc::O_TRUNC != 0 {
        Some(Need::Truncate(0))
    } else {
        opens_for_writing(flags).then_some(Need::Data)
    }
}

pub enum Opened {
    Here(FileHandle, Option<Arc<Backing>>),
    /// The open [needs another node](Passthrough::needs_other_node).
    Elsewhere,
}

pub fn is_counted(handle: FileHandle) -> bool {
    handle != UNCOUNTED && handle != DIRECT
}

#[derive(Default)]
struct OpenFile {
    opens: u32,
    /// How many of the opens write to the upper file itself.
    writers: u32,
    /// How many of the opens execute the file.
    programs: u32,
    backing: Option<(Arc<Backing>, BackingFile)>,
    watched: Option<FileId>,
}

impl OpenFile {
    fn source(&self) -> Option<BackingFile> {
        self.backing.as_ref().map(|&(_, source)| source)
    }
}

/// Whether an open must not be served by this node. An open by a descriptor of a file
/// without a name can go nowhere else, so it may read what that descriptor reads.
fn needs_other_node(node: &Node, source: Option<BackingFile>, flags: i32) -> bool {
    let is_outdated = source == Some(BackingFile::OutdatedLower) || ops::was_handed_over(node);
    match need_of_open(flags) {
        Some(_) => is_outdated || source == Some(BackingFile::Lower),
        None => is_outdated && !node.is_removed(),
    }
}

pub struct Passthrough {
    overlay: Arc<Overlay>,
    files: DashMap<u64, OpenFile>,
    read_only: ReadOnlyMounts,
    /// Only under `io=passthrough`.
    device: Option<Arc<OwnedFd>>,
}

impl Passthrough {
    /// Restores the opens that the last server has saved.
    pub fn new(overlay: &Arc<Overlay>, device: BorrowedFd<'_>) -> io::Result<Self> {
        let device =
            (overlay.options.io == IoMode::Passthrough).then(|| device.try_clone_to_owned());
        let this = Self {
            files: DashMap::with_shard_amount(4),
            read_only: ReadOnlyMounts::default(),
            device: device.transpose()?.map(Arc::new),
            overlay: overlay.clone(),
        };
        let Some(device) = &this.device else { return Ok(this) };
        for (id, schema::Opens { count: opens, writers, programs, backing }) in
            overlay.tree.table.saved.all()
        {
            let backing =
                backing.map(|(id, file)| (Arc::new(Backing { id, device: device.clone() }), file));
            let written = (writers > 0).then(|| overlay.tree.node(id).ok()).flatten();
            let watched = written.and_then(|node| overlay.first_passthrough_writer_opened(&node));
            this.files.insert(id, OpenFile { opens, writers, programs, backing, watched });
            this.drop_if_forgotten(id);
        }
        Ok(this)
    }

    /// The caller holds the entry, and closes its backing file only afterwards.
    fn save(&self, id: u64, open: &OpenFile) {
        let OpenFile { opens: count, writers, programs, .. } = *open;
        let backing = open.backing.as_ref().map(|(backing, file)| (backing.id, *file));
        let saved = &self.overlay.tree.table.saved;
        match count {
            0 => saved.remove::<schema::Opens>(id),
            _ => saved.put(id, &schema::Opens { count, writers, programs, backing }),
        }
    }

    /// The kernel writes to a backing file as whoever registered it.
    fn register(&self, file: &Handle, writer: Writer) -> io::Result<Backing> {
        let device = self.device.clone().ok_or(io::ErrorKind::Unsupported)?;
        match self.overlay.tree.is_read_only() {
            true => Backing::register(device, file),
            false => writer.acts(&self.overlay.tree, || Ok(Backing::register(device, file)))?,
        }
    }

    pub fn needs_other_node(&self, node: &Node, flags: i32) -> bool {
        needs_other_node(node, self.files.get(&node.id).and_then(|open| open.source()), flags)
    }

    /// The file that a first open would be passed through to.
    fn candidate(
        &self,
        node: &Arc<Node>,
        flags: i32,
    ) -> Result<Option<(Arc<Handle>, BackingFile)>> {
        let tree = &self.overlay.tree;
        let upper = if opens_for_writing(flags) {
            self.overlay.open_for_writing(node)?.share()
        } else if ops::data_is_in_upper(node) && !tree.is_read_only() {
            tree.open_and_keep(node, Access::Read)?
        } else if self.files.contains_key(&node.id) {
            return Ok(None);
        } else {
            // If the data cannot be opened, the first READ says why.
            let data = ops::data_to_share(tree, node).ok().flatten();
            let shared = data.and_then(|data| self.read_only.reopen(data.whole_file()?));
            return Ok(shared.map(|file| (file, BackingFile::Lower)));
        };
        Ok((!self.overlay.quota.is_enforced()).then_some((upper, BackingFile::Upper)))
    }

    /// Counts an open by `writer`, and chooses its backing file.
    pub fn open(&self, node: &Arc<Node>, flags: i32, writer: Writer) -> Result<Opened> {
        let candidate = self.candidate(node, flags)?;
        let entry = self.files.entry(node.id);
        let source = match &entry {
            dashmap::Entry::Occupied(open) => open.get().source(),
            dashmap::Entry::Vacant(_) => None,
        };
        // With the entry locked no reader can come between this check and the count.
        let writes = opens_for_writing(flags);
        if needs_other_node(node, source, if writes { flags } else { flags & !libc::O_TRUNC }) {
            return Ok(Opened::Elsewhere);
        }
        let mut open = entry.or_default();
        let is_current = |&(_, source): &(_, BackingFile)| {
            source == BackingFile::Upper
                || self.overlay.tree.is_read_only()
                || !ops::data_is_in_upper(node)
        };
        if let Some((file, source)) = candidate.filter(|it| open.opens == 0 && is_current(it)) {
            let registered = self
                .register(&file, writer)
                .inspect_err(|why| log::debug!("no passthrough: {why}"));
            open.backing = registered.ok().map(|id| (Arc::new(id), source));
        }
        open.opens += 1;
        let backing = open.backing.as_ref().map(|(id, _)| id.clone());
        let handle = if flags & FOR_EXECUTION != 0 {
            open.programs += 1;
            COUNTED_PROGRAM
        } else if writes && backing.is_some() {
            open.writers += 1;
            if open.writers == 1 {
                open.watched = self.overlay.first_passthrough_writer_opened(node);
            }
            COUNTED_WRITER
        } else {
            COUNTED
        };
        self.save(node.id, &open);
        Ok(Opened::Here(handle, backing))
    }

    /// To be called after a truncation, the only change of data that needs no open.
    pub fn truncated(&self, id: u64) {
        if let Some(mut open) = self.files.get_mut(&id)
            && let Some((_, source @ BackingFile::Lower)) = &mut open.backing
        {
            *source = BackingFile::OutdatedLower;
            self.save(id, &open);
        }
    }

    pub fn is_being_executed(&self, id: u64) -> bool {
        self.files.get(&id).is_some_and(|open| open.programs > 0)
    }

    pub fn release(&self, id: u64, handle: FileHandle) {
        self.files.remove_if_mut(&id, |_, open| {
            open.opens = open.opens.saturating_sub(1);
            open.programs = open.programs.saturating_sub((handle == COUNTED_PROGRAM).into());
            open.writers = open.writers.saturating_sub((handle == COUNTED_WRITER).into());
            if let Some(file) = open.watched.take_if(|_| open.writers == 0) {
                self.overlay.last_passthrough_writer_closed(id, file);
            }
            self.save(id, open);
            open.opens == 0
        });
    }

    /// An OPEN that was served twice has left a count, which must not pass to the id's next node.
    pub fn drop_if_forgotten(&self, id: u64) {
        let left = self.files.remove_if(&id, |_, _| {
            (!self.overlay.tree.table.is_known(id))
                .then(|| self.save(id, &OpenFile::default()))
                .is_some()
        });
        left.and_then(|(_, open)| open.watched)
            .inspect(|&file| self.overlay.durability.unwatch(file));
    }

    /// The nodes whose next writer would be given the upper file that is open now.
    pub fn backed(&self) -> Vec<u64> {
        let backed = self.files.iter().filter(|open| open.source() == Some(BackingFile::Upper));
        backed.map(|open| *open.key()).collect()
    }

    /// An unmount may overtake the last RELEASEs.
    pub fn release_all(&self) {
        self.files.retain(|&id, open| {
            self.save(id, &OpenFile::default());
            open.watched.inspect(|&file| self.overlay.durability.unwatch(file));
            false
        });
        self.read_only.close();
    }
}
