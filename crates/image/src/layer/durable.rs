//! Getting a tree onto the disk without syncfs(2), which would write out the neighbours' data too.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};

use host::OrLog;
use parking_lot::Mutex;
use rustix::fs::{Advice, AtFlags, CWD, Dir, FileType, Mode, OFlags, fadvise, openat, statat};

use super::tree::open_directory;

/// Calls that wait together share a journal commit and a cache flush.
const THREADS: usize = 16;

/// Starts the writeback of a file that is complete, so that little is left for its fsync.
pub fn start_writing(file: &File) {
    fadvise(file, 0, None, Advice::DontNeed).or_debug("start writeback");
}

pub fn sync_tree(root: &Path) -> io::Result<()> {
    let (sender, receiver) = sync_channel::<File>(THREADS);
    let (receiver, failure) = (Mutex::new(receiver), Mutex::new(None));
    let next = || receiver.lock().recv().ok();
    std::thread::scope(|scope| {
        let sender = sender;
        for _ in 0..THREADS {
            std::thread::Builder::new().spawn_scoped(scope, || {
                while let Some(file) = next() {
                    if let Err(error) = file.sync_all() {
                        *failure.lock() = Some(error);
                    }
                }
            })?;
        }
        send_all(open_directory(CWD, root)?, &sender)
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

fn send_all(dir: File, sender: &SyncSender<File>) -> io::Result<()> {
    let send = |file| sender.send(file).map_err(io::Error::other);
    let mut entries = Dir::new(dir)?;
    while let Some(entry) = entries.read() {
        let (entry, dir) = (entry?, entries.fd()?);
        let name = entry.file_name();
        let kind = match entry.file_type() {
            FileType::Unknown => {
                FileType::from_raw_mode(statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)
            }
            kind => kind,
        };
        match (kind, name.to_bytes()) {
            (_, b".") | (_, b"..") => {}
            (FileType::Directory, _) => send_all(open_directory(dir, name)?, sender)?,
            (FileType::RegularFile, _) => {
                let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                send(openat(dir, name, flags, Mode::empty())?.into())?;
            }
            // Symlinks and special files cannot be opened, and reach the disk with their directory.
            _ => {}
        }
    }
    send(entries.fd()?.try_clone_to_owned()?.into())
}
