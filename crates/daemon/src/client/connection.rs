//! A connection to one daemon.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use fuse_overlay::State;
use host::{Error, Result, bail, descriptors, ensure, failure};
use serde::de::DeserializeOwned;

use crate::control::address::Socket;
use crate::control::protocol::{self, Backlog, PROTOCOL, Reply, Report, Request};

/// How long a daemon may take to greet a command that is no use without it.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A connection to a daemon, which stays alive for as long as this does.
pub struct Daemon {
    pub(super) socket: UnixStream,
    pub(super) address: Socket,
    /// In our PID namespace, if the daemon is visible there.
    pub pid: Option<i32>,
    /// As of the moment of connecting, and only as true as the daemon's user is honest.
    pub report: Report,
}

impl Daemon {
    /// The user who runs it, by the kernel's word.
    pub fn uid(&self) -> u32 {
        self.address.owner
    }

    /// Tells this from every other daemon, in whichever namespaces. No restart changes it.
    pub fn id(&self) -> String {
        self.address.id()
    }

    pub fn is_mounted(&self) -> bool {
        self.report.status.state == State::Mounted
    }

    /// As `status` prints it.
    pub fn mountpoint(&self) -> &Path {
        Path::new(self.report.status.layout.mountpoint.as_deref().unwrap_or("-"))
    }

    /// Waits for the answer for as long as it takes.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.follow(request, None, |_| Ok(()))
    }

    /// Passes on each report of progress, and allows `silence` between two of them.
    pub fn follow<T: DeserializeOwned>(
        &self,
        request: &Request,
        silence: Option<Duration>,
        mut on_progress: impl FnMut(Backlog) -> Result<()>,
    ) -> Result<T> {
        if !matches!(request, Request::Sync | Request::FlushCache | Request::Unmount { .. }) {
            self.check_protocol()?;
        }
        let mut outcome = exchange(&self.socket, request, silence, &mut on_progress);
        // A restart in between does not change what these requests mean.
        let may_repeat = matches!(request, Request::Sync | Request::Tune(_) | Request::Refresh(_));
        while may_repeat
            && self.report.restartable
            && outcome.as_ref().is_err_and(|error| error.kind() == host::ErrorKind::Disconnected)
            && let Ok(socket) = self.reconnect()
        {
            std::thread::sleep(Duration::from_millis(10));
            outcome = exchange(&socket, request, silence, &mut on_progress);
        }
        outcome
    }

    /// What is `None` stays as it is. A `file` of `Some(None)` ends logging to a file.
    pub fn tune_log(&self, debug: Option<bool>, file: Option<Option<&File>>) -> Result<()> {
        self.check_protocol()?;
        let request = Request::Log { debug, file: file.map(|file| file.is_some()) };
        protocol::send(&self.socket, &request).map_err(explain)?;
        if let Some(Some(file)) = file {
            descriptors::send(&self.socket, &[0], &[file.as_fd()])
                .map_err(|it| explain(it.into()))?;
        }
        await_answer(&self.socket, Some(PATIENCE), |_| Ok(()))
    }

    pub(super) fn reconnect(&self) -> Result<UnixStream> {
        let stream = self.address.connect().map_err(explain)?.stream;
        stream.set_nonblocking(false).map(|()| stream).map_err(explain)
    }

    pub(super) fn check_protocol(&self) -> Result<()> {
        ensure!(self.report.protocol == PROTOCOL, Unsupported,
            "its daemon is another version of tricklefs";
            "run `tricklefs upgrade`, or remount");
        Ok(())
    }
}

pub(super) fn exchange<T: DeserializeOwned>(
    socket: &UnixStream,
    request: &Request,
    silence: Option<Duration>,
    on_progress: impl FnMut(Backlog) -> Result<()>,
) -> Result<T> {
    protocol::send(socket, request).map_err(explain)?;
    await_answer(socket, silence, on_progress)
}

pub(super) fn await_answer<T: DeserializeOwned>(
    socket: &UnixStream,
    silence: Option<Duration>,
    mut on_progress: impl FnMut(Backlog) -> Result<()>,
) -> Result<T> {
    loop {
        match receive(socket, silence)? {
            Reply::Progress(backlog) => on_progress(backlog)?,
            Reply::Warning(warning) => log::warn!("{}", shortened(warning)),
            Reply::Done(answer) => return Ok(answer),
            Reply::Failed(reason) => bail!(Other, "{}", shortened(reason)),
        }
    }
}

/// The limit is for the whole reply, so a daemon cannot stretch it by sending single bytes.
pub(super) fn receive<T: DeserializeOwned>(
    socket: &UnixStream,
    limit: Option<Duration>,
) -> Result<Reply<T>> {
    let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    protocol::receive(Until { socket, deadline }, protocol::LONGEST_REPLY).map_err(explain)
}

struct Until<'a> {
    socket: &'a UnixStream,
    deadline: Option<Instant>,
}

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.socket.set_read_timeout(left)?;
        self.socket.read(buffer)
    }
}

/// A daemon's reason for a failure goes on one line of a terminal.
pub(super) fn shortened(mut reason: String) -> String {
    const LONGEST: usize = 16 << 10;
    reason.truncate(reason.floor_char_boundary(LONGEST));
    reason
}

/// The cause is left out on purpose: a broken socket must not pass for a closed stdout.
pub(super) fn explain(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::WouldBlock => failure!(TimedOut, "timed out waiting for the daemon"),
        ErrorKind::InvalidData => {
            failure!(Other, "the daemon made no sense: {}", shortened(error.to_string()))
        }
        _ => failure!(Disconnected, "the daemon exited before it had finished"),
    }
}
