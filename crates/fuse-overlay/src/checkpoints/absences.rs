//! The times during which no tricklefs had the upper. A file whose ctime lies in one was changed by
//! another program, which may have put its mtime back.
//!
//! Each is the name of an empty file: `left-FROM` while it lasts, and then `away-FROM-UNTIL`. So its
//! end takes no space, and is ordered with the changes that follow like any other name.

use std::ffi::{OsStr, OsString};
use std::ops::Range;

use rustix::time::{ClockId, clock_gettime};

use crate::sys::{self, Errno, Handle, RenameFlags, Result, ResultExt, Stat, has_changed_since};

const LASTING: i64 = i64::MAX;

#[derive(Default)]
pub struct Absences(Vec<Range<i64>>);

fn name_of(Range { start, end }: &Range<i64>) -> OsString {
    if *end == LASTING { format!("left-{start}") } else { format!("away-{start}-{end}") }.into()
}

fn parse(name: &OsStr) -> Option<Range<i64>> {
    match name.to_str()?.split('-').collect::<Vec<_>>()[..] {
        ["left", start] => Some(start.parse().ok()?..LASTING),
        ["away", start, end] => Some(start.parse().ok()?..end.parse().ok()?),
        _ => None,
    }
}

impl Absences {
    pub fn read(dir: &Handle) -> Result<Self> {
        Ok(Self(dir.entries()?.iter().filter_map(|entry| parse(&entry.name)).collect()))
    }

    /// False while we are changing the upper, and after a crash during that.
    pub fn is_away(&self) -> bool {
        self.0.iter().any(|absence| absence.end == LASTING)
    }

    pub fn saw_change_of(&self, stat: &Stat) -> bool {
        // Opening a file that its owner cannot read or write widens its mode, which moves the ctime too.
        let within = |it: &Range<i64>| {
            sys::nanoseconds(stat.ctime) > it.start && !has_changed_since(stat.ctime, it.end)
        };
        stat.perm & 0o600 == 0o600 && self.0.iter().any(within)
    }

    /// Comes before our first change.
    pub fn end(&mut self, dir: &Handle) -> Result<()> {
        // File times come from this clock, or from a finer one.
        let now = sys::nanoseconds(clock_gettime(ClockId::RealtimeCoarse));
        for absence in self.0.iter_mut().filter(|it| it.end == LASTING) {
            let (old, ended) = (name_of(absence), absence.start..now);
            match dir.rename(&old, dir, &name_of(&ended), RenameFlags::empty()) {
                Err(Errno::NOSPC | Errno::DQUOT) => dir.unlink(&old),
                renamed => renamed,
            }
            .found()?;
            *absence = ended;
        }
        Ok(())
    }

    /// Comes after our last change.
    pub fn begin(&mut self, dir: &Handle) -> Result<()> {
        if !self.is_away() {
            let absence = sys::now()..LASTING;
            dir.create_file(&name_of(&absence), 0o600)?;
            self.0.push(absence);
        }
        Ok(())
    }

    /// All that happened during those that have ended is recorded now.
    pub fn forget(&mut self, dir: &Handle) -> Result<()> {
        let mut ended = self.0.extract_if(.., |absence| absence.end != LASTING);
        ended.try_for_each(|absence| dir.unlink(&name_of(&absence)).found().map(drop))
    }
}
