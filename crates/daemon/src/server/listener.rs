//! Taking clients on the control socket.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fuse_overlay::Mountpoint;
use host::{Context, OrLog};
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::answers::answer;
use super::state::Server;
use super::threads::on_thread;
use crate::control::address::{self, Address};
use crate::control::protocol::{self, reply};
use crate::control::trust;

/// A client that has stopped must not keep a drained daemon alive. Until then it may take its time.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const ACCEPT_DELAY: Duration = Duration::from_millis(100);
const MOST_ATTEMPTS: u32 = 100;

pub struct Listener {
    server: Arc<Server>,
    /// `None` where no socket can be made; the mount works all the same.
    socket: Option<(UnixListener, Address)>,
    sessions: JoinSet<Option<()>>,
}

impl Listener {
    /// Must be called inside the runtime. `inherited` is the socket of the last server.
    pub fn start(server: &Arc<Server>, inherited: Option<(OwnedFd, PathBuf)>) -> Self {
        let mount = &server.mount;
        let listen = || -> io::Result<_> {
            let mountpoint = mount.mountpoint().map(Mountpoint::path);
            let (listener, address) = match inherited {
                Some((socket, path)) => address::inherit(socket, path)?,
                None => address::listen(mount.device_number().unwrap_or(0), mountpoint)?,
            };
            listener.set_nonblocking(true)?;
            let register = || UnixListener::from_std(listener.try_clone()?);
            // A shortage of memory or descriptors must not cost the mount its socket for good.
            let mut attempts = 1..MOST_ATTEMPTS;
            let registered = loop {
                match register() {
                    Err(_) if attempts.next().is_some() => std::thread::sleep(ACCEPT_DELAY),
                    outcome => break outcome?,
                }
            };
            mount.save_control_socket(registered.as_fd(), address.path());
            Ok((registered, address))
        };
        let socket = listen().inspect_err(|error| {
            log::warn!("no control socket, so status and sync cannot reach this mount: {error}");
        });
        Self { server: server.clone(), socket: socket.ok(), sessions: JoinSet::new() }
    }

    /// Takes clients until `work` is done, and then lets those that are connected finish.
    pub async fn serve_during<T>(mut self, work: impl Future<Output = T>) -> T {
        let Some((listener, address)) = self.socket else { return work.await };
        tokio::pin!(work);
        let mut clients: Vec<Weak<UnixStream>> = Vec::new();
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break outcome,
                Some(_) = self.sessions.join_next() => {}
                accepted = listener.accept() => match accepted.and_then(|(client, _)| admit(client)) {
                    Ok(client) => {
                        let (server, client) = (self.server.clone(), Arc::new(client));
                        clients.retain(|other| other.strong_count() > 0);
                        clients.push(Arc::downgrade(&client));
                        self.sessions.spawn(on_thread(move || converse(&server, &client)));
                    }
                    Err(error) => {
                        log::warn!("turning a control client away: {error}");
                        // Out of descriptors, accept would fail again at once.
                        tokio::time::sleep(ACCEPT_DELAY).await;
                    }
                },
            }
        };
        drop((address, listener));
        while !self.sessions.is_empty() {
            let before = self.server.progress.load(Relaxed);
            if timeout(IDLE_LIMIT, self.sessions.join_next()).await.is_err()
                && self.server.progress.load(Relaxed) == before
            {
                for client in clients.iter().filter_map(Weak::upgrade) {
                    client.shutdown(Shutdown::Both).or_debug("end an idle connection");
                }
            }
        }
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
    Ok(client)
}

fn converse(server: &Server, client: &UnixStream) {
    loop {
        let answered = match protocol::receive(client, protocol::LONGEST_REQUEST) {
            Ok(request) => answer(server, client, request),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let refusal = Err(error).context("the daemon does not understand the request");
                reply::<()>(client, refusal).and(Err(ErrorKind::InvalidData.into()))
            }
            Err(error) => Err(error),
        };
        if let Err(error) = answered {
            return log::debug!("a control client has left: {error}");
        }
    }
}
