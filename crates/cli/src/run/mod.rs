//! `tricklefs run`

mod ask;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use fuse_overlay::{Change, ChangeKind};
use host::{ErrorKind, Result, ensure};
use sandbox::run::{self, AllChanges, Bind, Job};
use terminal::output;

use self::ask::Asker;
use crate::image_args::ImageArgs;
use crate::mount_options::{BUDGET, MountOptions};

/// Run a command in an image, or on an overlay of this system, so that it changes no original
///
/// The command is root in new namespaces, and needs no privilege for that. By default it sees this
/// whole system, and its changes are discarded when it ends. This is no security sandbox: it can
/// read whatever you can, and shares the network unless told otherwise.
///
/// The exit status is the command's; 125 if tricklefs fails, 126 if the command cannot be run, and
/// 127 if it is not found.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
#[command(mut_args = |arg| if arg.get_help_heading() == Some(BUDGET) { arg.hide(true) } else { arg })]
pub struct Args {
    /// The program and its arguments [default: the image's]
    #[arg(value_name = "COMMAND", required_unless_present_any = ["image", "keep", "entrypoint"], trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    image: ImageArgs,
    /// A read-only layer above any image: a directory, a squashfs, a SIF or a tar; repeat it, topmost first [default: those of --keep, or /]
    #[arg(long, value_name = "LAYER")]
    lower: Vec<PathBuf>,
    /// Show this machine's SRC at DST, or at its own path. Writes to it are real, unless it has :ro; may be repeated
    #[arg(short = 'B', long, short_alias = 'v', alias = "volume", value_name = "SRC[:DST][:ro]")]
    bind: Vec<OsString>,
    /// Keep the changes in DIR/upper, and resume from those already there
    #[arg(long, value_name = "DIR", help_heading = CHANGES)]
    keep: Option<PathBuf>,
    /// End by asking whether to show, apply, keep or discard the changes
    #[arg(long, help_heading = CHANGES)]
    ask: bool,
    /// Let the command change only DIR. Writes to /tmp and to caches are discarded, and the rest is read-only; may be repeated [default: those of --keep, or /]
    #[arg(long, value_name = "DIR", help_heading = CHANGES)]
    overlay: Vec<PathBuf>,
    /// Run this in place of the image's entrypoint and command; '' leaves only COMMAND
    #[arg(long, value_name = "PROGRAM", help_heading = PROCESS)]
    entrypoint: Option<OsString>,
    /// Set a variable, or pass on your own; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]", help_heading = PROCESS)]
    env: Vec<OsString>,
    /// The command's working directory [default: the image's, or yours]
    #[arg(short, long, aliases = ["pwd", "cwd"], value_name = "DIR", help_heading = PROCESS)]
    workdir: Option<PathBuf>,
    /// Make the command process 1, for one that is an init
    #[arg(long = "as-pid-1", help_heading = PROCESS)]
    as_pid_1: bool,
    /// Stay yourself, in place of root or the image's user; --keep remembers it
    #[arg(long, overrides_with = "no_user", help_heading = PROCESS)]
    user: bool,
    /// Lift the --user of an earlier run with --keep
    #[arg(long, overrides_with = "user", help_heading = PROCESS)]
    no_user: bool,
    /// Take the network away, all but a loopback of its own; --keep remembers it
    #[arg(long, overrides_with = "net", help_heading = PROCESS)]
    no_net: bool,
    /// Lift the --no-net of an earlier run with --keep
    #[arg(long, overrides_with = "no_net", help_heading = PROCESS)]
    net: bool,
    /// Leave the seccomp listener to the command; its sync may then make nothing durable, and with one id its chown fails
    #[arg(long, help_heading = PROCESS)]
    no_seccomp: bool,
    #[command(flatten)]
    options: MountOptions,
}

const CHANGES: &str = "The changes";
const PROCESS: &str = "The process";

const AFTER_HELP: &str = "\
The writeback budget has the flags that `tricklefs mount --help` explains:
  --flush-rate, --flush-iops,
  --flush-inflight, --flush-age,
  --max-dirty

Examples:
  tricklefs run --user --no-net --overlay . --ask -- ./refactor.sh
  tricklefs run --keep changes -- make install
  tricklefs run --image docker://python:3 -- python3
  tricklefs run --image lab.sif --bind data:/data:ro --bind .:/work --workdir /work -- ./job";

pub fn run(args: Args) -> Result<ExitCode> {
    let setup = args.options.to_setup()?;
    let given = &setup.options;
    ensure!(given.lower_dirs().is_empty() && given.upper_dir().or(given.work_dir()).is_none(),
        Usage, "run takes its layers from --lower and --keep, not from -o";
        "drop lowerdir=, upperdir= and workdir=");
    let binds = args.bind.iter().map(|list| Bind::parse_list(list)).collect::<Result<Vec<_>>>();
    let binds = match binds {
        Err(error) if error.kind() != ErrorKind::Usage => {
            return Ok(run::status_of(Err(error)).into());
        }
        binds => binds?.concat(),
    };
    let asker = args.ask.then(|| Asker::start(args.keep.as_deref())).transpose()?;
    let job = Job {
        image: args.image.reference(),
        lowers: &args.lower,
        keep: asker.as_ref().map(|it| &*it.keep).or(args.keep.as_deref()),
        writable: &args.overlay,
        user: (args.user || args.no_user).then_some(args.user),
        no_net: (args.no_net || args.net).then_some(args.no_net),
        binds: &binds,
        environment: &args.env,
        directory: args.workdir.as_deref(),
        is_process_one: args.as_pid_1,
        may_use_seccomp: !args.no_seccomp,
        entrypoint: args.entrypoint.as_deref(),
        command: &args.command,
        overrides: args.options.overrides(),
    };
    let mut changes = None;
    let conclude = |step: Result<Vec<Change>>, all: AllChanges| {
        let step = step.inspect(|changes| summarize(changes, job.keep));
        // The question is about the changes of earlier runs too.
        let pending =
            step.and_then(|step| if args.ask && args.keep.is_some() { all() } else { Ok(step) });
        changes = pending
            .inspect_err(|error| output::warn(format!("cannot count the changes: {error}")))
            .ok();
    };
    let outcome = match run::run(&job, setup, conclude) {
        Err(error) if error.kind() == ErrorKind::Usage => Err(error),
        outcome => Ok(run::status_of(outcome)),
    };
    let is_settled = asker.map_or(Ok(true), |asker| asker.ask(changes.as_deref()))?;
    let status =
        outcome.map(|status| if status == 0 && !is_settled { run::FAILED } else { status })?;
    run::pass_on_interrupt(status)?;
    Ok(status.into())
}

fn summarize(changes: &[Change], kept: Option<&Path>) {
    if changes.is_empty() {
        return output::note("nothing changed");
    }
    let [added, changed, deleted] = [ChangeKind::Added, ChangeKind::Changed, ChangeKind::Deleted]
        .map(|kind| changes.iter().filter(|change| change.kind == kind).count());
    let fate = match kept {
        Some(dir) => format!("kept in {}", output::printable(&dir.display().to_string())),
        None => "discarded (--keep DIR keeps changes)".into(),
    };
    output::note(format!("{added} added, {changed} changed, {deleted} deleted; {fate}"));
}
