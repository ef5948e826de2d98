//! The `tricklefs` command.

mod cache;
mod config;
mod doctor;
mod engine;
mod generate;
mod help;
mod image_args;
mod json;
mod mount;
mod mount_options;
mod refresh;
mod remount;
mod run;
mod status;
mod sync;
#[cfg(target_env = "gnu")]
mod sys;
mod tools;
mod tune;
mod unmount;
mod upgrade;

use std::collections::HashSet;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use daemon::logging;
use fuse_overlay::restart::Allocator;
use host::Result;
use terminal::exit;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// An overlay filesystem that needs no privilege, unmounts at once and keeps your data
#[derive(Parser)]
#[command(
    name = "tricklefs",
    version,
    max_term_width = 120,
    override_usage = "tricklefs COMMAND [ARGUMENTS]\n       \
                      tricklefs [-f] [-d] -o OPTIONS [SOURCE] MOUNTPOINT",
    after_help = EXAMPLES,
    after_long_help = format!("{EXAMPLES}\n\n{}", exit::HELP)
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
The second form is that of fuse-overlayfs, for container engines and mount(8):
-f stays in the foreground, and -d also logs every request.
`tricklefs mount --help` lists the mount options.

Examples:
  tricklefs run --overlay . --keep ../trial -- ./refactor.sh
  tricklefs diff --patch ../trial
  tricklefs apply ../trial src
  tricklefs run --image docker://debian -- bash
  tricklefs mount --image debian.tar --upper changes merged
  tricklefs unmount --wait merged
  tricklefs -o lowerdir=app:base,upperdir=upper,workdir=work merged";

/// Each command is a module with `Args`, whose doc comment is its help, and `run`.
#[derive(clap::Subcommand)]
enum Command {
    Run(run::Args),
    Diff(tools::diff::Args),
    Apply(tools::apply::Args),
    Discard(tools::discard::Args),
    Checkpoint(tools::checkpoint::Args),
    Log(tools::log::Args),
    Restore(tools::restore::Args),
    Undo(tools::undo::Args),
    Fork(tools::fork::Args),
    Export(tools::export::Args),
    Mount(mount::Args),
    #[command(alias = "umount")]
    Unmount(unmount::Args),
    Sync(sync::Args),
    Status(status::Args),
    Tune(tune::Args),
    Upgrade(upgrade::Args),
    Refresh(refresh::Args),
    Flatten(tools::flatten::Args),
    Check(tools::check::Args),
    Cache(cache::Args),
    Doctor(doctor::Args),
    Bench(bench::Args),
    Generate(generate::Args),
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        let done = match self {
            Self::Run(args) => return run::run(args),
            Self::Mount(args) => mount::run(args),
            Self::Unmount(args) => unmount::run(args),
            Self::Sync(args) => sync::run(args),
            Self::Status(args) => status::run(args),
            Self::Tune(args) => tune::run(args),
            Self::Upgrade(args) => upgrade::run(args),
            Self::Diff(args) => tools::diff::run(args),
            Self::Export(args) => tools::export::run(args),
            Self::Apply(args) => tools::apply::run(args),
            Self::Discard(args) => tools::discard::run(args),
            Self::Checkpoint(args) => tools::checkpoint::run(args),
            Self::Log(args) => tools::log::run(args),
            Self::Restore(args) => tools::restore::run(args),
            Self::Undo(args) => tools::undo::run(args),
            Self::Fork(args) => tools::fork::run(args),
            Self::Refresh(args) => refresh::run(args),
            Self::Flatten(args) => tools::flatten::run(args),
            Self::Check(args) => return tools::check::run(args),
            Self::Cache(args) => cache::run(args),
            Self::Doctor(args) => return doctor::run(args),
            Self::Bench(args) => {
                return mount_options::parse(&args.options).and_then(|_| bench::run(args));
            }
            Self::Generate(args) => generate::run(args, Cli::command()),
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}

fn main() -> ExitCode {
    logging::log_to(logging::Sink::Command(HashSet::new()));
    dispatch().unwrap_or_else(|error| exit::report(error).into())
}

fn dispatch() -> Result<ExitCode> {
    host::child::notice_child_exits()?;
    let arguments: Vec<_> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|first| first == daemon::UPGRADE_ARGUMENT) {
        return daemon::finish_upgrade(&arguments[2..]).map(|()| ExitCode::SUCCESS);
    }
    if arguments.get(1).is_some_and(|first| first == sandbox::run::INIT_ARGUMENT) {
        return Ok(sandbox::run::resume_init(&arguments[2..]).into());
    }
    let commands = || Cli::command().get_subcommands().map(|it| it.get_name().into()).collect();
    if engine::recognises(&arguments, commands) {
        engine::run(engine::Args::from_arguments(&arguments)).map(|()| ExitCode::SUCCESS)
    } else {
        let matches = help::grouped(Cli::command()).get_matches_from(arguments);
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command.run()
    }
}
