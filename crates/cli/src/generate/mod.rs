//! `tricklefs generate`: man pages, shell completions and the manual's reference, from the definitions of the commands.

mod reference;

use std::io::Write;
use std::path::PathBuf;

use clap_complete::Shell;
use host::{Context, Result};
use terminal::output;

/// Write man pages or shell completions
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(tricklefs generate completions bash)
  tricklefs generate man ~/.local/share/man/man1")]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Print the completions for a shell
    Completions {
        /// The shell that will read them
        shell: Shell,
    },
    /// Write a page for tricklefs and one for each command
    Man {
        /// Where the pages go; it is made if it is missing
        dir: PathBuf,
    },
    /// Write the generated pages of the manual
    #[command(hide = true)]
    Reference { dir: PathBuf },
}

pub fn run(args: Args, mut commands: clap::Command) -> Result<()> {
    match args.what {
        What::Completions { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut commands, "tricklefs", &mut script);
            output::stdout().write_all(&script)?;
        }
        What::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(commands, &dir))
            .with_context(|| format!("cannot write to {}", dir.display()))?,
        What::Reference { dir } => reference::pages(&commands)
            .into_iter()
            .try_for_each(|(name, text)| std::fs::write(dir.join(name), text))
            .with_context(|| format!("cannot write to {}", dir.display()))?,
    }
    Ok(())
}
