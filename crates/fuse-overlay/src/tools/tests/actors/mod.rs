//! Two actors take random steps on one tree: a run through an overlay, and the user in its lower.
//!
//! An apply gives the three-way merge, or refuses and changes nothing. It refuses only where both
//! have touched an entry. Whatever happens, and also under `--force`, none of the user's work is lost.

mod edits;
mod model;
mod tree;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use edits::{Edit, Pick, edits};
use host::Result;
use model::Model;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tree::Tree;

use super::properties::{config, stored_entries};
use super::world::World;
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{self, Errno, fault};
use crate::tools::{Request, Selection, SharedLower, Usage};

const SETTINGS: &[&str] = &[
    "",
    "",
    "userxattr",
    "metacopy=on",
    "disable=whiteout_devices",
    "disable=rename_flags:rename_whiteout",
    "disable=upper_xattrs",
];
const START: &[&str] = &["a/", "a/a", "a/b/", "a/b/a", "a/b/b", "b/", "b/c", "b/d/", "c"];

#[derive(Clone, Debug)]
enum Mishap {
    /// One call fails.
    Error,
    Kill,
    /// The user goes on working.
    Race(Edit<Pick>),
}

#[derive(Clone, Debug)]
struct Apply {
    usage: Usage,
    part: Option<Index>,
    /// With its place among the system calls.
    mishap: Option<(f64, Mishap)>,
}

#[derive(Clone, Debug)]
enum Step {
    Run(Edit<Pick>),
    User(Edit<Pick>),
    /// The run reads the whole tree, and the kernel keeps its nodes.
    Look,
    Forget,
    Remount,
    Apply(Apply),
}

fn applies(part: f64) -> impl Strategy<Value = Apply> {
    let mishaps =
        prop_oneof![Just(Mishap::Error), Just(Mishap::Kill), edits().prop_map(Mishap::Race)];
    // The first third of the calls only plans.
    let moments = prop_oneof![1 => 0.0..0.33, 8 => 0.33..1.0];
    let (part, mishap) =
        (prop::option::weighted(part, any::<Index>()), prop::option::of((moments, mishaps)));
    (select(&[Usage::Mounted, Usage::Unmounted]), part, mishap)
        .prop_map(|(usage, part, mishap)| Apply { usage, part, mishap })
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        9 => edits().prop_map(Step::Run),
        4 => edits().prop_map(Step::User),
        2 => select(&[Step::Look, Step::Look, Step::Forget]),
        2 => Just(Step::Remount),
        2 => applies(0.6).prop_map(Step::Apply),
    ];
    prop::collection::vec(step, 1..14)
}

/// The real tree, and what the user expects to find there.
struct User {
    root: PathBuf,
    writes: u32,
    /// The files that the run has started from, and may therefore replace and remove.
    base: BTreeSet<(PathBuf, u32)>,
    /// The contents of the other files.
    work: BTreeSet<u32>,
    /// The paths that the run knows of.
    seen: BTreeSet<PathBuf>,
    /// Those among them that the user has deleted, and whether each was a directory.
    deleted: BTreeSet<(PathBuf, bool)>,
}

impl User {
    fn number(&mut self) -> u32 {
        self.writes += 1;
        self.writes
    }

    /// Waits for the clock that stamps files, which may be milliseconds behind.
    fn await_tick(&self) {
        let (now, probe) = (sys::now(), self.root.with_file_name("clock"));
        loop {
            fs::write(&probe, "tick").unwrap();
            let stat = probe.metadata().unwrap();
            if stat.ctime() * 1_000_000_000 + stat.ctime_nsec() >= now {
                return;
            }
            std::thread::yield_now();
        }
    }

    /// Returns the tree before and after.
    fn edit(&mut self, edit: &Edit<Pick>) -> [Tree; 2] {
        let (before, number) = (Tree::read(&self.root), self.number());
        let edit = edit.in_tree(&before);
        self.await_tick();
        println!("user: {edit:?} {number}: {:?}", edit.by_user(&self.root, number));
        let after = Tree::read(&self.root);
        let (old, new) = (before.files(), after.files());
        let contents =
            |files: &BTreeSet<(PathBuf, u32)>| BTreeSet::from_iter(files.iter().map(|it| it.1));
        // What the user has only linked, or moved away and back, is still the run's to replace.
        self.work.extend(contents(&(&new - &old)));
        self.work =
            &self.work - &(&(&contents(&old) - &contents(&new)) | &contents(&(&new & &self.base)));
        let new = after.values();
        self.deleted.extend(before.kinds().into_iter().filter(|it| self.seen.contains(&it.0)));
        self.deleted.retain(|it| !new.contains_key(&it.0));
        [before, after]
    }

    fn starts_anew(&mut self) {
        self.base = Tree::read(&self.root).files();
        self.work.clear();
        self.seen.clear();
        self.deleted.clear();
    }
}

struct Case {
    overlay: Option<Arc<Overlay>>,
    held: Vec<Arc<Node>>,
    world: World,
    user: Rc<RefCell<User>>,
    model: Model,
    /// A new mount has taken for its base what the model cannot.
    is_past_knowing: bool,
}

impl Case {
    fn new(settings: &'static str, first: &[Edit<Pick>]) -> Self {
        let world = World::new(settings);
        let (root, (base, work, seen, deleted)) = (world.lowers[0].clone(), Default::default());
        let mut user = User { root, writes: 0, base, work, seen, deleted };
        for path in START {
            let edit = if path.ends_with('/') { Edit::MakeDir } else { Edit::Write };
            let number = user.number();
            edit(path.into()).by_user(&user.root, number).unwrap();
        }
        first.iter().for_each(|edit| drop(user.edit(edit)));
        let (user, model) = (Rc::new(RefCell::new(user)), Model::default());
        let mut case =
            Self { overlay: None, held: Vec::new(), world, user, model, is_past_knowing: false };
        case.remount();
        case
    }

    fn real(&self) -> Tree {
        Tree::read(&self.world.lowers[0])
    }

    fn overlay(&self) -> &Arc<Overlay> {
        self.overlay.as_ref().unwrap()
    }

    /// The user may have taken away the data of a file that the run has only the attributes of.
    fn may_lack_data(&self) -> bool {
        self.world.settings == "metacopy=on" && self.model.is_tangled
    }

    fn reopen(&mut self) {
        self.held.clear();
        self.overlay.take().inspect(|overlay| assert!(overlay.drain(None).unwrap().complete));
        self.overlay = Some(Overlay::open(&self.world.options(), None).unwrap());
    }

    fn remount(&mut self) {
        println!("remount");
        self.reopen();
        self.overlay().begin_baseline();
        self.is_past_knowing = self.model.is_tangled || self.model.is_contested();
        if !self.is_past_knowing {
            self.model.remounted();
            self.user.borrow_mut().starts_anew();
        }
    }

    fn look(&mut self) {
        println!("look");
        let overlay = self.overlay().clone();
        let mut waiting = vec![(overlay.tree.root.clone(), PathBuf::new())];
        while let Some((dir, parent)) = waiting.pop() {
            for listed in overlay.tree.listing(&dir).iter().flat_map(|listing| listing.after(0)) {
                let Ok(Some(entry)) = overlay.tree.lookup(&dir, listed.name) else { continue };
                let path = parent.join(listed.name);
                self.user.borrow_mut().seen.extend((!entry.node.is_upper()).then(|| path.clone()));
                waiting.extend(entry.node.is_dir().then(|| (entry.node.clone(), path)));
                self.held.push(entry.node);
            }
        }
    }

    fn run(&mut self, edit: &Edit<Pick>) {
        let (real, number) = (self.real(), self.user.borrow_mut().number());
        let edit = edit.in_tree(&self.model.view(&real));
        let Some(effects) = self.model.effects(&real, &edit, number) else { return };
        let is_tangled =
            self.model.is_tangled || !self.model.is_predictable(&real, &edit, &effects);
        if is_tangled && self.is_past_knowing {
            return;
        }
        // On ESTALE the kernel looks the path up again, for each of the edit's calls.
        let mut outcomes = (0..8).map(|_| edit.by_run(self.overlay(), number));
        let outcome = outcomes.find(|it| *it != Err(Errno::STALE)).unwrap_or(Err(Errno::STALE));
        println!("run: {edit:?} {number}: {outcome:?}");
        // A directory that the user has closed gives ESTALE until a refresh.
        self.model.is_tangled = is_tangled || outcome == Err(Errno::STALE);
        if is_tangled {
            // The run may find an old file where the user has moved it, and then decides its fate.
            let User { work, base, .. } = &mut *self.user.borrow_mut();
            work.retain(|content| base.iter().all(|it| it.1 != *content));
        }
        if outcome.is_ok() && !is_tangled && !self.model.is_contested() {
            let (values, paths) =
                (real.values(), edit.paths().into_iter().flat_map(Path::ancestors));
            let paths = paths.filter(|path| values.contains_key(*path));
            self.user.borrow_mut().seen.extend(paths.map(Path::to_owned));
        }
        assert!(
            self.model.is_tangled
                || [Ok(()), Err(Errno::XDEV), Err(Errno::OPNOTSUPP)].contains(&outcome)
        );
        self.model.run_did(&real, &edit, if outcome.is_ok() { effects } else { Vec::new() });
    }

    /// Returns the outcome, and whether the mishap came about.
    fn attempt(&self, request: Request, mishap: Option<(u64, Mishap)>) -> (Result<()>, bool) {
        let (calls, user) = (Rc::new(Cell::new(0)), self.user.clone());
        let (counter, moment) = (calls.clone(), mishap.as_ref().map_or(u64::MAX, |it| it.0));
        let hook = move |name| {
            let call = counter.replace(counter.get() + 1);
            if call == moment {
                println!("at call {call}, {name}");
            }
            match mishap.as_ref().map(|it| &it.1) {
                // Nothing can put back a widened mode then.
                Some(Mishap::Error) if name == "chmod" => {}
                Some(Mishap::Error) if call == moment => return Err(Errno::IO),
                Some(Mishap::Kill) if call >= moment => return Err(Errno::IO),
                Some(Mishap::Race(edit)) if call == moment => drop(user.borrow_mut().edit(edit)),
                _ => {}
            }
            Ok(())
        };
        let outcome =
            fault::with_hook(hook, || crate::tools::apply(self.overlay(), request, Vec::new).0);
        println!("outcome after {} calls: {outcome:?}", calls.get());
        (outcome.map(drop), calls.get() > moment)
    }

    fn apply(&mut self, Apply { usage, part, mishap }: &Apply) {
        let before = self.real();
        let paths = Vec::from_iter(
            [&before, &self.model.view(&before)].into_iter().flat_map(|it| it.values().into_keys()),
        );
        let part = part.filter(|_| !paths.is_empty()).map(|at| &**at.get(&paths));
        println!("apply {part:?}, {usage:?}, {mishap:?}");
        let selection =
            part.iter().fold(Selection::default(), |all, it| all.path(Path::new("/").join(it)));
        let request = |usage| Request::new(&selection, SharedLower::Refuse, usage);
        if *usage == Usage::Unmounted {
            self.reopen();
        }
        let rehearse = || request(*usage).rehearse(self.overlay()).map(drop);
        let (rehearsed, reads) = super::properties::killed_at(u64::MAX, rehearse);
        let moment = mishap.clone().map(|(at, it)| ((at * (3 * reads + 60) as f64) as u64, it));
        let (mut outcome, has_happened) = self.attempt(request(*usage), moment);
        let mishap = mishap.as_ref().map(|it| &it.1).filter(|_| has_happened);
        let is_unfinished =
            matches!((mishap, &outcome), (Some(Mishap::Kill), _) | (Some(Mishap::Error), Ok(())));
        if is_unfinished {
            self.reopen();
            self.assert_layers_share_no_file();
            let again = self.attempt(request(Usage::Unmounted), None).0;
            // The first one may have removed just what was named.
            let is_done =
                again.as_ref().is_err_and(|it| it.to_string().contains("neither the upper nor"));
            outcome = if is_done && rehearsed.is_ok() { Ok(()) } else { again };
        }
        if let Some(Mishap::Race(_)) = mishap {
            // The user may have moved a file of the run's, which a failed apply takes back.
            let User { work, writes, .. } = &mut *self.user.borrow_mut();
            work.retain(|content| {
                content == writes || before.files().iter().any(|it| it.1 == *content)
            });
        }
        self.assert_nothing_is_lost();
        match (mishap, outcome) {
            (Some(Mishap::Race(_)), _) => {
                (self.model.is_tangled, self.is_past_knowing) = (true, true)
            }
            (Some(Mishap::Error), Err(_)) if !is_unfinished => {
                self.assert_unchanged(&before);
                // A moved directory may have become a copy.
                self.model.is_tangled |= self.model.has_moved_dirs();
            }
            (_, Err(error)) => {
                // A moved directory that is taken apart is judged by its times alone.
                let is_limit = part.is_some()
                    && (self.model.has_moved_dirs() || error.to_string().contains("hard link"));
                assert!(self.model.is_tangled || self.model.is_contested() || is_limit, "{error}");
                assert!(
                    rehearsed.is_err() || self.may_lack_data(),
                    "the dry run has missed that {error}"
                );
                self.assert_unchanged(&before);
            }
            (_, Ok(())) => {
                assert!(rehearsed.is_ok() || is_unfinished, "{rehearsed:?}");
                self.assert_merged(&before, part);
            }
        }
        self.model.has_applied = true;
        if is_unfinished || *usage == Usage::Unmounted {
            self.remount();
        }
    }

    fn assert_merged(&mut self, before: &Tree, part: Option<&Path>) {
        let (after, was_tangled) = (self.real(), self.model.is_tangled);
        let back = &after.kinds() & &self.user.borrow().deleted;
        assert!(
            back.is_empty() || self.model.has_moved_dirs() || self.is_past_knowing,
            "{back:?} came back"
        );
        match self.model.taken(before, part).filter(|_| !was_tangled) {
            Some(taken) => {
                let expected = self.model.merge(before, &taken).expect("a conflict was missed");
                assert_eq!(after.values(), expected.values());
                assert_keeps_links(&expected, &after);
                self.model.applied(&taken, &expected, &after);
            }
            None => self.model.is_tangled = true,
        }
        let mut user = self.user.borrow_mut();
        let applied = &after.files() - &before.files();
        // What has been copied to its new path may go from the old one.
        user.work.retain(|content| part.is_none() || applied.iter().all(|it| it.1 != *content));
        let applied = Vec::from_iter(applied.into_iter().filter(|it| !user.work.contains(&it.1)));
        user.base.extend(applied);
        user.deleted.retain(|path| part.is_some() && !back.contains(path));
        user.seen.retain(|path| after.values().contains_key(path));
        drop(user);
        if part.is_none() {
            assert!(self.world.upper_is_empty());
            self.model.upper_is_empty();
            if was_tangled {
                self.remount();
            }
        }
    }

    fn assert_unchanged(&self, before: &Tree) {
        let state = |tree: &Tree| {
            Vec::from_iter(tree.by_path().into_iter().map(|(path, it)| (path, it.value, it.inode)))
        };
        assert_eq!(state(&self.real()), state(before));
    }

    fn assert_layers_share_no_file(&self) {
        let inodes = |dir: &Path| {
            BTreeSet::from_iter(stored_entries(dir).iter().map(|it| it.metadata().unwrap().ino()))
        };
        assert!(inodes(&self.world.path("upper")).is_disjoint(&inodes(&self.world.lowers[0])));
    }

    fn assert_nothing_is_lost(&self) {
        let saved = Some(self.world.path("work/tricklefs.1/displaced")).filter(|dir| dir.exists());
        let files = saved.iter().flat_map(|dir| Tree::read(dir).files()).chain(self.real().files());
        let lost = &self.user.borrow().work - &files.map(|(_, content)| content).collect();
        assert!(lost.is_empty(), "the user's writes {lost:?} are lost");
        let litter = stored_entries(&self.world.lowers[0]);
        assert!(!litter.iter().any(|it| it.to_str().unwrap().contains("/.wh.")), "{litter:?}");
    }

    fn force(&mut self) {
        self.reopen();
        let everything = Selection::default();
        let (outcome, _) =
            self.attempt(Request::new(&everything, SharedLower::Change, Usage::Unmounted), None);
        self.assert_nothing_is_lost();
        assert!(
            outcome.is_ok() && self.world.upper_is_empty() || self.may_lack_data(),
            "{outcome:?}"
        );
        self.overlay().drain(None).unwrap();
    }
}

fn assert_keeps_links(expected: &Tree, after: &Tree) {
    let (after, mut first) = (after.by_path(), BTreeMap::new());
    for (path, entry) in expected.by_path().into_iter().filter(|(_, entry)| entry.inode != 0) {
        let inode = after[&path].inode;
        assert_eq!(*first.entry(entry.inode).or_insert(inode), inode, "{path:?} has lost a link");
    }
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn apply_is_a_three_way_merge_and_loses_nothing(
        settings in select(SETTINGS),
        first in prop::collection::vec(edits(), 0..4),
        steps in steps(),
        last in applies(0.01),
    ) {
        println!("\nsettings: {settings}");
        // A run whose upper has no xattrs can neither keep nor drop an ACL.
        let is_possible = |edit: &Edit<Pick>| !matches!((edit, settings), (Edit::SetAcl(..), "disable=upper_xattrs"));
        let first = Vec::from_iter(first.into_iter().filter(is_possible));
        let mut case = Case::new(settings, &first);
        for step in steps.iter().chain([&Step::Apply(last)]) {
            match step {
                Step::Run(edit) => case.run(edit),
                Step::User(edit) if !is_possible(edit) => {}
                Step::User(edit) => {
                    let [before, after] = case.user.borrow_mut().edit(edit);
                    case.model.user_did(&before, &after);
                    // A copy of the attributes alone shares its data with the user's file.
                    case.model.is_tangled |= settings == "metacopy=on" && case.model.is_contested();
                }
                Step::Look => case.look(),
                Step::Forget => case.held.clear(),
                Step::Remount => case.remount(),
                Step::Apply(apply) => case.apply(apply),
            }
        }
        case.force();
    }
}
