//! What a node knows of its file. The fields are private, and each change to them has a name.

use std::ffi::OsStr;
use std::sync::Arc;

use writeback::FileId;

use super::links::{Link, Links};
use super::{Attributes, Node, Pages, Passthrough};
use crate::fds::Pin;
use crate::ino;
use crate::lower::{Lower, LowerFile, Stack};
use crate::saved::schema::Summary;
use crate::sync::Counted;
use crate::sys::{Handle, Name, Stat};
use crate::upper::Staged;

/// A node's upper entry is renamed or removed only with this locked, so that whoever holds it can
/// open the file through the first link.
#[derive(Default)]
pub struct State {
    number: u64,
    /// Never changes, for the kernel would take the node for another file and fail its opens.
    generation: u32,
    pub(super) links: Links,
    beside: Beside,
    pub(super) upper: Option<UpperFile>,
    /// One node serves all names of this lower file, as `index=on` asks.
    indexed: bool,
    /// The mode was last seen without a setuid or setgid bit, so a write has none to clear.
    known_not_setid: bool,
    pages: Pages,
    passthrough: Passthrough,
    /// Last, so that it is dropped after the file is closed.
    pub(super) deleted: Option<Counted>,
}

/// What a node has beside its upper file. No node needs both, so they share their room.
#[derive(Default)]
enum Beside {
    #[default]
    Nothing,
    /// A copy-up drops it, except for a directory and for a metadata-only copy.
    Lower(Lower),
    /// The node's knowledge says which of them still hold.
    Attributes(Attributes),
}

const _: () = assert!(size_of::<Beside>() == size_of::<Lower>());

impl From<Option<Lower>> for Beside {
    fn from(lower: Option<Lower>) -> Self {
        lower.map_or(Self::Nothing, Self::Lower)
    }
}

/// How much of its lower file a copy holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Whole,
    MetadataOnly,
}

/// The state that `durability/` keeps for an upper file. No other module interprets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DurabilityTag(pub u32);

impl DurabilityTag {
    /// For a file that was found on the disk with a note that may name a record.
    pub const PENDING_NOTE: Self = Self(1);
}

pub struct UpperFile {
    id: FileId,
    pub(super) locator: Option<Box<Locator>>,
    /// The file has no name left in the upper layer, so its data is not worth writing.
    pub(super) unlinked: bool,
    /// The node's number was worked out from the lower file of the same name, and is stored nowhere.
    number_inferred: bool,
    durability: DurabilityTag,
}

/// How to open an upper file, where that is not done through one of its names.
pub enum Locator {
    Descriptor {
        handle: Arc<Handle>,
        _pin: Pin,
    },
    /// A name in the workdir, for when descriptors are short.
    WorkdirLink(Staged),
    /// A name in the index of hard links.
    IndexEntry(Name),
}

impl UpperFile {
    pub fn new(id: FileId, durability: DurabilityTag) -> Self {
        Self { id, locator: None, unlinked: false, number_inferred: false, durability }
    }

    pub fn in_index(self, entry: Option<Name>) -> Self {
        Self { locator: entry.map(Locator::IndexEntry).map(Box::new), ..self }
    }

    pub fn without_name(self, locator: Box<Locator>) -> Self {
        Self { locator: Some(locator), unlinked: true, ..self }
    }

    pub fn with_inferred_number(self, number_inferred: bool) -> Self {
        Self { number_inferred, ..self }
    }

    pub fn id(&self) -> FileId {
        self.id
    }
}

impl State {
    pub fn lower_only(number: u64, lower: Lower, indexed: bool) -> Self {
        Self { number, beside: Beside::Lower(lower), indexed, ..Self::default() }
    }

    /// `lower` is what a directory merges with, or the data of a metadata-only copy.
    pub fn in_upper(number: u64, upper: UpperFile, lower: Option<Lower>) -> Self {
        let indexed = matches!(upper.locator.as_deref(), Some(Locator::IndexEntry(_)));
        Self { number, beside: lower.into(), upper: Some(upper), indexed, ..Self::default() }
    }

    pub fn created(upper: UpperFile, is_setid: bool) -> Self {
        Self { known_not_setid: !is_setid, ..Self::in_upper(upper.id, upper, None) }
    }

    /// For a new node, whose file has the attributes `stat`. A number from a lower layer goes to no
    /// other file, and keeps generation 0 through a copy-up.
    pub fn with_generation_of(self, stat: &Stat) -> Self {
        let has_own_number = self.upper_id() == Some(self.number);
        Self { generation: if has_own_number { ino::generation(stat) } else { 0 }, ..self }
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// For a saved node that has no name.
    pub fn nameless(
        saved: &Summary,
        upper: Option<(UpperFile, Option<Box<Locator>>)>,
        lower: Option<Lower>,
    ) -> Self {
        let upper =
            upper.map(|(file, locator)| UpperFile { locator, unlinked: saved.unlinked, ..file });
        let mut state =
            Self { beside: lower.into(), upper, indexed: saved.indexed, ..Self::default() };
        state.restored(saved);
        state
    }

    /// The file has been found again after a restart, and the kernel knows it as `saved` says.
    pub fn restored(&mut self, saved: &Summary) {
        (self.generation, self.pages) = (saved.generation, saved.pages);
        if self.upper_id() == saved.upper {
            (self.number, self.passthrough) = (saved.number, saved.passthrough);
            if let Beside::Lower(Lower::File(file)) = &mut self.beside {
                file.last_seen_with(saved.stamp);
            }
        }
    }

    /// The overlay's inode number.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn links(&self) -> &[Link] {
        &self.links
    }

    pub fn has_link(&self, parent: &Node, name: &OsStr) -> bool {
        self.links.has(parent, name)
    }

    pub fn lower(&self) -> Option<&Lower> {
        if let Beside::Lower(lower) = &self.beside { Some(lower) } else { None }
    }

    pub fn attributes(&self) -> Option<&Attributes> {
        if let Beside::Attributes(attributes) = &self.beside { Some(attributes) } else { None }
    }

    /// Only for a node without a lower file.
    pub fn keep_attributes(&mut self, attributes: Attributes) {
        self.beside = Beside::Attributes(attributes);
    }

    pub fn lower_file(&self) -> Option<&LowerFile> {
        self.lower()?.file()
    }

    pub fn stack(&self) -> Option<&Arc<Stack>> {
        self.lower()?.dir()
    }

    pub fn upper_id(&self) -> Option<FileId> {
        self.upper.as_ref().map(UpperFile::id)
    }

    pub fn locator(&self) -> Option<&Locator> {
        self.upper.as_ref()?.locator.as_deref()
    }

    /// Whether it has an upper file that has no name.
    pub fn is_unlinked(&self) -> bool {
        self.upper.as_ref().is_some_and(|file| file.unlinked)
    }

    /// Whether its upper file holds only metadata, and a lower file the data.
    pub fn is_metacopy(&self) -> bool {
        self.upper.is_some() && self.lower_file().is_some()
    }

    pub fn is_indexed(&self) -> bool {
        self.indexed
    }

    pub fn has_inferred_number(&self) -> bool {
        self.upper.as_ref().is_some_and(|file| file.number_inferred)
    }

    pub fn is_known_not_setid(&self) -> bool {
        self.known_not_setid
    }

    pub fn pages(&self) -> Pages {
        self.pages
    }

    pub fn passthrough(&self) -> Passthrough {
        self.passthrough
    }

    pub fn was_passed_through(&self) -> bool {
        self.passthrough != Passthrough::Never
    }

    /// `None` without an upper file.
    pub fn durability(&self) -> Option<DurabilityTag> {
        self.upper.as_ref().map(|file| file.durability)
    }

    pub fn set_durability(&mut self, tag: DurabilityTag) {
        if let Some(file) = &mut self.upper {
            file.durability = tag;
        }
    }

    /// Returns the lower file that is no longer needed, to be dropped outside the lock.
    pub fn copied_up(&mut self, file: UpperFile, content: Content, number: u64) -> Option<Lower> {
        (self.upper, self.number) = (Some(file), number);
        match std::mem::take(&mut self.beside) {
            Beside::Lower(lower @ Lower::File(_)) if content == Content::Whole => {
                return Some(lower);
            }
            kept => self.beside = kept,
        }
        None
    }

    /// A directory has become opaque, or a metadata-only copy has been given its data.
    pub fn detach_from_lower(&mut self) {
        self.beside = Beside::Nothing;
    }

    /// The lower file's name leads to another version, or to nothing.
    pub fn lower_lost_name(&mut self) {
        match &mut self.beside {
            Beside::Lower(Lower::File(file)) => file.lose_name(),
            _ => self.beside = Beside::Nothing,
        }
    }

    pub fn number_stored(&mut self) {
        if let Some(file) = &mut self.upper {
            file.number_inferred = false;
        }
    }

    pub fn seen_without_setid(&mut self) {
        self.known_not_setid = true;
    }

    pub fn mode_changed(&mut self) {
        self.known_not_setid = false;
    }

    pub fn pages_cached(&mut self, pages: Pages) {
        self.pages = self.pages.max(pages);
    }

    pub fn passthrough_opened(&mut self) {
        self.passthrough = Passthrough::Open;
    }

    /// A reader has the upper file itself, and the kernel would give it to a writer too.
    pub fn may_pass_through(&mut self) {
        if self.passthrough == Passthrough::Never {
            self.passthrough = Passthrough::Closed;
        }
    }

    pub fn passthrough_closed(&mut self) {
        self.passthrough = Passthrough::Closed;
    }

    pub fn handed_over(&mut self, locator: Box<Locator>) {
        self.passthrough = Passthrough::HandedOver;
        self.keep_reachable(Some(locator));
    }

    /// The upper file has lost its last name. Returns the locator that `locator` replaces.
    pub fn lost_last_name(&mut self, locator: Option<Box<Locator>>) -> Option<Box<Locator>> {
        let file = self.upper.as_mut()?;
        file.unlinked = true;
        std::mem::replace(&mut file.locator, locator)
    }

    /// The upper file has no name, and its space comes back when the node is dropped.
    pub fn count_as_deleted(&mut self, deleted: Counted) {
        self.deleted = Some(deleted);
    }

    /// Keeps the upper file within reach, unless it has a locator already.
    pub fn keep_reachable(&mut self, locator: Option<Box<Locator>>) {
        if let Some(file) = self.upper.as_mut().filter(|file| file.locator.is_none()) {
            file.locator = locator;
        }
    }

    /// `apply` has copied the upper file away and removed it, and a writer still has it.
    pub fn left_behind(&mut self) {
        if let Some(file) = &mut self.upper {
            file.unlinked = true;
        }
    }

    /// The index entry is about to go. `locator` is for a file that has no other name.
    pub fn left_index(&mut self, locator: Option<Box<Locator>>) {
        self.indexed = false;
        if let Some(file) = &mut self.upper {
            file.locator = locator;
        }
    }

    /// The lower layers have been read again.
    pub fn lower_reloaded(&mut self, lower: Option<Lower>) {
        self.beside = lower.into();
    }

    /// The name has been looked up again, and leads to `found`, which is still the same file.
    pub fn reloaded(&mut self, found: Self) {
        let is_other_inode = self.upper_id() != found.upper_id();
        if is_other_inode || found.stack().is_some() || self.stack().is_some() {
            self.number = found.number;
        }
        if is_other_inode {
            self.passthrough = Passthrough::Never;
        }
        if is_other_inode || found.upper.is_some() && found.indexed != self.indexed {
            (self.upper, self.indexed) = (found.upper, found.indexed);
        }
        self.beside = found.beside;
    }
}
