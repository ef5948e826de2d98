//! `tricklefs run`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use fuse_overlay::{Change, ChangeKind};
use host::{ErrorKind, Result, ensure};
use sandbox::run::{self, Job};
use terminal::output;

use crate::image_args::ImageArgs;
use crate::mount_options::MountOptions;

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
    /// A read-only layer above any image: a directory, a squashfs, a SIF or a tar; repeat it, topmost first [default: those of --keep, or /]
    #[arg(long, value_name = "LAYER")]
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
    /// Leave the seccomp listener to the command; its sync and syncfs may then make nothing durable
    #[arg(long)]
    no_seccomp: bool,
    /// The program and its arguments [default: the image's]
    #[arg(value_name = "COMMAND", required_unless_present_any = ["image", "keep", "entrypoint"], trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: MountOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let setup = args.options.to_setup()?;
    let given = &setup.options;
    ensure!(given.lower_dirs().is_empty() && given.upper_dir().or(given.work_dir()).is_none(),
        Usage, "run takes its layers from --lower and --keep, not from -o";
        "drop lowerdir=, upperdir= and workdir=");
    let job = Job {
        image: args.image.reference(),
        lowers: &args.lower,
        keep: args.keep.as_deref(),
        writable: &args.overlay,
        user: (args.user || args.no_user).then_some(args.user),
        no_net: (args.no_net || args.net).then_some(args.no_net),
        may_use_seccomp: !args.no_seccomp,
        entrypoint: args.entrypoint.as_deref(),
        command: &args.command,
        overrides: args.options.overrides(),
    };
    let status = match run::run(&job, setup, |changes| summarize(changes, job.keep)) {
        Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
        outcome => run::status_of(outcome),
    };
    run::pass_on_interrupt(status)?;
    Ok(status.into())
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
