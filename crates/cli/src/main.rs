//! The `tricklefs` command.

mod exit;
mod mount_options;
mod output;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// An overlay filesystem in userspace that unmounts at once and still makes your data durable
#[derive(Parser)]
#[command(name = "tricklefs", version, after_long_help = mount_options::help())]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Each command is a module with `Args`, whose doc comment is its help, and `run`.
#[derive(clap::Subcommand)]
enum Command {}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {}
    }
}

fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| exit::report(&error))
}
