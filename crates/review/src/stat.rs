//! The table of `diff --stat`, laid out as git's.

use std::io::{self, Write};

use fuse_overlay::FileVersion;
use terminal::output::{self, count};

use crate::binary::size;
use crate::contents::{Contents, git_mode};
use crate::lines::Lines;

const WIDEST_NAME: usize = 60;
const WIDEST_BAR: u64 = 40;

enum Amount {
    Lines { added: u64, removed: u64 },
    Bytes { old: u64, new: u64 },
}

#[derive(Default)]
pub struct Table(Vec<(String, Amount)>);

impl Table {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(
        &mut self,
        name: &[u8],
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
        self.0.push((output::escape(name), amount));
        Ok(())
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let lines = self.0.iter().map(|(_, amount)| match *amount {
            Amount::Lines { added, removed } => (added, removed),
            Amount::Bytes { .. } => (0, 0),
        });
        let Some(most) = lines.clone().map(|(added, removed)| added + removed).max() else {
            return Ok(());
        };
        let widest = self.0.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        let (width, digits) = (widest.min(WIDEST_NAME), most.to_string().len());
        let bar = |sign: &str, lines: u64| {
            sign.repeat((lines * WIDEST_BAR).div_ceil(most.max(WIDEST_BAR)) as usize)
        };
        for (name, amount) in &self.0 {
            let amount = match *amount {
                Amount::Bytes { old, new } => format!("Bin {old} -> {new} bytes"),
                Amount::Lines { added, removed } => {
                    format!("{:digits$} {}{}", added + removed, bar("+", added), bar("-", removed))
                }
            };
            writeln!(out, " {name:width$} | {}", amount.trim_end())?;
        }
        let files = count(self.0.len() as u64, "file", "files");
        let added = count(lines.clone().map(|(added, _)| added).sum(), "insertion", "insertions");
        let removed = count(lines.map(|(_, removed)| removed).sum(), "deletion", "deletions");
        writeln!(out, " {files} changed, {added}(+), {removed}(-)")
    }
}
