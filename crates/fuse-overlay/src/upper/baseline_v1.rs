//! Reading a baseline of version 1: one time, and a list of the newer lower entries that the upper hid.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};

use layer::DirLayer;
use layer::format::names::Namespace;

use super::Upper;
use crate::sys::{Access, Errno, Handle, Result, ResultExt, Stat, nanoseconds};

pub const SUPERSEDED_FILE: &str = "superseded";
const NAMESPACES: [Namespace; 2] = [Namespace::Trusted, Namespace::User];

/// The versions that were newer than the baseline, or had other links, when the upper hid them.
#[derive(Default)]
pub struct Superseded(HashSet<[u64; 5]>);

fn xattr(space: Namespace) -> OsString {
    format!("{}tricklefs.since", space.prefix()).into()
}

/// When the baseline began. `None` in a copy of both layers, where every ctime is that of the copying.
pub(super) fn since(upper: &DirLayer, top_lower_ino: u64) -> Result<Option<i64>> {
    let mut latest = None;
    for space in NAMESPACES {
        let value = upper.stored_xattr(upper.root.place(), &xattr(space))?.unwrap_or_default();
        if let ([since, upper_ino, lower_ino], []) = value.as_chunks()
            && (u64::from_le_bytes(*upper_ino) == upper.root_stat.ino
                || u64::from_le_bytes(*lower_ino) == top_lower_ino)
        {
            latest = latest.max(Some(i64::from_le_bytes(*since)));
        }
    }
    Ok(latest)
}

pub(super) fn remove(upper: &Upper, state_dir: &Handle) -> Result<()> {
    for name in NAMESPACES.map(xattr) {
        let found = upper.layer.stored_xattr(upper.layer.root.place(), &name);
        if found.unless(&[Errno::PERM])?.flatten().is_some() {
            upper.remove_xattr(&upper.layer.root, &name).unless(&[Errno::PERM])?;
            state_dir.unlink(OsStr::new(SUPERSEDED_FILE)).found()?;
        }
    }
    Ok(())
}

impl Superseded {
    pub(super) fn read(state_dir: &Handle) -> Result<Self> {
        let list = state_dir.entry(OsStr::new(SUPERSEDED_FILE)).open(Access::Read).found()?;
        let bytes = list.map(|list| list.read_all()).transpose()?.unwrap_or_default();
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect();
        Ok(Self(words.as_chunks().0.iter().copied().collect()))
    }

    pub fn has(&self, stat: &Stat) -> bool {
        let (ino, perm) = (stat.ino, stat.perm.into());
        let [mtime, ctime] = [stat.mtime, stat.ctime].map(|time| nanoseconds(time) as u64);
        let forms = match stat.is_dir() {
            true => [[ino, 0, 0, 0, 0], [ino, u64::MAX, perm, stat.uid.into(), stat.gid.into()]],
            false => [ctime, 0].map(|ctime| [ino, stat.size, perm, mtime, ctime]),
        };
        forms.iter().any(|form| self.0.contains(form))
    }
}
