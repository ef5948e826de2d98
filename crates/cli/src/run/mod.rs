//! `tricklefs run`: a command whose root directory is an overlay.
//!
//! This process stays outside the new root and its PID namespace. One of its children is the
//! overlay's daemon. The other is that namespace's init, and the command is init's child.

mod account;
mod base;
mod init;
mod input;
mod kept;
mod layers;
mod program;
mod resolver;
mod root;
mod supervisor;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use fuse_overlay::{Change, ChangeKind, Mountpoint, Options};
use host::{Context, ErrorKind, Result, bail, ensure};

use self::base::Base;
use self::init::Init;
use self::input::GuardedInput;
use self::kept::Kept;
use self::layers::Layers;
use self::program::Program;
use self::root::Network;
use self::supervisor::Supervisor;
use crate::daemon::Attendant;
use crate::images::ImageArgs;
use crate::mount_options::MountOptions;
use crate::{mount_table, namespace, output};

/// A failure of our own, as env(1) and docker report it. Lower statuses are the command's.
const FAILED: u8 = 125;

/// Run a command in an image, or on an overlay of this system, so that it changes no original
///
/// The command is root in new namespaces, and needs no privilege for that. By default it sees this
/// whole system, and its changes are discarded when it ends. This is no security sandbox: it can
/// read whatever you can, and shares the network unless told otherwise.
///
/// The exit status is the command's; 125 if tricklefs fails, 126 if the command cannot be run, and
/// 127 if it is not found.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tricklefs run --image docker://python:3 -- python3
  tricklefs run -- sh -c 'rm -r ~/.config; ls -a ~'
  tricklefs run --keep changes -- make install
  tricklefs run --user --no-net --overlay . --keep ../trial -- ./refactor.sh")]
pub struct Args {
    #[command(flatten)]
    image: ImageArgs,
    /// Run this in place of the image's entrypoint and command; '' leaves only COMMAND
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<OsString>,
    /// A read-only layer, above any image; repeat it for more, topmost first [default: those of --keep, or /]
    #[arg(long, value_name = "DIR")]
    lower: Vec<PathBuf>,
    /// Keep the changes in DIR/upper, and resume from those already there
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Let the command change only DIR, and leave the rest read-only; may be repeated [default: those of --keep, or /]
    #[arg(long, value_name = "DIR")]
    overlay: Vec<PathBuf>,
    /// Stay yourself, in place of root or the image's user; --keep remembers it
    #[arg(long, overrides_with = "no_user")]
    user: bool,
    /// Lift the --user of an earlier run with --keep
    #[arg(long, overrides_with = "user")]
    no_user: bool,
    /// Take the network away, all but a loopback of its own; --keep remembers it
    #[arg(long, overrides_with = "net")]
    no_net: bool,
    /// Lift the --no-net of an earlier run with --keep
    #[arg(long, overrides_with = "no_net")]
    net: bool,
    /// The program and its arguments [default: the image's]
    #[arg(value_name = "COMMAND", required_unless_present_any = ["image", "keep", "entrypoint"], trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: MountOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let options = args.options.to_options()?;
    if !options.lower_dirs().is_empty() || options.upper_dir().or(options.work_dir()).is_some() {
        bail!(Usage, "run takes its layers from --lower and --keep, not from -o");
    }
    let status = match run_in_overlay(&args, options) {
        Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
        outcome => status_of(outcome),
    };
    supervisor::pass_on_interrupt(status)?;
    Ok(status.into())
}

fn status_of(outcome: Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        output::error(error.to_string());
        FAILED
    })
}

fn run_in_overlay(args: &Args, options: Options) -> Result<u8> {
    refuse_nesting()?;
    let base = Base::find(args)?;
    let program =
        Program::new(args, base.limits.user, base.image.as_ref().map(|it| &it.image.process))?;
    let ids = namespace::enter()?;
    let mask = supervisor::block_signals()?;
    let mut layers = Layers::prepare(base, ids)?;
    let mut options = layers.add_to(options)?;
    args.options.reassert(&mut options)?;
    let mount_options = layers.for_mount(options.clone())?;
    let input = GuardedInput::open(&layers.temporary("input")).context("cannot protect stdin")?;
    let root = layers.mountpoint();
    let mut supervisor = Supervisor::start(Init {
        program: &program,
        root: &root,
        writable: &layers.base.writable,
        network: if layers.base.limits.no_net { Network::Own } else { Network::Shared },
        ids,
        mask,
        input: input.as_ref().map(GuardedInput::file),
    })?;

    // Only after init has been started, so that the command keeps the caller's limit.
    crate::sys::raise_descriptor_limit();
    let daemon = Attendant::spawn(&mount_options, &root)?;
    let mut started = false;
    let run = || {
        if !supervisor.enter_root() {
            return Ok(FAILED);
        }
        layers.base.record()?;
        supervisor.run(|| {
            started = true;
            layers.base.kept.iter_mut().for_each(Kept::confirm);
        })
    };
    let status = run();
    drop(input);
    if args.keep.is_some() {
        // Ctrl-C may end a long wait for the disk. The daemon then drains by itself.
        supervisor::drop_pending_signals()?;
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
        summarize(layers.changes(options), args.keep.as_deref());
    }
    Ok(status)
}

/// Counts the lines of `tricklefs diff`.
fn summarize(changes: Result<Vec<Change>>, kept: Option<&Path>) {
    let changes = match changes {
        Ok(changes) if changes.is_empty() => return output::note("nothing changed"),
        Ok(changes) => changes,
        Err(error) => return output::warn(format!("cannot count the changes: {error}")),
    };
    let [added, changed, deleted] = [ChangeKind::Added, ChangeKind::Changed, ChangeKind::Deleted]
        .map(|kind| changes.iter().filter(|change| change.kind == kind).count());
    let fate = match kept {
        Some(dir) => format!("kept in {}", output::printable(&dir.display().to_string())),
        None => "discarded (--keep DIR keeps changes)".into(),
    };
    output::note(format!("{added} added, {changed} changed, {deleted} deleted; {fate}"));
}

fn refuse_nesting() -> Result<()> {
    let is_overlay =
        |entry: &mount_table::Entry| entry.path == Path::new("/") && entry.kind == "fuse.tricklefs";
    ensure!(
        Path::new("/dev/fuse").exists()
            || !mount_table::read().unwrap_or_default().iter().any(is_overlay),
        Unsupported,
        "this is already inside `tricklefs run` or a container on tricklefs, and has no /dev/fuse; \
         start the command directly, or start this run from outside"
    );
    Ok(())
}
