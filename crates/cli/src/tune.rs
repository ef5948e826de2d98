//! `tricklefs tune`

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use daemon::client::{self, Census, Daemon, Request, Tuned};
use daemon::logging;
use fuse_overlay::{Cap, Options};
use host::fs::Handle;
use host::{ErrorKind, Result, bail, ensure};
use terminal::output;
use writeback::Budget;

use crate::mount_options::BudgetFlags;

const LOG_OPTIONS: [&str; 2] = ["debug", "log_file"];
const TUNABLE: [&[&str]; 3] = [Budget::OPTIONS, Cap::OPTIONS, &LOG_OPTIONS];

fn name_of(option: &str) -> &str {
    option.split_once('=').map_or(option, |(name, _)| name)
}

pub fn can_change(option: &str) -> bool {
    TUNABLE.iter().any(|names| names.contains(&name_of(option)))
}

/// Change the writeback budget, the disk cap or the log of a mount, and print them
///
/// The command also works on a mount that is unmounted and still draining.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs tune merged flush_rate=32M max_dirty=1G
  tricklefs tune merged --flush-age 500ms
  tricklefs tune merged max_size=20G
  tricklefs tune merged debug log_file=/tmp/merged.log # and back: debug=off log_file=off
  tricklefs tune --all flush_rate=8M
  tricklefs tune merged                                # only print")]
pub struct Args {
    /// Every mount that `status` lists, in place of MOUNTPOINT
    #[arg(short, long)]
    all: bool,
    /// The mount, or its container
    #[arg(required_unless_present = "all")]
    mountpoint: Option<PathBuf>,
    /// A budget or cap option, debug or log_file, as NAME=VALUE
    #[arg(value_name = "OPTION", value_delimiter = ',')]
    options: Vec<String>,
    #[command(flatten)]
    budget: BudgetFlags,
}

pub fn run(mut args: Args) -> Result<()> {
    if let Some(first) = args.mountpoint.take_if(|_| args.all) {
        args.options.splice(..0, first.to_string_lossy().split(',').map(Into::into));
    }
    let log = LogChange::take_from(&mut args.options)?;
    let request = Request::Tune(settings(&args)?);
    let mounts = client::select(args.mountpoint.as_deref(), client::PATIENCE)?;
    let file = log
        .file
        .map(|path| path.as_deref().map(|path| open_log(path, &mounts)).transpose())
        .transpose()?;
    let ask = |daemon: &Daemon| {
        if log.debug.is_some() || file.is_some() {
            daemon.tune_log(log.debug, file.as_ref().map(Option::as_ref))?;
        }
        daemon
            .follow(&request, Some(client::PATIENCE), |_| bail!(Other, "the daemon made no sense"))
    };
    mounts.ask_each(ask, |mountpoint, Tuned { budget, cap, log, warnings }| {
        warnings.iter().for_each(|warning| output::warn(output::printable(warning)));
        let cap = if cap.is_set() { format!(",{cap}") } else { String::new() };
        let name = output::printable(&format!("{}: ", mountpoint.display()));
        let file = log
            .log_file
            .map(|it| output::printable(&format!(",log_file={it}")))
            .unwrap_or_default();
        let debug = if log.debug { ",debug" } else { "" };
        Ok(writeln!(
            output::stdout(),
            "{}{budget}{cap}{debug}{file}",
            if args.all { &name } else { "" }
        )?)
    })
}

/// What is `None` stays as it is.
#[derive(Default)]
struct LogChange {
    debug: Option<bool>,
    file: Option<Option<PathBuf>>,
}

impl LogChange {
    fn take_from(words: &mut Vec<String>) -> Result<Self> {
        let (mut change, mut options) = (Self::default(), Options::new());
        for word in words.extract_if(.., |word| LOG_OPTIONS.contains(&name_of(word))) {
            options.parse(&word).map_err(|error| error.with_kind(ErrorKind::Usage))?;
            match name_of(&word) {
                "debug" => change.debug = Some(options.is_debug()),
                _ => change.file = Some(options.log_file().map(Into::into)),
            }
        }
        Ok(change)
    }
}

/// A daemon refuses a log inside its own mount, but only once the file has been made.
fn open_log(path: &Path, mounts: &Census) -> Result<File> {
    let dir = std::path::absolute(path)?.parent().map(Handle::locate).and_then(|it| it.ok());
    let device = dir.and_then(|dir| dir.place().stat_cached().ok()).map(|stat| stat.dev);
    ensure!(device.is_none() || mounts.daemons.iter().all(|it| it.report.device != device), InvalidInput,
        "{} is inside the mount, which would wait for itself", path.display(); "name a file outside it");
    logging::open_log(path)
}

fn settings(args: &Args) -> Result<Vec<(String, String)>> {
    let words = args.options.iter().filter(|word| !word.is_empty());
    let given = words.map(|word| word.split_once('=').unwrap_or((word, "")));
    let mut settings = Vec::new();
    for (name, value) in given.chain(args.budget.settings()) {
        if !Budget::OPTIONS.contains(&name) && !Cap::OPTIONS.contains(&name) {
            let [budget, cap, log] = TUNABLE.map(|names| names.join(", "));
            let known = format!(
                "the budget options are {budget}, those of the cap {cap}, and those of the log {log}"
            );
            bail!(Usage, "cannot tune {name}"; "{known}");
        }
        Tuned::default().set(name, value).map_err(|error| error.with_kind(ErrorKind::Usage))?;
        settings.push((name.to_owned(), value.to_owned()));
    }
    Ok(settings)
}
