//! `tricklefs doctor`: what this machine and a filesystem allow, found out by trying.

mod configuration;
mod machine;
mod storage;

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use host::{Error, ErrorKind, Result, ensure};
use nix::sched::CloneFlags;
use serde::{Deserialize, Serialize};

use crate::output::{self, BAD, GOOD, HEADING, NOTABLE, printable};
use crate::{child, exit, scratch, sys};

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

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Limit,
    Problem,
}

#[derive(Serialize, Deserialize)]
struct Finding {
    check: String,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    fn new(check: &str, if_failed: Verdict, outcome: Result<String>) -> Self {
        let (verdict, (detail, remedy)) = match outcome {
            Ok(detail) => (Verdict::Ok, (detail, None)),
            Err(error) => (if_failed, error.into_parts()),
        };
        Self { check: check.to_owned(), verdict, detail, remedy }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let dir = args.dir.unwrap_or_else(scratch::default_parent);
    ensure!(
        dir.is_dir(),
        InvalidInput,
        "{} is not a directory; name one that exists",
        dir.display()
    );
    let (machine, storage) = (machine::examine()?, storage::examine(&dir));
    let configuration = configuration::examine();

    let mut out = output::stdout();
    if args.json {
        let directory = dir.to_string_lossy();
        let report = serde_json::json!({"machine": machine, "directory": directory, "storage": storage, "configuration": configuration});
        writeln!(out, "{report:#}")?;
    } else {
        print(&mut out, "This machine", &machine)?;
        print(
            &mut out,
            &format!("\nUpper layers in {}", printable(&dir.to_string_lossy())),
            &storage,
        )?;
        print(&mut out, "\nConfiguration", &configuration)?;
    }
    let healthy = machine
        .iter()
        .chain(&storage)
        .chain(&configuration)
        .all(|finding| finding.verdict != Verdict::Problem);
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

/// Runs checks in a child, which may enter namespaces and start threads.
fn in_child(checks: impl FnOnce() -> Vec<Finding>) -> Result<Vec<Finding>> {
    let (mut reader, writer) = io::pipe()?;
    let report = move || u8::from(serde_json::to_writer(writer, &checks()).is_err());
    let examiner = sys::spawn(CloneFlags::empty(), report)?;
    let mut json = Vec::new();
    reader.read_to_end(&mut json)?;
    let status = child::wait(examiner)?;
    ensure!(status == 0, Other, "a check ended with status {status}");
    Ok(serde_json::from_slice(&json)?)
}

/// A finding's failure, unless the machine `has` what is needed.
fn require(has: bool, lack: impl Display, remedy: impl Into<String>) -> Result<()> {
    if has { Ok(()) } else { Err(Error::new(ErrorKind::Unsupported, lack).remedy(remedy)) }
}
