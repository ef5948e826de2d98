//! The table of `diff --stat`, laid out as git's.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use fuse_overlay::{Change, ChangeKind, FileVersion};
use terminal::output::{self, count};

use crate::binary::size;
use crate::contents::{Contents, git_mode};
use crate::lines::Lines;

const WIDEST_NAME: usize = 60;
const WIDEST_BAR: u64 = 40;

#[derive(Clone, Copy)]
enum Amount {
    Lines { added: u64, removed: u64 },
    Bytes { old: u64, new: u64 },
}

struct Row {
    name: String,
    amount: Amount,
    /// The name of the new directory that stands for it.
    folded: Option<String>,
}

impl Row {
    fn lines(&self) -> (u64, u64) {
        match self.amount {
            Amount::Lines { added, removed } => (added, removed),
            Amount::Bytes { .. } => (0, 0),
        }
    }
}

/// Finds the directories whose files get one line together.
pub struct NewDirs<'a> {
    added: HashSet<&'a Path>,
    at_or_above_named: HashSet<&'a Path>,
}

impl<'a> NewDirs<'a> {
    pub fn new(changes: &'a [Change], named: &'a [OsString]) -> Self {
        let added = changes.iter().filter(|it| it.kind == ChangeKind::Added).map(|it| &*it.path);
        let named = named.iter().flat_map(|path| Path::new(path).ancestors());
        Self { added: added.collect(), at_or_above_named: named.collect() }
    }

    /// The topmost new directory above `file`, unless the user has asked for what it holds.
    pub fn around<'b>(&self, file: &'b Path) -> Option<&'b Path> {
        let topmost = file.ancestors().skip(1).take_while(|dir| self.added.contains(dir)).last();
        topmost.filter(|dir| !self.at_or_above_named.contains(dir))
    }
}

#[derive(Default)]
pub struct Table(Vec<Row>);

impl Table {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(
        &mut self,
        name: &[u8],
        new_dir: Option<&Path>,
        old: Option<&FileVersion>,
        new: Option<&FileVersion>,
    ) -> io::Result<()> {
        let amount = match Contents::of(old, new)? {
            Contents::Same if old.map(git_mode) == new.map(git_mode) => return Ok(()),
            Contents::Same => Amount::Lines { added: 0, removed: 0 },
            Contents::Binary => Amount::Bytes { old: size(old), new: size(new) },
            Contents::Text(old, new) => {
                let hunks = Lines::compare(&old, &new)?.hunks;
                Amount::Lines {
                    added: hunks.iter().map(|it| it.after.len() as u64).sum(),
                    removed: hunks.iter().map(|it| it.before.len() as u64).sum(),
                }
            }
        };
        let folded = new_dir.map(|dir| output::escape_path(dir) + "/");
        self.0.push(Row { name: output::escape(name), amount, folded });
        Ok(())
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let groups = self.0.chunk_by(|a, b| a.folded.is_some() && a.folded == b.folded);
        let groups = groups.map(|rows| match (rows, &rows[0].folded) {
            ([_, _, ..], Some(dir)) => (dir, rows),
            _ => (&rows[0].name, rows),
        });
        let single =
            groups.clone().filter(|(_, rows)| rows.len() == 1).map(|(_, rows)| rows[0].lines());
        let most = single.map(|(added, removed)| added + removed).max().unwrap_or(0);
        let widest = groups.clone().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        let (width, digits) = (widest.min(WIDEST_NAME), most.to_string().len());
        let bar = |sign: &str, lines: u64| {
            sign.repeat((lines * WIDEST_BAR).div_ceil(most.max(WIDEST_BAR)) as usize)
        };
        let files = |rows: &[Row]| count(rows.len() as u64, "file", "files");
        let added_in = |rows: &[Row]| rows.iter().map(|row| row.lines().0).sum();
        for (name, rows) in groups {
            let amount = match rows[0].amount {
                _ if rows.len() > 1 => {
                    format!(
                        "new directory, {}, {}",
                        files(rows),
                        count(added_in(rows), "line", "lines")
                    )
                }
                Amount::Bytes { old, new } => format!("Bin {old} -> {new} bytes"),
                Amount::Lines { added, removed } => {
                    format!("{:digits$} {}{}", added + removed, bar("+", added), bar("-", removed))
                }
            };
            writeln!(out, " {name:width$} | {}", amount.trim_end())?;
        }
        let added = count(added_in(&self.0), "insertion", "insertions");
        let removed = count(self.0.iter().map(|row| row.lines().1).sum(), "deletion", "deletions");
        writeln!(out, " {} changed, {added}(+), {removed}(-)", files(&self.0))
    }
}
