//! The answer to each control request.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use fuse_overlay::{Mount, State};
use host::fs::Handle;
use host::{Context, Result, ensure};

use super::state::Server;
use super::{tools, upgrade};
use crate::control::protocol::{self, Backlog, Reply, Request, Tuned, receive_file, reply};
use crate::logging;
use crate::restart::Supervised;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Runs on a thread of its own, and may block.
pub fn answer(server: &Server, client: &UnixStream, request: Request) -> io::Result<()> {
    let mount = &server.mount;
    match request {
        Request::Status => reply(client, Ok(server.report())),
        Request::Sync => reply(client, sync(mount, client)),
        Request::Tune(settings) => reply(client, tune(server, &settings)),
        Request::Log { debug, file } => {
            let receive = |is_sent: bool| is_sent.then(|| receive_file(client)).transpose();
            reply(client, tune_log(server, debug, file.map(receive).transpose()?))
        }
        Request::Refresh(paths) => {
            let paths: Vec<_> = paths.into_iter().map(PathBuf::from).collect();
            reply(client, mount.refresh(&paths))
        }
        Request::FlushCache => reply(client, flush_cache(mount, client)),
        Request::Unmount { lazy } => reply(client, mount.unmount_promptly(lazy)),
        Request::Upgrade => upgrade::answer(server, client),
        Request::Tool(choice, action) => tools::answer(server, client, &choice, action),
        Request::Checkpoints(action) => tools::checkpoints(server, client, action),
        Request::Export { latest_mtime } => tools::export(server, client, latest_mtime),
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

fn tune(server: &Server, settings: &[(String, String)]) -> Result<Tuned> {
    let (mount, _turn) = (&server.mount, server.tuning.lock());
    let (budget, cap, log) = (mount.budget(), mount.cap(), logging::settings());
    let mut tuned = Tuned { budget, cap, log, warnings: Vec::new() };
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

fn tune_log(server: &Server, debug: Option<bool>, file: Option<Option<File>>) -> Result<()> {
    let _turn = server.switching_log.lock();
    if let Some(Some(file)) = &file {
        let device = Handle::adopt(file.try_clone()?.into())?.place().stat_cached()?.dev;
        ensure!(Some(device) != server.mount.device_number(), InvalidInput,
            "the log would be inside the mount, and wait for itself"; "name a file outside it");
    }
    let debug = debug.unwrap_or_else(logging::is_debug);
    let _old = file.and_then(|file| logging::switch(file, debug));
    logging::set_debug(debug);
    server.supervised.iter().for_each(Supervised::log_changed);
    Ok(())
}
