//! Notices a program that reads the files of listed directories in turn, and guesses the next ones.
//!
//! The kernel does not say whether a guess was used. But if all were, the next READ is for the file
//! after them. Only that makes the guesses more, so wrong ones stay few beside the files read. The
//! same goes for guessing on into the directories that a walk would enter next.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use crate::listing;
use crate::node::{Node, Table};

pub const MOST_GUESSES: usize = 64;
const MOST_CROSSINGS: usize = 32;
/// A program sends no READ for an empty file, and may leave out a few others.
const MOST_SKIPPED: usize = 3;
/// One READ makes us look into no more directories, however many of them have no files.
const MOST_VISITS: usize = 48;
/// Sorting this many entries counts as one more.
const ENTRIES_PER_VISIT: usize = 32;
/// A walk returns to the directories above the one that it is in.
const MOST_DIRECTORIES: usize = 2 * MOST_VISITS;
/// A scan that is too large to be made on a guess is kept only among this many latest.
const MOST_LARGE: usize = 8;

/// The order of the listing, as for `find` and `tar`, and that of the names, as for `git` and `*`.
const ORDERS: usize = 2;

struct Scan {
    dir: u64,
    files: [Vec<u64>; ORDERS],
    subdirs: [Vec<u64>; ORDERS],
    /// Of each file among the files, and of each subdirectory among those.
    positions: HashMap<u64, [usize; ORDERS]>,
    /// The positions that were guessed since the last READ. The next guess is at its end.
    guessed: [Range<usize>; ORDERS],
}

#[derive(Default)]
pub struct Scans {
    /// The latest comes first.
    recent: VecDeque<Scan>,
    order: usize,
    /// How many files one READ may be followed by, and in how many other directories.
    guesses: usize,
    crossings: usize,
    /// How many files were guessed after the last READ.
    unconfirmed: usize,
    /// The directory in which the guesses ended, if that is another than they began in.
    expected: Option<u64>,
}

/// The nodes to read ahead. Those that are not taken from it are offered again.
pub struct Guesses<'a> {
    scans: &'a mut Scans,
    table: &'a Table,
    /// The directory that was scanned last.
    dir: Arc<Node>,
    files_left: usize,
    crossings_left: usize,
    visits_left: usize,
}

impl Scan {
    fn of(dir: &Node) -> Option<Self> {
        let directory = dir.directory().ok().filter(|directory| directory.take_scan())?;
        let mut children = directory.children();
        let (files, subdirs, positions, guessed) = Default::default();
        let mut scan = Self { dir: dir.id, files, subdirs, positions, guessed };
        children.sort_by_cached_key(|(name, _)| listing::hash(name));
        children.iter().for_each(|(_, node)| scan.push(0, node));
        children.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        children.iter().for_each(|(_, node)| scan.push(1, node));
        Some(scan)
    }

    fn push(&mut self, order: usize, node: &Node) {
        let ids = match node {
            _ if node.is_file() => &mut self.files[order],
            _ if node.is_dir() => &mut self.subdirs[order],
            _ => return,
        };
        self.positions.entry(node.id).or_default()[order] = ids.len();
        ids.push(node.id);
    }

    fn has(&self, dir: &Node, child: Option<&Node>) -> bool {
        self.dir == dir.id && child.is_none_or(|child| self.positions.contains_key(&child.id))
    }

    fn next_file(&self, order: usize) -> Option<u64> {
        self.files[order].get(self.guessed[order].end).copied()
    }
}

impl Scans {
    /// Makes the scan of `dir` the latest. One that lacks the entry `child` is made anew.
    fn visit(&mut self, dir: &Node, child: Option<&Node>) -> Option<&mut Scan> {
        let known = self.recent.iter().position(|scan| scan.dir == dir.id);
        let known = known.and_then(|index| self.recent.remove(index));
        let known = known.filter(|scan| scan.has(dir, child));
        self.recent.push_front(known.or_else(|| Scan::of(dir))?);
        self.recent.truncate(MOST_DIRECTORIES);
        let is_large = |scan: &Scan| scan.positions.len() > MOST_VISITS * ENTRIES_PER_VISIT;
        if self.recent.get(MOST_LARGE).is_some_and(is_large) {
            self.recent.remove(MOST_LARGE);
        }
        self.recent.front_mut()
    }

    /// Whether so many guesses were right that it is worth looking past the last batch.
    pub fn is_confident(&self) -> bool {
        self.guesses == MOST_GUESSES
    }

    /// The file after the last one that was guessed. One that is not `wanted` is offered again.
    pub fn go_on(
        &mut self,
        table: &Table,
        wanted: impl FnOnce(&Node) -> bool,
    ) -> Option<Arc<Node>> {
        let dir = table.get(self.recent.front()?.dir).ok()?;
        let crossings_left = self.crossings & !1;
        let next = Guesses {
            scans: self,
            table,
            dir,
            files_left: 1,
            crossings_left,
            visits_left: MOST_VISITS,
        }
        .next()?;
        if !wanted(&next) {
            self.recent.front_mut()?.guessed[self.order].end -= 1;
            return None;
        }
        Some(next)
    }

    /// A READ has come for a file from [`Self::go_on`], so the guesses before it were right.
    pub fn confirm(&mut self) {
        self.crossings = (2 * self.crossings + 1).min(MOST_CROSSINGS);
        (self.unconfirmed, self.expected) = (0, None);
    }

    /// Counts the first READ of `file`.
    pub fn first_read<'a>(&'a mut self, table: &'a Table, file: &Node) -> Option<Guesses<'a>> {
        let (dir, order) = (file.try_first_link()?.0, self.order);
        let scan = self.visit(&dir, Some(file))?;
        let at = *scan.positions.get(&file.id)?;
        // A file that was too large to be stored says nothing.
        if scan.guessed[order].contains(&at[order]) {
            return None;
        }
        let is_new = scan.guessed[order].end == 0;
        let follows = |&order: &usize| {
            at[order].checked_sub(scan.guessed[order].end).is_some_and(|gap| gap <= MOST_SKIPPED)
        };
        let followed = [order, (order + 1) % ORDERS].into_iter().find(follows);
        scan.guessed = at.map(|position| position + 1..position + 1);

        match self.expected.take() {
            Some(expected) if expected == dir.id && followed == Some(order) => {
                self.crossings = (2 * self.crossings + 1).min(MOST_CROSSINGS);
            }
            Some(_) => self.crossings /= 4,
            None => {}
        }
        let unconfirmed = std::mem::take(&mut self.unconfirmed);
        match followed {
            // A program that reads only the first file of each directory comes here too. So the
            // guesses get fewer, until they end within a directory, where they can be confirmed.
            Some(followed) if is_new && followed == order => {
                self.guesses = self.guesses.saturating_sub(unconfirmed / 2);
            }
            Some(followed) if followed == order => {
                self.guesses = (2 * self.guesses + 1).min(MOST_GUESSES);
            }
            Some(followed) if !is_new => (self.order, self.guesses) = (followed, 0),
            _ => self.guesses /= 8,
        }
        // The first hit may be chance.
        let (files_left, crossings_left) = (self.guesses & !1, self.crossings & !1);
        let visits_left = if files_left == 0 { 0 } else { MOST_VISITS };
        Some(Guesses { scans: self, table, dir, files_left, crossings_left, visits_left })
    }
}

impl Guesses<'_> {
    fn visit(&mut self, dir: &Node, child: Option<&Node>) -> Option<&mut Scan> {
        let is_known = self.scans.recent.iter().any(|scan| scan.has(dir, child));
        let to_sort = if is_known { 0 } else { dir.directory().ok()?.child_count() };
        self.visits_left = self.visits_left.checked_sub(1 + to_sort / ENTRIES_PER_VISIT)?;
        self.scans.visit(dir, child)
    }

    /// Goes to the directory that a walk enters after the present one, if all on the way are listed.
    fn cross(&mut self) -> Option<()> {
        let order = self.scans.order;
        let mut next = self.scans.recent.front()?.subdirs[order].first().copied();
        let mut left = self.dir.clone();
        while next.is_none() {
            let parent = left.try_first_link()?.0;
            let scan = self.visit(&parent, Some(&left))?;
            next = scan.subdirs[order].get(scan.positions.get(&left.id)?[order] + 1).copied();
            left = parent;
        }
        let dir = self.table.get(next?).ok()?;
        self.visit(&dir, None)?;
        self.dir = dir;
        Some(())
    }
}

impl Iterator for Guesses<'_> {
    type Item = Arc<Node>;

    fn next(&mut self) -> Option<Arc<Node>> {
        let (order, began_in) = (self.scans.order, self.dir.id);
        while self.scans.recent.front()?.next_file(order).is_none() {
            self.scans.expected = None;
            self.cross()?;
        }
        if self.dir.id != began_in {
            self.scans.expected = Some(self.dir.id);
            self.crossings_left = self.crossings_left.checked_sub(1)?;
        }
        self.files_left = self.files_left.checked_sub(1)?;
        let scan = self.scans.recent.front_mut()?;
        let id = scan.next_file(order)?;
        scan.guessed[order].end += 1;
        self.scans.unconfirmed += 1;
        // A file that the kernel has forgotten means that memory is short.
        self.table.get(id).ok()
    }
}
