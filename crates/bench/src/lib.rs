//! `tricklefs bench`: measures overlay implementations side by side.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

mod archive;
mod args;
mod causes;
mod chart;
mod checkpoints;
mod command;
mod comparison;
mod contender;
mod fleet;
mod results;
mod rounds;
mod sample;
mod scenarios;
mod stalls;
mod table;
#[cfg(test)]
mod tests;
mod verdict;
mod workload;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use daemon::client;
use host::namespace::{self, Ids};
use host::scratch::{self, Scratch};
use host::{Context, Result, child, ensure};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use terminal::{exit, output};

pub use self::args::Args;
use self::command::OwnCommand;

const INTERRUPTS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

pub fn run(mut args: Args) -> Result<ExitCode> {
    if let Some(chart) = &mut args.svg {
        *chart = std::path::absolute(&chart)?;
        check_writable(chart).with_context(|| format!("cannot write {}", chart.display()))?;
    }
    let home = args.dir.clone().unwrap_or_else(scratch::default_parent);
    let command = args.lower.as_ref().map(|it| OwnCommand::new(it, &args.command, &home));
    let command = command.transpose()?;
    let ids = namespace::enter()?;
    let awaited: SigSet = INTERRUPTS.into_iter().chain([Signal::SIGCHLD]).collect();
    let mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let scratch = Scratch::new(&home, "tricklefs-bench")?;

    // When the first process of a PID namespace dies, so do all the daemons and with them the
    // mounts. That process makes no request of them, so a hung one cannot keep it alive.
    let init = child::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, || {
        status_of(|| {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            let worker = child::spawn(CloneFlags::empty(), || {
                status_of(|| {
                    mask.thread_set_mask()?;
                    measure(&args, command.as_ref(), scratch.path(), ids).map(|()| 0)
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
            output::note("interrupted; cleaning up");
            client::remove_dead_sockets();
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

fn measure(args: &Args, command: Option<&OwnCommand>, scratch: &Path, ids: Ids) -> Result<()> {
    // Daemons become our children, so we can tell when they have finished.
    prctl::set_child_subreaper(true)?;
    contender::mount_own_proc();
    let mut results = results::Results::new(scratch, ids, args.scale)?;
    let candidates =
        contender::candidates(&args.only, &args.fuse_overlayfs, &args.options, ids, &mut |why| {
            results.skip("fuse-overlayfs", why)
        })?;
    // Relative layer paths need no escaping, whatever --dir is called.
    std::env::set_current_dir(scratch)?;
    rounds::run(args, command, candidates, &mut results)?;
    let remedy = match command.filter(|_| !results.contenders.is_empty()) {
        Some(_) => "the command has to succeed in the directory of --lower, without input",
        None => "`tricklefs doctor` may say why",
    };
    ensure!(!results.is_empty(), Other, "nothing could be measured"; "{remedy}");

    if let Some(file) = &args.svg {
        std::fs::write(file, chart::draw(&results))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    let mut out = output::stdout();
    if args.json {
        let mut report = results.to_json();
        report["verdict"] = verdict::paragraphs(&results).into();
        writeln!(out, "{report:#}")?;
    } else {
        table::print(&results, &mut out)?;
    }
    Ok(out.flush()?)
}
