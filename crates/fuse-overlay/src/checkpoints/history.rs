//! The checkpoints of one upper, as differences that lead back from its last recorded state.

use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::entry::{Content, Entry, WHITEOUT};
use super::manifest::{Changes, Manifest, State, is_same};

/// Why a checkpoint was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Somebody asked for it. It stays until it is deleted.
    Request,
    /// A step has ended.
    Step,
    /// A step or a restore began in a state that had no checkpoint.
    Found,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    /// In nanoseconds since 1970.
    pub time: i64,
    pub cause: Cause,
    pub command: Option<String>,
    /// The checkpoint that its state was made from.
    pub parent: Option<String>,
    /// The entries that were added, changed and deleted since that one.
    pub counts: [u64; 3],
    /// An apply has changed the lower layers since.
    pub is_outdated: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Point {
    pub label: Label,
    /// Turns the state of the next point into this one's. After the last point comes the head.
    pub back: Changes,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The upper was found to differ from the head.
    Changed(Changes),
    /// The head has become a checkpoint.
    Added(Label),
    Removed(String),
    Restored(String),
    Outdated,
    /// The stamps are those of the upper whose root has this inode key.
    Bound(u64),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    pub root: u64,
    /// The user and the group of the store's directory. In another user namespace they show as others,
    /// and so would the owners in all entries.
    pub owner: (u32, u32),
    /// The highest content, and one more than the highest number that a name has had.
    pub last_content: Content,
    pub next_number: u64,
    /// The checkpoint that was last taken or restored.
    pub current: Option<String>,
    /// Oldest first.
    pub points: Vec<Point>,
    pub head: Arc<Manifest>,
    /// The contents in the points' differences, once they are asked for.
    #[serde(skip)]
    past: OnceLock<HashSet<Content>>,
}

/// The baseline knows a copy by its inode, so an entry's inode is part of a checkpoint.
fn is_identical(a: Option<&Entry>, b: Option<&Entry>) -> bool {
    is_same(a, b) && a.map(|it| it.stamp.inode) == b.map(|it| it.stamp.inode)
}

impl History {
    pub fn new(root: u64) -> Self {
        Self { root, ..Self::default() }
    }

    /// Whether any checkpoint has this content.
    pub fn needs(&self, content: Content) -> bool {
        let is_in_last = |key| self.points.last().is_some_and(|it| !it.back.contains_key(key));
        let past = || self.points.iter().flat_map(|it| it.back.values().flatten());
        self.head.holders(content).any(|(key, _)| is_in_last(key))
            || self.past.get_or_init(|| past().map(|it| it.content).collect()).contains(&content)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.points.iter().rposition(|point| point.label.name == name)
    }

    pub fn label(&self, name: &str) -> Option<&Label> {
        Some(&self.points[self.position(name)?].label)
    }

    /// The head, with `changes`.
    pub fn state(&self, changes: impl Into<Arc<Changes>>) -> State {
        State { head: self.head.clone(), changes: changes.into() }
    }

    /// What turns the head into the checkpoint. It takes time for what has changed since, and no more.
    pub fn way_back(&self, name: &str) -> Option<Changes> {
        let mut changes = Changes::new();
        for (key, entry) in self.points[self.position(name)?..].iter().flat_map(|it| &it.back) {
            changes.entry(key.clone()).or_insert_with(|| entry.clone());
        }
        changes.retain(|key, entry| !is_identical(entry.as_ref(), self.head.get(key)));
        Some(changes)
    }

    /// Each content with data that a checkpoint has, and the last point that has it.
    pub fn contents(&self) -> HashMap<Content, usize> {
        let mut contents = HashMap::default();
        for (at, point) in self.points.iter().enumerate() {
            let is_last = at + 1 == self.points.len();
            let head = self.head.entries().iter().take_while(|_| is_last);
            let kept = head.filter(|(key, _)| !point.back.contains_key(key)).map(|it| it.1);
            let files = point.back.values().flatten().chain(kept).filter(|it| it.has_data());
            contents.extend(files.map(|entry| (entry.content, at)));
        }
        contents
    }

    pub fn apply(&mut self, event: Event) {
        self.past.take();
        match event {
            Event::Changed(changes) => self.change_head(changes),
            Event::Added(label) => {
                let number = label.name.parse::<u32>().map_or(0, |it| u64::from(it) + 1);
                self.next_number = self.next_number.max(number);
                self.current = Some(label.name.clone());
                self.points.push(Point { label, back: Changes::new() });
            }
            Event::Removed(name) => self.remove(&name),
            Event::Restored(name) => self.current = self.position(&name).map(|_| name),
            Event::Outdated => {
                self.points.iter_mut().for_each(|point| point.label.is_outdated = true);
                self.current = None;
            }
            Event::Bound(root) => self.root = root,
        }
    }

    fn change_head(&mut self, changes: Changes) {
        if changes.is_empty() {
            return;
        }
        let contents = changes.values().flatten().map(|entry| entry.content);
        self.last_content = contents.fold(self.last_content.max(WHITEOUT), Content::max);
        let before = Arc::make_mut(&mut self.head).apply(changes);
        let Some(Point { back, .. }) = self.points.last_mut() else { return };
        for (key, old) in before {
            let old = back.remove(&key).unwrap_or(old);
            if !is_identical(old.as_ref(), self.head.get(&key)) {
                back.insert(key, old);
            }
        }
    }

    fn remove(&mut self, name: &str) {
        let Some(at) = self.position(name) else { return };
        let Point { label, back } = self.points.remove(at);
        if let Some(earlier) = at.checked_sub(1).map(|at| &mut self.points[at].back) {
            back.into_iter().for_each(|(key, entry)| _ = earlier.entry(key).or_insert(entry));
        }
        let parents = self.points.iter_mut().map(|point| &mut point.label.parent);
        for link in parents.chain([&mut self.current]).filter(|it| it.as_deref() == Some(name)) {
            link.clone_from(&label.parent);
        }
    }
}
