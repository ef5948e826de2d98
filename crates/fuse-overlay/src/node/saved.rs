//! Keeping each node's record up to date, and making a node of a dormant record.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{Locator, Node, Pages, Passthrough, State, Table};
use crate::lower::Lower;
use crate::saved::Dormant;
use crate::saved::schema::{Fd, SavedLocator, SavedNode, Summary, Whereabouts};
use crate::sync::MutexGuard;
use crate::sys::{FileType, Name};

impl State {
    pub fn summary(&self, node: &Node) -> Summary {
        Summary {
            kind: node.kind,
            number: self.number(),
            generation: self.generation(),
            upper: self.upper_id(),
            unlinked: self.is_unlinked(),
            indexed: self.is_indexed(),
            // The change that was expected may be done by the time of a restart.
            pages: if self.pages() == Pages::Expected { Pages::Written } else { self.pages() },
            // The record of the opens says whether a writer still has the file.
            passthrough: match self.passthrough() {
                Passthrough::Open => Passthrough::Closed,
                other => other,
            },
            stamp: self.lower_file().map_or(0, |file| file.stamp()),
        }
    }

    /// Where the node is found if it has no name, and `locator` for its upper file.
    pub fn nameless_whereabouts(&self, locator: Option<&Locator>) -> Whereabouts {
        let upper = locator.map(|locator| match locator {
            Locator::Descriptor { handle, .. } => SavedLocator::Descriptor(Fd::of(&**handle)),
            Locator::WorkdirLink(link) => SavedLocator::WorkdirLink(link.slot().name.into()),
            Locator::IndexEntry(name) => SavedLocator::IndexEntry(name.clone()),
        });
        // A directory without a name shows no entry, so an upper one has no use for its lowers.
        let lower = self.lower().filter(|it| it.dir().is_none() || self.upper_id().is_none());
        Whereabouts::Nameless { upper, lower: lower.map(Lower::path).unwrap_or_default().into() }
    }
}

impl Table {
    /// The caller holds the node's state.
    pub(super) fn save(&self, node: &Node, state: &State) {
        if self.saved.is_on() && !node.is_root() {
            let whereabouts = match state.links().first() {
                Some(link) => {
                    Whereabouts::Named { parent: link.parent.id, name: link.name.clone() }
                }
                None => state.nameless_whereabouts(state.locator()),
            };
            self.records.put(node.id, &SavedNode { summary: state.summary(node), whereabouts });
        }
    }

    /// A node's directory and its name there, if it has a name. `None` if that cannot be told without
    /// waiting.
    pub fn peek_at_name(&self, id: u64) -> Option<Option<(u64, Name)>> {
        let first =
            |state: StateGuard| state.links().first().map(|it| (it.parent.id, it.name.clone()));
        let of_node = self.get(id).ok().and_then(|node| node.try_state().map(first));
        of_node.or_else(|| {
            Some(self.records.get(id)?.1.whereabouts.name().map(|(dir, name)| (dir, name.into())))
        })
    }

    /// Makes the node for `state`, which was just found under this name, if a dormant one has the
    /// name. `shared` is the inode that other names may lead to. The caller holds the lock of
    /// `parent` for a new child.
    pub fn wake_named(
        self: &Arc<Self>,
        (parent, name): (&Arc<Node>, &Name),
        kind: FileType,
        state: &mut State,
        shared: Option<u64>,
    ) -> Option<Arc<Node>> {
        let mut dormant = self.records.lock_dormant()?;
        let id = dormant.named(parent.id, name)?;
        let (lookups, SavedNode { summary, whereabouts }) = self.records.get(id)?;
        // A copy-up or an `apply` may have been under way, so either side may lack an upper file.
        let is_other = summary.upper.zip(state.upper_id()).is_some_and(|(old, new)| old != new);
        if is_other || summary.kind != kind || whereabouts.name() != Some((parent.id, name)) {
            return None;
        }
        state.restored(&summary);
        let node = self.build(id, kind, std::mem::take(state));
        self.wake(&mut dormant, &node, lookups, shared, Some((parent, name)));
        Some(node)
    }

    pub fn wake_nameless(self: &Arc<Self>, id: u64, lookups: u64, kind: FileType, state: State) {
        let has_other_names = kind != FileType::Directory
            && !state.is_unlinked()
            && state.passthrough() != Passthrough::HandedOver;
        let shared = state.upper_id().filter(|_| has_other_names);
        let node = self.build(id, kind, state);
        if let Some(mut dormant) = self.records.lock_dormant() {
            self.wake(&mut dormant, &node, lookups, shared, None);
        }
    }

    fn wake(
        &self,
        dormant: &mut Dormant,
        node: &Arc<Node>,
        lookups: u64,
        shared: Option<u64>,
        link: Option<(&Arc<Node>, &Name)>,
    ) {
        // Whoever finds the node from here on waits for its name.
        let mut state = node.state.lock();
        self.enter(node, lookups);
        if let Some(inode) = shared {
            self.share(inode, node);
        }
        if let Some((parent, name)) = link {
            node.add_link(&mut state, parent, name);
        }
        self.save(node, &state);
        drop(state);
        dormant.remove(node.id);
        dormant.woken_dirs.extend(node.is_dir().then(|| node.clone() as _));
    }
}

/// Enough of a state to tell cheaply whether its record has to be written again. The name is held,
/// so that no other can get the same address meanwhile.
struct Outline {
    summary: Summary,
    link: Option<(u64, Name)>,
    locator: Option<usize>,
    has_lower: bool,
}

impl Outline {
    fn of(node: &Node, state: &State) -> Self {
        Self {
            summary: state.summary(node),
            link: state.links().first().map(|link| (link.parent.id, link.name.clone())),
            locator: state.locator().map(|locator| std::ptr::from_ref(locator).addr()),
            has_lower: state.lower().is_some(),
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        let link = |it: &Self| it.link.as_ref().map(|(id, name)| (*id, Arc::as_ptr(name).addr()));
        (self.summary, link(self), self.locator, self.has_lower)
            == (other.summary, link(other), other.locator, other.has_lower)
    }
}

/// A node's locked state. What has changed is saved before the lock is released.
pub struct StateGuard<'a> {
    node: &'a Node,
    state: MutexGuard<'a, State>,
    before: Option<Outline>,
}

impl<'a> StateGuard<'a> {
    pub(super) fn new(node: &'a Node) -> Self {
        Self { node, state: node.state.lock(), before: None }
    }

    pub(super) fn try_new(node: &'a Node) -> Option<Self> {
        Some(Self { node, state: node.state.try_lock()?, before: None })
    }
}

impl Deref for StateGuard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for StateGuard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        if self.before.is_none() && self.node.table.saved.is_on() {
            self.before = Some(Outline::of(self.node, &self.state));
        }
        &mut self.state
    }
}

impl Drop for StateGuard<'_> {
    fn drop(&mut self) {
        let Self { node, state, before } = self;
        if before.as_ref().is_some_and(|before| !before.is_like(&Outline::of(node, state))) {
            node.table.save(node, state);
        }
    }
}
