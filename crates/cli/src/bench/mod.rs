//! `tricklefs bench`: measures overlay implementations side by side.

mod causes;
mod chart;
mod contender;
mod fleet;
mod results;
mod rounds;
mod scenarios;
mod stalls;
mod table;
mod walk;
mod workload;

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use host::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};

use self::contender::Family;
use self::scenarios::Scenario;
use crate::namespace::{self, Ids};
use crate::scratch::{self, Scratch};
use crate::{child, control, exit, mount_options, output, sys};

/// Compare tricklefs, kernel overlay and fuse-overlayfs on your own disk
///
/// Needs no image and no privilege. Every figure is a median over interleaved rounds, and lower
/// is better. Unmounting a kernel overlay syncs the whole filesystem under --dir, which other
/// programs on that filesystem will notice.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tricklefs bench
  tricklefs bench --dir /srv --svg chart.svg
  tricklefs bench --rounds 9 --only tricklefs,kernel storm replace")]
pub struct Args {
    /// What to measure [default: all]
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<Scenario>,
    /// A directory on the filesystem to measure [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Rounds of every scenario [default: up to 5, as many as fit in two minutes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Multiply every size and count
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = parse_scale)]
    scale: f64,
    /// Measure only these, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Family>,
    /// Another fuse-overlayfs to measure, beside the one on PATH; may be repeated
    #[arg(long, value_name = "PROGRAM")]
    fuse_overlayfs: Vec<PathBuf>,
    /// Mount options for tricklefs, separated by commas
    #[arg(short = 'o', long = "options", value_name = "OPTIONS")]
    options: Vec<OsString>,
    /// Print the results, with every sample, as JSON
    #[arg(long)]
    json: bool,
    /// Also draw the results as a chart
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.001..=100.0).contains(scale));
    scale.ok_or("expected a number from 0.001 to 100")
}

const INTERRUPTS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

pub fn run(mut args: Args) -> Result<ExitCode> {
    mount_options::parse(&args.options)?;
    if let Some(chart) = &mut args.svg {
        *chart = std::path::absolute(&chart)?;
        check_writable(chart).with_context(|| format!("cannot write {}", chart.display()))?;
    }
    let ids = namespace::enter()?;
    let awaited: SigSet = INTERRUPTS.into_iter().chain([Signal::SIGCHLD]).collect();
    let mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let scratch =
        Scratch::new(&args.dir.clone().unwrap_or_else(scratch::default_parent), "tricklefs-bench")?;

    // When the first process of a PID namespace dies, so do all the daemons and with them the
    // mounts. That process makes no request of them, so a hung one cannot keep it alive.
    let init = sys::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, || {
        status_of(|| {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            let worker = sys::spawn(CloneFlags::empty(), || {
                status_of(|| {
                    mask.thread_set_mask()?;
                    measure(&args, scratch.path(), ids).map(|()| 0)
                })
            })?;
            Ok(child::wait(worker)?)
        })
    })
    .context("cannot make a PID namespace")?;
    loop {
        let signal = awaited.wait()?;
        if signal != Signal::SIGCHLD {
            kill(init, Signal::SIGKILL)?;
            child::wait(init)?;
            rounds::clear_progress();
            output::note("interrupted; cleaning up");
            control::remove_dead_sockets();
            return Ok((128 + signal as u8).into());
        }
        if let Some(status) = child::try_wait(init)? {
            return Ok(status.into());
        }
    }
}

fn status_of(work: impl FnOnce() -> Result<u8>) -> u8 {
    work().unwrap_or_else(exit::report)
}

/// Fails now rather than after the run, and leaves the file as it is.
fn check_writable(file: &Path) -> Result<()> {
    if file.exists() {
        File::options().write(true).open(file)?;
    } else {
        File::create(file)?;
        std::fs::remove_file(file)?;
    }
    Ok(())
}

fn measure(args: &Args, scratch: &Path, ids: Ids) -> Result<()> {
    // Daemons become our children, so we can tell when they have finished.
    prctl::set_child_subreaper(true)?;
    // Where a container forbids this, the outer /proc serves as well.
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), None::<&str>).ok();
    let mut results = results::Results::new(scratch, ids, args.scale)?;
    let candidates = contender::candidates(args, ids, &mut results)?;
    // Relative layer paths need no escaping, whatever --dir is called.
    std::env::set_current_dir(scratch)?;
    rounds::run(args, candidates, &mut results)?;
    ensure!(
        !results.is_empty(),
        Other,
        "nothing could be measured; `tricklefs doctor` may say why"
    );

    if let Some(file) = &args.svg {
        std::fs::write(file, chart::draw(&results))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    let mut out = output::stdout();
    if args.json {
        writeln!(out, "{:#}", results.to_json())?;
    } else {
        table::print(&results, &mut out)?;
    }
    Ok(out.flush()?)
}
