//! The limits on what the upper layer may hold.

use std::fmt;

use host::{Result, failure};
use serde::{Deserialize, Serialize};
use writeback::{format_size, parse_limit, parse_size};

use super::values::Parsed;

/// The most that the upper layer may hold. `None` is no limit.
///
/// A cap displays as a list of options, each of which [`Cap::set`] reads back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cap {
    /// Bytes of disk.
    pub max_size: Option<u64>,
    /// Files, directories and symlinks.
    pub max_inodes: Option<u64>,
}

impl Cap {
    /// The names that [`Cap::set`] takes.
    pub const OPTIONS: &[&str] = &["max_size", "max_inodes"];

    /// Sets one option from text such as `10G`, `50000` or `off`.
    pub fn set(&mut self, option: &str, value: &str) -> Result<()> {
        let set = match option {
            "max_size" => self.set_size(value),
            "max_inodes" => self.set_inodes(value),
            _ => Err("it is neither max_size nor max_inodes".into()),
        };
        set.map_err(|why| failure!(InvalidInput, "{option} cannot be {value:?}"; "{why}"))
    }

    pub(super) fn set_size(&mut self, value: &str) -> Parsed<()> {
        let size = parse_limit(value, |text| parse_size(text).filter(|&bytes| bytes >= 64 << 10));
        self.max_size = size.ok_or("expected a size of at least 64K, such as 10G, or off")?;
        Ok(())
    }

    pub(super) fn set_inodes(&mut self, value: &str) -> Parsed<()> {
        let count = parse_limit(value, |text| text.trim().parse().ok());
        self.max_inodes = count.ok_or("expected a whole number, such as 50000, or off")?;
        Ok(())
    }

    /// Whether there is any limit.
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.max_size.map_or("off".into(), format_size);
        let inodes = self.max_inodes.map_or("off".into(), |count| count.to_string());
        write!(f, "max_size={size},max_inodes={inodes}")
    }
}
