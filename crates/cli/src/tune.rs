//! `tricklefs tune`

use std::io::Write;
use std::path::PathBuf;

use daemon::client::{self, Daemon, Request, Tuned};
use fuse_overlay::Cap;
use host::{ErrorKind, Result, bail};
use terminal::output;
use writeback::Budget;

use crate::mount_options::BudgetFlags;

/// Change the writeback budget or the disk cap of a mount, and print them
///
/// The command also works on a mount that is unmounted and still draining.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs tune merged flush_rate=32M max_dirty=1G
  tricklefs tune merged --flush-age 500ms
  tricklefs tune merged max_size=20G
  tricklefs tune --all flush_rate=8M
  tricklefs tune merged                                # only print")]
pub struct Args {
    /// Every mount that `status` lists, in place of MOUNTPOINT
    #[arg(short, long)]
    all: bool,
    /// The mount
    #[arg(required_unless_present = "all")]
    mountpoint: Option<PathBuf>,
    /// A budget or cap option, as NAME=VALUE
    #[arg(value_name = "OPTION", value_delimiter = ',')]
    options: Vec<String>,
    #[command(flatten)]
    budget: BudgetFlags,
}

pub fn run(mut args: Args) -> Result<()> {
    if let Some(first) = args.mountpoint.take_if(|_| args.all) {
        args.options.splice(..0, first.to_string_lossy().split(',').map(Into::into));
    }
    let request = Request::Tune(settings(&args)?);
    let mounts = client::select(args.mountpoint.as_deref(), client::PATIENCE)?;
    let ask = |daemon: &Daemon| {
        daemon
            .follow(&request, Some(client::PATIENCE), |_| bail!(Other, "the daemon made no sense"))
    };
    mounts.ask_each(ask, |mountpoint, Tuned { budget, cap, warnings }| {
        warnings.iter().for_each(|warning| output::warn(output::printable(warning)));
        let cap = if cap.is_set() { format!(",{cap}") } else { String::new() };
        let name = output::printable(&format!("{}: ", mountpoint.display()));
        Ok(writeln!(output::stdout(), "{}{budget}{cap}", if args.all { &name } else { "" })?)
    })
}

fn settings(args: &Args) -> Result<Vec<(String, String)>> {
    let words = args.options.iter().filter(|word| !word.is_empty());
    let given = words.map(|word| word.split_once('=').unwrap_or((word, "")));
    let mut settings = Vec::new();
    for (name, value) in given.chain(args.budget.settings()) {
        if !Budget::OPTIONS.contains(&name) && !Cap::OPTIONS.contains(&name) {
            let [budget, cap] = [Budget::OPTIONS, Cap::OPTIONS].map(|names| names.join(", "));
            let known = format!("the budget options are {budget}, and those of the cap {cap}");
            bail!(Usage, "cannot tune {name}"; "{known}");
        }
        Tuned::default().set(name, value).map_err(|error| error.with_kind(ErrorKind::Usage))?;
        settings.push((name.to_owned(), value.to_owned()));
    }
    Ok(settings)
}
