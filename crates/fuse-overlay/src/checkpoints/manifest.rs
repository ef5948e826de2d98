//! The entries of the upper at one moment, and other moments as differences from that.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize, Serializer};
use writeback::FileId;

use super::entry::{Content, Entry, WHITEOUT};
use super::key::{Area, Key};

/// `None` stands for no entry.
pub type Changes = BTreeMap<Key, Option<Entry>>;

#[derive(Clone, Default, Deserialize)]
#[serde(from = "Vec<(Key, Entry)>")]
pub struct Manifest {
    entries: BTreeMap<Key, Entry>,
    names: BTreeSet<(FileId, Key)>,
    holders: HashMap<Content, FileId>,
}

impl Serialize for Manifest {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(&self.entries)
    }
}

/// Whiteouts and the pieces of the baseline have no inode of their own.
fn has_inode(entry: &Entry) -> bool {
    entry.stamp.id != 0
}

impl From<Vec<(Key, Entry)>> for Manifest {
    fn from(entries: Vec<(Key, Entry)>) -> Self {
        let inodes = || entries.iter().filter(|(_, entry)| has_inode(entry));
        let names = inodes().map(|(key, entry)| (entry.stamp.id, key.clone())).collect();
        let mut holders = HashMap::with_capacity_and_hasher(entries.len(), Default::default());
        let files = inodes().filter(|(_, entry)| entry.content > WHITEOUT);
        holders.extend(files.map(|(_, entry)| (entry.content, entry.stamp.id)));
        Self { entries: entries.into_iter().collect(), names, holders }
    }
}

impl Manifest {
    pub fn entries(&self) -> &BTreeMap<Key, Entry> {
        &self.entries
    }

    pub fn get(&self, key: &Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn names_of(&self, id: FileId) -> impl Iterator<Item = &Key> {
        let from = self.names.range((id, Key::first())..);
        from.take_while(move |it| it.0 == id).map(|it| &it.1)
    }

    pub fn of_inode(&self, id: FileId) -> Option<&Entry> {
        self.get(self.names_of(id).next()?)
    }

    /// The entries that have this content.
    pub fn holders(&self, content: Content) -> impl Iterator<Item = (&Key, &Entry)> {
        let names = self.holders.get(&content).into_iter().flat_map(|&id| self.names_of(id));
        let entries = names.filter_map(|key| self.entries.get_key_value(key));
        entries.filter(move |(_, entry)| entry.content == content)
    }

    /// Returns what the changed keys had before.
    pub fn apply(&mut self, changes: Changes) -> Vec<(Key, Option<Entry>)> {
        if self.entries.is_empty() {
            let before = changes.keys().map(|key| (key.clone(), None)).collect();
            *self = Vec::from_iter(changes.into_iter().filter_map(|it| Some((it.0, it.1?)))).into();
            return before;
        }
        let before =
            Vec::from_iter(changes.keys().map(|key| (key.clone(), self.entries.remove(key))));
        let old = || before.iter().filter_map(|(key, old)| Some((key, old.as_ref()?)));
        for (key, entry) in old() {
            self.names.remove(&(entry.stamp.id, key.clone()));
        }
        for (_, entry) in old() {
            if self.holders(entry.content).next().is_none() {
                self.holders.remove(&entry.content);
            }
        }
        for (key, entry) in changes.into_iter().filter_map(|it| Some((it.0, it.1?))) {
            if has_inode(&entry) {
                self.names.insert((entry.stamp.id, key.clone()));
            }
            if has_inode(&entry) && entry.content > WHITEOUT {
                self.holders.insert(entry.content, entry.stamp.id);
            }
            self.entries.insert(key, entry);
        }
        before
    }
}

/// A manifest with some changes laid over it.
#[derive(Clone, Default)]
pub struct State {
    pub head: Arc<Manifest>,
    pub changes: Arc<Changes>,
}

impl State {
    /// An upper that has only `root`.
    pub fn empty(root: Option<&Entry>) -> Self {
        let changes = Changes::from([(Key::root(Area::Upper), root.cloned())]);
        Self { head: Arc::default(), changes: changes.into() }
    }

    pub fn get(&self, key: &Key) -> Option<&Entry> {
        self.changes.get(key).map_or_else(|| self.head.get(key), Option::as_ref)
    }

    /// In the order of the keys.
    pub fn range(&self, keys: Range<Key>) -> impl Iterator<Item = (&Key, &Entry)> {
        let mut old = self.head.entries.range(keys.clone()).peekable();
        let mut new = self.changes.range(keys).peekable();
        let next = move || match (old.peek(), new.peek()) {
            (Some(kept), changed) if changed.is_none_or(|it| kept.0 < it.0) => old.next().map(Some),
            _ => {
                let (key, entry) = new.next()?;
                old.next_if(|it| it.0 == key);
                Some(entry.as_ref().map(|entry| (key, entry)))
            }
        };
        std::iter::from_fn(next).flatten()
    }

    pub fn area(&self, area: Area) -> impl Iterator<Item = (&Key, &Entry)> {
        self.range(Key::root(area).subtree())
    }

    /// The entries of a directory. What lies deeper costs nothing.
    pub fn children(&self, dir: &Key) -> Vec<(&Key, &Entry)> {
        let (mut rest, mut children) = (dir.below(), Vec::new());
        'seek: loop {
            for (key, entry) in self.range(rest.clone()) {
                children.push((key, entry));
                if entry.is_dir() {
                    rest.start = key.subtree().end;
                    continue 'seek;
                }
            }
            return children;
        }
    }

    /// The keys at which the two may differ, not in order, and some twice.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Key> {
        let are_related = Arc::ptr_eq(&self.head, &other.head);
        let of = move |it: &'a Self| {
            it.changes.keys().chain(it.head.entries.keys().take_while(move |_| !are_related))
        };
        of(self).chain(of(other)).filter(|key| !is_same(self.get(key), other.get(key)))
    }

    /// The baseline's bytes.
    pub fn baseline(&self) -> Vec<u8> {
        Vec::from_iter(self.area(Area::Baseline).map(|(_, piece)| &*piece.bytes)).concat()
    }
}

pub fn is_same(a: Option<&Entry>, b: Option<&Entry>) -> bool {
    a.zip(b).map_or(a.is_none() && b.is_none(), |(a, b)| a.is_same(b))
}
