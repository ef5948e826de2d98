//! The daemon's side of the control socket.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use fuse_overlay::{Mount, Mountpoint, State};
use host::{Context, Result};
use serde::Serialize;
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::address::{self, Address};
use super::protocol::{self, Backlog, Reply, Report, Request, Tuned};
use super::trust;
use crate::container::Container;
use crate::{logging, restart};

/// A client that has stopped must not keep a drained daemon alive.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub struct Server {
    mount: Arc<Mount>,
    /// `None` where no socket can be made; the mount works all the same.
    socket: Option<(UnixListener, Address)>,
    sessions: JoinSet<()>,
}

impl Server {
    /// Must be called inside the runtime. `inherited` is the socket of a server that has died.
    pub fn start(mount: &Arc<Mount>, inherited: Option<(OwnedFd, PathBuf)>) -> Self {
        let listen = || -> io::Result<_> {
            let mountpoint = mount.mountpoint().map(Mountpoint::path);
            let (listener, address) = match inherited {
                Some((socket, path)) => address::inherit(socket, path)?,
                None => address::listen(mount.device_number().unwrap_or(0), mountpoint)?,
            };
            listener.set_nonblocking(true)?;
            let listener = UnixListener::from_std(listener)?;
            mount.save_control_socket(listener.as_fd(), address.path());
            Ok((listener, address))
        };
        let socket = listen().inspect_err(|error| {
            log::warn!("no control socket, so status and sync cannot reach this mount: {error}");
        });
        Self { mount: mount.clone(), socket: socket.ok(), sessions: JoinSet::new() }
    }

    /// Takes clients until `work` is done, and then lets those that are connected finish.
    pub async fn serve_during<T>(mut self, work: impl Future<Output = T>) -> T {
        let Some((listener, address)) = self.socket else { return work.await };
        tokio::pin!(work);
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break outcome,
                Some(_) = self.sessions.join_next() => {}
                accepted = listener.accept() => match accepted.and_then(|(client, _)| admit(client)) {
                    Ok(client) => {
                        let mount = self.mount.clone();
                        self.sessions.spawn_blocking(move || converse(&mount, &client));
                    }
                    Err(error) => {
                        log::warn!("turning a control client away: {error}");
                        // Out of descriptors, accept would fail again at once.
                        tokio::time::sleep(PROGRESS_INTERVAL).await;
                    }
                },
            }
        };
        drop((address, listener));
        while self.sessions.join_next().await.is_some() {}
        outcome
    }
}

/// The socket's mode already keeps others out. This holds even if someone has loosened it.
fn admit(client: tokio::net::UnixStream) -> io::Result<UnixStream> {
    let uid = client.peer_cred()?.uid();
    if !trust::may_command(uid) {
        return Err(io::Error::other(format!("user {uid} does not own this mount")));
    }
    let client = client.into_std()?;
    client.set_nonblocking(false)?;
    client.set_read_timeout(Some(IDLE_LIMIT))?;
    client.set_write_timeout(Some(IDLE_LIMIT))?;
    Ok(client)
}

fn converse(mount: &Mount, client: &UnixStream) {
    loop {
        let answered = match protocol::receive(client, protocol::LONGEST_REQUEST) {
            Ok(request) => answer(mount, client, request),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let refusal = Err(error).context(protocol::UNKNOWN_REQUEST);
                reply::<()>(client, refusal).and(Err(ErrorKind::InvalidData.into()))
            }
            Err(error) => Err(error),
        };
        if let Err(error) = answered {
            return log::debug!("a control client has left: {error}");
        }
    }
}

/// Runs on a thread of its own, and may block.
fn answer(mount: &Mount, client: &UnixStream, request: Request) -> io::Result<()> {
    match request {
        Request::Status => reply(client, Ok(report(mount))),
        Request::Sync => reply(client, sync(mount, client)),
        Request::Tune(settings) => reply(client, tune(mount, &settings)),
        Request::Refresh(paths) => {
            let paths: Vec<_> = paths.into_iter().map(PathBuf::from).collect();
            reply(client, mount.refresh(&paths).map_err(Into::into))
        }
        Request::FlushCache => reply(client, flush_cache(mount, client)),
        Request::Unmount { lazy } => {
            let unmount = if lazy { Mount::detach } else { Mount::unmount };
            reply(client, unmount(mount).map_err(Into::into))
        }
        Request::Upgrade => super::upgrade::answer(mount, client),
        Request::Tool(request) => super::tools::answer(mount, client, request),
    }
}

pub(super) fn reply<T: Serialize>(client: &UnixStream, outcome: Result<T>) -> io::Result<()> {
    let reply = outcome.map_or_else(|error| Reply::Failed(error.to_string()), Reply::Done);
    protocol::send(client, &reply)
}

fn report(mount: &Mount) -> Report {
    // It is looked up on demand, because the cost grows with the number of containers.
    static CONTAINER: OnceLock<Option<Container>> = OnceLock::new();
    let container = CONTAINER.get_or_init(|| Container::of(mount.mountpoint()?.path()));
    Report {
        status: mount.status(),
        device: mount.device_number(),
        mount_namespace: protocol::mount_namespace(),
        warnings: logging::mount_warnings(),
        container: container.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        history: restart::history(),
        restartable: restart::has_supervisor()
            && mount.can_resend()
            && mount.state_descriptor().is_some(),
        saved_bytes: mount.saved_bytes(),
    }
}

/// The progress says only that the daemon is alive, so that the client can tell slow from stopped.
fn flush_cache(mount: &Mount, client: &UnixStream) -> Result<()> {
    let (sender, outcome) = mpsc::channel();
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || sender.send(mount.flush_cache()))?;
        loop {
            match outcome.recv_timeout(PROGRESS_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {
                    protocol::send(client, &Reply::<()>::Progress(Backlog::default()))?;
                }
                flushed => return flushed.context("the flush has panicked")?,
            }
        }
    })
}

fn sync(mount: &Mount, client: &UnixStream) -> Result<State> {
    let barrier = mount.barrier()?;
    loop {
        let progress = barrier.wait(PROGRESS_INTERVAL).context("some changes are not durable")?;
        if progress.done {
            return Ok(mount.state());
        }
        let backlog = Backlog { bytes: progress.bytes_left, inodes: progress.inodes_left };
        protocol::send(client, &Reply::<()>::Progress(backlog))?;
    }
}

fn tune(mount: &Mount, settings: &[(String, String)]) -> Result<Tuned> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let mut tuned = Tuned { budget: mount.budget(), cap: mount.cap(), warnings: Vec::new() };
    for (name, value) in settings {
        tuned.set(name, value)?;
    }
    if tuned.cap != mount.cap() {
        tuned.warnings = mount.set_cap(tuned.cap)?;
        tuned.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    }
    mount.tune(tuned.budget.clone());
    Ok(tuned)
}
