//! The requests behind the layer tools.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fuse_overlay::{Applied, Change, ChangeKind, Checkpoint, Outdated, Restored, SharedLower};
use host::{Result, bail, descriptors};
use review::{Choice, Listing, Review};

use super::connection::{Daemon, await_answer, explain};
use crate::control::protocol::{self, Action, CONFLICT, CheckpointAction, LONGEST_PIECE, Request};

const LONGEST_LIST: usize = 512 << 20;
const KINDS: [ChangeKind; 3] = [ChangeKind::Added, ChangeKind::Changed, ChangeKind::Deleted];

/// A list that a daemon cannot make grow without end.
struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.0.len() + data.len() > LONGEST_LIST {
            return Err(io::Error::other(
                "the list of changes is longer than 512 MiB; unmount, and name the layers instead",
            ));
        }
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Daemon {
    pub fn changes(&self, choice: &Choice) -> Result<Listing> {
        self.list(Request::Tool(choice.clone(), Action::Changes))
    }

    pub fn plan_apply(&self, choice: &Choice, shared: SharedLower) -> Result<Vec<Change>> {
        Ok(self.list(Request::Tool(choice.clone(), Action::PlanApply(shared)))?.changes)
    }

    pub fn review(&self, choice: &Choice, review: Review, out: &mut dyn Write) -> Result<()> {
        self.stream(Request::Tool(choice.clone(), Action::Review(review)), out)
    }

    pub fn export(&self, out: &mut dyn Write, latest_mtime: Option<i64>) -> Result<()> {
        self.stream(Request::Export { latest_mtime }, out)
    }

    pub fn apply(&self, choice: &Choice, shared: SharedLower) -> Result<Applied> {
        self.ask(&Request::Tool(choice.clone(), Action::Apply(shared)))
    }

    pub fn discard(&self, choice: &Choice) -> Result<()> {
        self.ask(&Request::Tool(choice.clone(), Action::Discard))
    }

    pub fn take_checkpoint(&self, name: Option<&str>) -> Result<String> {
        self.ask(&Request::Checkpoints(CheckpointAction::Take(name.map(Into::into))))
    }

    pub fn delete_checkpoint(&self, name: &str) -> Result<()> {
        self.ask(&Request::Checkpoints(CheckpointAction::Delete(name.into())))
    }

    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let mut json = Bounded(Vec::new());
        self.stream(Request::Checkpoints(CheckpointAction::List), &mut json)?;
        Ok(serde_json::from_slice(&json.0)?)
    }

    pub fn restore(&self, name: &str, outdated: Outdated) -> Result<Restored> {
        self.ask(&Request::Checkpoints(CheckpointAction::Restore(name.into(), outdated)))
    }

    pub fn undo(&self) -> Result<Restored> {
        self.ask(&Request::Checkpoints(CheckpointAction::Undo))
    }

    pub fn fork(&self, dir: BorrowedFd<'_>, at: Option<&str>) -> Result<Vec<OsString>> {
        self.check_protocol()?;
        let request = Request::Checkpoints(CheckpointAction::Fork(at.map(Into::into)));
        protocol::send(&self.socket, &request).map_err(explain)?;
        descriptors::send(&self.socket, &[0], &[dir]).map_err(|it| explain(it.into()))?;
        await_answer(&self.socket, None, |_| Ok(()))
    }

    fn list(&self, request: Request) -> Result<Listing> {
        let (mut bytes, mut listing) = (Bounded(Vec::new()), Listing::default());
        self.stream(request, &mut bytes)?;
        for (&tag, path) in bytes.0.split(|&byte| byte == 0).filter_map(<[u8]>::split_first) {
            let path = Path::new(OsStr::from_bytes(path)).to_owned();
            match KINDS.into_iter().find(|&kind| b'0' + kind as u8 == tag) {
                Some(kind) => listing.changes.push(Change { kind, path }),
                None => listing.conflicts.extend((tag == CONFLICT).then_some(path)),
            }
        }
        Ok(listing)
    }

    fn stream(&self, request: Request, out: &mut dyn Write) -> Result<()> {
        self.check_protocol()?;
        let mut socket = &self.socket;
        socket.set_read_timeout(None)?;
        protocol::send(socket, &request).map_err(explain)?;
        let mut buffer = vec![0; LONGEST_PIECE];
        loop {
            let mut length = [0; 4];
            socket.read_exact(&mut length).map_err(explain)?;
            match buffer.get_mut(..u32::from_be_bytes(length) as usize) {
                None => bail!(Other, "the daemon has sent too large a piece"),
                Some([]) => break,
                Some(piece) => {
                    socket.read_exact(piece).map_err(explain)?;
                    out.write_all(piece)?;
                }
            }
        }
        await_answer(socket, None, |_| Ok(()))
    }
}
