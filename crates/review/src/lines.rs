//! Which lines differ, in time that grows no faster than the files.
//!
//! Myers' algorithm, which is git's default, is slower than that where much has changed. So long files
//! are cut at runs of lines that each has once, and what is still long is compared through a window.

use std::collections::HashMap;
use std::ops::Range;

use imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};

/// Up to this many lines of both sides together are compared at once.
const SHORT: usize = 8192;
const WINDOW: usize = 1024;
/// The lines in a run. Even a file of few different lines repeats few such runs.
const RUN: usize = 12;
/// One run in this many is looked at, chosen by its lines.
const SAMPLE: u64 = 16;

/// Each line keeps its line end.
pub struct Lines<'a> {
    pub input: InternedInput<&'a [u8]>,
    pub hunks: Vec<Hunk>,
}

impl<'a> Lines<'a> {
    pub fn compare(old: &'a [u8], new: &'a [u8]) -> std::io::Result<Self> {
        let mut lines = Self { input: InternedInput::new(old, new), hunks: Vec::new() };
        let (old, new) = (lines.input.before.len(), lines.input.after.len());
        let anchors = if old + new > SHORT { anchors(&lines.input) } else { Vec::new() };
        let mut start = (0, 0);
        for end in anchors.into_iter().chain([(old, new)]) {
            lines.compare_between(start.0..end.0, start.1..end.1)?;
            start = (end.0 + 1, end.1 + 1);
        }
        Ok(lines)
    }

    fn compare_between(
        &mut self,
        mut old: Range<usize>,
        mut new: Range<usize>,
    ) -> std::io::Result<()> {
        if self.input.before[old.clone()] == self.input.after[new.clone()] {
            return Ok(());
        }
        if old.len() + new.len() > SHORT {
            let (before, after) = (&self.input.before[old.clone()], &self.input.after[new.clone()]);
            let shared =
                before.iter().rev().zip(after.iter().rev()).take_while(|(a, b)| a == b).count();
            (old.end, new.end) = (old.end - shared, new.end - shared);
        }
        while old.len() + new.len() > SHORT && !old.is_empty() && !new.is_empty() {
            host::cancel::check()?;
            let window = |side: &Range<usize>| side.start..side.end.min(side.start + WINDOW);
            let (seen_old, seen_new) = (window(&old), window(&new));
            let mut hunks = self.myers(seen_old.clone(), seen_new.clone());
            // What differs at the end of a window may match what follows it.
            let is_past_middle = |it: &Hunk| {
                (it.before.start as usize - old.start).max(it.after.start as usize - new.start)
                    > WINDOW / 2
            };
            let rest = hunks.split_off(hunks.partition_point(|it| !is_past_middle(it)));
            (old.start, new.start) = rest.first().map_or((seen_old.end, seen_new.end), |it| {
                (it.before.start as usize, it.after.start as usize)
            });
            self.hunks.extend(hunks);
        }
        let hunks = self.myers(old, new);
        self.hunks.extend(hunks);
        Ok(())
    }

    fn myers(&self, old: Range<usize>, new: Range<usize>) -> Vec<Hunk> {
        // The comparison allocates for every token, so a part needs tokens of its own.
        let (mut part, line) =
            (InternedInput::default(), |&token: &Token| self.input.interner[token]);
        part.update_before(self.input.before[old.clone()].iter().map(line));
        part.update_after(self.input.after[new.clone()].iter().map(line));
        let mut diff = Diff::compute(Algorithm::Myers, &part);
        diff.postprocess_lines(&part);
        let moved = |range: Range<u32>, by: usize| range.start + by as u32..range.end + by as u32;
        let place = |it: Hunk| Hunk {
            before: moved(it.before, old.start),
            after: moved(it.after, new.start),
        };
        diff.hunks().map(place).collect()
    }
}

/// The most runs that each side has once, and in the same order. Each comes with its two positions.
fn anchors(input: &InternedInput<&[u8]>) -> Vec<(usize, usize)> {
    const NEVER: u32 = u32::MAX;
    const OFTEN: u32 = u32::MAX - 1;
    let mix = |sum: u64, token: &Token| {
        (sum ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
    };
    let mut runs = HashMap::new();
    for (side, lines) in [&input.before, &input.after].into_iter().enumerate() {
        let sample = (0..).zip(lines.windows(RUN));
        for (at, run) in sample.filter(|(_, run)| run.iter().fold(1, mix).is_multiple_of(SAMPLE)) {
            let position = &mut runs.entry(run).or_insert([NEVER; 2])[side];
            *position = if *position == NEVER { at } else { OFTEN };
        }
    }
    let pairs = runs.into_values().filter(|it| it.iter().all(|&at| at < OFTEN));
    let mut pairs: Vec<_> = pairs.map(|[old, new]| (old, new)).collect();
    pairs.sort_unstable();
    // For each length, the pair that ends the rising run with the lowest end.
    let (mut ends, mut previous) = (Vec::<usize>::new(), Vec::new());
    for (at, pair) in pairs.iter().enumerate() {
        let length = ends.partition_point(|&end| pairs[end].1 < pair.1);
        previous.push(length.checked_sub(1).map(|shorter| ends[shorter]));
        match ends.get_mut(length) {
            Some(end) => *end = at,
            None => ends.push(at),
        }
    }
    let run = std::iter::successors(ends.last().copied(), |&at| previous[at]);
    let mut run: Vec<_> = run.map(|at| (pairs[at].0 as usize, pairs[at].1 as usize)).collect();
    run.reverse();
    run
}

/// Applying the hunks is the oracle, and the edits that were made bound their size.
#[test]
fn the_hunks_turn_the_old_lines_into_the_new_and_are_no_larger_than_the_edits() {
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (count, kinds) =
            ([50, 15_000][seed as usize % 2], [3, 500, u32::MAX][seed as usize % 3]);
        let old: Vec<_> = (0..count).map(|_| format!("{}\n", rng.u32(..kinds))).collect();
        let (mut new, mut edited) = (old.clone(), 0);
        for _ in 0..rng.u8(..20) {
            let at = rng.usize(..=new.len());
            let longest = [40, 40, 1500][rng.usize(..3)];
            let gone = at..new.len().min(at + rng.usize(..longest));
            let added: Vec<_> =
                (0..rng.u8(..40)).map(|_| format!("{}\n", rng.u32(..kinds))).collect();
            edited += gone.len() + added.len();
            new.splice(gone, added);
        }
        let (before, after) = (old.concat(), new.concat());
        let hunks = Lines::compare(before.as_bytes(), after.as_bytes()).unwrap().hunks;
        let (mut patched, range) = (old, |it: &Range<u32>| it.start as usize..it.end as usize);
        for hunk in hunks.iter().rev() {
            patched.splice(range(&hunk.before), new[range(&hunk.after)].iter().cloned());
        }
        assert!(patched == new, "{seed}");
        let size: usize = hunks.iter().map(|it| it.before.len() + it.after.len()).sum();
        assert!(size <= edited, "{seed}: {size} lines for edits of {edited}");
    }
}
