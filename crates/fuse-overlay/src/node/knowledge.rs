//! What a node knows of its upper file without asking the disk. `tree/knowledge.rs` learns and uses it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::sys::{FileType, Stat, Timespec, from_nanoseconds, nanoseconds};
use crate::upper::{Epoch, SETID};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Facts: u8 {
        /// The file has the mode, owner and size of its [`Attributes`], and no second name.
        const ATTRIBUTES = 1;
        /// The times and the blocks there are right too.
        const TIMES = 1 << 1;
        const NO_CAPABILITY = 1 << 2;
        /// Every byte, up to the size in the attributes, was written through us.
        const NO_GAPS = 1 << 3;
        /// Each entry of the upper directory is a whiteout, or has a node among the children.
        const NAMES = 1 << 4;
        const NO_WHITEOUTS = 1 << 5;
        const NO_DEFAULT_ACL = 1 << 6;

        const STAT = Self::ATTRIBUTES.bits() | Self::TIMES.bits();
        const ENTRIES = Self::NAMES.bits() | Self::NO_WHITEOUTS.bits();
    }
}

/// From the top: the epoch in 32 bits, a count of changes in 24, and the facts in 8.
#[derive(Default)]
pub struct Knowledge(AtomicU64);

const CHANGES: u64 = 0xffff_ff00;
const ONE_CHANGE: u64 = 0x100;

/// The time just before a look at the disk. A change since then makes what was seen worthless.
#[derive(Clone, Copy)]
pub struct Moment {
    epoch: Epoch,
    changes: u64,
}

fn facts_in(word: u64, epoch: Epoch) -> Facts {
    Facts::from_bits_retain(if word >> 32 == u64::from(epoch.get()) { word as u8 } else { 0 })
}

impl Knowledge {
    pub fn facts(&self, epoch: Epoch) -> Facts {
        facts_in(self.0.load(SeqCst), epoch)
    }

    pub fn moment(&self, epoch: Epoch) -> Moment {
        Moment { epoch, changes: self.0.load(SeqCst) & CHANGES }
    }

    /// False if a change has come in between.
    pub fn learn(&self, Moment { epoch, changes }: Moment, facts: Facts) -> bool {
        let add = |word: u64| {
            let facts = u64::from((facts_in(word, epoch) | facts).bits());
            (word & CHANGES == changes).then(|| u64::from(epoch.get()) << 32 | changes | facts)
        };
        self.0.fetch_update(SeqCst, SeqCst, add).is_ok()
    }

    /// To be called after a change, also one that has failed. Returns whether any of `facts` was held.
    pub fn forget(&self, facts: Facts) -> bool {
        let facts = u64::from(facts.bits());
        let count = |word: u64| word & !(CHANGES | facts) | word.wrapping_add(ONE_CHANGE) & CHANGES;
        self.0.update(SeqCst, SeqCst, count) & facts != 0
    }
}

/// Those of an ordinary regular file, in the room that a node has for its lower file.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub size: u64,
    /// Of the last access, modification and change, and of birth. In nanoseconds.
    times: [i64; 4],
    uid: u32,
    gid: u32,
    perm: u16,
    blocks: u16,
}

/// In place of the time of birth, on a filesystem that keeps none.
const UNBORN: i64 = i64::MIN;

impl Attributes {
    /// Also returns which facts they can stand for. `root` is the upper's root.
    pub fn of(stat: &Stat, root: &Stat) -> Option<(Self, Facts)> {
        let Stat { size, uid, gid, atime, mtime, ctime, btime, .. } = *stat;
        let [atime, mtime, ctime] = [atime, mtime, ctime].map(nanoseconds);
        let times = [atime, mtime, ctime, btime.map_or(UNBORN, nanoseconds)];
        let kept =
            Self { size, times, uid, gid, perm: stat.perm as u16, blocks: stat.blocks as u16 };
        let same = Stat { ino: stat.ino, ..kept.stat(root) };
        // A write takes the setid bits away.
        if stat.perm & SETID != 0 || (Stat { blocks: stat.blocks, ..same }) != *stat {
            return None;
        }
        // Any other count of blocks may change when the file is written out.
        let is_plain = stat.allocated() == size.next_multiple_of(stat.blksize.max(1).into());
        Some((kept, if is_plain && same == *stat { Facts::STAT } else { Facts::ATTRIBUTES }))
    }

    /// All but the inode number.
    pub fn stat(&self, root: &Stat) -> Stat {
        let Self { size, times, uid, gid, perm, blocks } = *self;
        let [atime, mtime, ctime, born]: [Timespec; 4] = times.map(from_nanoseconds);
        Stat {
            kind: FileType::RegularFile,
            perm: perm.into(),
            nlink: 1,
            uid,
            gid,
            size,
            blocks: blocks.into(),
            atime,
            mtime,
            ctime,
            btime: (times[3] != UNBORN).then_some(born),
            is_mountpoint: false,
            is_locked: false,
            ..*root
        }
    }
}
