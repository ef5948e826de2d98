//! A server that dies in the middle of a request, and a successor that is sent the request again.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::super::check::{Comparison, Verdict};
use super::super::execute::{Operand, execute_as};
use super::super::model::Target;
use super::super::steps::Op;
use super::World;
use crate::node::Node;
use crate::ops::{Attempts, RESENT, RestartCause};
use crate::options::Feature;
use crate::restart;
use crate::saved::schema::Fd;
use crate::saved::{Saved, SavedDescriptors};
use crate::sys::{self, Errno, fault};

/// The kernel's number for the request.
const REQUEST: u64 = 2;

/// The saved state and the open files at one moment. Other tests' files are not below `home`.
fn snapshot(saved: &Saved, home: &Path) -> (Fd, SavedDescriptors) {
    let is_ours = |fd: RawFd| {
        let is_index = |path: &Path| {
            path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:tricklefs-index")
        };
        let path = std::fs::read_link(format!("/proc/self/fd/{fd}"));
        path.is_ok_and(|path| path.starts_with(home) || is_index(&path))
    };
    let names = std::fs::read_dir("/proc/self/fd").unwrap().map(|it| it.unwrap().file_name());
    let numbers: Vec<RawFd> = names.flat_map(|name| name.to_str()?.parse().ok()).collect();
    let numbers: Vec<_> = numbers.into_iter().filter(|&fd| is_ours(fd)).collect();
    let copies = numbers.into_iter().flat_map(|fd| Some((fd, sys::duplicate(fd).ok()?)));
    let mut open: Vec<(RawFd, OwnedFd)> = copies.filter(|it| is_ours(it.1.as_raw_fd())).collect();
    // No file has these numbers.
    let [root, records] = saved.store().unwrap().copy(RawFd::MAX);
    open.extend([(RawFd::MAX - 1, root), (RawFd::MAX, records)]);
    (Fd(RawFd::MAX - 1), open.into_iter().collect())
}

impl World {
    /// From now on a kill is followed by a restart, and not by a new mount.
    pub fn with_restarts(mut self) -> Self {
        self.close().unwrap();
        self.core = super::mounted(&self.options, &Saved::create().unwrap());
        self
    }

    pub(super) fn is_restartable(&self) -> bool {
        self.core.tree.table.saved.is_on()
    }

    /// The server dies just before system call `point / 2`, or for an odd `point` just after it.
    /// Every file is open, and has to come through under its old id.
    pub(super) fn restart_during(
        &mut self,
        op: Op,
        [at, to]: [Target; 2],
        point: usize,
    ) -> Verdict {
        let found = Comparison::run(&self.core, self.model.clone(), &self.held, self.spare_links)?;
        (self.model, self.held) = (found.model, found.nodes.into_iter().collect());
        let mut done = self.model.clone();
        // The kernel refuses most others by itself.
        if done.apply(op, at, to).is_err() {
            return self.request(op, at, to, None);
        }
        let operands = [self.operand(at, op.is_by_node())?, self.operand(to, op.is_by_node())?];
        self.cursor = None;
        self.known.clear();
        self.held.iter().for_each(|(_, node)| self.core.tree.table.remember(node));

        let (saved, home) = (self.core.tree.table.saved.clone(), self.home.0.clone());
        let (calls, left) = (Cell::new(0), Rc::new(RefCell::new(None)));
        let (taken, seen, place) = (left.clone(), saved.clone(), home.clone());
        let hook = move |_| {
            let number = calls.replace(calls.get() + 1);
            if number == point / 2 {
                taken.replace(Some(snapshot(&seen, &place)));
            }
            if 2 * number < point { Ok(()) } else { Err(Errno::CANCELED) }
        };
        let attempt = Attempts::new(&saved, None).begin(REQUEST).unwrap();
        let first =
            fault::with_hook(hook, || execute_as(&attempt, &self.core, op, operands.each_ref()));
        let (state, mut descriptors) = left.take().unwrap_or_else(|| snapshot(&saved, &home));
        let held = self.held.clone();
        self.known.extend(self.core.tree.table.nodes().into_iter().chain(first.ok().flatten()));
        self.bury();

        let saved = Saved::restore(&mut descriptors, state).unwrap();
        self.core =
            restart::layers::restore(&self.options, &saved, &mut descriptors, None).unwrap();
        drop(descriptors);
        let core = self.core.clone();
        let again = |node: &Arc<Node>| {
            core.tree.node(node.id).map_err(|errno| format!("node {} is lost: {errno}", node.id))
        };
        let again_operand = |Operand { entry, node }: &Operand| -> Verdict<_> {
            let entry = entry.clone().map(|(dir, name)| again(&dir).map(|dir| (dir, name)));
            Ok(Operand { entry: entry.transpose()?, node: node.as_ref().map(again).transpose()? })
        };
        let [at_again, to_again] = [again_operand(&operands[0])?, again_operand(&operands[1])?];
        let attempt = Attempts::new(&saved, Some(RestartCause::Killed)).begin(REQUEST | RESENT);
        let made = match execute_as(&attempt.unwrap(), &core, op, [&at_again, &to_again]) {
            Ok(made) => made,
            // Without whiteout devices, a long name cannot be hidden.
            Err(Errno::NAMETOOLONG) => {
                done = self.model.clone();
                None
            }
            Err(errno) => return Err(format!("the second attempt gave {errno}")),
        };
        for (id, node) in held {
            // A deleted directory stays within reach only while there are descriptors to spare.
            let is_gone = done.inodes[id].is_dir() && done.is_removed(id);
            if !(is_gone && done.setup.descriptors.is_some()) {
                self.held.push((id, again(&node)?));
            }
        }
        self.held.extend(made.filter(|_| op == Op::Tmpfile).map(|it| (done.inodes.len() - 1, it)));
        core.tree.wake_all();
        core.tree.table.forget_all();

        if !done.setup.has(Feature::UpperXattrs) {
            done.reopen();
        }
        self.expect_one_of(vec![done], true).map_err(|why| format!("after a restart: {why}"))
    }
}
