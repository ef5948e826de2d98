//! What about the disk makes a figure slow, so that it is not taken for the overlay's doing.

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use host::Result;

use crate::contender::{Contender, Family, SAMPLE};
use crate::sample::{median, number};
use crate::workload::{EMPTY, MIB, NOISE, fill, timed};

/// Solid-state disks are well within both.
const SLOW_FSYNC: Duration = Duration::from_millis(5);
const SLOW_MIB_PER_SECOND: f64 = 150.0;

pub struct Cause {
    /// The names of the figures that it slows.
    pub figures: Vec<&'static str>,
    pub why: String,
}

pub struct Disk {
    fsync: Duration,
    mib_per_second: f64,
    /// tricklefs cannot rely on the filesystem to keep data and names in order.
    needs_fsync: bool,
}

fn needs_fsync(tricklefs: &Contender) -> Result<bool> {
    let mounted = tricklefs.mount(EMPTY)?;
    let mut status = Command::new(std::env::current_exe()?);
    let json = status.args(["status", "--json"]).arg(&mounted.path).output()?.stdout;
    Ok(serde_json::from_slice::<serde_json::Value>(&json)?["ordering"] == "fsync")
}

impl Disk {
    pub fn examine(contenders: &[Contender]) -> Result<Self> {
        const STREAMED_MIB: usize = 16;
        let mut file = fill(&Path::new(SAMPLE).join("disk"), STREAMED_MIB * MIB)?;
        let streamed = timed(|| file.sync_all())?;
        let commit = |_| {
            file.write_all(&NOISE[..4096])?;
            Ok(timed(|| file.sync_all())?.as_secs_f64())
        };
        let fsync = median(&(0..5).map(commit).collect::<io::Result<Vec<_>>>()?);
        let tricklefs = contenders.iter().find(|contender| contender.family == Family::Tricklefs);
        Ok(Self {
            fsync: Duration::from_secs_f64(fsync),
            mib_per_second: STREAMED_MIB as f64 / streamed.as_secs_f64(),
            needs_fsync: tricklefs.map_or(Ok(false), needs_fsync)?,
        })
    }

    #[cfg(test)]
    pub fn without_journal() -> Self {
        Self { fsync: Duration::ZERO, mib_per_second: f64::MAX, needs_fsync: true }
    }

    pub fn causes(&self, filesystem: &str) -> Vec<Cause> {
        let mut causes = Vec::new();
        let mut add = |usual: &[&'static str], if_fsynced: &[&'static str], why| {
            let figures = [usual, if self.needs_fsync { if_fsynced } else { &[] }].concat();
            causes.push(Cause { figures, why });
        };
        if self.needs_fsync {
            let why = format!(
                "this {filesystem} has no journal that is known to keep data and names in order, so \
                 tricklefs waits for an fsync first; XFS, and ext4 with a journal and its default \
                 options, need none"
            );
            add(&[], &["rename", "copy_up"], why);
        }
        if self.fsync > SLOW_FSYNC {
            let time = number(self.fsync.as_secs_f64() * 1e3);
            let why = format!("this disk takes {time} ms for an fsync of 4 KiB");
            add(&["durable", "neighbour_fsync"], &["copy_up"], why);
        }
        if self.mib_per_second < SLOW_MIB_PER_SECOND {
            let why = format!("this disk writes only {} MiB/s", number(self.mib_per_second));
            add(&["durable", "neighbour_fsync"], &["rename"], why);
        }
        causes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_disk_is_blamed() {
        let causes = |milliseconds, mib_per_second| {
            let fsync = Duration::from_millis(milliseconds);
            let causes = Disk { fsync, mib_per_second, needs_fsync: false }.causes("xfs");
            Vec::from_iter(causes.into_iter().map(|cause| cause.why))
        };
        assert_eq!(causes(1, 900.0), [""; 0]);
        assert_eq!(causes(30, 900.0), ["this disk takes 30.0 ms for an fsync of 4 KiB"]);
        assert_eq!(causes(1, 40.0), ["this disk writes only 40.0 MiB/s"]);
    }
}
