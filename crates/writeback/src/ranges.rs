//! A set of dirty pages, kept as disjoint byte ranges.
//!
//! Every write inserts one, which takes the rangemap crate 1.6 to 6 times the instructions.

use std::collections::BTreeMap;
use std::ops::Range;

/// The unit of accounting. Larger pages only make the counts a little low.
pub(crate) const PAGE: u64 = 4096;
/// The end of the last page that system calls can name.
pub(crate) const MAX_OFFSET: u64 = (1 << 63) - PAGE;

/// Ranges that touch are joined. Gaps never are, so a hole costs nothing.
#[derive(Debug, Default)]
pub(crate) struct Ranges {
    ends_by_start: BTreeMap<u64, u64>,
    bytes: u64,
}

/// Widens a range to the pages that it touches.
pub(crate) fn whole_pages(range: Range<u64>) -> Range<u64> {
    if range.is_empty() {
        return 0..0;
    }
    range.start.min(MAX_OFFSET) / PAGE * PAGE..range.end.min(MAX_OFFSET).next_multiple_of(PAGE)
}

/// Cuts a range into consecutive pieces of at most `size` bytes.
pub(crate) fn pieces(range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range
        .step_by(size.try_into().unwrap_or(usize::MAX))
        .map(move |start| start..start.saturating_add(size).min(end))
}

impl Ranges {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn count(&self) -> usize {
        self.ends_by_start.len()
    }

    pub fn end(&self) -> u64 {
        self.ends_by_start.last_key_value().map_or(0, |(_, &end)| end)
    }

    pub fn insert(&mut self, range: Range<u64>) {
        let Range { start, mut end } = whole_pages(range);
        if start == end {
            return;
        }
        while let Some((&other_start, other_end)) = self.ends_by_start.range_mut(..=end).next_back()
        {
            if *other_end < start {
                break;
            }
            end = end.max(*other_end);
            if other_start <= start {
                self.bytes += end - *other_end;
                *other_end = end;
                return;
            }
            self.bytes -= *other_end - other_start;
            self.ends_by_start.remove(&other_start);
        }
        self.ends_by_start.insert(start, end);
        self.bytes += end - start;
    }

    /// Removes a range of whole pages.
    pub fn remove(&mut self, range: Range<u64>) {
        while let Some((start, end)) = self.first_touching(&range) {
            self.ends_by_start.remove(&start);
            self.bytes -= end.min(range.end) - start.max(range.start);
            if start < range.start {
                self.ends_by_start.insert(start, range.start);
            }
            if range.end < end {
                self.ends_by_start.insert(range.end, end);
            }
        }
    }

    /// The first dirty stretch inside `window`.
    pub fn first_in(&self, window: &Range<u64>) -> Option<Range<u64>> {
        self.first_touching(window).map(|(start, end)| start.max(window.start)..end.min(window.end))
    }

    fn first_touching(&self, window: &Range<u64>) -> Option<(u64, u64)> {
        if window.is_empty() {
            return None;
        }
        let before = self.ends_by_start.range(..window.start).next_back();
        let straddling = before.filter(|&(_, &end)| end > window.start);
        straddling
            .or_else(|| self.ends_by_start.range(window.clone()).next())
            .map(|(&start, &end)| (start, end))
    }
}
