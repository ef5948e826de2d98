//! `tricklefs doctor`: what this machine and a filesystem allow, found out by trying.

mod configuration;
mod finding;
mod machine;
mod storage;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use finding::{Finding, Verdict};
use host::{Result, ensure, scratch};
use terminal::exit;
use terminal::output::{self, BAD, GOOD, HEADING, NOTABLE, printable};

/// Say what this machine and a filesystem allow, with a remedy for each problem
///
/// The exit status is 1 if tricklefs cannot mount here, cannot write to DIR, or cannot understand a
/// configuration file. A mere limit has a fallback, or concerns one feature only.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tricklefs doctor
  tricklefs doctor ~/.local/share/containers")]
pub struct Args {
    /// A directory on the filesystem that will hold upper layers [default: $TMPDIR, or /var/tmp]
    dir: Option<PathBuf>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let dir = args.dir.unwrap_or_else(scratch::default_parent);
    ensure!(dir.is_dir(), InvalidInput, "{} is not a directory", dir.display();
        "name one that exists");
    let (machine, storage) = (machine::examine()?, storage::examine(&dir));
    let configuration = configuration::examine();

    let mut out = output::stdout();
    if args.json {
        let directory = dir.to_string_lossy();
        let report = serde_json::json!({"machine": machine, "directory": directory, "storage": storage, "configuration": configuration});
        writeln!(out, "{report:#}")?;
    } else {
        print(&mut out, "This machine", &machine)?;
        let title = format!("\nUpper layers in {}", printable(&dir.to_string_lossy()));
        print(&mut out, &title, &storage)?;
        print(&mut out, "\nConfiguration", &configuration)?;
    }
    let mut findings = [machine, storage, configuration].into_iter().flatten();
    let healthy = findings.all(|finding| finding.verdict != Verdict::Problem);
    Ok(if healthy { ExitCode::SUCCESS } else { exit::FAILURE.into() })
}

fn print(out: &mut impl Write, title: &str, findings: &[Finding]) -> io::Result<()> {
    writeln!(out, "{HEADING}{title}{HEADING:#}")?;
    for Finding { check, verdict, detail, remedy } in findings {
        let (style, word) = match verdict {
            Verdict::Ok => (GOOD, "ok"),
            Verdict::Limit => (NOTABLE, "limit"),
            Verdict::Problem => (BAD, "problem"),
        };
        writeln!(out, "  {style}{word:8}{style:#} {check:17} {}", printable(detail))?;
        if let Some(remedy) = remedy {
            writeln!(out, "  {:26} remedy: {}", "", printable(remedy))?;
        }
    }
    Ok(())
}
