//! An amount of space and of inodes.

use std::ops::{Add, Sub};

use crate::options::Cap;

/// Larger than any disk, and small enough that sums cannot overflow.
const UNLIMITED: u64 = 1 << 60;

/// Signed, because it also says by how much a cap is exceeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: i64,
    pub inodes: i64,
}

impl Usage {
    pub(super) fn new(bytes: u64, inodes: i64) -> Self {
        Self { bytes: bytes.min(UNLIMITED) as i64, inodes }
    }

    pub(super) fn of_cap(cap: Cap) -> Self {
        let limit = |limit: Option<u64>| limit.map_or(2 * UNLIMITED, |it| it.min(UNLIMITED)) as i64;
        Self { bytes: limit(cap.max_size), inodes: limit(cap.max_inodes) }
    }

    pub(super) fn min(self, other: Self) -> Self {
        Self { bytes: self.bytes.min(other.bytes), inodes: self.inodes.min(other.inodes) }
    }

    pub(super) fn at_least_zero(self) -> Self {
        Self { bytes: self.bytes.max(0), inodes: self.inodes.max(0) }
    }

    pub(super) fn fits(self, room: Self) -> bool {
        self.min(room.at_least_zero()) == self
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let bytes = self.bytes.saturating_add(other.bytes);
        Self { bytes, inodes: self.inodes.saturating_add(other.inodes) }
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + Self { bytes: -other.bytes, inodes: -other.inodes }
    }
}
