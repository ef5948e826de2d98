//! `tricklefs checkpoint`

use std::io::Write;

use host::{Result, ensure};
use terminal::output;

use super::target_args::{Intent, TargetArgs};

/// Record the present state durably, so that it can be restored
///
/// It copies no data, and running programs go on as they were. It prints the checkpoint's name.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs checkpoint merged before-upgrade
  tricklefs checkpoint merged --delete before-upgrade")]
pub struct Args {
    /// Delete this checkpoint, and free the data that only it has
    #[arg(long, value_name = "NAME")]
    delete: Option<String>,
    #[command(flatten)]
    target: TargetArgs,
    /// One word [default: the next number]
    name: Option<String>,
}

pub fn run(mut args: Args) -> Result<()> {
    let name = args.target.name_after(args.name)?;
    ensure!(name.is_none() || args.delete.is_none(), Usage, "give either NAME or --delete NAME");
    let target = args.target.open(Intent::Change)?;
    match args.delete {
        Some(name) => target.delete_checkpoint(&name),
        None => Ok(writeln!(
            output::stdout(),
            "{}",
            output::printable(&target.take_checkpoint(name.as_deref())?)
        )?),
    }
}
