//! The upper as it is now: how it differs from a checkpoint, and making one of it.

use std::path::Path;
use std::sync::Arc;

use host::{Result, ensure};
use writeback::FileId;

use super::cannot_write;
use crate::checkpoints::{Area, Cause, Changes, Contents, Event, Found, Key, Label, State, Store};
use crate::node::Node;
use crate::options::IoMode;
use crate::overlay::Overlay;
use crate::sys;
use crate::tools::{Change, ChangeKind, Comparison, Context};

/// This many steps can be undone. The state before the first of them is kept too.
const STEPS_KEPT: usize = 20;
const LONGEST_COMMAND: usize = 1000;

/// It holds until the next request runs.
pub struct Present<'a> {
    overlay: &'a Overlay,
    found: Found,
    /// The files that programs may write to without our knowledge.
    exposed: Vec<FileId>,
    starts_empty: bool,
}

fn exposed_files(overlay: &Overlay) -> Vec<FileId> {
    let nodes = (overlay.options.io == IoMode::Passthrough).then(|| overlay.tree.table.nodes());
    let exposed = |node: &Arc<Node>| {
        let state = node.state();
        state.upper_id().filter(|_| state.was_passed_through() && !state.is_unlinked())
    };
    nodes.iter().flatten().filter_map(exposed).collect()
}

impl<'a> Present<'a> {
    /// For a command that records what it finds.
    pub fn find(overlay: &'a Overlay, store: &mut Store) -> Result<Self> {
        ensure!(!overlay.shares_upper(), InUse, "another mount is using the upper layer";
            "unmount that one, and close its files");
        Self::look(overlay, store)
    }

    pub fn look(overlay: &'a Overlay, store: &mut Store) -> Result<Self> {
        ensure!(store.is_ours()?, PermissionDenied,
            "the checkpoints were taken by another user, or in another user namespace";
            "run this there, as with `podman unshare`");
        let exposed = exposed_files(overlay);
        let unchanged = store.compare_with_objects(&exposed)?;
        Ok(Self { overlay, found: store.scan(unchanged)?, exposed, starts_empty: false })
    }

    /// Has an upper's first checkpoint come after one without any change.
    pub fn starting_empty(self) -> Self {
        Self { starts_empty: true, ..self }
    }

    pub fn state(&self, store: &Store) -> State {
        store.history.state(self.found.changes.clone())
    }

    /// That of a checkpoint, or else that of an upper without changes.
    pub fn state_of(&self, store: &Store, name: Option<&str>) -> State {
        match name.and_then(|name| store.history.way_back(name)) {
            Some(changes) => store.history.state(changes),
            None => State::empty(self.state(store).get(&Key::root(Area::Upper))),
        }
    }

    pub fn contents(&self, store: &Store) -> Result<Arc<Contents>> {
        Contents::new(store, self.state(store)).doing("read", Path::new("/"))
    }

    pub fn comparison(&self, store: &Store, since: Option<&str>) -> Result<Comparison> {
        let states = [&self.state_of(store, since), &self.state(store)];
        Comparison::of_states(self.overlay, &self.contents(store)?, states)
    }

    /// The direct changes since a checkpoint, or else since the upper was empty.
    pub fn changes_since(&self, store: &Store, name: Option<&str>) -> Result<Vec<Change>> {
        self.comparison(store, name)?.direct_changes()
    }

    /// Makes it the head, which no checkpoint has yet.
    pub fn record(self, store: &mut Store) -> Result<()> {
        if !store.history.points.is_empty() {
            store.settle(&self.found.changes)?;
        }
        store.record(Vec::new(), self.found, Vec::new()).map_err(cannot_write)
    }

    /// Makes a checkpoint of it, and returns the name. Old steps go, but for the one that is `spared`.
    pub fn record_as(
        self,
        store: &mut Store,
        (name, cause, command): (Option<&str>, Cause, Option<&str>),
        changes: &[Change],
        spared: Option<&str>,
    ) -> Result<String> {
        let history = &store.history;
        let mut numbers =
            (history.next_number.max(u64::from(!self.starts_empty))..).map(|it| it.to_string());
        let mut number = || numbers.find(|it| history.label(it).is_none()).unwrap_or_default();
        let mut label = Label {
            name: String::new(),
            time: sys::now(),
            cause: Cause::Found,
            command: None,
            parent: history.current.clone(),
            counts: [0; 3],
            is_outdated: false,
        };
        let mut before = Vec::new();
        if self.starts_empty && history.points.is_empty() {
            let empty = Label { name: number(), ..label.clone() };
            label.parent = Some(empty.name.clone());
            let root = Changes::clone(&self.state_of(store, None).changes);
            before = vec![Event::Changed(root), Event::Added(empty)];
        }
        let name = name.map_or_else(number, Into::into);
        let command = command.map(|it| it[..it.floor_char_boundary(LONGEST_COMMAND)].into());
        let counts = [ChangeKind::Added, ChangeKind::Changed, ChangeKind::Deleted]
            .map(|kind| changes.iter().filter(|change| change.kind == kind).count() as u64);
        let mut after =
            vec![Event::Added(Label { name: name.clone(), cause, command, counts, ..label })];
        let labels = history.points.iter().rev().map(|point| &point.label);
        let steps = labels.filter(|it| it.cause != Cause::Request);
        let old = steps.skip(STEPS_KEPT + usize::from(cause == Cause::Request));
        after.extend(
            old.filter(|it| Some(&*it.name) != spared).map(|it| Event::Removed(it.name.clone())),
        );

        store.preserve_exposed(&self.found.changes, &self.exposed)?;
        store.settle(&self.found.changes)?;
        store.record(before, self.found, after).map_err(cannot_write).map(|()| name)
    }
}
