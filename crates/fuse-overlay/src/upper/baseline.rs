//! The record by which `apply` tells that a lower entry has changed behind the upper's back.
//!
//! It is one time: that of the upper's first mount, or of its last whole apply. A lower entry with
//! an earlier ctime is what the upper replaced. So a copy-up or a deletion writes nothing, unless
//! its lower entry is newer than that, or has other links, which can move its ctime. Those versions
//! are listed in the workdir.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::time::SystemTime;

use super::{STATE_DIR, Upper};
use crate::format::names::Namespace;
use crate::layer::Layer;
use crate::sync::Mutex;
use crate::sys::{Access, Errno, Handle, Result, ResultExt, Stat, Timespec, XattrFlags, timespec};

const LIST: &str = "superseded";
/// An inode number, a size, a mode, an mtime and a ctime.
type Version = [u8; 40];

/// Only `since` changes, and its lock is a leaf.
pub struct Baseline {
    /// In nanoseconds. `None` for an upper without the record.
    since: Mutex<Option<i64>>,
    /// The inode numbers of the upper's root and the topmost lower's.
    roots: [u64; 2],
    state_dir: Option<Handle>,
}

/// The record as it is at one moment.
pub struct Superseded {
    since: i64,
    versions: HashSet<Version>,
}

fn xattr(space: Namespace) -> OsString {
    format!("{}tricklefs.since", space.prefix()).into()
}

fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec as _)
}

fn has_changed(stat: &Stat, since: i64) -> bool {
    // Some filesystems round times down to a second.
    let rounding = if stat.ctime.tv_nsec == 0 { 999_999_999 } else { 0 };
    nanoseconds(stat.ctime).saturating_add(rounding) >= since
}

/// Whether a directory may have got another owner or mode. A change of entries sets both times.
fn has_new_attributes(dir: &Stat, since: i64) -> bool {
    let is_older = dir.btime.is_none_or(|born| nanoseconds(born) < since);
    is_older && has_changed(dir, since) && dir.ctime != dir.mtime
}

fn encode(fields: [u64; 5]) -> Version {
    std::array::from_fn(|at| fields[at / 8].to_le_bytes()[at % 8])
}

fn attributes_version(dir: &Stat) -> Version {
    encode([dir.ino, u64::MAX, dir.perm.into(), dir.uid.into(), dir.gid.into()])
}

fn version(stat: &Stat, ctime: Timespec) -> Version {
    let times = [stat.mtime, ctime].map(|time| nanoseconds(time).cast_unsigned());
    encode(match stat.is_dir() {
        true => [stat.ino, 0, 0, 0, 0],
        false => [stat.ino, stat.size, stat.perm.into(), times[0], times[1]],
    })
}

impl Baseline {
    /// `work` is for an overlay that is read-only, and so has no session there.
    pub fn read(upper: Option<&Layer>, roots: [u64; 2], work: Option<&Handle>) -> Self {
        let parse = |value: Vec<u8>| {
            let ([since, upper, lower], []) = value.as_chunks::<8>() else { return None };
            let [upper, lower] = [upper, lower].map(|number| u64::from_le_bytes(*number));
            // In a copy of both layers, every ctime is that of the copying.
            (upper == roots[0] || lower == roots[1]).then(|| i64::from_le_bytes(*since))
        };
        let since = upper.and_then(|layer| {
            let stored = |space| layer.stored_xattr(layer.root.place(), &xattr(space)).ok()?;
            [Namespace::Trusted, Namespace::User]
                .into_iter()
                .filter_map(|space| parse(stored(space)?))
                .max()
        });
        let state_dir = work
            .filter(|_| since.is_some())
            .and_then(|work| work.open_dir(OsStr::new(STATE_DIR)).ok());
        Self { since: since.into(), roots, state_dir }
    }

    /// Gives an upper that lacks the record one.
    pub fn begin(&self, upper: &Upper) -> Result<()> {
        let exists = self.since.lock().is_some();
        if exists { Ok(()) } else { self.restart(upper) }
    }

    /// For an upper that hides nothing any more.
    pub fn restart(&self, upper: &Upper) -> Result<()> {
        let Some(space) = upper.abilities.markers else { return Ok(()) };
        let mut since = self.since.lock();
        let now = nanoseconds(timespec(SystemTime::now()));
        let value = [now.cast_unsigned(), self.roots[0], self.roots[1]].map(u64::to_le_bytes);
        upper.set_xattr(
            &upper.layer.root,
            &xattr(space),
            value.as_flattened(),
            XattrFlags::empty(),
        )?;
        match since.replace(now) {
            Some(_) => upper.session.get()?.state_dir.unlink(OsStr::new(LIST)).found().map(drop),
            None => Ok(()),
        }
    }

    /// Says that the upper is about to replace or hide the lower entry that `stat` reads.
    ///
    /// A failure can only make `apply` ask for `--force`, so it fails no request.
    pub fn supersede(&self, upper: &Upper, stat: impl FnOnce() -> Result<Stat>) {
        self.record(upper, |since| {
            let stat = stat()?;
            let is_linked = stat.nlink > 1 && !stat.is_dir();
            let ctime = if is_linked { Timespec::default() } else { stat.ctime };
            Ok((is_linked || has_changed(&stat, since)).then(|| version(&stat, ctime)))
        });
    }

    /// Says that the upper has seen the owner and mode of a lower directory.
    pub fn supersede_attributes(&self, upper: &Upper, dir: &Stat) {
        self.record(upper, |since| {
            Ok(has_new_attributes(dir, since).then(|| attributes_version(dir)))
        });
    }

    /// Says that `apply` is about to change a lower directory. After an interruption, the next one
    /// must not take that for a conflict.
    pub fn expect_change(&self, upper: &Upper, dir: &Stat) {
        self.record(upper, |_| Ok(Some(version(dir, dir.ctime))));
    }

    fn record(&self, upper: &Upper, version: impl FnOnce(i64) -> Result<Option<Version>>) {
        let Some(since) = *self.since.lock() else { return };
        let append = || {
            let Some(version) = version(since)? else { return Ok(()) };
            let list = upper.session.get()?.state_dir.open_to_append(OsStr::new(LIST))?;
            list.write_all_at(&version, 0)
        };
        append().unless(&[Errno::NOENT]).or_log("record a lower file's version");
    }

    /// `None` for an upper without the record.
    pub fn superseded(&self, upper: Option<&Upper>) -> Result<Option<Superseded>> {
        let Some(since) = *self.since.lock() else { return Ok(None) };
        let dir = upper
            .and_then(|upper| Some(&*upper.session.get().ok()?.state_dir))
            .or(self.state_dir.as_ref());
        let open = |dir: &Handle| dir.entry(OsStr::new(LIST)).open(Access::Read).found();
        let mut versions = HashSet::new();
        if let Some(list) = dir.map(open).transpose()?.flatten() {
            let mut piece = vec![[0; size_of::<Version>()]; 1024];
            for offset in (0..list.stat()?.size).step_by(size_of_val(&piece[..])) {
                let length = list.read_at(piece.as_flattened_mut(), offset)?;
                versions.extend(&piece[..length / size_of::<Version>()]);
            }
        }
        Ok(Some(Superseded { since, versions }))
    }
}

impl Superseded {
    /// Whether a lower directory may have an owner or mode that its copy has never seen.
    pub fn has_missed_attributes(&self, dir: &Stat) -> bool {
        let known = [attributes_version(dir), version(dir, dir.ctime)];
        has_new_attributes(dir, self.since) && !known.iter().any(|it| self.versions.contains(it))
    }

    /// Whether a lower entry that the upper hides is not the one that it hid.
    pub fn has_missed(&self, stat: &Stat) -> bool {
        // A directory's entries speak for themselves. Its ctime alone moves when it is moved here.
        has_changed(stat, self.since)
            && !(stat.is_dir() && stat.ctime == stat.mtime)
            && [stat.ctime, Timespec::default()]
                .iter()
                .all(|&ctime| !self.versions.contains(&version(stat, ctime)))
    }
}
