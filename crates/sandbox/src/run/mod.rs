//! `tricklefs run`: a command whose root directory is an overlay.
//!
//! This process stays outside the new root and its PID namespace. One of its children is the
//! overlay's daemon. Another is that namespace's init, and the command is init's child.

mod account;
mod base;
mod binds;
mod caches;
mod filter;
mod init;
mod input;
mod job;
mod kept;
mod layers;
mod listener;
mod mounts;
mod outside;
mod owners;
mod plan;
mod program;
mod relay;
mod resolver;
mod root;
mod seal;
mod syncs;
mod tree;

use std::path::Path;

use daemon::{Setup, TiedDaemon};
use fuse_overlay::{Change, Mountpoint};
use host::{Context, Result, bail, ensure, mount_table, namespace};
use terminal::output;

use self::base::Base;
pub use self::binds::Bind;
pub use self::filter::hold_syncs;
use self::filter::{Filter, Lacking};
use self::init::Init;
pub use self::init::{FAILED, resume_init, status_of};
use self::input::GuardedInput;
pub use self::job::Job;
use self::kept::Kept;
use self::layers::Layers;
use self::listener::Listener;
use self::outside::InitProcess;
pub use self::outside::{HeldSignals, pass_on_interrupt};
use self::owners::Owners;
use self::plan::Plan;
use self::program::Program;
use self::relay::Relay;
use self::root::Network;
pub use self::seal::INIT_ARGUMENT;
use self::syncs::Syncs;

/// Lists the changes of all runs on a keep directory.
pub type AllChanges<'a> = &'a dyn Fn() -> Result<Vec<Change>>;

/// Returns the command's exit status. `summarize` gets its changes, unless it never started.
pub fn run(
    job: &Job,
    setup: Setup,
    summarize: impl FnOnce(Result<Vec<Change>>, AllChanges),
) -> Result<u8> {
    refuse_nesting()?;
    let base = Base::find(job)?;
    let mut program =
        Program::new(job, base.limits.user, base.image.as_ref().map(|it| &it.image.process))?;
    let ids = namespace::enter()?;
    let signals = HeldSignals::hold()?;
    let mut layers = Layers::prepare(base, ids)?;
    let mut options = layers.add_to(setup.options)?;
    job.overrides.iter().try_for_each(|list| options.parse(list).map(drop))?;
    layers.begin_step(&layers.with_lowers(options.clone()))?;
    let command = Vec::from_iter(program.words.iter().map(|word| output::quote(word))).join(" ");
    let stand_in = layers.user_that_root_stands_for(&program);
    let mount_options = layers.for_mount(options.clone(), stand_in)?;
    let is_root = program.caller.is_none() && stand_in.is_none();
    let filter = Filter {
        holds_syncs: job.may_use_seccomp && mount_options.is_durable(),
        lacking: if job.may_use_seccomp && is_root { Lacking::here() } else { Lacking::default() },
    };
    program.cannot_leave_root = filter.lacking != Lacking::default();
    let input = GuardedInput::open(&layers.temporary("input")).context("cannot protect stdin")?;
    let (relay, output) = Relay::new(program.image.is_some()).context("cannot set up stdout")?;
    let init = Init { input: input.as_ref().map(GuardedInput::file), output, filter };
    let mut init = InitProcess::start(init, &program.words)?;
    let listener = if filter == Filter::default() { None } else { init.take_listener()? };

    // Only after init has been started, so that the command keeps the caller's limit.
    host::process::raise_descriptor_limit();
    let holds_syncs = filter.holds_syncs && listener.is_some();
    let root = layers.mountpoint();
    let mut daemon =
        TiedDaemon::spawn(Setup { options: mount_options, holds_syncs, ..setup }, &root)?;
    let (mut started, mut of_caches) = (false, None);
    let run = || {
        of_caches = layers.mount_caches()?;
        // No process is forked from here on, so threads may start.
        of_caches.iter_mut().chain([&mut daemon]).for_each(TiedDaemon::watch);
        relay.start()?;
        if let Some(socket) = listener {
            let device = Mountpoint::find(&root)?.device_number();
            let owners = Owners::new(filter.lacking, device, layers.fate_of_owners());
            Listener::start(socket, Syncs::new(&root, device, relay.clone()), owners)?;
        }
        let has_entered = init.enter_root(&Plan {
            program,
            root: root.clone().into(),
            scratch: layers.temporary("").into(),
            mounts: layers.mounts(job.binds),
            network: if layers.base.limits.no_net { Network::Own } else { Network::Shared },
            ids,
            is_process_one: job.is_process_one,
            blocked: signals.numbers(),
        });
        layers.note_mountpoints()?;
        if !has_entered {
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
    of_caches.map(TiedDaemon::finish).transpose()?;
    // Ctrl-C may end a long wait for the disk, or for a reader. The daemon then drains by itself.
    if job.keep.is_some() || !relay.is_empty() {
        signals.release()?;
    }
    let has_output = relay.flush();
    if !daemon.finish()? {
        bail!(NotDurable, "the daemon has failed, so the changes may be incomplete");
    }
    let options = layers.with_lowers(options);
    layers.remove_mountpoints(&options)?;
    let status = status?;
    if started {
        summarize(layers.end_step(&options, &command), &|| layers.changes(&options));
    }
    Ok(if status == 0 && !has_output { FAILED } else { status })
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
