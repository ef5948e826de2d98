//! The answers to `diff`, `export` and `apply`.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use fuse_overlay::Mount;
use host::Result;
use review::{Choice, Listing};
use serde::Serialize;

use crate::control::protocol::{self, Action, CONFLICT, LONGEST_PIECE, Reply, reply};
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

pub fn export(mount: &Mount, client: &UnixStream, latest_mtime: Option<i64>) -> io::Result<()> {
    stream(client, || mount.export(Pieces(client), latest_mtime))
}

pub fn answer(
    mount: &Mount,
    client: &UnixStream,
    choice: &Choice,
    action: Action,
) -> io::Result<()> {
    let selected = choice.to_selection().map(|selection| mount.select(selection));
    let list = |Listing { changes, conflicts }| {
        let mut out = BufWriter::new(Pieces(client));
        let changes = changes.iter().map(|change| (b'0' + change.kind as u8, &change.path));
        for (tag, path) in changes.chain(conflicts.iter().map(|path| (CONFLICT, path))) {
            out.write_all(&[&[tag], path.as_os_str().as_bytes(), &[0]].concat())?;
        }
        Ok(out.flush()?)
    };
    match action {
        Action::Apply(shared) => conclude(client, logging::collecting(|| selected?.apply(shared))),
        Action::Changes => stream(client, || list(Listing::of(&selected?)?)),
        Action::PlanApply(shared) => stream(client, || {
            list(Listing { changes: selected?.plan_apply(shared)?, conflicts: Vec::new() })
        }),
        Action::Review(review) => stream(client, || review.write(&selected?, &mut Pieces(client))),
    }
}

fn stream(mut client: &UnixStream, send_pieces: impl FnOnce() -> Result<()>) -> io::Result<()> {
    let outcome = logging::collecting(send_pieces);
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
