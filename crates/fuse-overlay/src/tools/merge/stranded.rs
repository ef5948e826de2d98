//! The user's changes in a renamed directory that an apply takes apart.
//!
//! A rename carries them along. A copy in the upper does not: if its new path is left out, removing
//! the old one would take them from the real tree.

use std::collections::HashSet;
use std::path::PathBuf;

use super::Merge;
use super::base::{Surroundings, birth};
use crate::base::PathKey;
use crate::sys::{Errno, Result, ResultExt, nanoseconds};
use crate::tools::names_in;
use crate::tools::selection::Selection;

const CLOSED: &[Errno] = &[Errno::ACCESS];

/// A real entry that has changed since the base, and will not be at its new path.
pub struct Stranded {
    pub key: PathKey,
    /// The entry's old path, if the selection takes that.
    pub conflict: Option<PathBuf>,
}

impl Merge<'_> {
    /// `flattened` are the paths at and below which the upper is about to get such copies.
    pub fn find_stranded(
        &mut self,
        selection: &Selection,
        flattened: &HashSet<PathBuf>,
    ) -> Result<()> {
        for (at, item) in self.items.iter().enumerate().filter(|(_, it)| it.renamed_from.is_some())
        {
            let is_flattened = item.path.ancestors().any(|dir| flattened.contains(dir));
            let old = self.sources.get(&at).map_or(item.real_home(), |&it| &self.items[it].path);
            let top = item.real.clone().filter(|_| is_flattened);
            let mut waiting =
                Vec::from_iter(top.map(|it| (it, item.key, item.base, PathBuf::new())));
            while let Some((real, key, base, below)) = waiting.pop() {
                let [old, new] =
                    [old, &item.path].map(|it| it.iter().chain(&below).collect::<PathBuf>());
                // The upper has its own version of an entry with a record, and gets no newer one.
                let is_left_out =
                    base.record.is_some() || !real.stat.is_dir() && !selection.takes(&new);
                if is_left_out && self.has_changed(&real, &base)? {
                    let conflict = Some(old).filter(|old| selection.takes(old));
                    self.stranded.push(Stranded { key, conflict });
                }
                let Some(stack) = real.lower.dir() else { continue };
                let (ctime, hidden_at) =
                    (nanoseconds(real.stat.ctime), item.upper_stat().map(birth));
                let around = Surroundings { is_same: base.is_same, ctime, hidden_at };
                // What is closed can be neither copied nor removed, which `permit` says.
                for name in names_in(&stack.listing().unless(CLOSED)?.unwrap_or_default()) {
                    let (key, below) = (key.child(&name), below.join(&name));
                    if let Some(real) = stack.lookup(&name.into()).unless(CLOSED)?.flatten() {
                        let base = self.bases.judge(key, Some(&real), around)?;
                        waiting.push((real, key, base, below));
                    }
                }
            }
        }
        Ok(())
    }
}
