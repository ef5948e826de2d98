//! Greeting any number of daemons at once, so that the silent ones cost one timeout between them.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use host::{Error, Result, failure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use serde::Serialize;

use super::connection::Daemon;
use crate::abort::is_orphaned_zombie;
use crate::control::address::{Connection, Socket};
use crate::control::protocol::{self, LONGEST_REPLY, Reply, Report, Request};
use crate::control::trust;
use crate::settings::History;

/// What a step still gets when earlier ones have used up the time.
const LAST_CHANCE: Duration = Duration::from_millis(250);
/// All that another user's daemons may say to one command. A usual report has a few kilobytes.
const BYTES_PER_USER: u64 = 32 << 20;
const MOST_ATTEMPTS: u32 = 16;

/// Why a mount's daemon says nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Silence {
    Dead,
    /// Stopped, or stuck.
    Unresponsive,
    /// Another user's, another version's, or without a socket that can be seen from here.
    Unreachable,
}

impl Silence {
    pub fn explain(self, mountpoint: &std::path::Path, pid: Option<i32>) -> Error {
        let path = mountpoint.display();
        let process = pid.map(|pid| format!(", process {pid},")).unwrap_or_default();
        match self {
            Self::Dead => {
                failure!(Other, "the daemon of {path} is dead"; "unmount it and mount again")
            }
            Self::Unresponsive => {
                failure!(TimedOut, "the daemon of {path}{process} does not answer"; "is it stopped?")
            }
            Self::Unreachable => failure!(PermissionDenied, "cannot reach the daemon of {path}";
                "only its owner and root can, only where they share its /run or /tmp, and only \
                 with a version that it knows"),
        }
    }

    fn after(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Dead,
            // The queue of a daemon that takes no clients is full.
            ErrorKind::WouldBlock => Self::Unresponsive,
            _ => Self::Unreachable,
        }
    }
}

/// Both lists have the newest first.
#[derive(Default)]
pub struct Greetings {
    pub daemons: Vec<Daemon>,
    pub silent: Vec<SilentSocket>,
}

pub struct SilentSocket {
    pub socket: Socket,
    pub state: Silence,
    /// The process that still has the socket open, if we can see it.
    pub pid: Option<i32>,
}

impl SilentSocket {
    fn after(socket: Socket, error: &io::Error) -> Self {
        Self { socket, state: Silence::after(error), pid: None }
    }

    fn timed_out(Asked { socket, connection: Connection { pid, .. }, .. }: Asked) -> Self {
        let is_dead = pid.is_some_and(|pid| is_orphaned_zombie(pid.cast_unsigned()));
        Self { socket, state: if is_dead { Silence::Dead } else { Silence::Unresponsive }, pid }
    }
}

pub fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(LAST_CHANCE)
}

/// A daemon that has been asked for its report.
struct Asked {
    socket: Socket,
    connection: Connection,
    /// What has arrived so far.
    reply: Vec<u8>,
    attempts: u32,
}

impl Asked {
    fn new(socket: &Socket) -> io::Result<Self> {
        let connection = socket.connect()?;
        protocol::send(&connection.stream, &Request::Status)?;
        Ok(Self { socket: socket.clone(), connection, reply: Vec::new(), attempts: 1 })
    }

    /// A server that dies before it has answered leaves the socket to the next.
    fn again(&self, error: io::Error) -> io::Result<Self> {
        let is_cut_off =
            matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
        if !is_cut_off || self.attempts == MOST_ATTEMPTS {
            return Err(error);
        }
        Ok(Self { attempts: self.attempts + 1, ..Self::new(&self.socket)? })
    }

    /// Reads what has arrived, out of `allowance`. `None` while more has to come.
    fn read(&mut self, allowance: &mut u64) -> Option<io::Result<Report>> {
        let before = self.reply.len() as u64;
        let most = (4 + u64::from(LONGEST_REPLY) - before).min(*allowance);
        let outcome = (&self.connection.stream).take(most).read_to_end(&mut self.reply);
        *allowance -= self.reply.len() as u64 - before;
        let is_open = outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        match protocol::receive(&self.reply[..], LONGEST_REPLY) {
            Ok(Reply::Done(report)) => {
                Some(self.connection.stream.set_nonblocking(false).map(|()| report))
            }
            Ok(_) => Some(Err(ErrorKind::InvalidData.into())),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof && is_open => None,
            Err(error) => Some(Err(error)),
        }
    }

    fn into_daemon(self, report: Report) -> Daemon {
        // A connection that has waited for a restart names the server before it.
        let History { restarts, upgrades } = report.history;
        let again = (restarts > 0 || upgrades > 0).then(|| self.socket.connect().ok()).flatten();
        let pid = again.map_or(self.connection.pid, |connection| connection.pid);
        Daemon { socket: self.connection.stream, address: self.socket, pid, report }
    }
}

/// Asks each daemon for its report, until the deadline or one that `suffices`. No thread is started.
pub fn greet_all(
    sockets: Vec<Socket>,
    deadline: Instant,
    suffices: fn(&Daemon) -> bool,
) -> Result<Greetings> {
    if sockets.len() > 512 {
        host::process::raise_descriptor_limit();
    }
    let (mut greetings, mut waiting) = (Greetings::default(), Vec::new());
    for socket in sockets {
        match Asked::new(&socket) {
            Ok(asked) => waiting.push(asked),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                return Err(Error::io("cannot ask every daemon", error).remedy("raise `ulimit -n`"));
            }
            Err(error) => greetings.silent.push(SilentSocket::after(socket, &error)),
        }
    }
    let (deadline, mut allowances) = (Instant::now() + time_until(deadline), HashMap::new());
    while !waiting.is_empty() && !greetings.daemons.iter().any(suffices) {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
        let mut polled: Vec<_> =
            waiting.iter().map(|it| PollFd::new(&it.connection.stream, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut polled, Timespec::try_from(left).ok().as_ref()))?;
        let ready: Vec<_> =
            (0..polled.len()).filter(|&at| !polled[at].revents().is_empty()).collect();
        for at in ready.into_iter().rev() {
            let owner = waiting[at].socket.owner;
            let bytes = if trust::is_us(owner) { u64::MAX } else { BYTES_PER_USER };
            let Some(report) = waiting[at].read(allowances.entry(owner).or_insert(bytes)) else {
                continue;
            };
            let asked = waiting.swap_remove(at);
            match report {
                Ok(report) => greetings.daemons.push(asked.into_daemon(report)),
                Err(error) => match asked.again(error) {
                    Ok(again) => waiting.push(again),
                    Err(error) => greetings.silent.push(SilentSocket::after(asked.socket, &error)),
                },
            }
        }
    }
    greetings.silent.extend(waiting.into_iter().map(SilentSocket::timed_out));
    greetings.daemons.sort_by(|a, b| b.address.name().cmp(a.address.name()));
    greetings.silent.sort_by(|a, b| b.socket.name().cmp(a.socket.name()));
    Ok(greetings)
}
