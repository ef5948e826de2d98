//! Who is measured when.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use host::fs::remove_tree;
use host::{Context, Result, ensure};
use terminal::output;

use crate::archive;
use crate::args::Args;
use crate::causes::Disk;
use crate::command::OwnCommand;
use crate::contender::{Contender, Family, SAMPLE, await_daemons};
use crate::results::Results;
use crate::scenarios::Scenario;
use crate::workload::{self, EMPTY, MIB, Scale};

const DEFAULT_ROUNDS: u32 = 5;
/// Without `--rounds`, no round starts that would probably end later than this.
const DEFAULT_TIME: Duration = Duration::from_secs(105);

pub fn run(
    args: &Args,
    command: Option<&OwnCommand>,
    mut candidates: Vec<Contender>,
    results: &mut Results,
) -> Result<()> {
    let start = Instant::now();
    let scale = Scale(args.scale);
    results.show_progress("preparing");
    let scenarios = match command {
        Some(command) => {
            fs::create_dir(EMPTY).and_then(|()| command.prepare())?;
            // The plain directory is a whole copy for each round, which has to be asked for.
            candidates.retain(|it| it.family != Family::Plain || !args.only.is_empty());
            vec![Scenario::Command]
        }
        None => prepare(args, scale, results)?,
    };
    let contenders = usable(candidates, results)?;
    if let Some((command, first)) = command.zip(contenders.first()) {
        results.show_progress("warming up");
        // This brings the lower into the page cache. The first round reports a failure.
        drop(in_isolation(|| command.measure(first))?);
    }
    match in_isolation(|| Disk::examine(&contenders))? {
        Ok(disk) => results.explain_by(&disk),
        Err(error) => results.skip("the examination of the disk", &error.to_string()),
    }

    let rounds = args.rounds.unwrap_or(DEFAULT_ROUNDS);
    let mut failed = Vec::new();
    for round in 0..rounds {
        let mut repeatable = Duration::ZERO;
        for &scenario in &scenarios {
            let once = scenario.is_long() && args.rounds.is_none();
            if once && round > 0 {
                continue;
            }
            let began = Instant::now();
            results.show_progress(&format!("round {} of {rounds}: {}", round + 1, scenario.name()));
            // Each round starts with another contender, so that none always follows the same one.
            for turn in 0..contenders.len() {
                let index = (turn + round as usize) % contenders.len();
                let contender = &contenders[index];
                if !scenario.applies_to(contender) || failed.contains(&(scenario, index)) {
                    continue;
                }
                match in_isolation(|| scenario.measure(contender, scale, command))? {
                    Ok(samples) => results.record(scenario, index, samples),
                    Err(error) => {
                        failed.push((scenario, index));
                        results.withdraw(scenario, index);
                        let what = format!("{} on {}", scenario.name(), contender.name);
                        results.skip(&what, &error.to_string());
                    }
                }
            }
            repeatable += if once { Duration::ZERO } else { began.elapsed() };
        }
        results.rounds = round + 1;
        if results.is_empty() {
            break;
        }
        if args.rounds.is_none()
            && round + 1 < rounds
            && start.elapsed() + repeatable > DEFAULT_TIME
        {
            let what = format!("{} of {rounds} rounds", rounds - round - 1);
            results.skip(&what, "they do not fit in two minutes; ask for them with --rounds");
            break;
        }
    }
    results.progress.finish_and_clear();
    Ok(())
}

/// Writes the lowers, and returns the scenarios that have theirs.
fn prepare(args: &Args, scale: Scale, results: &mut Results) -> Result<Vec<Scenario>> {
    let mut scenarios = Scenario::value_variants().to_vec();
    scenarios.retain(|scenario| args.scenarios.is_empty() || args.scenarios.contains(scenario));
    check_space(scale)?;
    workload::make_lowers(scale, scenarios.iter().any(|scenario| scenario.needs_tree()))
        .context("cannot write the lower layers")?;
    if scenarios.contains(&Scenario::Density) {
        workload::make_libraries(scale).context("cannot write the lower layers")?;
    }
    if scenarios.contains(&Scenario::Archive)
        && let Err(error) = archive::make_image(scale)
    {
        results.skip(&Scenario::Archive.name(), &error.to_string());
        scenarios.retain(|&scenario| scenario != Scenario::Archive);
    }
    Ok(scenarios)
}

fn check_space(scale: Scale) -> Result<()> {
    let volume = rustix::fs::statvfs(".")?;
    let (free, needed) = (volume.f_bavail * volume.f_frsize, scale.of(400 * MIB) as u64);
    ensure!(free >= needed, NoSpace, "the run needs {} and the filesystem has {} free",
        output::size(needed), output::size(free); "choose another --dir or a smaller --scale");
    Ok(())
}

/// The contenders that can mount and write here.
fn usable(candidates: Vec<Contender>, results: &mut Results) -> Result<Vec<Contender>> {
    let mut usable = Vec::new();
    for contender in candidates {
        let trial = || {
            let mounted = contender.mount(EMPTY)?;
            workload::fill(&mounted.path.join("trial"), 1).context("cannot write")?;
            Ok(())
        };
        match in_isolation(trial)? {
            Ok(()) => {
                results.contenders.push((contender.name.clone(), contender.family));
                usable.push(contender);
            }
            Err(error) => results.skip(&contender.name, &error.to_string()),
        }
    }
    Ok(usable)
}

/// Runs one sample, and then leaves nothing of it for the next. The inner error is the sample's.
fn in_isolation<T>(sample: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
    fs::create_dir(SAMPLE)?;
    let outcome = sample();
    await_daemons()?;
    // Deleting the files drops their dirty pages, and the fsync commits the deletion.
    remove_tree(Path::new(SAMPLE)).context("cannot clean up after a sample")?;
    File::open(".")?.sync_all()?;
    Ok(outcome)
}
