//! Both sides of the requests behind `diff`, `export` and `apply`.
//!
//! A list or an archive can be of any size, so it comes before the reply: in pieces, each after its
//! length, and ended by an empty one.

use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use fuse_overlay::{Applied, Change, ChangeKind, Mount, SharedLower};
use host::{Result, bail};
use serde::{Deserialize, Serialize};

use super::client::{Daemon, await_answer, explain};
use super::protocol::{self, Reply};
use super::server::reply;
use crate::logging;
use crate::review::{Choice, Listing, Review};

const LONGEST_PIECE: usize = 256 << 10;
const LONGEST_LIST: usize = 512 << 20;
const CONFLICT: u8 = b'!';
const KINDS: [ChangeKind; 3] = [ChangeKind::Added, ChangeKind::Changed, ChangeKind::Deleted];

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Streams the changes: for each a digit for its kind, its path and a NUL. The conflicts follow.
    Changes,
    /// The same, unless `Apply` would be refused.
    PlanApply(SharedLower),
    /// Streams the archive.
    Export { latest_mtime: Option<i64> },
    /// Answered with `Applied`.
    Apply(SharedLower),
    /// The requests above are kept for all of the changes, since earlier daemons know only those.
    Chosen(Choice, Action),
}

/// What to do with some of the changes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Changes,
    PlanApply(SharedLower),
    Apply(SharedLower),
    /// Streams the text.
    Review(Review),
}

impl Request {
    fn new(choice: &Choice, action: Action) -> Self {
        match action {
            Action::Changes if choice.is_everything() => Self::Changes,
            Action::PlanApply(shared) if choice.is_everything() => Self::PlanApply(shared),
            Action::Apply(shared) if choice.is_everything() => Self::Apply(shared),
            action => Self::Chosen(choice.clone(), action),
        }
    }
}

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

pub(super) fn answer(mount: &Mount, client: &UnixStream, request: Request) -> io::Result<()> {
    let (choice, action) = match request {
        Request::Export { latest_mtime } => {
            return stream(client, || Ok(mount.export(Pieces(client), latest_mtime)?));
        }
        Request::Changes => (Choice::default(), Action::Changes),
        Request::PlanApply(shared) => (Choice::default(), Action::PlanApply(shared)),
        Request::Apply(shared) => (Choice::default(), Action::Apply(shared)),
        Request::Chosen(choice, action) => (choice, action),
    };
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
        Action::Apply(shared) => {
            conclude(client, logging::collecting(|| Ok(selected?.apply(shared)?)))
        }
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

impl Daemon {
    pub fn changes(&self, choice: &Choice) -> Result<Listing> {
        self.list(Request::new(choice, Action::Changes))
    }

    pub fn plan_apply(&self, choice: &Choice, shared: SharedLower) -> Result<Vec<Change>> {
        Ok(self.list(Request::new(choice, Action::PlanApply(shared)))?.changes)
    }

    pub fn review(&self, choice: &Choice, review: Review, out: &mut dyn Write) -> Result<()> {
        self.stream(Request::new(choice, Action::Review(review)), out)
    }

    pub fn export(&self, out: &mut dyn Write, latest_mtime: Option<i64>) -> Result<()> {
        self.stream(Request::Export { latest_mtime }, out)
    }

    pub fn apply(&self, choice: &Choice, shared: SharedLower) -> Result<Applied> {
        self.ask(&protocol::Request::Tool(Request::new(choice, Action::Apply(shared))))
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
        let mut socket = &self.socket;
        socket.set_read_timeout(None)?;
        protocol::send(socket, &protocol::Request::Tool(request)).map_err(explain)?;
        let mut buffer = vec![0; LONGEST_PIECE];
        loop {
            let mut length = [0; 4];
            socket.read_exact(&mut length).map_err(explain)?;
            match buffer.get_mut(..u32::from_be_bytes(length) as usize) {
                None => bail!(Unsupported, "the daemon is another version of tricklefs"),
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
