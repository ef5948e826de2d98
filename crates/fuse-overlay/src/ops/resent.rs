//! Requests that the kernel sends again after a restart, and that must take effect once.
//!
//! Most can simply be served twice. For a request that makes or removes a name, the kernel has
//! checked the name and keeps its directory locked, so "exists" or "is missing" can only mean that
//! the first attempt got through. The other requests here save what they found before they act.

use std::cell::Cell;
use std::ffi::OsStr;
use std::sync::Arc;

use super::{Caller, Location, NewEntry, RenameMode, Writer, data_is_in_upper, read};
use crate::node::Node;
use crate::overlay::Overlay;
use crate::saved::Saved;
use crate::saved::schema::Request;
use crate::sync::{Counted, Counter};
use crate::sys::{Errno, Result, ResultExt, XattrFlags};
use crate::tree::Entry;

/// The kernel sets this in the number of a request that it sends again.
pub const RESENT: u64 = 1 << 63;
/// A request gets EIO once the restarts during which it was in flight weigh this much.
const MOST_BLAME: u64 = 16;

/// Why a server is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartCause {
    /// The server stopped for an upgrade.
    Upgrade,
    /// SIGKILL, which is rarely the doing of a request.
    Killed,
    /// An abort, or any other signal.
    Fault,
    /// The server could not start.
    Unstarted,
}

/// The attempts of one server.
pub struct Attempts {
    saved: Saved,
    /// The weight of the restart that began this server.
    blame: u64,
    in_flight: Counter,
}

/// One attempt at a request, to be kept until the reply.
pub struct Attempt {
    number: u64,
    is_resent: bool,
    /// What the earlier attempts have left.
    earlier: Request,
    saved: Saved,
    has_record: Cell<bool>,
    _in_flight: Counted,
}

impl Attempts {
    pub fn new(saved: &Saved, cause: Option<RestartCause>) -> Self {
        let blame = match cause {
            None | Some(RestartCause::Upgrade | RestartCause::Unstarted) => 0,
            Some(RestartCause::Killed) => 1,
            Some(RestartCause::Fault) => MOST_BLAME / 2,
        };
        for (number, mut request) in saved.all::<Request>() {
            request.blame += blame;
            match request.blame > 4 * MOST_BLAME {
                // The request was answered, and its server died before it could remove the record.
                true => saved.remove::<Request>(number),
                false => saved.put(number, &request),
            }
        }
        Self { saved: saved.clone(), blame, in_flight: Counter::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.get() == 0
    }

    /// `unique` is the kernel's number for the request. EIO if that has killed its servers.
    pub fn begin(&self, unique: u64) -> Result<Attempt> {
        let (number, is_resent) = (unique & !RESENT, unique & RESENT != 0);
        let mut earlier = Request::default();
        if is_resent {
            earlier = self.saved.get(number).unwrap_or(Request { blame: self.blame, found: None });
            self.saved.put(number, &earlier);
        }
        let (saved, _in_flight) = (self.saved.clone(), self.in_flight.add());
        let attempt =
            Attempt { number, is_resent, earlier, saved, has_record: is_resent.into(), _in_flight };
        if earlier.blame >= MOST_BLAME { Err(Errno::IO) } else { Ok(attempt) }
    }
}

impl Attempt {
    fn save_found(&self, found: u64) {
        self.saved.put(self.number, &Request { found: Some(found), ..self.earlier });
        self.has_record.set(true);
    }

    fn unless_made(
        &self,
        overlay: &Overlay,
        at: Location<'_>,
        outcome: Result<Entry>,
    ) -> Result<Entry> {
        match outcome {
            Err(Errno::EXIST) if self.is_resent => {
                overlay.tree.lookup(at.parent, at.name)?.ok_or(Errno::EXIST)
            }
            other => other,
        }
    }

    fn unless_removed(&self, outcome: Result<()>) -> Result<()> {
        if self.is_resent { outcome.found().map(drop) } else { outcome }
    }

    pub fn create(&self, overlay: &Overlay, at: Location<'_>, new: &NewEntry<'_>) -> Result<Entry> {
        self.unless_made(overlay, at, overlay.create(at.parent, at.name, new))
    }

    pub fn link(&self, overlay: &Overlay, node: &Arc<Node>, at: Location<'_>) -> Result<Entry> {
        self.unless_made(overlay, at, overlay.link(node, at.parent, at.name))
    }

    pub fn unlink(&self, overlay: &Overlay, at: Location<'_>) -> Result<()> {
        self.unless_removed(overlay.unlink(at.parent, at.name))
    }

    pub fn rmdir(&self, overlay: &Overlay, at: Location<'_>) -> Result<()> {
        self.unless_removed(overlay.rmdir(at.parent, at.name))
    }

    pub fn rename(
        &self,
        overlay: &Overlay,
        from: Location<'_>,
        to: Location<'_>,
        mode: RenameMode,
    ) -> Result<()> {
        if mode != RenameMode::Exchange {
            return self.unless_removed(overlay.rename(from, to, mode));
        }
        let source = overlay.tree.child(from.parent, from.name)?.ok_or(Errno::NOENT)?;
        if self.earlier.found.is_some_and(|earlier| earlier != source.id) {
            return Ok(());
        }
        self.save_found(source.id);
        overlay.rename(from, to, mode)
    }

    pub fn set_xattr(
        &self,
        overlay: &Overlay,
        node: &Arc<Node>,
        (name, value): (&OsStr, &[u8]),
        mut flags: XattrFlags,
        caller: &Caller,
    ) -> Result<()> {
        if self.earlier.found.is_some() {
            flags -= XattrFlags::CREATE;
        } else if flags.contains(XattrFlags::CREATE)
            && self.saved.is_on()
            && overlay.get_xattr(node, name) == Err(Errno::NODATA)
        {
            self.save_found(0);
        }
        overlay.set_xattr(node, name, value, flags, caller)
    }

    pub fn remove_xattr(&self, overlay: &Overlay, node: &Arc<Node>, name: &OsStr) -> Result<()> {
        match overlay.remove_xattr(node, name, || self.save_found(0)) {
            Err(Errno::NODATA) if self.earlier.found.is_some() => Ok(()),
            other => other,
        }
    }

    pub fn is_resent(&self) -> bool {
        self.is_resent
    }

    /// To be called once a file without a name has been counted as known to the kernel.
    pub fn made_tmpfile(&self, node: &Node) {
        self.save_found(node.id);
    }

    /// The id of the file that an earlier attempt has made, and of which the kernel never heard.
    pub fn take_tmpfile(&mut self) -> Option<u64> {
        let id = self.earlier.found.take()?;
        self.saved.put(self.number, &self.earlier);
        Some(id)
    }

    /// For an effect that had better be left out than happen twice.
    pub fn at_most_once(&self, effect: impl FnOnce()) {
        if self.earlier.found.is_none() {
            self.save_found(0);
            effect();
        }
    }
}

impl Overlay {
    /// A write that is sent again may be refused for the very bytes that it has stored, as by an
    /// append-only file, or by a full disk that copies on write.
    pub fn write_again(
        &self,
        node: &Arc<Node>,
        offset: u64,
        data: &[u8],
        writer: Writer,
    ) -> Result<usize> {
        let refusal = match self.write(node, offset, data, writer) {
            Err(errno @ (Errno::PERM | Errno::NOSPC | Errno::DQUOT)) if data_is_in_upper(node) => {
                errno
            }
            outcome => return outcome,
        };
        let mut stored = vec![0; data.len()];
        let length = read(&self.tree, node, offset, &mut stored)?;
        let done = stored[..length].iter().zip(data).take_while(|(old, new)| old == new).count();
        if done == 0 {
            return Err(refusal);
        }
        self.durability.track_data(node, offset..offset + done as u64);
        let rest = Some(&data[done..]).filter(|rest| !rest.is_empty());
        let more = rest.and_then(|rest| self.write(node, offset + done as u64, rest, writer).ok());
        Ok(done + more.unwrap_or(0))
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if self.has_record.get() {
            self.saved.remove::<Request>(self.number);
        }
    }
}
