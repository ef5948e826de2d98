//! Whether cost follows the job: every kind of request and every command, at N and 10 N along each
//! axis. docs/dev/testing.md says how to run it.

mod axes;
mod jobs;
mod meter;
mod site;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use axes::{AXES, Axis};
use jobs::{Growth, Job};
use meter::Cost;
use site::Site;

const FACTOR: u64 = 10;
/// Costs this small are noise.
const NOISE: Cost = Cost { milliseconds: 25.0, mebibytes: 6.0 };

fn measure(program: &Path, axis: &Axis, size: u64) -> Vec<(Job, Result<Cost, String>)> {
    let mut site = Site::new(program, size, axis.is_in_memory);
    (axis.build)(&mut site);
    let run = |job: Job| {
        let cost = site.measure(&job);
        (job, cost)
    };
    jobs::along(axis).into_iter().map(run).collect()
}

/// `None` if the cost grows no more than twice as fast as it may.
fn excess(growth: Growth, small: Cost, large: Cost) -> Option<&'static str> {
    let job = match growth {
        Growth::None => 1,
        Growth::Linear | Growth::Limit(_) => FACTOR,
        Growth::Square => FACTOR * FACTOR,
    };
    let allowed = 2.0 * job as f64;
    let grows = |of: fn(Cost) -> f64| of(large) > allowed * of(small) + of(NOISE);
    let time = grows(|cost| cost.milliseconds).then_some("CPU");
    time.or(grows(|cost| cost.mebibytes).then_some("MEMORY"))
}

/// Prints one line for each job, and returns those that are flagged.
fn compare(program: &Path, axis: &Axis) -> Vec<String> {
    let run = || [axis.size, FACTOR * axis.size].map(|size| measure(program, axis, size));
    let is_doubtful = |((job, small), (_, large)): (&(Job, _), &(Job, _))| match (small, large) {
        (&Ok::<Cost, String>(small), &Ok::<Cost, String>(large)) => {
            excess(job.growth, small, large).is_some() && large.milliseconds < 1000.0
        }
        _ => false,
    };
    let [mut small, mut large] = run();
    // Other work on the machine only ever adds to a small cost, so the lesser of two counts.
    if small.iter().zip(&large).any(is_doubtful) {
        for (first, second) in
            [&mut small, &mut large].into_iter().flatten().zip(run().into_iter().flatten())
        {
            if let (Ok(first), Ok(second)) = (&mut first.1, second.1) {
                *first = first.least(second);
            }
        }
    }
    println!("\n{}: {} and {} {}", axis.name, axis.size, FACTOR * axis.size, axis.unit);
    let mut flagged = Vec::new();
    for ((job, small), (_, large)) in small.into_iter().zip(large) {
        let (figures, flag) = match small.and_then(|small| Ok((small, large?))) {
            Ok((small, large)) => (format!("{small}  {large}"), excess(job.growth, small, large)),
            Err(error) => (error, Some("FAILED")),
        };
        let line = format!("{:24} {figures}  {}", job.name, job.growth);
        println!("  {line}  {}", flag.unwrap_or_default());
        flagged.extend(flag.map(|flag| format!("{flag:6} {:12} {line}", axis.name)));
    }
    flagged
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [first, script] = &arguments[..]
        && first == meter::ARGUMENT
    {
        return meter::run_and_report(script);
    }
    let built = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/release/tricklefs");
    let program = std::env::var_os("TRICKLEFS").map_or(PathBuf::from(built), Into::into);
    let program = program.canonicalize().expect("run `cargo build --release`, or set TRICKLEFS");
    site::enter_namespace();
    let is_chosen =
        |axis: &&Axis| arguments.is_empty() || arguments.iter().any(|it| it == axis.name);
    assert!(AXES.iter().any(|axis| is_chosen(&axis)), "no axis has such a name");
    let flagged: Vec<_> =
        AXES.iter().filter(is_chosen).flat_map(|it| compare(&program, it)).collect();
    println!("\n{} flagged", flagged.len());
    flagged.iter().for_each(|line| println!("  {line}"));
    if flagged.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
