//! The answers to the layer tools.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;

use host::{Result, cancel};
use review::{Choice, Listing};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use super::state::Server;
use crate::control::protocol::{
    self, Action, CONFLICT, CheckpointAction, LONGEST_PIECE, Reply, reply,
};
use crate::logging;

struct Pieces<'a>(&'a UnixStream);

impl Write for Pieces<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let piece = &data[..data.len().min(LONGEST_PIECE)];
        if !piece.is_empty() {
            self.0.write_all(&(piece.len() as u32).to_be_bytes())?;
            self.0.write_all(piece)?;
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn export(server: &Server, client: &UnixStream, latest_mtime: Option<i64>) -> io::Result<()> {
    stream(server, client, || server.mount.export(Pieces(client), latest_mtime))
}

pub fn answer(
    server: &Server,
    client: &UnixStream,
    choice: &Choice,
    action: Action,
) -> io::Result<()> {
    let selected = || choice.select(|selection| server.mount.select(selection));
    let list = |Listing { changes, conflicts }| {
        let mut out = BufWriter::new(Pieces(client));
        let changes = changes.iter().map(|change| (b'0' + change.kind as u8, &change.path));
        for (tag, path) in changes.chain(conflicts.iter().map(|path| (CONFLICT, path))) {
            out.write_all(&[&[tag], path.as_os_str().as_bytes(), &[0]].concat())?;
        }
        Ok(out.flush()?)
    };
    match action {
        Action::Apply(shared) => {
            conclude(client, logging::collecting(|| selected()?.apply(shared)))
        }
        Action::Discard => conclude(client, logging::collecting(|| selected()?.discard())),
        Action::Changes => stream(server, client, || list(Listing::of(&selected()?)?)),
        Action::PlanApply(shared) => stream(server, client, || {
            list(Listing { changes: selected()?.plan_apply(shared)?, conflicts: Vec::new() })
        }),
        Action::Review(review) => {
            stream(server, client, || review.write(&selected()?, &mut Pieces(client)))
        }
    }
}

pub fn checkpoints(
    server: &Server,
    client: &UnixStream,
    action: CheckpointAction,
) -> io::Result<()> {
    use CheckpointAction::*;
    use logging::collecting;
    let checkpoints = server.mount.checkpoints();
    match action {
        Take(name) => conclude(client, collecting(|| checkpoints.take(name.as_deref()))),
        Delete(name) => conclude(client, collecting(|| checkpoints.delete(&name))),
        List => stream(server, client, || {
            Ok(Pieces(client).write_all(&serde_json::to_vec(&checkpoints.list()?)?)?)
        }),
        Restore(name, outdated) => {
            conclude(client, collecting(|| checkpoints.restore(&name, outdated)))
        }
        Undo => conclude(client, collecting(|| checkpoints.undo())),
        Fork(at) => {
            let dir = protocol::receive_file(client)?;
            conclude(client, collecting(|| checkpoints.fork(dir, at.as_deref())))
        }
    }
}

/// The job only reads, so it ends when the client has gone.
fn stream(
    server: &Server,
    mut client: &UnixStream,
    send_pieces: impl FnOnce() -> Result<()>,
) -> io::Result<()> {
    let (watched, progress) = (client.try_clone()?, server.progress.clone());
    let has_gone = move || {
        progress.fetch_add(1, Relaxed);
        let mut hangup = [PollFd::new(&watched, PollFlags::empty())];
        poll(&mut hangup, Some(&Timespec::default())) == Ok(1)
    };
    let outcome = logging::collecting(|| cancel::when(has_gone, send_pieces));
    client.write_all(&[0; 4])?;
    conclude(client, outcome)
}

fn conclude<T: Serialize>(
    client: &UnixStream,
    (outcome, warnings): (Result<T>, Vec<String>),
) -> io::Result<()> {
    warnings.into_iter().try_for_each(|it| protocol::send(client, &Reply::<()>::Warning(it)))?;
    reply(client, outcome)
}
