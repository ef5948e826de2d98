//! The limits that a user sets.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ranges::PAGE;
use crate::units::{format_duration, format_size, parse_duration, parse_limit, parse_size};

/// How fast dirty data may go to the disk, and how much of it may wait.
///
/// A budget displays as a list of options, each of which [`Budget::set`] reads back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    /// The most bytes on their way to the disk at once.
    pub flush_inflight: u64,
    /// The most bytes written in a second.
    pub flush_rate: Option<u64>,
    /// The most disk operations in a second. Each fsync counts as one, and so does each 256 KiB of a write.
    pub flush_iops: Option<u64>,
    /// How long a change may rest before it is written.
    pub flush_age: Duration,
    /// The backlog in bytes at which writers are held to the pace of the disk.
    pub max_dirty: Option<u64>,
}

/// A budget option that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BudgetError {
    /// The name is not one of [`Budget::OPTIONS`].
    #[error("`{0}` is not a budget option; use one of {names}", names = Budget::OPTIONS.join(", "))]
    UnknownOption(String),
    /// The value is malformed or out of range.
    #[error("{option} cannot be `{value}`; give {expected}")]
    BadValue {
        /// The option's name.
        option: String,
        /// The value as it was typed.
        value: String,
        /// What the option takes.
        expected: &'static str,
    },
}

impl Default for Budget {
    fn default() -> Self {
        Budget {
            flush_inflight: 2 << 20,
            flush_rate: None,
            flush_iops: None,
            flush_age: Duration::from_secs(3),
            max_dirty: Some(768 << 20),
        }
    }
}

impl Budget {
    /// The names that [`Budget::set`] takes.
    pub const OPTIONS: &[&str] =
        &["flush_inflight", "flush_rate", "flush_iops", "flush_age", "max_dirty"];

    /// Sets one option from text such as `64M`, `1.5GiB`, `500ms` or `off`.
    pub fn set(&mut self, option: &str, value: &str) -> Result<(), BudgetError> {
        let bad = |expected| BudgetError::BadValue {
            option: option.into(),
            value: value.into(),
            expected,
        };
        let size = |text: &str| parse_size(text).filter(|&bytes| bytes >= PAGE);
        match option {
            "flush_inflight" => {
                self.flush_inflight =
                    size(value).ok_or_else(|| bad("a size of at least 4K, such as 2M"))?;
            }
            "flush_rate" => {
                self.flush_rate = parse_limit(value.strip_suffix("/s").unwrap_or(value), size)
                    .ok_or_else(|| {
                        bad("a size per second of at least 4K, such as 32M, or `off`")
                    })?;
            }
            "flush_iops" => {
                self.flush_iops =
                    parse_limit(value, |text| text.trim().parse().ok()).ok_or_else(|| {
                        bad("a whole number of operations per second, such as 500, or `off`")
                    })?;
            }
            "flush_age" => {
                self.flush_age = parse_duration(value)
                    .ok_or_else(|| bad("a duration such as 500ms, 3s or 1m"))?;
            }
            "max_dirty" => {
                self.max_dirty = parse_limit(value, size)
                    .ok_or_else(|| bad("a size of at least 4K, such as 256M, or `off`"))?;
            }
            _ => return Err(BudgetError::UnknownOption(option.into())),
        }
        Ok(())
    }

    /// The fields are public and may come from JSON, so values that would stop all progress are mended here.
    pub(crate) fn usable(self) -> Self {
        let positive = |limit: Option<u64>| limit.filter(|&limit| limit > 0);
        Budget {
            flush_inflight: self.flush_inflight.max(PAGE),
            flush_rate: positive(self.flush_rate),
            flush_iops: positive(self.flush_iops),
            flush_age: self.flush_age.min(Duration::from_nanos(u64::MAX)),
            max_dirty: positive(self.max_dirty),
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_off = |text: Option<String>| text.unwrap_or_else(|| "off".into());
        write!(
            f,
            "flush_inflight={},flush_rate={},flush_iops={},flush_age={},max_dirty={}",
            format_size(self.flush_inflight),
            or_off(self.flush_rate.map(format_size)),
            or_off(self.flush_iops.map(|iops| iops.to_string())),
            format_duration(self.flush_age),
            or_off(self.max_dirty.map(format_size)),
        )
    }
}
