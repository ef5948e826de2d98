//! A tree in memory. An entry is keyed by its directory's identity, so moving a directory changes
//! two keys, whatever it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::edits::{Edit, read_acl};

pub const ROOT: u64 = 0;
/// Under this name a directory has its own attributes.
pub const ITSELF: &str = ".";

pub type Key = (u64, OsString);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// The directory that the name leads to. The other fields are then unused.
    pub dir: Option<u64>,
    /// Each write has a number of its own.
    pub content: u32,
    pub perm: u32,
    /// The user whom an ACL names.
    pub acl: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub value: Value,
    pub inode: u64,
    pub links: u64,
    pub ctime: i128,
}

#[derive(Clone, Debug, Default)]
pub struct Tree(pub BTreeMap<Key, Entry>);

pub fn itself(dir: u64) -> Key {
    (dir, ITSELF.into())
}

impl Tree {
    /// Leaves out an apply's staging directory.
    pub fn read(root: &Path) -> Self {
        let (mut tree, mut waiting) = (Self::default(), vec![(ROOT, root.to_owned())]);
        while let Some((dir, path)) = waiting.pop() {
            for name in fs::read_dir(&path).unwrap().map(|it| it.unwrap().file_name()) {
                if name.as_encoded_bytes().starts_with(b".wh..wh.") {
                    continue;
                }
                let path = path.join(&name);
                let stat = path.symlink_metadata().unwrap();
                // Some filesystems give an inode's number to the next one.
                let born = stat
                    .created()
                    .ok()
                    .and_then(|it| it.duration_since(std::time::UNIX_EPOCH).ok());
                let inode = stat.ino() ^ u64::from(born.unwrap_or_default().subsec_nanos()) << 32;
                let value =
                    Value { perm: stat.mode() & 0o7777, acl: read_acl(&path), ..Value::default() };
                let ctime =
                    i128::from(stat.ctime()) * 1_000_000_000 + i128::from(stat.ctime_nsec());
                let mut entry = Entry { value, inode, links: stat.nlink(), ctime };
                if stat.is_dir() {
                    tree.0.insert(itself(inode), entry);
                    let value = Value { dir: Some(inode), ..Value::default() };
                    entry = Entry { value, ..Entry::default() };
                    waiting.push((inode, path));
                } else {
                    let text = fs::read_to_string(&path).unwrap();
                    entry.value.content =
                        if text.is_empty() { u32::MAX } else { text.parse().unwrap() };
                }
                tree.0.insert((dir, name), entry);
            }
        }
        tree
    }

    pub fn value(&self, key: &Key) -> Option<Value> {
        self.0.get(key).map(|entry| entry.value)
    }

    pub fn set(&mut self, key: &Key, entry: Option<Entry>) {
        match entry {
            Some(entry) => self.0.insert(key.clone(), entry),
            None => self.0.remove(key),
        };
    }

    /// The keys in and below `dir`, with their paths from there.
    pub fn below(&self, dir: u64) -> Vec<(PathBuf, Key)> {
        self.below_within(dir, &[])
    }

    /// If each actor has moved a directory into the other's, one of those `above` comes again.
    fn below_within(&self, dir: u64, above: &[u64]) -> Vec<(PathBuf, Key)> {
        let above = [above, &[dir]].concat();
        let own = self.0.range((dir, OsString::new())..).take_while(|(key, _)| key.0 == dir);
        let with_inner = |(key, entry): (&Key, &Entry)| {
            let path = PathBuf::from(if key.1 == ITSELF { "".as_ref() } else { &*key.1 });
            let inner = entry
                .value
                .dir
                .into_iter()
                .filter(|dir| !above.contains(dir))
                .flat_map(|dir| self.below_within(dir, &above));
            let inner: Vec<_> = inner.map(|(rest, key)| (path.join(rest), key)).collect();
            [(path, key.clone())].into_iter().chain(inner)
        };
        own.flat_map(with_inner).collect()
    }

    /// A directory has its own attributes, and no content.
    pub fn by_path(&self) -> BTreeMap<PathBuf, Entry> {
        let entries = self
            .below(ROOT)
            .into_iter()
            .map(|(path, key)| (path.components().collect(), self.0[&key]));
        entries.filter(|(_, entry)| entry.value.dir.is_none()).collect()
    }

    pub fn values(&self) -> BTreeMap<PathBuf, Value> {
        self.by_path().into_iter().map(|(path, entry)| (path, entry.value)).collect()
    }

    /// Each path, and whether it is a directory.
    pub fn kinds(&self) -> BTreeSet<(PathBuf, bool)> {
        self.values().into_iter().map(|(path, value)| (path, value.content == 0)).collect()
    }

    pub fn files(&self) -> BTreeSet<(PathBuf, u32)> {
        let files = self.values().into_iter().map(|(path, value)| (path, value.content));
        files.filter(|(_, content)| *content != 0).collect()
    }

    /// The key of each name in `path`, as far as there are directories to look in.
    pub fn walk(&self, path: &Path) -> Vec<Key> {
        let mut dir = Some(ROOT);
        let step = |name: &std::ffi::OsStr| {
            let key = (dir?, name.to_owned());
            dir = self.value(&key).and_then(|value| value.dir);
            Some(key)
        };
        path.iter().map_while(step).collect()
    }

    fn key(&self, path: &Path) -> Option<Key> {
        self.walk(path).into_iter().nth(path.iter().count() - 1)
    }

    /// What `edit` does to each key that it touches, or `None` if it makes no sense. `number` is its
    /// own. `is_copied` says which files are the run's already. Any other one parts from its links.
    pub fn effects(
        &self,
        edit: &Edit,
        number: u32,
        is_copied: impl Fn(&Key) -> bool,
    ) -> Option<Vec<(Key, Option<Entry>)>> {
        let key = self.key(edit.paths()[0])?;
        let (id, old) = (u64::MAX - u64::from(number), self.0.get(&key).copied());
        let dir = old.and_then(|entry| entry.value.dir);
        let own =
            old.map(|old| Entry { inode: if is_copied(&key) { old.inode } else { id }, ..old });
        let new = |value| Some(Entry { value, inode: id, ..Entry::default() });
        let changing = |change: &dyn Fn(Value) -> Value| {
            let (key, own) = match dir {
                Some(dir) => (itself(dir), *self.0.get(&itself(dir))?),
                None => (key.clone(), own?),
            };
            let is_name =
                |it: &&Key| dir.is_none() && is_copied(it) && self.0[*it].inode == own.inode;
            let names = self.0.keys().filter(is_name).cloned().chain([key]);
            Some(names.map(|key| (key, Some(Entry { value: change(own.value), ..own }))).collect())
        };
        let removing = |dir: Option<u64>| {
            dir.into_iter()
                .flat_map(|dir| self.below(dir))
                .map(|(_, key)| (key, None))
                .collect::<Vec<_>>()
        };
        match edit {
            Edit::Write(_) | Edit::Save(_) if dir.is_some() => None,
            Edit::Write(_) if old.is_some() => changing(&|old| Value { content: number, ..old }),
            Edit::Write(_) | Edit::Save(_) => {
                Some(vec![(key, new(Value { content: number, perm: 0o644, ..Value::default() }))])
            }
            Edit::MakeDir(_) => old.is_none().then(|| {
                let name = new(Value { dir: Some(id), ..Value::default() });
                vec![(key, name), (itself(id), new(Value { perm: 0o755, ..Value::default() }))]
            }),
            Edit::Chmod(_, perm) => changing(&|old| Value { perm: *perm, ..old }),
            Edit::SetAcl(_, acl) => changing(&|old| Value { acl: Some(*acl), ..old }),
            Edit::Remove(_) => old.map(|_| [vec![(key, None)], removing(dir)].concat()),
            Edit::Link(_, to) => {
                let to = self.key(to).filter(|to| dir.is_none() && !self.0.contains_key(to))?;
                Some(vec![(key, Some(own?)), (to, own)])
            }
            Edit::Move(from, to) => {
                let target = self.key(to).filter(|_| !to.starts_with(from))?;
                let (own, replaced) = (own?, self.0.get(&target));
                let emptied = removing(replaced.and_then(|entry| entry.value.dir));
                let fits = |it: &Entry| match (dir, it.value.dir) {
                    (None, None) => it.inode != old.unwrap().inode,
                    (Some(_), Some(_)) => emptied.len() == 1,
                    _ => false,
                };
                let moved = dir.map(|dir| (itself(dir), self.0.get(&itself(dir)).copied()));
                let names = vec![(key, None), (target, Some(own))];
                replaced
                    .is_none_or(fits)
                    .then(|| [names, emptied.clone(), Vec::from_iter(moved)].concat())
            }
        }
    }
}
