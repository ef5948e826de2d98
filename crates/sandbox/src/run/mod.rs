//! `tricklefs run`: a command whose root directory is an overlay.
//!
//! This process stays outside the new root and its PID namespace. One of its children is the
//! overlay's daemon. The other is that namespace's init, and the command is init's child.

mod account;
mod base;
mod init;
mod input;
mod job;
mod kept;
mod layers;
mod outside;
mod program;
mod resolver;
mod root;
mod syncs;

use std::path::Path;

use daemon::{Setup, TiedDaemon};
use fuse_overlay::{Change, Mountpoint};
use host::{Context, Result, bail, ensure, mount_table, namespace};

use self::base::Base;
pub use self::init::status_of;
use self::init::{FAILED, Init};
use self::input::GuardedInput;
pub use self::job::Job;
use self::kept::Kept;
use self::layers::Layers;
use self::outside::InitProcess;
pub use self::outside::pass_on_interrupt;
use self::program::Program;
use self::root::Network;
use self::syncs::Listener;
pub use self::syncs::hold_syncs;

/// Returns the command's exit status. `summarize` gets the changes, unless the command never started.
pub fn run(job: &Job, setup: Setup, summarize: impl FnOnce(Result<Vec<Change>>)) -> Result<u8> {
    refuse_nesting()?;
    let base = Base::find(job)?;
    let program =
        Program::new(job, base.limits.user, base.image.as_ref().map(|it| &it.image.process))?;
    let ids = namespace::enter()?;
    let mask = outside::block_signals()?;
    let mut layers = Layers::prepare(base, ids)?;
    let mut options = layers.add_to(setup.options)?;
    job.overrides.iter().try_for_each(|list| options.parse(list).map(drop))?;
    let mount_options = layers.for_mount(options.clone())?;
    let input = GuardedInput::open(&layers.temporary("input")).context("cannot protect stdin")?;
    let root = layers.mountpoint();
    let holds_syncs = job.may_use_seccomp && mount_options.is_durable();
    let mut init = InitProcess::start(Init {
        program: &program,
        root: &root,
        writable: &layers.base.writable,
        network: if layers.base.limits.no_net { Network::Own } else { Network::Shared },
        ids,
        mask,
        input: input.as_ref().map(GuardedInput::file),
        holds_syncs,
    })?;
    let listener = if holds_syncs { init.take_listener()? } else { None };

    // Only after init has been started, so that the command keeps the caller's limit.
    host::process::raise_descriptor_limit();
    let setup = Setup { options: mount_options, holds_syncs: listener.is_some(), ..setup };
    let daemon = TiedDaemon::spawn(setup, &root)?;
    let mut started = false;
    let run = || {
        listener.map_or(Ok(()), |socket| Listener::start(socket, &root))?;
        if !init.enter_root() {
            return Ok(FAILED);
        }
        layers.base.record()?;
        init.run(|| {
            started = true;
            layers.base.kept.iter_mut().for_each(Kept::confirm);
        })
    };
    let status = run();
    drop(input);
    if job.keep.is_some() {
        // Ctrl-C may end a long wait for the disk. The daemon then drains by itself.
        outside::drop_pending_signals()?;
        mask.thread_set_mask()?;
    }
    let is_durable = daemon.finish()?;
    if !is_durable {
        // A daemon that has died has left its mount in the temporary directory.
        if let Ok(left) = Mountpoint::find(&root) {
            left.detach()?;
        }
        bail!(NotDurable, "the daemon has failed, so the changes may be incomplete");
    }
    let status = status?;
    if started {
        summarize(layers.changes(options));
    }
    Ok(status)
}

fn refuse_nesting() -> Result<()> {
    let is_overlay =
        |entry: &mount_table::Entry| entry.path == Path::new("/") && entry.is_overlay();
    ensure!(Path::new("/dev/fuse").exists() || !mount_table::visible().iter().any(is_overlay),
        Unsupported,
        "this is already inside `tricklefs run` or a container on tricklefs, and has no /dev/fuse";
        "start the command directly, or start this run from outside");
    Ok(())
}
