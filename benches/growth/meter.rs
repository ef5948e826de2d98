//! The CPU time and the peak memory of a daemon, or of a command.

use std::fmt;
use std::fs;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;
use nix::unistd::Pid;

/// Makes the benchmark's own program run a command, and print its cost.
pub const ARGUMENT: &str = "--meter";

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub milliseconds: f64,
    pub mebibytes: f64,
}

impl Cost {
    pub fn plus(self, other: Self) -> Self {
        let milliseconds = self.milliseconds + other.milliseconds;
        Self { milliseconds, mebibytes: self.mebibytes + other.mebibytes }
    }

    pub fn least(self, other: Self) -> Self {
        let milliseconds = self.milliseconds.min(other.milliseconds);
        Self { milliseconds, mebibytes: self.mebibytes.min(other.mebibytes) }
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:8.1} ms {:6.1} MiB", self.milliseconds, self.mebibytes)
    }
}

/// Measures a process from one moment on.
pub struct Meter {
    pub pid: i32,
    start: Cost,
}

fn used_by(pid: i32) -> Option<Cost> {
    let time = Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).ok()?.now().ok()?);
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: f64 = peak.trim().trim_end_matches(" kB").parse().ok()?;
    Some(Cost { milliseconds: time.as_secs_f64() * 1000.0, mebibytes: kibibytes / 1024.0 })
}

impl Meter {
    pub fn from_now(pid: i32) -> Self {
        // This resets the peak to the present size.
        fs::write(format!("/proc/{pid}/clear_refs"), "5").expect("the daemon has gone");
        Self { pid, start: used_by(pid).unwrap_or_default() }
    }

    pub fn from_start(pid: i32) -> Self {
        Self { pid, start: Cost::default() }
    }

    /// Nothing if the process has gone.
    pub fn read(&self) -> Cost {
        used_by(self.pid).map_or_else(Cost::default, |now| Cost {
            milliseconds: now.milliseconds - self.start.milliseconds,
            mebibytes: (now.mebibytes - self.start.mebibytes).max(0.0),
        })
    }
}

/// A process learns only the greatest peak of all its children, so each command gets a parent of its own.
pub fn command(script: &str) -> Result<Cost, String> {
    let mut parent = Command::new("/proc/self/exe");
    let output = parent.args([ARGUMENT, script]).output().map_err(|error| error.to_string())?;
    let figures = String::from_utf8_lossy(&output.stdout);
    let figures = figures.split_whitespace().flat_map(str::parse).collect::<Vec<f64>>();
    match figures[..] {
        [milliseconds, mebibytes] if output.status.success() => {
            Ok(Cost { milliseconds, mebibytes })
        }
        _ => Err(format!("{:.200}", String::from_utf8_lossy(&output.stderr).replace('\n', " "))),
    }
}

pub fn run_and_report(script: &str) -> ExitCode {
    let mut shell = Command::new("timeout");
    let status = shell.args(["-v", "60", "sh", "-ec", script]).stdout(Stdio::null()).status();
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).expect("getrusage has failed");
    let microseconds = (usage.user_time() + usage.system_time()).num_microseconds();
    println!("{} {}", microseconds as f64 / 1000.0, usage.max_rss() as f64 / 1024.0);
    if status.is_ok_and(|status| status.success()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
