//! What the table, the verdict and the chart make of known samples.

use host::namespace::Ids;

use crate::causes::Disk;
use crate::contender::Family;
use crate::results::Results;
use crate::sample::{Sample, Unit, Value};
use crate::scenarios::Scenario::{self, Loggers, Replace, Storm, Unpack, Walk};
use crate::{chart, table, verdict};

const NEVER: f64 = f64::INFINITY;

fn results() -> Results {
    let mut results = Results::new("/".as_ref(), Ids::All, 1.0).unwrap();
    let families = [Family::Tricklefs, Family::Kernel, Family::FuseOverlayfs, Family::Plain];
    let names = ["tricklefs", "kernel", "peer", "plain"].map(String::from);
    (results.contenders, results.rounds) = (names.into_iter().zip(families).collect(), 3);
    results
}

/// One round.
fn add(results: &mut Results, scenario: Scenario, name: &str, values: &[f64]) {
    for (contender, &value) in values.iter().enumerate() {
        let sample = Sample::new(name, name, Unit::Millis, Value::Measured(value));
        results.record(scenario, contender, vec![sample]);
    }
}

fn row(results: &Results, name: &str) -> String {
    let mut text = Vec::new();
    table::print(results, &mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    let cells = text.lines().find_map(|line| line.strip_prefix(&format!("  {name} (ms)")));
    Vec::from_iter(cells.unwrap().split_whitespace()).join(" ")
}

#[test]
fn a_row_marks_the_best_overlay_and_says_which_way_each_ratio_goes() {
    let mut results = results();
    add(&mut results, Storm, "unmount", &[4.0, 200.0, 4.2]);
    add(&mut results, Storm, "durable", &[300.0, 200.0, NEVER]);
    add(&mut results, Unpack, "unpack", &[100.0, 40.0, 250.0, 10.0]);
    for round in [[1.0, 2.0], [4.0, 2.0], [4.0, 9.0]] {
        add(&mut results, Unpack, "remove", &round);
    }
    assert_eq!(row(&results, "unmount"), "4.00* 200 4.20 - 50× faster the same");
    assert_eq!(row(&results, "durable"), "300 200* not flushed - 1.5× slower");
    assert_eq!(row(&results, "unpack"), "100 40.0* 250 10.0 2.5× slower 2.5× faster");
    assert_eq!(row(&results, "remove"), "4.00 2.00* - - 2.0× slower?");
}

#[test]
fn the_verdict_follows_the_figures() {
    let mut results = results();
    add(&mut results, Storm, "unmount", &[4.0, 200.0, 2.0]);
    add(&mut results, Storm, "durable", &[300.0, 200.0, NEVER]);
    add(&mut results, Storm, "neighbour_fsync", &[20.0, 200.0, 20.0]);
    add(&mut results, Unpack, "unpack", &[100.0, 40.0, 250.0, 10.0]);
    add(&mut results, Loggers, "append", &[20.0, 2.0, 10.0, 1.0]);
    assert_eq!(
        verdict::paragraphs(&results),
        [
            "Against kernel, tricklefs wins at unmounting (50×) and sparing a neighbour (10×). \
             It loses at small appends (10×), creating files (2.5×) and getting data to the disk (1.5×).",
            "Against peer, tricklefs wins at creating files (2.5×). It loses at unmounting (2.0×) \
             and small appends (2.0×). It ties at sparing a neighbour.",
            "peer did not make the changes durable, so a power cut would lose them.",
            "Choose tricklefs for containers that keep their data on a shared disk. Choose kernel \
             for builds and installs and for logs and large files. Where kernel overlay cannot be \
             mounted, choose tricklefs for builds and installs, and peer for logs and large files.",
        ]
    );
}

#[test]
fn a_tie_goes_to_the_overlay_that_flushes() {
    let mut results = results();
    add(&mut results, Storm, "durable", &[300.0, 200.0, NEVER]);
    add(&mut results, Unpack, "unpack", &[100.0, 400.0, 100.0]);
    let verdict = verdict::paragraphs(&results);
    assert_eq!(verdict.last().unwrap(), "Choose tricklefs for builds and installs.");
}

#[test]
fn neither_a_yardstick_nor_an_overlay_that_has_failed_is_recommended() {
    let mut results = results();
    add(&mut results, Unpack, "unpack", &[10.0, 40.0, 250.0, 1.0]);
    results.withdraw(Unpack, 0);
    let verdict = verdict::paragraphs(&results);
    assert_eq!(verdict[1], "Choose kernel for builds and installs.", "{verdict:?}");
    results.contenders[1].1 = Family::KernelVolatile;
    assert_eq!(verdict::paragraphs(&results), ["tricklefs has no figure that another has too."]);
}

/// The oracle is the order of the numbers.
#[test]
fn with_any_figures_the_verdict_names_each_loss_and_the_chart_shows_the_worst() {
    for seed in 0..200 {
        let (mut random, mut results, mut worst) =
            (fastrand::Rng::with_seed(seed), results(), None);
        let mut expected = Vec::new();
        for (kind, names) in verdict::KINDS_OF_WORK {
            let ours = [0.2, 1.0, 2.0 + random.f64()][random.usize(..3)];
            names.iter().for_each(|name| add(&mut results, Walk, name, &[ours, 1.0]));
            expected.push((kind, ["wins", "ties", "loses"][(ours as usize).min(2)]));
            if ours > worst.map_or(1.0, |(ratio, _)| ratio) {
                worst = Some((ours, names));
            }
        }
        let verdict = verdict::paragraphs(&results).remove(0);
        for (kind, verb) in expected {
            let sentence = verdict.split(". It").find(|it| it.contains(&format!(" {kind}")));
            assert!(sentence.unwrap().contains(verb), "{seed}: {kind}: {verdict}");
        }
        let chart = chart::draw(&results);
        let is_drawn = |name: &&str| chart.contains(&format!(">{name}<"));
        assert!(worst.is_none_or(|(_, names)| names.iter().any(is_drawn)), "{seed}");
    }
}

#[test]
fn the_chart_carries_the_note_on_a_slow_disk() {
    let mut results = results();
    add(&mut results, Replace, "rename", &[30.0, 20.0]);
    assert!(!chart::draw(&results).contains('†'));
    results.explain_by(&Disk::without_journal());
    let chart = chart::draw(&results);
    assert!(chart.contains("(ms) †") && chart.contains("has no journal"), "{chart}");
}
