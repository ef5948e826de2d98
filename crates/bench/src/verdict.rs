//! What the figures come to, in a few sentences.

use crate::comparison::{Comparison, Outcome};
use crate::contender::Family;
use crate::results::{Figure, Results};

/// Words for the reader, and the names of the figures that they stand for.
type Topic = (&'static str, &'static [&'static str]);

pub const KINDS_OF_WORK: &[Topic] = &[
    ("your command", &["command"]),
    ("unmounting", &["unmount"]),
    ("getting data to the disk", &["durable"]),
    ("sparing a neighbour", &["neighbour_fsync"]),
    ("replacing a large file", &["rename"]),
    ("large writes", &["stream"]),
    ("small appends", &["append", "logger"]),
    ("creating files", &["write_1", "write_1k", "write_10k", "write_100k", "unpack"]),
    ("removing files", &["remove"]),
    ("copy-ups", &["copy_up"]),
    ("first reads", &["walk_first", "read_first"]),
    ("warm reads", &["read_1", "read_1k", "read_10k", "read_100k", "walk_again", "read_again"]),
    ("reading a squashfs", &["archive_walk", "archive_read"]),
    ("many jobs at once", &["crowd"]),
    ("mounting", &["mount_first", "mount_last"]),
    ("tearing down idle mounts", &["teardown"]),
    ("an idle daemon's size", &["memory"]),
    ("memory", &["container_memory"]),
];

/// An overlay that flushes nothing is not fit for this, however quick it is.
const LASTING: Topic =
    ("containers that keep their data on a shared disk", &["neighbour_fsync", "unmount"]);

const USES: &[Topic] = &[
    ("your command", &["total"]),
    LASTING,
    ("builds and installs", &["unpack", "remove", "walk_first", "read_first", "crowd"]),
    ("logs and large files", &["append", "stream"]),
    ("many containers of one image", &["mount_last", "container_memory"]),
    ("squashfs and SIF images", &["archive_walk", "archive_read"]),
];

/// Each paragraph is a sentence or a few.
pub fn paragraphs(results: &Results) -> Vec<String> {
    let mut all: Vec<_> = results.rivals().filter_map(|rival| against(results, rival)).collect();
    if all.is_empty() {
        all.push(format!("{} has no figure that another has too.", results.name(0)));
    }
    let careless = (0..results.contenders.len()).filter(|&it| !flushes(results, it));
    let careless = list(careless.map(|it| results.name(it).to_owned()), "and");
    all.extend(careless.map(|names| {
        format!("{names} did not make the changes durable, so a power cut would lose them.")
    }));
    all.extend(advice(results));
    if results.causes().next().is_some() {
        all.push("This disk has slowed some figures, as listed above.".into());
    }
    if !results.skipped.is_empty() {
        all.push("What was skipped, or has failed, is no part of this verdict.".into());
    }
    if results.rounds < 3 {
        all.push(
            "So few rounds cannot tell a small difference from chance; --rounds 5 can.".into(),
        );
    }
    all
}

fn figures<'a>(results: &'a Results, (_, names): &Topic) -> Vec<&'a Figure> {
    results.figures.iter().filter(|figure| names.contains(&&*figure.name)).collect()
}

/// As in `a, b and c`. `None` if there is nothing.
fn list(items: impl Iterator<Item = String>, conjunction: &str) -> Option<String> {
    let mut items: Vec<_> = items.collect();
    let last = items.pop()?;
    Some(if items.is_empty() { last } else { format!("{} {conjunction} {last}", items.join(", ")) })
}

fn against(results: &Results, rival: usize) -> Option<String> {
    let compare =
        |kind: &Topic| Some((kind.0, Comparison::of_all(&figures(results, kind), 0, rival)?));
    let mut kinds: Vec<_> = KINDS_OF_WORK.iter().filter_map(compare).collect();
    kinds.sort_by(|(_, a), (_, b)| b.ratio.ln().abs().total_cmp(&a.ratio.ln().abs()));
    let clause = |verb: &str, outcome: Option<Outcome>| {
        let chosen = kinds.iter().filter(|(_, it)| it.outcome() == outcome);
        let is_decided = matches!(outcome, Some(Outcome::Win | Outcome::Loss));
        let words = chosen.map(|(kind, it)| match it.factor().filter(|_| is_decided) {
            Some(factor) => format!("{kind} ({factor})"),
            None => (*kind).to_owned(),
        });
        Some(format!("{verb} {}", list(words, "and")?))
    };
    let clauses = [
        clause("wins at", Some(Outcome::Win)),
        clause("loses at", Some(Outcome::Loss)),
        clause("ties at", Some(Outcome::Tie)),
        clause("has no steady result for", None),
    ];
    let text = clauses.into_iter().flatten().reduce(|text, clause| text + ". It " + &clause)?;
    Some(format!("Against {}, {} {text}.", results.name(rival), results.name(0)))
}

fn flushes(results: &Results, contender: usize) -> bool {
    let durable = results.figures.iter().find(|figure| figure.name == "durable");
    durable.and_then(|it| it.summary(contender)).is_none_or(|it| it.median.is_finite())
}

fn advice(results: &Results) -> Option<String> {
    let all = (0..results.contenders.len()).filter(|&it| !results.contenders[it].1.is_yardstick());
    let all: Vec<_> = all.collect();
    let is_kernel = |&it: &usize| results.contenders[it].1 == Family::Kernel;
    let mut text = format!("Choose {}.", choices(results, USES.iter(), &all, ". Choose ")?);
    let others: Vec<_> = all.iter().copied().filter(|it| !is_kernel(it)).collect();
    let needs_kernel = |topic: &&Topic| {
        let best = best_for(results, topic, &all);
        !best.is_empty() && best.iter().all(is_kernel)
    };
    if let Some(choices) = choices(results, USES.iter().filter(needs_kernel), &others, ", and ") {
        text += &format!(" Where kernel overlay cannot be mounted, choose {choices}.");
    }
    Some(text)
}

/// As in `a for x and for y`, for each overlay that is best for something.
fn choices<'a>(
    results: &Results,
    uses: impl Iterator<Item = &'a Topic>,
    candidates: &[usize],
    separator: &str,
) -> Option<String> {
    let mut groups: Vec<(Vec<usize>, Vec<String>)> = Vec::new();
    for topic in uses {
        let (best, words) = (best_for(results, topic, candidates), format!("for {}", topic.0));
        match groups.iter_mut().find(|(known, _)| *known == best) {
            Some((_, uses)) => uses.push(words),
            None => groups.push((best, vec![words])),
        }
    }
    let clauses = groups.into_iter().filter_map(|(best, uses)| {
        let names = list(best.into_iter().map(|it| results.name(it).to_owned()), "or")?;
        Some(format!("{names} {}", list(uses.into_iter(), "and")?))
    });
    clauses.reduce(|text, clause| text + separator + &clause)
}

/// Those that no other has beaten, and in a tie those that flush.
/// None if the figures of this use are missing, or lack a second contender.
fn best_for(results: &Results, topic: &Topic, candidates: &[usize]) -> Vec<usize> {
    let figures = figures(results, topic);
    let is_measured = |it: usize| figures.iter().all(|figure| figure.summary(it).is_some());
    let measured: Vec<_> = candidates.iter().copied().filter(|&it| is_measured(it)).collect();
    // The user's own command has an unmount too, but no neighbour.
    let needed = if *topic == LASTING { LASTING.1.len() } else { 1 };
    if measured.len() < 2 || figures.len() < needed {
        return Vec::new();
    }
    let fit = || measured.iter().copied().filter(|&it| *topic != LASTING || flushes(results, it));
    let loses = |us, them| {
        Comparison::of_all(&figures, us, them).and_then(Comparison::outcome) == Some(Outcome::Loss)
    };
    let best = fit().filter(|&us| !fit().any(|them| loses(us, them)));
    let (flushing, others): (Vec<_>, _) = best.partition(|&it| flushes(results, it));
    if flushing.is_empty() { others } else { flushing }
}
