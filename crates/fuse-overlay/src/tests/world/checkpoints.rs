//! Checkpoints and restores among the steps. Each checkpoint has a copy of the model.

use std::sync::Arc;

use super::super::check::{Comparison, Verdict, same};
use super::super::execute::traced;
use super::super::model::{Model, ROOT, Target};
use super::super::steps::{Fault, Op};
use super::{World, pick};
use crate::node::Node;
use crate::overlay::Overlay;
use crate::tools::Outdated;
use crate::tools::checkpoints::{self, Live};

#[derive(Clone)]
pub struct Taken {
    name: String,
    model: Model,
    spare_links: bool,
}

impl World {
    /// Returns what came of `command`, unless a fault has failed it, and whether one has hit.
    fn command<T>(
        &mut self,
        fault: Option<Fault>,
        command: impl FnOnce(&Overlay) -> host::Result<T>,
    ) -> Verdict<(Option<T>, bool)> {
        let root = Target { entry: None, node: Some(ROOT) };
        let fault = fault.filter(|_| !self.takes_two_steps(Op::Checkpoint, [root; 2], fault));
        let (outcome, calls) = traced(fault, || command(&self.core));
        let fault = fault.filter(|(Fault::Error(call, _) | Fault::Kill(call))| *call < calls.len());
        self.calls = calls;
        match (outcome, fault) {
            (Err(error), None) => Err(format!("it failed: {error}")),
            (outcome, None) => Ok((outcome.ok(), false)),
            (outcome, Some(fault)) => {
                self.core.quota.recount();
                if let Fault::Error(..) = fault {
                    // Until the next mount, a restored file may still be linked among the checkpoints.
                    self.spare_links = true;
                } else {
                    self.model.reopen();
                    self.kill();
                }
                Ok((outcome.ok(), true))
            }
        }
    }

    fn names_of_checkpoints(&self) -> Verdict<Vec<String>> {
        let listed = checkpoints::list(&self.core).map_err(|it| format!("log failed: {it}"))?;
        Ok(listed.into_iter().map(|it| it.name).collect())
    }

    fn taken(&self, name: String) -> Taken {
        Taken { name, model: self.model.clone(), spare_links: self.spare_links }
    }

    pub(super) fn checkpoint(&mut self, fault: Option<Fault>) -> Verdict {
        self.check(false)?;
        let before = self.names_of_checkpoints()?;
        let (name, is_hit) = self.command(fault, |core| checkpoints::take(core, None))?;
        let new = self.names_of_checkpoints()?.into_iter().find(|it| !before.contains(it));
        if name.is_some() {
            same("the new checkpoint", &new, &name)?;
        }
        self.checkpoints.extend(new.map(|name| self.taken(name)));
        self.expect_one_of(vec![self.model.clone()], is_hit)
    }

    pub(super) fn delete_checkpoint(&mut self, number: u8, fault: Option<Fault>) -> Verdict {
        let Some(Taken { name, .. }) = pick(&self.checkpoints, number) else { return Ok(()) };
        let (deleted, _) = self.command(fault, |core| checkpoints::delete(core, &name))?;
        let is_left = self.names_of_checkpoints()?.contains(&name);
        self.checkpoints.retain(|it| it.name != name || is_left);
        same("it is left", is_left && deleted.is_some(), false)
    }

    pub(super) fn restore(&mut self, number: u8, fault: Option<Fault>) -> Verdict {
        let Some(past) = pick(&self.checkpoints, number) else { return Ok(()) };
        self.check(false)?;
        self.cursor = None;
        let present = self.taken(String::new());
        let (restored, is_hit) = self.command(fault, |core| {
            checkpoints::restore(core, &mut Live::default(), Some(&past.name), Outdated::Refuse)
        })?;
        self.spare_links |= past.spare_links;
        let candidates = if restored.is_some() { &[&past][..] } else { &[&present, &past] };
        let mut objections = Vec::new();
        let found = candidates.iter().find_map(|it| {
            let model = self.model.restored(&it.model);
            Comparison::run(&self.core, model, &[], self.spare_links)
                .map_err(|why| objections.push(why))
                .ok()
        });
        let Comparison { model, nodes, .. } = found.ok_or_else(|| objections.join("; or "))?;
        // An open file is either in the restored tree, or as it was without a name.
        for (id, held) in &mut self.held {
            *id = nodes.iter().find(|(_, node)| Arc::ptr_eq(node, held)).map_or(*id, |it| *it.0);
        }
        // An indexed file may live on under names that a higher layer covers.
        // So does one whose name could not be looked up again.
        let may_live_on = |node: &Node| is_hit || node.state().is_indexed();
        self.held.retain(|(id, node)| !(model.inodes[*id].is_displaced && may_live_on(node)));
        if model.setup.descriptors.is_some() {
            self.held.retain(|&(id, _)| !(model.inodes[id].is_dir() && model.is_removed(id)));
        }
        let names = self.names_of_checkpoints()?;
        self.checkpoints
            .extend(restored.and_then(|it| it.saved).map(|name| Taken { name, ..present }));
        self.checkpoints.retain(|it| names.contains(&it.name));
        self.expect_one_of(vec![model], true)
    }

    pub(super) fn check_all_checkpoints(&mut self) -> Verdict {
        let problems = checkpoints::verify(&self.core, false).map_err(|it| it.to_string())?;
        same("the problems", problems, Vec::new())?;
        while let Some(Taken { name, .. }) = self.checkpoints.first().cloned() {
            let count = self.checkpoints.len();
            self.restore(0, None).map_err(|why| format!("in the checkpoint {name}: {why}"))?;
            self.checkpoints.truncate(count);
            self.checkpoints.retain(|it| it.name != name);
        }
        Ok(())
    }
}
