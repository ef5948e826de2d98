//! An overlay on real directories and its model, taking the same steps.

mod checkpoints;
mod restart;

use std::collections::BTreeSet;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::check::{Comparison, Verdict};
use super::execute::{Operand, execute, traced};
use super::home::{Home, fingerprint};
use super::knowledge::compare_with_disk;
use super::layers::{self, Layer, Merged, Placement};
use super::model::{Id, Inode, Model, Mtime, ROOT, Target};
use super::setup::{self, Capabilities, Setup};
use super::steps::{Fault, LONG, Name, Op, Spot, Step, spelled};
use crate::node::Node;
use crate::options::{Feature, Options};
use crate::overlay::Overlay;
use crate::saved::Saved;
use crate::sys::{Errno, Handle};
use crate::upper::STATE_DIR;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub setup: Setup,
    /// From the bottom up.
    pub lowers: Vec<Vec<Placement>>,
    /// What another overlay has left in the upper.
    pub upper: Vec<Placement>,
}

/// A directory that is being read.
struct Cursor {
    dir: (Id, Arc<Node>),
    cookie: u64,
    seen: BTreeSet<Name>,
    /// The names that have been there all along.
    constant: BTreeSet<Name>,
}

pub struct World {
    pub core: Arc<Overlay>,
    pub model: Model,
    /// The system calls of the last request.
    pub calls: Vec<&'static str>,
    options: Options,
    held: Vec<(Id, Arc<Node>)>,
    /// The nodes that the kernel would have cached.
    known: Vec<Arc<Node>>,
    cursor: Option<Cursor>,
    checkpoints: Vec<checkpoints::Taken>,
    vacated: Vec<(Id, Name)>,
    spare_links: bool,
    /// A fault may have hit the look for a write error, so that the next mount has to judge the records.
    keeps_records: bool,
    /// Killed daemons, kept so that they tidy nothing.
    corpses: Vec<(Arc<Overlay>, Vec<Arc<Node>>)>,
    lowers: Vec<(PathBuf, Vec<String>)>,
    home: Home,
    _capabilities: Capabilities,
}

fn pick<T: Clone>(items: &[T], number: u8) -> Option<T> {
    items.get(usize::from(number) * items.len() / 256).cloned()
}

/// Makes `lower` name a tar of itself.
fn pack(lower: &mut PathBuf) {
    let archive = lower.with_extension("tar");
    let mut tar = std::process::Command::new("tar");
    tar.args(["--format=posix", "--sparse", "--xattrs", "--xattrs-include=*", "-cf"]);
    assert!(tar.arg(&archive).arg("-C").arg(&*lower).arg(".").status().unwrap().success());
    // Opening waits until a new file's time has passed.
    fs::File::open(&archive).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    *lower = archive;
}

impl World {
    pub fn new(spec: &Plan) -> Self {
        Self::new_in(spec, setup::scratch())
    }

    pub fn new_in(Plan { setup, lowers, upper }: &Plan, scratch: &Path) -> Self {
        let capabilities = setup.assume();
        // As in the daemon. With a umask, setting a new file's mode takes a second step.
        rustix::process::umask(rustix::fs::Mode::empty());
        let home = Home::new(scratch);
        let mut options = setup.options().upper(home.0.join("upper")).work(home.0.join("work"));
        fs::create_dir(home.0.join("work")).unwrap();
        let mut merged = Merged::empty();
        for (height, placements) in lowers.iter().enumerate() {
            let path = home.0.join(format!("lower{height}"));
            merged = Layer::new(setup, height + 1, false, &merged).build(placements, &path);
            options.lowers.insert(0, path);
        }
        let is_plain = setup.has(Feature::UpperXattrs) && !setup.owner_override;
        let upper = if is_plain { &upper[..] } else { &[] };
        merged =
            Layer::new(setup, lowers.len() + 1, true, &merged).build(upper, &home.0.join("upper"));
        if Layer::uses_blob(upper) || lowers.iter().any(|lower| Layer::uses_blob(lower)) {
            options.data_lowers.push(home.0.join("data"));
            fs::create_dir(home.0.join("data")).unwrap();
            fs::write(home.0.join("data").join(layers::BLOB), layers::blob()).unwrap();
        }
        let lowers = options.lowers.iter().chain(&options.data_lowers);
        let lowers = lowers.map(|path| (path.clone(), fingerprint(path))).collect();
        if setup.lowers_in_tars {
            options.lowers.iter_mut().chain(&mut options.data_lowers).for_each(pack);
        }
        Self {
            lowers,
            core: mounted(&options, &Saved::default()),
            model: merged.into_model(setup),
            calls: Vec::new(),
            options,
            held: Vec::new(),
            known: Vec::new(),
            cursor: None,
            checkpoints: Vec::new(),
            vacated: Vec::new(),
            spare_links: false,
            keeps_records: false,
            corpses: Vec::new(),
            home,
            _capabilities: capabilities,
        }
    }

    /// Takes all steps, then compares the trees, live and after reopening.
    pub fn run(mut self, steps: &[Step]) -> Verdict {
        self.take(steps)?;
        self.finish()
    }

    pub fn take(&mut self, steps: &[Step]) -> Verdict {
        steps.iter().enumerate().try_for_each(|(number, step)| {
            self.step(step)
                .and_then(|()| compare_with_disk(&self.core.tree))
                .map_err(|why| format!("step {number}, {step:?}: {why}"))
        })
    }

    pub fn finish(mut self) -> Verdict {
        self.check(false).map_err(|why| format!("at the end: {why}"))?;
        self.reopen()?;
        self.check(false).map_err(|why| format!("after reopening: {why}"))?;
        self.check_all_checkpoints()?;
        match self.lowers.iter().find(|(path, before)| fingerprint(path) != *before) {
            Some((path, _)) => Err(format!("{path:?} has changed")),
            None => Ok(()),
        }
    }

    fn step(&mut self, step: &Step) -> Verdict {
        self.core.tree.renew_lease(Instant::now());
        let (at, to) = (self.locate(step.at), self.locate(step.to));
        match step.op {
            Op::Check(keep) => self.check(keep)?,
            Op::Forget => self.known.clear(),
            Op::Flush => {
                let barrier = self.core.durability.barrier().unwrap();
                barrier.finish().unwrap();
            }
            Op::Reopen => self.reopen()?,
            Op::Commit if self.model.can_commit() => self.commit()?,
            Op::Commit => {}
            Op::Checkpoint => self.checkpoint(step.fault)?,
            Op::Restore(number) => self.restore(number, step.fault)?,
            Op::DeleteCheckpoint(number) => self.delete_checkpoint(number, step.fault)?,
            Op::Release => drop(self.held.pop()),
            Op::ReadDir(count) => self.read_on(at, count)?,
            Op::Empty => self.empty(at)?,
            Op::Hold => {
                let node = self.operand(at, true)?.node;
                self.held.extend(at.node.zip(node));
            }
            op if self.model.is_sensible(op, at, to) => {
                self.request(op, at, if op.has_two_ends() { to } else { at }, step.fault)?;
            }
            _ => {}
        }
        if let Some(Cursor { dir, constant, .. }) = &mut self.cursor {
            constant.retain(|name| self.model.inodes[dir.0].children.contains_key(name));
        }
        Ok(())
    }

    fn empty(&mut self, at: Target) -> Verdict {
        let Some(dir) = at.node.filter(|&id| id != ROOT) else { return Ok(()) };
        for (name, id) in self.model.inodes[dir].children.clone() {
            let child = self.model.target(dir, name);
            self.empty(child)?;
            let op = if self.model.inodes[id].is_dir() { Op::Rmdir } else { Op::Unlink };
            self.request(op, child, child, None)?;
        }
        Ok(())
    }

    pub fn locate(&self, spot: Spot) -> Target {
        let model = &self.model;
        let entries = model.entries();
        let held: Vec<_> = self.held.iter().map(|(id, _)| *id).collect();
        let in_one_of = |ids: &[Id], number, name| {
            let dirs: Vec<_> =
                ids.iter().copied().filter(|&id| model.inodes[id].is_dir()).collect();
            pick(&dirs, number).map(|dir| model.target(dir, name))
        };
        let root = Target { entry: None, node: Some(ROOT) };
        let found = match spot {
            Spot::Path(path) => Some(path.split_terminator('/').fold(root, |dir, name| {
                model.target(dir.node.unwrap_or_else(|| panic!("no directory for {path}")), name)
            })),
            Spot::Existing(number) => {
                pick(&entries, number).map(|(dir, name, _)| model.target(dir, name))
            }
            Spot::InDir(number, name) => {
                let all: Vec<_> =
                    [ROOT].into_iter().chain(entries.iter().map(|entry| entry.2)).collect();
                in_one_of(&all, number, name)
            }
            Spot::Held(number) => {
                pick(&held, number).map(|id| Target { entry: None, node: Some(id) })
            }
            Spot::Vacated(number) => pick(&self.vacated, number)
                .filter(|&(dir, _)| !model.is_removed(dir))
                .map(|(dir, name)| model.target(dir, name)),
            Spot::InHeld(number, name) => in_one_of(&held, number, name),
        };
        found.unwrap_or(root)
    }

    fn look_up(&mut self, dir: Id, name: Name) -> Verdict<Arc<Node>> {
        let dir = self.node(dir)?;
        match self.core.tree.lookup(&dir, &spelled(name)).map(|entry| entry.map(|entry| entry.node))
        {
            Ok(Some(node)) => {
                self.known.push(node.clone());
                Ok(node)
            }
            other => Err(format!("the lookup of {name} gave {:?}", other.map(|_| "nothing"))),
        }
    }

    fn node(&mut self, id: Id) -> Verdict<Arc<Node>> {
        match self.held.iter().find(|(held, _)| *held == id) {
            Some((_, node)) => Ok(node.clone()),
            None if id == ROOT => Ok(self.core.tree.root.clone()),
            None => {
                let (dir, name) = self.model.names(id)[0];
                self.look_up(dir, name)
            }
        }
    }

    pub fn operand(&mut self, target: Target, with_node: bool) -> Verdict<Operand> {
        let node = target.node.filter(|_| with_node).map(|id| match target.entry {
            Some((dir, name)) => self.look_up(dir, name),
            None => self.node(id),
        });
        let entry = target.entry.map(|(dir, name)| self.node(dir).map(|dir| (dir, spelled(name))));
        Ok(Operand { node: node.transpose()?, entry: entry.transpose()? })
    }

    /// Whether docs/dev/testing.md lists the request among those that take two visible steps.
    fn takes_two_steps(&self, op: Op, ends: [Target; 2], fault: Option<Fault>) -> bool {
        let Model { setup, inodes } = &self.model;
        let cannot_cover = |(dir, name): (Id, Name)| {
            name == LONG
                || name == "a"
                    && (inodes[dir].children.contains_key(".wh.a")
                        || ends[1].entry == Some((dir, ".wh.a")))
        };
        let falls_back = !setup.has(Feature::RenameFlags) || !setup.has(Feature::RenameWhiteout);
        let needs_grant = inodes.iter().any(|inode| inode.is_restricted())
            || matches!(op, Op::Create(kind, perm) if Inode::new(kind, perm, inodes[ROOT].owner).is_restricted());
        falls_back && ends.iter().filter_map(|end| end.entry).any(cannot_cover)
            || needs_grant && !setup.is_privileged() && !matches!(fault, Some(Fault::Kill(_)))
    }

    fn request(&mut self, op: Op, at: Target, to: Target, fault: Option<Fault>) -> Verdict {
        if let Some(Fault::Kill(point)) = fault.filter(|_| self.is_restartable())
            && !self.takes_two_steps(op, [at, to], fault)
        {
            return self.restart_during(op, [at, to], point);
        }
        let by_node = op.is_by_node();
        let operands = (self.operand(at, by_node)?, self.operand(to, by_node)?);
        let fault = fault.filter(|_| !self.takes_two_steps(op, [at, to], fault));
        let (outcome, calls) = traced(fault, || execute(&self.core, op, &operands.0, &operands.1));
        drop(operands);
        self.calls = calls;
        let fault =
            fault.filter(|(Fault::Error(call, _) | Fault::Kill(call))| *call < self.calls.len());

        let mut done = self.model.clone();
        let expected = done.apply(op, at, to);
        let names_long = [at, to].iter().any(|end| end.entry.is_some_and(|(_, name)| name == LONG));
        match (outcome.as_ref().map(drop), &expected, fault) {
            (Ok(()), Ok(()), _) | (Err(_), _, Some(Fault::Kill(_))) => {}
            (Err(errno), Err(allowed), _) if allowed.contains(errno) => {}
            (Err(errno), _, Some(Fault::Error(_, injected))) if *errno == injected => {}
            (Err(&Errno::XDEV), _, Some(Fault::Error(call, Errno::NOSPC)))
                if matches!(op, Op::Rename(_)) && self.calls[call] == "setxattr" => {}
            (Err(&Errno::NAMETOOLONG), ..)
                if names_long && !done.setup.has(Feature::WhiteoutDevices) => {}
            (seen, ..) => {
                return Err(format!("got {seen:?}, not {expected:?}, by {:?}", self.calls));
            }
        }
        if outcome.is_ok() && matches!(op, Op::Unlink | Op::Rmdir | Op::Rename(_)) {
            self.vacated.extend(at.entry);
        }
        if let Ok(Some(node)) = &outcome {
            self.known.push(node.clone());
            if op == Op::Tmpfile {
                self.held.push((done.inodes.len() - 1, node.clone()));
            }
        }
        if outcome.is_ok() && done.setup.descriptors.is_some() {
            // A deleted directory stays within reach only while there are descriptors to spare.
            self.held.retain(|&(id, _)| !(done.inodes[id].is_dir() && done.is_removed(id)));
        }
        let mut possible = if outcome.is_ok() { Vec::new() } else { self.undone([at, to]) };
        let killed = matches!(fault, Some(Fault::Kill(_)));
        if outcome.is_ok() || killed && expected.is_ok() {
            possible.push(done);
        }
        drop(outcome);
        if let Some(fault) = fault {
            self.allow_for(fault, [at, to], &mut possible);
        }
        self.expect_one_of(possible, fault.is_some())
            .map_err(|why| format!("{why}, by {:?}", self.calls))?;
        // A directory that was to go may have been cut off from the lower layers.
        let spared =
            to.node.filter(|&id| self.model.inodes[id].is_dir() && !self.model.is_removed(id));
        if let Some(id) =
            spared.filter(|_| fault.is_some() && [Op::RENAME, Op::Rmdir].contains(&op))
        {
            self.model.inodes[id].from_lower = self.node(id)?.stack().is_some();
        }
        Ok(())
    }

    /// What a failed request may leave: the same tree, in which a lower hard link may have parted.
    fn undone(&self, ends: [Target; 2]) -> Vec<Model> {
        let mut possible = vec![self.model.clone()];
        for id in ends.iter().filter_map(|end| end.node) {
            possible.iter_mut().for_each(|model| model.inodes[id].touched = true);
            if self.model.inodes[id].family.is_some() {
                let mut parted = possible.clone();
                parted.iter_mut().for_each(|model| _ = model.inodes[id].copy_up());
                possible.extend(parted);
            }
        }
        possible
    }

    fn allow_for(&mut self, fault: Fault, ends: [Target; 2], possible: &mut [Model]) {
        let killed = matches!(fault, Fault::Kill(_));
        // The fault may have hit a measurement.
        self.core.quota.recount();
        self.spare_links |= match fault {
            Fault::Error(call, _) => self.calls[call] == "unlinkat",
            Fault::Kill(_) => self.model.setup.index,
        };
        self.keeps_records |= self.model.setup.transactions
            && matches!(fault, Fault::Error(call, _) if ["statx", "unlinkat"].contains(&self.calls[call]));
        let skips_times =
            killed || matches!(fault, Fault::Error(call, _) if self.calls[call] == "utimensat");
        for model in possible {
            for (id, inode) in model.inodes.iter_mut().enumerate() {
                let is_parent = ends.iter().any(|end| end.entry.is_some_and(|(dir, _)| dir == id));
                let may_be_filled = inode.metacopy
                    || model.setup.metacopy && ends.iter().any(|end| end.node == Some(id));
                if is_parent || skips_times && (inode.is_dir() || may_be_filled) {
                    inode.mtime = Mtime::Any;
                }
            }
            if killed {
                model.reopen();
            }
        }
        if killed {
            self.kill();
        }
    }

    /// Goes on with the one of `possible` that the overlay shows.
    pub fn expect_one_of(&mut self, mut possible: Vec<Model>, must_check: bool) -> Verdict {
        if possible.len() == 1 && !must_check {
            self.model = possible.remove(0);
            return Ok(());
        }
        let mut objections = Vec::new();
        for model in possible {
            match Comparison::run(&self.core, model, &self.held, self.spare_links) {
                Ok(comparison) => {
                    self.model = comparison.model;
                    return Ok(());
                }
                Err(why) => objections.push(why),
            }
        }
        Err(objections.join("; or "))
    }

    fn check(&mut self, keep_nodes: bool) -> Verdict {
        let found = Comparison::run(&self.core, self.model.clone(), &self.held, self.spare_links)?;
        self.known.extend(found.nodes.into_values().filter(|_| keep_nodes));
        self.model = found.model;
        self.check_count()
    }

    /// What the operations have added up must be what a visit to the whole upper finds.
    fn check_count(&self) -> Verdict {
        let quota = &self.core.quota;
        let kept = quota.usage();
        quota.recount();
        let found = quota.usage();
        if kept == found { Ok(()) } else { Err(format!("{kept:?} is charged for {found:?}")) }
    }

    /// A name that is there all along comes exactly once, and no name comes twice or when gone.
    fn read_on(&mut self, at: Target, count: usize) -> Verdict {
        let mut cursor = match self.cursor.take() {
            Some(cursor) => cursor,
            None => {
                let id = at.entry.map_or(ROOT, |(dir, _)| dir);
                let constant = self.model.inodes[id].children.keys().copied().collect();
                Cursor { dir: (id, self.node(id)?), cookie: 0, seen: BTreeSet::new(), constant }
            }
        };
        let mut read = Vec::new();
        let outcome = self.core.tree.read_dir(&cursor.dir.1, cursor.cookie, |entry| {
            read.push((entry.name.to_owned(), entry.cookie));
            if read.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        outcome.map_err(|errno| format!("readdir failed: {errno}"))?;
        for (name, cookie) in &read {
            let mut present = self.model.inodes[cursor.dir.0].children.keys();
            if !present.find(|known| spelled(known) == *name).is_some_and(|n| cursor.seen.insert(n))
            {
                return Err(format!("readdir gave {name:?}, which is gone or came before"));
            }
            cursor.cookie = *cookie;
        }
        if read.len() < count && !cursor.constant.is_subset(&cursor.seen) {
            return Err(format!("readdir gave {:?} of {:?}", cursor.seen, cursor.constant));
        }
        self.cursor = (read.len() == count).then_some(cursor);
        Ok(())
    }

    fn take_nodes(&mut self) -> Vec<Arc<Node>> {
        let held = self.held.drain(..).chain(self.cursor.take().map(|cursor| cursor.dir));
        held.map(|(_, node)| node).chain(self.known.drain(..)).collect()
    }

    fn close(&mut self) -> Verdict {
        self.take_nodes();
        let drained = drain(&self.core).map_err(|error| format!("drain failed: {error}"))?;
        assert!(drained.complete);
        self.core.tree.list_ahead.clear();
        let state = self.options.work.as_ref().unwrap().join(STATE_DIR);
        if self.model.setup.capped {
            fs::remove_file(state.join("usage")).unwrap();
        }
        let mut left = fingerprint(&state);
        left.retain(|entry| !entry.contains("/baseline\"") && !entry.contains("/checkpoints"));
        match (&left[1..], self.core.tree.table.len()) {
            ([], 1) => Ok(()),
            (_, 1) if self.keeps_records => Ok(()),
            (files, nodes) => Err(format!("{nodes} nodes are left, and in the workdir {files:?}")),
        }
    }

    fn open(&mut self) {
        let saved = if self.is_restartable() { Saved::create().unwrap() } else { Saved::default() };
        self.core = mounted(&self.options, &saved);
        self.spare_links &= self.model.setup.index;
        self.keeps_records = false;
    }

    fn reopen(&mut self) -> Verdict {
        self.close()?;
        self.open();
        self.model.reopen();
        Ok(())
    }

    fn kill(&mut self) {
        let session: &Handle = &self.core.tree.writable().unwrap().session.get().unwrap().dir;
        rustix::fs::flock(session, rustix::fs::FlockOperation::Unlock).unwrap();
        self.bury();
        self.open();
    }

    fn bury(&mut self) {
        // What the reaper has been given would otherwise vanish under the next daemon.
        let (sender, receiver) = mpsc::channel::<()>();
        self.core.durability.writeback().reap(Box::new(sender));
        receiver.recv().unwrap_err();
        self.core.stop_serving();
        let nodes = self.take_nodes();
        self.corpses.push((self.core.clone(), nodes));
    }

    fn commit(&mut self) -> Verdict {
        self.close()?;
        let height = self.options.lowers.len();
        let (lower, work) = (format!("lower{height}"), format!("work{height}"));
        let [upper, lower, work] = ["upper", &lower, &work].map(|name| self.home.0.join(name));
        fs::rename(&upper, &lower).unwrap();
        fs::create_dir(&work).unwrap();
        Layer::new(&self.model.setup, 0, true, &Merged::empty()).build(&[], &upper);
        self.lowers.push((lower.clone(), fingerprint(&lower)));
        self.options.lowers.insert(0, lower);
        self.options.work = Some(work);
        self.checkpoints.clear();
        self.open();
        self.model.commit();
        Ok(())
    }
}

fn drain(core: &Overlay) -> std::result::Result<writeback::Drained, writeback::WriteError> {
    // shuttle does not control the flusher's thread, which therefore must never get to a node.
    if cfg!(feature = "shuttle") {
        let files = core.tree.table.nodes().into_iter().flat_map(|node| node.upper_id());
        files.for_each(|id| core.durability.discard(id));
    }
    core.drain(None)
}

impl Drop for World {
    /// The tracker keeps an overlay alive until it is drained.
    fn drop(&mut self) {
        self.take_nodes();
        for core in self.corpses.drain(..).map(|(core, _)| core).chain([self.core.clone()]) {
            drain(&core).ok();
        }
    }
}

fn mounted(options: &Options, saved: &Saved) -> Arc<Overlay> {
    let core = Overlay::start(options, None, saved).unwrap();
    core.begin_baseline();
    core.tree.renew_lease(Instant::now());
    core
}
