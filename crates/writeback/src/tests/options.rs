//! Reading and writing budget options.

use std::time::Duration;

use proptest::prelude::*;

use super::MIB;
use crate::Budget;

fn with(option: &str, value: &str) -> Result<Budget, String> {
    let mut budget = Budget::default();
    budget.set(option, value).map(|()| budget).map_err(|error| error.to_string())
}

#[test]
fn sizes_and_durations_are_read_as_typed() {
    for text in ["64M", "64m", "64MiB", "64MB", "64 Mi", "65536k", "67108864", "0.0625G", "64M/s"] {
        assert_eq!(with("flush_rate", text).unwrap().flush_rate, Some(64 * MIB), "{text}");
    }
    assert_eq!(with("max_dirty", "1.5g").unwrap().max_dirty, Some(1536 * MIB));
    for text in ["off", "0", "0M", "None"] {
        assert_eq!(with("max_dirty", text).unwrap().max_dirty, None, "{text}");
    }
    for (text, milliseconds) in
        [("500ms", 500), ("1.5s", 1500), (".5", 500), ("2m", 120_000), ("0", 0)]
    {
        assert_eq!(
            with("flush_age", text).unwrap().flush_age,
            Duration::from_millis(milliseconds),
            "{text}"
        );
    }
}

#[test]
fn bad_values_name_the_option_and_the_remedy() {
    for option in Budget::OPTIONS {
        for text in ["", "fast", "-1", "1.2.3", ".", "5X", "1e9", "5é", "99999999999999999999999T"]
        {
            let message = with(option, text).unwrap_err();
            assert!(message.starts_with(option) && message.contains("such as"), "{message}");
        }
    }
    assert!(with("flush_inflight", "0").unwrap_err().contains("at least 4K"));
    assert!(with("max_dirty", "64").unwrap_err().contains("at least 4K"));
    assert!(with("flush_speed", "1M").unwrap_err().contains("flush_rate"));
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn a_displayed_budget_reads_back(size in 4096..1u64 << 30, shift in 0..30, age: u64, is_capped: bool) {
        let cap = is_capped.then_some(size << shift);
        let flush_age = Duration::from_nanos(age);
        let budget = Budget { flush_inflight: size, flush_rate: cap, flush_iops: cap, flush_age, max_dirty: cap };
        let mut read = Budget::default();
        for option in budget.to_string().split(',') {
            let (option, value) = option.split_once('=').unwrap();
            read.set(option, value).unwrap();
        }
        prop_assert_eq!(read, budget);
    }
}
