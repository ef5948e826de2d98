//! Whether a lower entry that the upper is about to hide is the one that the mount began with.
//!
//! The daemon hears of no read from the kernel's cache, so it goes by time: an entry that has
//! changed since the mount, or since a `refresh` of it, is in doubt. Sightings correct that rule.
//! Sightings excuse what `apply` wrote and what only lost a link, and they reveal what leaves no time
//! behind: a name that is gone, and the old files in a directory that was moved here.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use layer::format::{digest, time_key};
use parking_lot::Mutex;

use super::permissions::Permissions;
use super::{Lower, LowerDir, LowerEntry, LowerFile, Stack};
use crate::base::{PathKey, Trust};
use crate::saved::schema::{Refreshed, Sighting, Witness};
use crate::saved::{SINGLE, Saved};
use crate::sys::{Name, Result, Stat, has_changed_since, nanoseconds, now};

/// Past this many sightings, no more forgotten names are remembered. They take about 1 MiB.
const MOST_FORGOTTEN: usize = 28_000;
/// Past this many, the older half is dropped.
const MOST: usize = 900_000;

/// A `refresh` looks at this many entries below each of its paths.
const MOST_SEARCHED: usize = 4096;

/// What is known of a name. Each subject has a key of its own.
#[derive(Clone, Copy)]
enum Subject {
    Version,
    /// `refresh` has covered it, and all below it.
    Refresh,
    /// `refresh` has passed through this directory.
    Passage,
    /// This directory was put here while the mount ran.
    Arrival,
}

pub struct Sightings {
    /// A leaf, but for the saved state.
    known: Mutex<Known>,
    saved: Saved,
}

struct Known {
    mounted: i64,
    /// The mount, or the last `refresh` of everything.
    since: i64,
    by_key: HashMap<u64, Sighting>,
    /// An apply is copying entries up only to move them, and has found just these to be in doubt.
    doubted: Option<HashSet<PathKey>>,
}

/// Names are keyed by their directory's inode, which stays when `apply` renames the directory.
fn key(dir_ino: u64, depth: usize, name: &OsStr, subject: Subject) -> u64 {
    let dir = digest(&[dir_ino, (depth as u64) << 2 | subject as u64]);
    PathKey::seeded(dir).child(name).into()
}

fn key_in(dir: &LowerDir, name: &OsStr, subject: Subject) -> u64 {
    key(dir.ino(), dir.depth(), name, subject)
}

fn key_of_inode(ino: u64) -> u64 {
    key(ino, 0, OsStr::new(""), Subject::Version)
}

impl Sighting {
    fn of(dir: &LowerDir, stat: &Stat, witness: Witness) -> Self {
        let (stamp, detail) = match stat.is_dir() {
            true => (stat.ino as u32, Permissions::of(stat).key()),
            false => (dir.stamp(stat) ^ Permissions::of(stat).key(), time_key(stat.ctime)),
        };
        Self { at: now(), witness, stamp, detail, content: 0 }
    }
}

impl Known {
    fn time_of(&self, dir: &LowerDir, name: &OsStr, subject: Subject) -> Option<i64> {
        self.by_key.get(&key_in(dir, name, subject)).map(|it| it.at)
    }

    /// The latest time at which `subject` was noted of the name or of a directory above it.
    fn latest(&self, dir: &LowerDir, name: &OsStr, subject: Subject) -> Option<i64> {
        let lineage = std::iter::successors(Some((dir, name)), |(dir, _)| dir.place_in_parent());
        let lineage = lineage.take_while(|_| !self.by_key.is_empty());
        lineage.filter_map(|(dir, name)| self.time_of(dir, name, subject)).max()
    }

    fn since(&self, dir: &LowerDir, name: &OsStr) -> i64 {
        self.latest(dir, name, Subject::Refresh).map_or(self.since, |at| at.max(self.since))
    }

    /// The version that the name has had since it was last refreshed.
    fn version(&self, dir: &LowerDir, name: &OsStr) -> Option<Sighting> {
        let sighting = self.by_key.get(&key_in(dir, name, Subject::Version))?;
        (sighting.at >= self.since(dir, name)).then_some(*sighting)
    }

    fn has_arrived(&self, dir: &LowerDir, name: &OsStr) -> bool {
        self.latest(dir, name, Subject::Arrival).is_some_and(|at| at >= self.since(dir, name))
    }
}

impl Sightings {
    /// All but the forgotten names are saved.
    pub fn new(saved: &Saved) -> Self {
        let start = now();
        let Refreshed { mounted, since } =
            saved.get(SINGLE).unwrap_or(Refreshed { mounted: start, since: start });
        saved.put(SINGLE, &Refreshed { mounted, since });
        let known =
            Known { mounted, since, by_key: saved.all().into_iter().collect(), doubted: None };
        Self { known: known.into(), saved: saved.clone() }
    }

    fn drop_before(&self, known: &mut Known, time: i64) {
        for (key, _) in known.by_key.extract_if(|_, sighting| sighting.at <= time) {
            self.saved.remove::<Sighting>(key);
        }
        known.by_key.shrink_to_fit();
    }

    fn put(&self, known: &mut Known, key: u64, sighting: Sighting) {
        if known.by_key.len() >= MOST {
            let mut times: Vec<_> = known.by_key.values().map(|it| it.at).collect();
            self.drop_before(known, *times.select_nth_unstable(MOST / 2).1);
        }
        self.saved.put(key, &sighting);
        known.by_key.insert(key, sighting);
    }

    fn mark(&self, known: &mut Known, key: u64) {
        self.put(known, key, Sighting { at: now(), ..Sighting::default() });
    }

    /// When the mount began, or all of it was last refreshed.
    pub fn since(&self) -> i64 {
        self.known.lock().since
    }

    /// Whether the entry came or changed while the mount ran, as an executor's inputs do.
    pub fn is_recent(&self, stat: &Stat) -> bool {
        has_changed_since(stat.ctime, self.known.lock().mounted)
    }

    pub fn all_refreshed(&self) {
        let mut known = self.known.lock();
        known.since = now();
        self.drop_before(&mut known, i64::MAX);
        self.saved.put(SINGLE, &Refreshed { mounted: known.mounted, since: known.since });
    }

    /// `refresh` has got to `name` in `dir`. With `is_last` it covers all below it.
    pub fn refreshed(&self, dir: &Stack, name: &OsStr, is_last: bool) {
        let subject = if is_last { Subject::Refresh } else { Subject::Passage };
        let mut known = self.known.lock();
        dir.dirs().iter().for_each(|dir| self.mark(&mut known, key_in(dir, name, subject)));
    }

    /// Notes which files have other hard links, at and below `name` or in all of `dir`. Once such a
    /// file has lost them, nothing else explains its ctime.
    pub fn look_for_links(&self, dir: Arc<Stack>, name: Option<&OsStr>) {
        let mut waiting = VecDeque::from([(dir, name.map(Name::from))]);
        let mut budget = MOST_SEARCHED;
        while let Some((dir, name)) = waiting.pop_front() {
            // What cannot be read is in doubt at worst.
            let Some(name) = name else {
                let listing = dir.listing().unwrap_or_default();
                let names = listing.after(0).take(budget).map(|entry| Name::from(entry.name));
                let names: Vec<_> = names.collect();
                budget -= names.len();
                waiting.extend(names.into_iter().map(|name| (dir.clone(), Some(name))));
                continue;
            };
            match dir.lookup(&name).ok().flatten() {
                Some(LowerEntry { lower: Lower::Dir(stack), .. }) if budget > 0 => {
                    waiting.push_back((stack, None));
                }
                Some(LowerEntry { lower: Lower::File(file), stat }) if stat.nlink > 1 => {
                    let sighting = Sighting::of(file.dir(), &stat, Witness::Linked);
                    let key = key_in(file.dir(), &name, Subject::Version);
                    self.put(&mut self.known.lock(), key, sighting);
                }
                _ => {}
            }
        }
    }

    /// No node stands for `lower` any more, though programs may still know what it was.
    pub fn forgotten(&self, lower: &Lower) {
        let Some((dir, name)) = lower.place_in_parent() else { return };
        let mut known = self.known.lock();
        let key = key_in(dir, name, Subject::Version);
        let is_wanted = match known.by_key.contains_key(&key) {
            true => known.version(dir, name).is_none(),
            false => known.by_key.len() < MOST_FORGOTTEN,
        };
        if !is_wanted {
            return;
        }
        let (witness, stamp, detail) = match lower {
            Lower::Dir(stack) => (Witness::Lookup, stack.top().ino() as u32, 0),
            Lower::File(file) => {
                let witness = if file.was_linked() { Witness::Linked } else { Witness::Lookup };
                (witness, file.stamp() ^ file.permissions_key(), 0)
            }
        };
        known.by_key.insert(key, Sighting { at: now(), witness, stamp, detail, content: 0 });
    }

    /// An apply has left `stat` at `name`, in the directory `dir_ino` of the topmost lower `top`.
    pub fn applied(
        &self,
        top: &LowerDir,
        (dir_ino, name): (u64, &OsStr),
        stat: &Stat,
        content: Option<u64>,
    ) {
        let content = content.map_or(0, |hash| hash as u32 | 1);
        let sighting = Sighting { content, ..Sighting::of(top, stat, Witness::Apply) };
        self.put(&mut self.known.lock(), key(dir_ino, 0, name, Subject::Version), sighting);
    }

    /// An apply has taken `lower` from its name.
    pub fn removed(&self, lower: &Lower) {
        let Some((dir, name)) = lower.place_in_parent() else { return };
        let key = key_in(dir, name, Subject::Version);
        if self.known.lock().by_key.remove(&key).is_some() {
            self.saved.remove::<Sighting>(key);
        }
    }

    /// An apply has taken one of several names from the file `ino`, and so moved its ctime.
    pub fn lost_link(&self, ino: u64) {
        self.mark(&mut self.known.lock(), key_of_inode(ino));
    }

    /// An apply has moved the directory `from` to `name` in the directory `dir_ino`.
    pub fn renamed(&self, from: &LowerDir, (dir_ino, name): (u64, &OsStr)) {
        let mut known = self.known.lock();
        let at = from.place_in_parent().and_then(|it| known.latest(it.0, it.1, Subject::Refresh));
        if let Some(at) = at {
            let key = key(dir_ino, 0, name, Subject::Refresh);
            self.put(&mut known, key, Sighting { at, ..Sighting::default() });
        }
    }

    /// Runs `work`, whose copy-ups take the lower entries as they are now, but for the `doubted` files.
    pub fn trusting_all_but<T>(&self, doubted: HashSet<PathKey>, work: impl FnOnce() -> T) -> T {
        self.known.lock().doubted = Some(doubted);
        let outcome = work();
        self.known.lock().doubted = None;
        outcome
    }

    /// Whether the mount has shown a lower entry under `name`, which is free now.
    pub fn has_vanished(&self, dir: &Stack, name: &OsStr) -> bool {
        let known = self.known.lock();
        !known.by_key.is_empty() && dir.dirs().iter().any(|dir| known.version(dir, name).is_some())
    }

    /// `stat` is what the name of `file` leads to now, and `content` a hash of its data.
    pub fn judge_file(
        &self,
        file: &LowerFile,
        key: PathKey,
        stat: &Stat,
        content: Option<u64>,
    ) -> Trust {
        let (known, dir, name) = (self.known.lock(), file.dir(), file.name());
        let (since, seen) = (known.since(dir, name), known.version(dir, name));
        let now = Sighting::of(dir, stat, Witness::Lookup);
        let is_other = now.stamp != file.stamp() ^ file.permissions_key()
            || seen.is_some_and(|seen| seen.stamp != now.stamp)
            || known.has_arrived(dir, name);
        let has_old_data =
            [stat.mtime].into_iter().chain(stat.btime).all(|it| !has_changed_since(it, since));
        let had_links = stat.nlink > 1
            || file.was_linked()
            || known.by_key.contains_key(&key_of_inode(stat.ino));
        let is_excused = match seen.zip(content) {
            Some((seen, hash)) if seen.content != 0 => seen.content == hash as u32 | 1,
            _ => match seen.map(|seen| (seen.witness, seen.detail)) {
                Some((Witness::Apply, ctime)) => ctime == now.detail || had_links,
                Some((Witness::Linked, _)) => has_old_data,
                Some((Witness::Lookup | Witness::Judgement, _)) | None => has_old_data && had_links,
            },
        };
        let is_base = match &known.doubted {
            Some(doubted) => !doubted.contains(&key),
            None => !is_other && (is_excused || !has_changed_since(stat.ctime, since)),
        };
        if is_base { Trust::Certain } else { Trust::Doubtful }
    }

    /// `stat` is what `top` has now. The caller holds no lock of the descriptor cache.
    pub fn judge_dir(&self, top: &LowerDir, stat: &Stat) -> Result<Trust> {
        let Some((dir, name)) = top.place_in_parent() else { return Ok(Trust::Certain) };
        let known = self.known.lock();
        let (now, seen) = (Sighting::of(dir, stat, Witness::Lookup), known.version(dir, name));
        let since = known.since(dir, name);
        let since = known.time_of(dir, name, Subject::Passage).map_or(since, |at| at.max(since));
        let is_swapped = top.ino() != stat.ino || seen.is_some_and(|seen| seen.stamp != now.stamp);
        let is_applied =
            seen.is_some_and(|it| it.witness == Witness::Apply && it.detail == now.detail);
        if known.doubted.is_some() {
            return Ok(Trust::Certain);
        }
        if known.has_arrived(dir, name) {
            return Ok(Trust::Doubtful);
        }
        if !is_swapped && (is_applied || !has_changed_since(stat.ctime, since)) {
            return Ok(Trust::Certain);
        }
        drop(known);
        // A change of entries sets both times. A rename sets only the ctime, and the new parent's mtime.
        let has_new_attributes = stat.ctime != stat.mtime;
        let has_new_name = || Ok(nanoseconds(dir.stat()?.mtime) >= nanoseconds(stat.ctime));
        let is_new = stat.btime.is_some_and(|born| has_changed_since(born, since));
        let has_stayed =
            seen.is_some_and(|it| matches!(it.witness, Witness::Apply | Witness::Judgement));
        if is_swapped || !is_new && !has_stayed && has_new_attributes && has_new_name()? {
            self.mark(&mut self.known.lock(), key_in(dir, name, Subject::Arrival));
        } else if has_new_attributes {
            let sighting = Sighting { witness: Witness::Judgement, ..now };
            self.put(&mut self.known.lock(), key_in(dir, name, Subject::Version), sighting);
        }
        Ok(if is_swapped || is_new || has_new_attributes {
            Trust::Doubtful
        } else {
            Trust::Touched
        })
    }
}
