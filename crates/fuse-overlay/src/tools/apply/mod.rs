//! Carrying out a merge in the topmost lower: all of it, or nothing.
//!
//! `plan` refuses what is known to fail. `stage` then readies all that is new, and `commit` puts it
//! in place by renames. Nothing is deleted yet: what a rename displaces waits in a slot, where it
//! is compared with the plan once more. Until that has passed, every step can be undone. Only then
//! does `retire` empty the upper, and `sweep` the slots.
//!
//! The merged tree is the same after every step, so after a kill another apply simply plans anew.
//! The rule behind that: a real name changes only while the upper covers it, and no inode is ever in
//! both layers. The journal and the baseline's expected records cover what that rule does not.

mod attributes;
mod commit;
mod guard;
mod order;
mod permit;
mod plan;
mod records;
mod retire;
mod seal;
mod stage;
mod staging;
mod sweep;
mod undo;
mod widen;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

pub use guard::SharedLower;
use host::{Error, Result, bail, ensure, failure};
use layer::{Cursor, DirLayer};
use order::Step;
pub(super) use plan::Plan;
pub use plan::{Request, Times, Usage};
use serde::{Deserialize, Serialize};
use stage::Prepared;
pub(super) use staging::STAGING_DIR;
use staging::Staging;
use sweep::{Slots, sweep};
use writeback::FileId;

use super::checkpoints::before_apply;
use super::flatten::make_self_contained;
use super::merge::{Item, Merge};
use super::selection::Take;
use super::{Context, Selection, has_index_entries};
use crate::node::Locator;
use crate::ops::Need;
use crate::overlay::Overlay;
use crate::sys::{self, Access, Errno, Handle, ResultExt};
use crate::tree::{Stale, Tree};
use crate::upper::{Journal, Upper};

/// What folding an upper layer into a lower one took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// The files, of any type but directory, that got their place in the lower layer without a copy.
    pub moved: u64,
    /// The files that had to be copied.
    pub copied: u64,
    /// The deletions that were carried out.
    pub deleted: u64,
    /// The directories that were renamed.
    pub renamed: u64,
}

/// One attempt to carry out a merge.
struct Attempt<'a> {
    overlay: &'a Overlay,
    upper: &'a Upper,
    top: &'a DirLayer,
    merge: &'a Merge<'a>,
    request: Request<'a>,
    steps: &'a [Step],
    journal: &'a Journal,
    /// In the topmost lower.
    real: Cursor<'a>,
    /// In the upper.
    ours: Cursor<'a>,
    /// One for each mount that changes.
    stagings: Vec<Staging>,
    /// By item.
    prepared: HashMap<usize, Prepared>,
}

/// Which of the upper's files may be renamed into the lower.
#[derive(Clone, Copy)]
enum Movable<'a> {
    /// Somebody can still write to these, other than by a name.
    AllBut(&'a HashSet<FileId>),
    None,
}

enum Failure {
    /// The real entry at this path has changed since the plan was made.
    Conflict(PathBuf),
    /// Something that no look can tell, such as a project quota, keeps files from being moved.
    CannotMove(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// What only a mounted overlay has to refuse.
pub fn check_live_apply(overlay: &Overlay) -> Result<()> {
    let upper = overlay.tree.writable().map_err(|_| read_only())?;
    ensure!(!overlay.shares_upper(), InUse, "another mount is using the upper layer";
        "unmount that one, and close its files");
    let session = upper.session.get().map_err(cannot_write_workdir)?;
    let state_dir = session.state_dir.place().describe();
    let layers = [upper.layer.root.place().describe(), state_dir.with_file_name("")];
    let mountpoint = overlay.tree.layers.reading.exclusions.mountpoint();
    let holds = |at: PathBuf| layers.iter().any(|dir| dir.is_absolute() && at.starts_with(dir));
    match mountpoint.is_some_and(|dir| holds(dir.place().describe())) {
        true => Err(mounted_inside()),
        false => Ok(()),
    }
}

/// Stops all requests meanwhile. `backed` gives the nodes that are passed through. The kernel's
/// caches must be expired whether or not the apply has succeeded.
pub fn apply(
    overlay: &Overlay,
    request: Request,
    backed: impl FnOnce() -> Vec<u64>,
) -> (Result<Applied>, Vec<Stale>) {
    let paused = overlay.tree.pause();
    let _changing = overlay.durability.begin_change();
    // An apply may first have to copy up, and is the way out for an upper that is full.
    let _uncapped = overlay.quota.suspend();
    let (mut outdated, mut stale) = (Vec::new(), Vec::new());
    let reload = || stale.extend(overlay.finish_reload(paused.reload(&[Vec::new()])));
    let applied = apply_paused(overlay, request, &backed(), reload, &mut outdated);
    stale.extend(overlay.finish_reload(paused.reload_after_apply(&outdated)));
    (applied, stale)
}

/// `outdated` gets the paths at which the merged tree shows another file from now on.
fn apply_paused(
    overlay: &Overlay,
    request: Request,
    backed: &[u64],
    reload: impl FnOnce(),
    outdated: &mut Vec<PathBuf>,
) -> Result<Applied> {
    let (tree, root) = (&*overlay.tree, Path::new("/"));
    let upper = tree.writable().map_err(|_| read_only())?;
    let top = guard::top_lower(overlay)?;
    let _exclusive = lock_top_lower(top, request.selection)?;
    // The paths may name just what an interrupted apply has deleted.
    if !tidy_after_interruption(overlay)? {
        request.selection.check(tree)?;
    }
    let mut plan = request.plan(overlay)?;
    overlay.preserver.before_any_change().map_err(cannot_write_workdir)?;
    overlay.begin_baseline();
    // Flattening copies what the mount has cached, which may be older than what the plan saw.
    if !plan.to_flatten.is_empty() {
        reload();
    }
    let mut flattened = HashSet::new();
    let mut has_index = has_index_entries(tree).doing("read the index of", root)?;
    while std::mem::take(&mut has_index) || !plan.to_flatten.is_empty() {
        if let Some(path) = plan.to_flatten.iter().find(|&path| !flattened.insert(path.clone())) {
            bail!(Conflict, "{path:?} keeps changing"; "apply again");
        }
        let stranded = plan.merge.stranded.iter().map(|it| it.key).collect();
        let flatten = || make_self_contained(overlay, upper, &plan.to_flatten);
        tree.caches.sightings.trusting_all_but(stranded, flatten)?;
        plan = request.plan(overlay)?;
    }
    copy_up_deleted_files(overlay)
        .map_err(|errno| Error::io("cannot keep a deleted file that is still open", errno))?;
    let taken = plan.merge.items.iter().filter(|item| item.take != Take::Nothing);
    let files = taken.clone().filter_map(Item::upper_stat).map(|it| tree.numbering.number(it));
    before_apply(overlay, files.collect(), taken.clone().any(|item| item.is_active))?;
    let exposed = hold_exposed(tree, upper, backed).doing("keep the open files of", root)?;
    let attempt = |plan: &Plan, movable, outdated: &mut _| {
        let session = upper.session.get().map_err(cannot_write_workdir)?;
        let journal = Journal::begin(&session.state_dir).map_err(cannot_write_workdir)?;
        let mut attempt = Attempt {
            overlay,
            upper,
            top,
            merge: &plan.merge,
            request,
            steps: &plan.steps,
            journal: &journal,
            real: Cursor::new(top),
            ours: Cursor::new(&upper.layer),
            stagings: Vec::new(),
            prepared: HashMap::new(),
        };
        attempt.run(movable, outdated)
    };
    let outcome = match attempt(&plan, Movable::AllBut(&exposed), outdated) {
        Err(Failure::CannotMove(_)) => attempt(&request.plan(overlay)?, Movable::None, outdated),
        outcome => outcome,
    };
    outcome.map_err(|failure| match failure {
        Failure::Conflict(path) => plan::refusal(&[plan.merge.reported(&path).into()]),
        Failure::CannotMove(error) | Failure::Other(error) => error,
    })
}

impl Attempt<'_> {
    fn run(&mut self, movable: Movable, outdated: &mut Vec<PathBuf>) -> Result<Applied, Failure> {
        let mut done = undo::Done::default();
        let staged = self.stage(movable);
        let committed = staged.and_then(|losses| self.commit(&mut done).map(|()| losses));
        let losses = match committed {
            Ok(losses) => losses,
            Err(failure) => return Err(self.roll_back(done, failure)),
        };
        // From here on the changes are in the real tree, and no failure can take them out again.
        losses.warn();
        self.warn_of_what_was_forced();
        let applied = self.count();
        outdated.extend(self.outdated());
        let retired = self.retire(&done);
        let settled = self.journal.settle().map_err(cannot_write_workdir);
        let sweep = |()| sweep(self.overlay, self.journal, &self.stagings, Slots::Verified);
        let swept = settled.and_then(sweep).and(retired);
        if let Err(error) = swept.and_then(|()| self.finish(&done)) {
            log::warn!("the changes are applied, but {error}; another apply tidies up");
        }
        Ok(applied)
    }
}

/// Returns whether an earlier apply had left anything.
fn tidy_after_interruption(overlay: &Overlay) -> Result<bool> {
    let find = || {
        overlay.pending_journal()?.iter().try_for_each(|it| overlay.mend_after_apply(it))?;
        Ok(overlay.work.as_deref().map(Journal::find).transpose()?.flatten())
    };
    let journal = find().doing("finish the last apply to", Path::new("/"))?;
    journal.iter().try_for_each(|journal| sweep(overlay, journal, &[], Slots::Unverified))?;
    Ok(journal.is_some())
}

/// Keeps other applies out from the first read of the lower to the last write.
fn lock_top_lower(top: &DirLayer, selection: &Selection) -> Result<Option<Handle>> {
    // All projects of all users lie in `/`. Where two applies meet, the commit finds a conflict.
    if guard::is_machine_root(top) && selection.is_narrow() {
        return Ok(None);
    }
    let lock = top.root.place().open(Access::Read).doing("open", &top.path)?;
    match lock.lock_soon() {
        Ok(true) => Ok(Some(lock)),
        Ok(false) => Err(failure!(InUse, "another apply or a mount is writing to {:?}", top.path;
            "wait for it to end")),
        // NFS cannot lock a directory that is open for reading. The lock in the staging directory
        // then fails in the same way, before any real name changes.
        Err(_) => Ok(None),
    }
}

/// Deleted lower files that are still open are about to lose their data, unless they already have.
fn copy_up_deleted_files(overlay: &Overlay) -> sys::Result<()> {
    for node in overlay.tree.table.nodes() {
        if node.is_file() && node.is_removed() && node.state().lower().is_some() {
            overlay.copy_up(&node, Need::Data).unless(&[Errno::STALE, Errno::NOENT])?;
        }
    }
    Ok(())
}

/// Finds the files that must not move, and keeps them within reach of their descriptors.
fn hold_exposed(tree: &Tree, upper: &Upper, backed: &[u64]) -> sys::Result<HashSet<FileId>> {
    for node in backed.iter().flat_map(|&id| tree.table.get(id)) {
        node.state().may_pass_through();
    }
    let mut exposed = HashSet::new();
    for node in tree.table.nodes().iter().filter(|node| !node.is_dir() && node.is_upper()) {
        let (passed_through, has_locator) = {
            let state = node.state();
            (state.was_passed_through(), state.locator().is_some())
        };
        if passed_through && !has_locator {
            let handle = tree.locate_upper(node)?;
            let locator = match tree.caches.fds.pin() {
                Some(pin) => Locator::Descriptor { handle, _pin: pin },
                None => {
                    let in_workdir = upper.session.reserve()?;
                    upper.link(&handle, in_workdir.slot())?;
                    Locator::WorkdirLink(in_workdir)
                }
            };
            node.state().keep_reachable(Some(Box::new(locator)));
        }
        if passed_through || has_locator {
            exposed.insert(node.upper_id()?);
        }
    }
    Ok(exposed)
}

fn cannot_write_workdir(errno: Errno) -> Error {
    Error::io("cannot write to the workdir", errno).remedy("free some space on its disk")
}

fn read_only() -> Error {
    failure!(InvalidInput, "the mount is read-only"; "unmount it, and name its layers")
}

/// A look at our own mount would wait for the apply to end.
fn mounted_inside() -> Error {
    failure!(InvalidInput, "the overlay is mounted on or inside its own upper or work directory";
        "unmount it, and name its layers")
}
