//! Working in the user's own read-only directories, as their owner would by hand.

use std::path::Path;

use layer::format::inode_key;

use crate::sys::{Errno, Handle, OrLog, Result, ResultExt};
use crate::upper::{Journal, JournalEntry};

const OWNERS_RIGHTS: u32 = 0o700;

/// A real directory, with its paths before and after the call.
pub type Placed<'a> = (&'a Handle, [&'a Path; 2]);

/// Runs `call`, and again with the owner's permissions on `dirs` if it lacks access. The journal
/// has their modes meanwhile, so that not even a kill leaves them changed.
pub fn with_rights<T>(
    journal: &Journal,
    dirs: &[Placed<'_>],
    call: impl Fn() -> Result<T>,
) -> Result<T> {
    match call() {
        Err(Errno::ACCESS) => {}
        outcome => return outcome,
    }
    let (mut closed, mut entries) = (Vec::new(), Vec::new());
    for &(dir, [real_path, path]) in dirs {
        let stat = dir.stat()?;
        if stat.perm & OWNERS_RIGHTS != OWNERS_RIGHTS {
            let (path, real_path, inode) = (path.into(), real_path.into(), inode_key(&stat));
            entries.push(JournalEntry::Mode { path, real_path, inode, perm: stat.perm });
            closed.push((dir, stat.perm));
        }
    }
    let had_others = journal.note_modes(&entries)?;
    let open =
        |(dir, perm): &(&Handle, u32)| dir.chmod(perm | OWNERS_RIGHTS).unless(&[Errno::PERM]);
    let outcome = closed.iter().try_for_each(|it| open(it).map(drop)).and_then(|()| call());
    // The call has had its effect. A mode that cannot be put back now is left to the sweep.
    let close = |(dir, perm): &(&Handle, u32)| dir.chmod(*perm).unless(&[Errno::PERM]);
    if closed.iter().filter(|it| close(it).is_err()).count() == 0 && !had_others {
        journal.clear_modes().or_log("tidy the workdir");
    }
    outcome
}

/// Puts back a mode that [`with_rights`] has left widened.
pub fn restore(dir: &Handle, inode: u64, perm: u32) -> Result<()> {
    let stat = dir.stat()?;
    match inode_key(&stat) == inode && stat.perm == perm | OWNERS_RIGHTS {
        true => dir.chmod(perm),
        false => Ok(()),
    }
}
