//! Why a file is copied up, and what comes of it.

use crate::durability::Purpose;
use crate::node::{Content, UpperFile};
use crate::upper::TempFile;

/// What is about to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The data stays that of the lower file of this name, so a crash cannot lose it.
    Attributes,
    /// Like `Attributes`, for the sake of a deletion, which no cap may refuse.
    Removal,
    Name,
    Data,
    /// Like `Data`, for a change that makes no hole.
    Write,
    /// Data past this size need not be copied.
    Truncate(u64),
}

/// What came of asking for an upper file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CopyUp {
    /// This call made the copy, and so did the truncation if one was asked for.
    Copied,
    /// Another request or another daemon had made it.
    Existed,
}

/// A copy in the workdir that is safe to publish.
pub(super) struct FinishedCopy {
    pub temp: TempFile,
    pub file: UpperFile,
    pub content: Content,
}

impl Need {
    pub(super) fn keeps_data(self) -> bool {
        matches!(self, Self::Attributes | Self::Removal)
    }

    /// A new name changes the data only of a metadata-only copy.
    pub(super) fn changes_data(self) -> bool {
        matches!(self, Self::Data | Self::Write | Self::Truncate(_))
    }

    /// What the directories above need.
    pub(super) fn of_ancestors(self) -> Self {
        if self == Self::Removal { self } else { Self::Attributes }
    }

    pub(super) fn purpose(self) -> Purpose {
        match self {
            Self::Attributes | Self::Removal => Purpose::SameData,
            Self::Write => Purpose::Write,
            Self::Truncate(0) => Purpose::NoData,
            _ => Purpose::Change,
        }
    }
}
