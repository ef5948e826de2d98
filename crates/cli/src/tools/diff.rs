//! `tricklefs diff`

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use fuse_overlay::{Change, ChangeKind};
use host::{Result, ensure};
use review::{Choice, Conflicts, Listing, Review};
use sandbox::keep;
use serde_json::{Value, json};
use terminal::output::{self, BAD, GOOD, NOTABLE};

use super::colour::Colouring;
use super::part_args::PartArgs;
use super::target_args::{Intent, TargetArgs};
use crate::json::json_with_path;

/// Show what was added (A), changed (C) and deleted (D), as a list or a patch
///
/// A file that was copied up and is still the same is no change. A directory is changed if anything
/// below it is. Conflicts, which `tricklefs apply` would refuse, are listed on stderr.
///
/// With a second keep directory in place of the first PATH, it shows what turns TARGET into that one.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs run --keep trial -- make install; tricklefs diff trial
  tricklefs diff --stat merged
  tricklefs diff --patch trial src | git apply --check
  tricklefs diff --patch --since 2 trial
  tricklefs diff trial other-trial
  tricklefs diff --json --lower base --upper changes")]
pub struct Args {
    /// Show how many lines of each file have changed; a new directory is one line, unless a PATH names it
    #[arg(long, conflicts_with_all = ["json", "null"])]
    stat: bool,
    /// Show the changes to files and symlinks as a patch that `git apply` takes
    #[arg(short, long, conflicts_with_all = ["json", "null"])]
    patch: bool,
    /// Print an array of objects with `kind` and `path`, and `conflict` where there is one
    #[arg(long)]
    json: bool,
    /// End each line with a NUL, and escape nothing
    #[arg(short = 'z', long, conflicts_with = "json")]
    null: bool,
    /// Show what has changed since this checkpoint
    #[arg(long, value_name = "NAME")]
    since: Option<String>,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    part: PartArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.target.yield_target_to(&mut args.part.paths);
    let target = match args.part.paths.first().filter(|it| keep::is_whole_keep_directory(it)) {
        None => args.target.open(Intent::Read)?,
        Some(second) => {
            ensure!(args.target.is_keep_directory() && args.since.is_none(), Usage,
                "{} is a keep directory, which can be compared only with another, and without --since",
                second.display(); "`tricklefs fork` makes one of a mount or of a checkpoint");
            args.target.open_before(&args.part.paths.remove(0))?
        }
    };
    let choice = Choice { since: args.since.take(), ..args.part.choice(&target)? };
    if args.stat || args.patch {
        let base = target.roots().patch_base(|| Ok(target.changes(&choice)?.changes))?;
        let sha256 = args.patch && target.roots().uses_sha256(&base);
        let review = Review {
            stat: args.stat,
            patch: args.patch,
            base: base.into(),
            sha256,
            named: choice.paths.clone(),
        };
        let has_colour =
            anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
        if has_colour || io::stdout().is_terminal() {
            target.review(&choice, review, &mut Colouring::new(output::stdout()))?;
        } else {
            target.review(&choice, review, &mut io::stdout().lock())?;
        }
        return Ok(());
    }
    let Listing { changes, conflicts } = target.changes(&choice)?;
    match args {
        Args { json: true, .. } => print_json(&changes, &conflicts),
        Args { null: true, .. } => print_raw(&changes),
        _ => print(&changes),
    }?;
    print_conflicts(&conflicts);
    Ok(())
}

pub(super) fn print_conflicts(conflicts: &[PathBuf]) {
    for path in conflicts {
        output::note(format!("{BAD}conflict:{BAD:#} {}", output::escape_path(path)));
    }
}

fn letter(kind: ChangeKind) -> (&'static str, anstyle::Style) {
    match kind {
        ChangeKind::Added => ("A", GOOD),
        ChangeKind::Changed => ("C", NOTABLE),
        ChangeKind::Deleted => ("D", BAD),
    }
}

pub(super) fn print(changes: &[Change]) -> io::Result<()> {
    let mut out = BufWriter::new(output::stdout());
    for Change { kind, path } in changes {
        let (letter, style) = letter(*kind);
        writeln!(out, "{style}{letter}{style:#} {}", output::escape_path(path))?;
    }
    out.flush()
}

pub(super) fn print_json(changes: &[Change], conflicts: &[PathBuf]) -> io::Result<()> {
    let conflicts = Conflicts::new(conflicts);
    let object = |Change { kind, path }: &Change| {
        let is_conflict =
            conflicts.cover(path) || *kind == ChangeKind::Deleted && conflicts.lie_below(path);
        let fields = match is_conflict {
            true => json!({ "kind": kind, "conflict": true }),
            false => json!({ "kind": kind }),
        };
        json_with_path(fields, path)
    };
    writeln!(io::stdout(), "{}", changes.iter().map(object).collect::<Value>())
}

/// Not through `output::stdout`, which would strip escape sequences from names.
fn print_raw(changes: &[Change]) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    for Change { kind, path } in changes {
        let letter = letter(*kind).0.as_bytes();
        out.write_all(&[letter, b" ", path.as_os_str().as_bytes(), b"\0"].concat())?;
    }
    out.flush()
}
