//! Greeting any number of daemons at once, so that the silent ones cost one timeout between them.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use host::{Context, Error, Result, failure};
use rustix::io::Errno;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::address::{Connection, Socket};
use super::client::Daemon;
use super::protocol::{self, Reply, Report, Request};
use super::trust;
use crate::restart::History;
use crate::sys;

/// What a step still gets when earlier ones have used up the time.
const LAST_CHANCE: Duration = Duration::from_millis(250);
/// All that another user's daemons may say in one survey. A usual report has a few kilobytes.
const BYTES_PER_USER: usize = 32 << 20;

/// Why a mount's daemon says nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Silence {
    Dead,
    /// Stopped, or stuck.
    Unresponsive,
    /// Another user's, or without a socket that can be seen from here.
    Unreachable,
}

impl Silence {
    pub fn explain(self, mountpoint: &std::path::Path) -> Error {
        let path = mountpoint.display();
        match self {
            Self::Dead => {
                failure!(Other, "the daemon of {path} is dead; unmount it and mount again")
            }
            Self::Unresponsive => {
                failure!(TimedOut, "the daemon of {path} does not answer; is it stopped?")
            }
            Self::Unreachable => failure!(
                PermissionDenied,
                "cannot reach the daemon of {path}; only its owner and root can, \
                 and only where they share its /run or /tmp"
            ),
        }
    }

    fn after(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Dead,
            // The queue of a daemon that takes no clients is full.
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Unresponsive,
            _ => Self::Unreachable,
        }
    }
}

/// Both lists have the newest first.
#[derive(Default)]
pub struct Survey {
    pub daemons: Vec<Daemon>,
    pub silent: Vec<(Socket, Silence)>,
}

pub fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(LAST_CHANCE)
}

/// Asks each daemon for its report, until the deadline or one that `suffices`. It starts no thread.
pub fn survey(
    sockets: Vec<Socket>,
    deadline: Instant,
    suffices: fn(&Daemon) -> bool,
) -> Result<Survey> {
    if sockets.len() > 512 {
        sys::raise_descriptor_limit();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot look for daemons")?;
    let (mut survey, mut connected) = (Survey::default(), Vec::new());
    for socket in sockets {
        match socket.connect() {
            Ok(connection) => connected.push((socket, connection)),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                return Err(error).context("cannot ask every daemon; raise `ulimit -n`");
            }
            Err(error) => survey.silent.push((socket, Silence::after(&error))),
        }
    }
    let deadline = tokio::time::Instant::now() + time_until(deadline);
    runtime.block_on(async {
        let (mut greetings, mut allowances) = (JoinSet::new(), HashMap::new());
        for (socket, Connection { stream, pid }) in connected {
            let bytes =
                if trust::is_us(socket.owner) { Semaphore::MAX_PERMITS } else { BYTES_PER_USER };
            let allowance = allowances.entry(socket.owner);
            let allowance = allowance.or_insert_with(|| Arc::new(Semaphore::new(bytes))).clone();
            greetings.spawn(async move {
                let greeted = tokio::time::timeout_at(deadline, greet(stream, &allowance)).await;
                match greeted.unwrap_or_else(|late| Err(late.into())) {
                    Ok((stream, report)) => {
                        // A connection that waited for a successor names the server before it.
                        let History { restarts, upgrades } = report.history;
                        let again = (restarts > 0 || upgrades > 0).then(|| socket.connect().ok());
                        let pid = again.flatten().map_or(pid, |connection| connection.pid);
                        Ok(Daemon { socket: stream, address: socket, pid, report })
                    }
                    Err(error) => Err((socket, Silence::after(&error))),
                }
            });
        }
        while let Some(greeted) = greetings.join_next().await {
            match greeted? {
                Ok(daemon) => survey.daemons.push(daemon),
                Err(silent) => survey.silent.push(silent),
            }
            if survey.daemons.last().is_some_and(suffices) {
                break;
            }
        }
        Ok::<_, Error>(())
    })?;
    survey.daemons.sort_by(|a, b| b.address.name().cmp(a.address.name()));
    survey.silent.sort_by(|(a, _), (b, _)| b.name().cmp(a.name()));
    Ok(survey)
}

async fn greet(stream: UnixStream, allowance: &Semaphore) -> io::Result<(UnixStream, Report)> {
    let mut stream = tokio::net::UnixStream::from_std(stream)?;
    stream.write_all(&protocol::frame(&Request::Status)?).await?;
    let length = protocol::within(stream.read_u32().await?, protocol::LONGEST_REPLY)?;
    allowance.try_acquire_many(length).map_err(io::Error::other)?.forget();
    let mut body = vec![0; length as usize];
    stream.read_exact(&mut body).await?;
    let Reply::Done(report) = protocol::decode(&body)? else {
        return Err(ErrorKind::InvalidData.into());
    };
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    Ok((stream, report))
}
