//! What init is to set up once the overlay is mounted, up to the command that is ready to start.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use host::namespace::Ids;
use host::process::Owner;
use host::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::Mode;
use rustix::process::{geteuid, umask};
use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
};
use serde::{Deserialize, Serialize};

use super::account::{Account, GROUPS, USERS};
use super::caches;
use super::mounts::{Mounts, Needs};
use super::program::{Environment, Program};
use super::root::{self, Network, TerminalName};
use super::tree::Tree;
use crate::sys;

/// In the run's temporary directory: the entries that init has made in the overlay, each ended by a NUL.
pub const MADE: &str = "made";

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub program: Program,
    /// Where the overlay is mounted.
    pub root: OsString,
    /// The run's temporary directory.
    pub scratch: OsString,
    pub mounts: Mounts,
    pub network: Network,
    pub ids: Ids,
    pub is_process_one: bool,
    /// The signals that `run` has blocked, and its caller had not.
    pub blocked: Vec<i32>,
}

impl Plan {
    /// Gives this process the root, the working directory and the user of the command.
    pub fn carry_out(&self) -> Result<(Command, Option<TerminalName>)> {
        let (root, program) = (Path::new(&self.root), &self.program);
        let callers_mask = umask(Mode::from_raw_mode(0o022));
        let terminal = root::furnish(root, self.ids, self.network)?;
        let tree = Tree::new(root, &Path::new(&self.scratch).join(MADE))?;
        let account = program.account(|path| tree.table(path))?;
        let owner = account.as_ref().and_then(Account::owner);
        let mut environment = program.environment(account.as_ref());
        self.mounts.attach(&tree, self.needs(&tree, &environment, owner)?)?;
        drop(tree);
        root::enter(root, owner.is_some_and(|owner| owner.uid != 0))?;
        program.enter_directory(&mut environment)?;
        let is_restricted = !self.mounts.writable.is_empty();
        if is_restricted {
            root::make_read_only("/".as_ref()).context("cannot make the rest read-only")?;
        }
        let mut command = program.command(environment, is_restricted)?;
        if program.image.is_none() {
            umask(callers_mask);
        }
        self.assume(account.as_ref(), owner.is_some())?;
        let blocked = self.blocked.iter().filter_map(|&number| Signal::try_from(number).ok());
        sys::unblock_before_exec(&mut command, blocked.collect::<SigSet>());
        Ok((command, terminal))
    }

    fn needs(&self, tree: &Tree, environment: &Environment, owner: Option<Owner>) -> Result<Needs> {
        let mut needs =
            Needs { home: None, caches: caches::list(environment), owner, files: Vec::new() };
        let Some(caller) = &self.program.caller else { return Ok(needs) };
        needs.home = environment.get("HOME").map(Into::into);
        for (path, text) in caller.added_to(tree.table(USERS), tree.table(GROUPS)) {
            let file = Path::new(&self.scratch).join(path.replace('/', "-"));
            fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))?;
            needs.files.push((file, path));
        }
        Ok(needs)
    }

    /// Init is left with no capability that the command lacks, or that could not open `/proc/1/fd/1`.
    fn assume(&self, account: Option<&Account>, exists: bool) -> Result<()> {
        // In a user namespace of our own making, the capability reaches no process of the machine.
        let dropped = match self.ids {
            Ids::All | Ids::Inherited => CapabilitySet::SYS_PTRACE,
            Ids::Subordinate | Ids::Single => CapabilitySet::empty(),
        };
        if !dropped.is_empty() {
            remove_capability_from_bounding_set(dropped).context("cannot drop CAP_SYS_PTRACE")?;
        }
        if let Some(account) = account {
            account
                .assume(exists)
                .with_context(|| format!("cannot run as user {}", account.uid))?;
        }
        let kept = if geteuid().is_root() { !dropped } else { CapabilitySet::empty() };
        let mut sets = capabilities(None)?;
        (sets.effective, sets.permitted) = (sets.effective & kept, sets.permitted & kept);
        sets.inheritable &= kept;
        Ok(set_capabilities(None, sets)?)
    }
}
