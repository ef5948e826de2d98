//! The handle on layers that are not mounted.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Error, ErrorKind, Result, bail, ensure, failure};
use layer::format::index::is_entry_name;
use layer::has_temporary_modes;

use super::changes::{changes, direct_changes};
use super::check::{Dangling, check, survey_workdir};
use super::checkpoints::verify;
use super::flatten::flatten;
use super::prune::{empty_placeholders, remove_if_empty};
use super::unfollowed::refuse_privileged_workdir;
use super::{
    Applied, Change, Context, Flattened, Outside, Problem, Request, Review, Selection, SharedLower,
    Times, Usage, apply, export, no_upper,
};
use crate::durability::LeftRecords;
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::{Access, Handle, ResultExt};
use crate::upper::{CHECKPOINTS_DIR, Index, STATE_DIR, Upper};

const RECOVER: &str = "recover it with `tricklefs check --repair`, or with a writable mount";

/// The layers of an overlay that is not mounted. None of this needs FUSE.
///
/// The options should be those of the mount that wrote the upper layer, at least its id mappings
/// and `userxattr`. A missing workdir is made for as long as it is needed.
///
/// ```no_run
/// use fuse_overlay::{Layers, Options};
///
/// let layers = Layers::new(&Options::new().lower("image").upper("upper").work("work"))?;
/// for change in layers.changes()? {
///     println!("{:?} {}", change.kind, change.path.display());
/// }
/// layers.export(std::fs::File::create("layer.tar")?, None)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Layers {
    options: Options,
    times: Times,
    outside: Option<Arc<Outside>>,
    placeholders: Vec<PathBuf>,
}

impl Layers {
    /// Fails if the options name no upper layer, or one whose markers only root can read.
    pub fn new(options: &Options) -> Result<Self> {
        options.upper.as_ref().ok_or_else(no_upper)?;
        refuse_privileged_workdir(options)?;
        let mut options = options.clone();
        let index = options.work.as_ref().and_then(|work| fs::read_dir(work.join(Index::DIR)).ok());
        options.index |=
            index.into_iter().flatten().flatten().any(|entry| is_entry_name(&entry.file_name()));
        Ok(Self::of(options))
    }

    fn of(options: Options) -> Self {
        Self { options, times: Times::OfTheRun, outside: None, placeholders: Vec::new() }
    }

    /// Makes an apply give the files that the run wrote the present time, in the order that they
    /// had, so that a build notices them. A time that the run set to the past stays.
    #[must_use]
    pub fn renewing_times(self) -> Self {
        Self { times: Times::OfTheApply, ..self }
    }

    /// Lets an apply in a user namespace keep the groups and ACL entries that cannot be named there.
    #[must_use]
    pub fn helped_by(self, outside: Outside) -> Self {
        Self { outside: Some(Arc::new(outside)), ..self }
    }

    /// Has changes and exports read as if [`Self::remove_if_empty`] had been called with these.
    #[doc(hidden)]
    #[must_use]
    pub fn with_placeholders(self, placeholders: Vec<PathBuf>) -> Self {
        Self { placeholders, ..self }
    }

    fn request<'a>(&'a self, selection: &'a Selection, shared: SharedLower) -> Request<'a> {
        let (times, outside) = (self.times, self.outside.as_deref());
        Request { times, outside, ..Request::new(selection, shared, Usage::Unmounted) }
    }

    /// Like [`Mount::changes`](crate::Mount::changes).
    pub fn changes(&self) -> Result<Vec<Change>> {
        changes(&self.read()?.tree)
    }

    /// Like [`changes`](Self::changes), without the directories whose entries or mtime alone have changed.
    pub fn direct_changes(&self) -> Result<Vec<Change>> {
        direct_changes(&self.read()?.tree)
    }

    /// Removes each of the `paths` that is an empty file or directory, or holds only others of them.
    /// The directories around them keep their times.
    #[doc(hidden)]
    pub fn remove_if_empty(&self, paths: &[PathBuf]) -> Result<()> {
        self.write(|overlay, _| remove_if_empty(overlay, paths))
    }

    /// Like [`Mount::export`](crate::Mount::export).
    pub fn export(&self, mut out: impl Write, latest_mtime: Option<i64>) -> Result<()> {
        export(&self.read()?.tree, &mut out, latest_mtime)
    }

    /// Like [`Mount::apply`](crate::Mount::apply). Fails if a daemon is serving the upper layer.
    pub fn apply(&self, shared: SharedLower) -> Result<Applied> {
        self.apply_of(&Selection::default(), shared)
    }

    pub(crate) fn apply_of(&self, selection: &Selection, shared: SharedLower) -> Result<Applied> {
        let request = self.request(selection, shared);
        request.check(&*self.read()?)?;
        self.write(|overlay, _| apply(overlay, request, Vec::new).0)
    }

    /// Like [`Mount::plan_apply`](crate::Mount::plan_apply).
    pub fn plan_apply(&self, shared: SharedLower) -> Result<Vec<Change>> {
        self.plan_apply_of(&Selection::default(), shared)
    }

    pub(crate) fn plan_apply_of(&self, of: &Selection, shared: SharedLower) -> Result<Vec<Change>> {
        let overlay = self.read()?;
        let merge = self.request(of, shared).rehearse(&overlay)?;
        self.refuse_if_served()?;
        Ok(Review::of(merge, of)?.changes())
    }

    /// Rewrites the upper layer so that any overlay shows the same tree: renamed directories and
    /// metadata-only files get their content, and whiteouts the kernel's form.
    pub fn flatten(&self) -> Result<Flattened> {
        self.write(|overlay, upper| {
            overlay
                .preserver
                .before_any_change()
                .doing("read the checkpoints of", Path::new("/"))?;
            flatten(overlay, upper)
        })
    }

    /// Lists what is wrong with the upper layer and the workdir, and changes nothing.
    pub fn check(&self) -> Result<Vec<Problem>> {
        let overlay = self.read_as_it_is()?;
        self.refuse_if_served()?;
        let in_layers = [check(&overlay, Dangling::Keep)?, verify(&overlay, false)?].concat();
        Ok(sorted([self.leftovers()?, in_layers].concat()))
    }

    /// Like [`check`](Self::check), and mends what can be mended without losing data.
    pub fn repair(&self) -> Result<Vec<Problem>> {
        self.mend(Dangling::Keep)
    }

    /// Like [`repair`](Self::repair), and gives up the content of each renamed directory whose origin
    /// is in no lower layer. With the wrong lower layers, that loses it. Damaged checkpoints are deleted.
    pub fn force_repair(&self) -> Result<Vec<Problem>> {
        self.mend(Dangling::Drop)
    }

    fn mend(&self, dangling: Dangling) -> Result<Vec<Problem>> {
        let mut problems = self.leftovers()?;
        let in_layers = self.write(|overlay, _| {
            overlay
                .preserver
                .before_any_change()
                .doing("read the checkpoints of", Path::new("/"))?;
            Ok([check(overlay, dangling)?, verify(overlay, dangling == Dangling::Drop)?].concat())
        })?;
        // Recovery keeps its records while a directory cannot be read, and that may be over now.
        if in_layers.iter().any(|problem| problem.repaired) && !self.leftovers()?.is_empty() {
            self.write(|_, _| Ok(()))?;
        }
        let remaining = self.leftovers()?;
        problems.iter_mut().for_each(|problem| problem.repaired = !remaining.contains(problem));
        Ok(sorted([problems, in_layers].concat()))
    }

    fn leftovers(&self) -> Result<Vec<Problem>> {
        self.options.work.as_deref().map_or(Ok(Vec::new()), survey_workdir)
    }

    /// For the `overlay` of a read-only mount, which mends nothing.
    pub(crate) fn refuse_if_unrecovered(overlay: &Overlay) -> Result<()> {
        let options = Options::clone(&overlay.options);
        if options.upper.is_none() || has_closed_workdir(&options) {
            return Ok(());
        }
        let layers = Self::of(options);
        let Some((state_dir, is_interrupted)) = layers.survey(overlay)? else { return Ok(()) };
        ensure!(!is_interrupted || layers.refuse_if_served().is_err(), Conflict,
            "an apply or a restore was interrupted, and the upper layer may show the wrong files"; "{RECOVER}");
        layers.refuse_if_incomplete(overlay, &state_dir)
    }

    /// Our directory in the workdir, and whether an apply or a restore has stopped half way.
    fn survey(&self, overlay: &Overlay) -> Result<Option<(Handle, bool)>> {
        let survey = |work: &Handle| {
            let Some(dir) = work.open_dir(OsStr::new(STATE_DIR)).found()? else { return Ok(None) };
            let is_interrupted = overlay.pending_journal()?.is_some()
                || overlay.preserver.has_plan()?
                || has_temporary_modes(&dir)?;
            Ok(Some((dir, is_interrupted)))
        };
        let state = overlay.work.as_deref().map_or(Ok(None), survey);
        state.doing("read", self.work_path())
    }

    fn work_path(&self) -> &Path {
        self.options.work.as_deref().unwrap_or(Path::new(""))
    }

    /// Recovery is left to a writer, since with the wrong layers it would do harm.
    fn refuse_if_incomplete(&self, overlay: &Overlay, state_dir: &Handle) -> Result<()> {
        let records = LeftRecords::in_workdir(state_dir).doing("read", self.work_path())?;
        if records.is_empty() || self.refuse_if_served().is_err() {
            return Ok(());
        }
        let found = overlay.durability.find_incomplete(&records);
        match found.doing("follow the records in", self.work_path())? {
            Some(file) => bail!(Conflict, "a crash has left {file:?} incomplete"; "{RECOVER}"),
            None => Ok(()),
        }
    }

    pub(crate) fn read(&self) -> Result<Arc<Overlay>> {
        let overlay = self.read_mended()?;
        let empty = empty_placeholders(&overlay, &self.placeholders)?;
        overlay.tree.placeholders.get_or_init(|| empty.into_iter().collect());
        Ok(overlay)
    }

    /// First mends an upper that an interrupted apply or restore may have left showing the wrong files or modes.
    fn read_mended(&self) -> Result<Arc<Overlay>> {
        let mut overlay = self.read_as_it_is()?;
        let Some((state_dir, is_interrupted)) = self.survey(&overlay)? else { return Ok(overlay) };
        if is_interrupted && self.refuse_if_served().is_ok() {
            self.write(|_, _| Ok(()))?;
            overlay = self.read_as_it_is()?;
        }
        self.refuse_if_incomplete(&overlay, &state_dir)?;
        // A daemon would show a mode that we widen.
        let upper = overlay.tree.upper_layer().map_err(|_| no_upper())?;
        if upper.root.place().open(Access::Read).and_then(|root| root.try_lock()) == Ok(true) {
            upper.note_modes_in(Arc::new(state_dir));
        }
        Ok(overlay)
    }

    fn read_as_it_is(&self) -> Result<Arc<Overlay>> {
        let mut options = self.options.clone();
        options.read_only = true;
        options.work.take_if(|work| !work.exists() || has_closed_workdir(&self.options));
        Overlay::open(&options, None)
    }

    fn in_use(&self) -> Error {
        let upper = self.options.upper.as_deref().unwrap_or(Path::new(""));
        failure!(InUse, "the upper layer {upper:?} is mounted"; "unmount it first")
    }

    pub(crate) fn refuse_if_served(&self) -> Result<()> {
        let upper = self.options.upper.as_deref().ok_or_else(no_upper)?;
        // Where directories cannot be locked, nobody can tell.
        match Handle::open_root(upper).doing("open", upper)?.lock_soon() {
            Ok(false) => Err(self.in_use()),
            _ => Ok(()),
        }
    }

    pub(crate) fn write<T>(&self, change: impl FnOnce(&Overlay, &Upper) -> Result<T>) -> Result<T> {
        self.refuse_if_served()?;
        let _work = self.options.work.as_deref().map(TemporaryDir::ensure).transpose()?;
        let mut options = self.options.clone();
        (options.read_only, options.volatile, options.metacopy) = (false, false, false);
        options.cap = Default::default();
        let overlay = Overlay::open(&options, None)?;
        // A daemon may have come since we looked.
        let outcome = match overlay.tree.writable() {
            Ok(upper) if !overlay.shares_upper() => change(&overlay, upper),
            _ => Err(self.in_use()),
        };
        let drained = overlay.drain(None);
        if drained.as_ref().is_ok_and(|drained| drained.complete) {
            overlay.abandon();
        }
        let outcome = outcome?;
        drained.map_err(|error| {
            Error::io("some changes are not durable", error).with_kind(ErrorKind::NotDurable)
        })?;
        Ok(outcome)
    }
}

/// Another user's upper is read as any layer is, without what its mounts have noted, unless it has an index.
fn has_closed_workdir(options: &Options) -> bool {
    let is_closed = |work: &PathBuf| {
        fs::read_dir(work.join(STATE_DIR))
            .is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
    };
    !options.index && options.work.as_ref().is_some_and(is_closed)
}

/// Whether the workdir has checkpoints. This opens no layer.
#[doc(hidden)]
pub fn has_checkpoints(options: &Options) -> bool {
    options.work.as_ref().is_some_and(|work| work.join(STATE_DIR).join(CHECKPOINTS_DIR).exists())
}

fn sorted(mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.sort_by(|a, b| a.path.cmp(&b.path));
    problems
}

/// A directory that is removed again if it had to be made, and is empty.
struct TemporaryDir<'a>(Option<&'a Path>);

impl<'a> TemporaryDir<'a> {
    fn ensure(path: &'a Path) -> Result<Self> {
        match fs::create_dir(path) {
            Ok(()) => Ok(Self(Some(path))),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(Self(None)),
            Err(error) => Err(Error::io(format!("cannot create the workdir {path:?}"), error)
                .remedy("name one on the upper's filesystem")),
        }
    }
}

impl Drop for TemporaryDir<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.map(fs::remove_dir) {
            log::debug!("leaving the workdir: {error}");
        }
    }
}
