//! Standard output and error that the command can open again, as `/dev/stdout` and `/dev/stderr`.
//!
//! A socket cannot be opened, and a file or a pipe only by its owner. The command then gets a pipe
//! that anyone can open, and this process copies from it.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use host::{Error, OrLog};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, FileType, Mode, fchmod, fstat, fstatfs};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use terminal::output;

const PIPEFS_MAGIC: u32 = 0x5049_5045;

struct Stream {
    /// `None` after a failed write, so that the command's next one fails too.
    source: Mutex<Option<PipeReader>>,
    sink: OwnedFd,
    has_lost_data: AtomicBool,
}

/// Copies what is left when it is dropped.
#[derive(Clone, Default)]
pub struct Relay(Vec<Arc<Stream>>);

/// What takes the place of standard output and of standard error.
pub type StandIns = [Option<PipeWriter>; 2];

/// Such a pipe has no name but in /proc, so its mode guards nothing.
fn open_to_all(stream: BorrowedFd<'_>) -> bool {
    fstatfs(stream).is_ok_and(|it| it.f_type as u32 == PIPEFS_MAGIC)
        && fchmod(stream, Mode::from_raw_mode(0o666)).is_ok()
}

impl Relay {
    /// An image's programs expect a pipe: opening a file again would empty it, or write over its lines.
    pub fn new(is_for_image: bool) -> io::Result<(Self, StandIns)> {
        open_to_all(io::stdin().as_fd());
        let (mut relay, mut stand_ins) = (Self::default(), StandIns::default());
        let identity = |stream: BorrowedFd<'_>| fstat(stream).map(|it| (it.st_dev, it.st_ino));
        for (at, stream) in [io::stdout().as_fd(), io::stderr().as_fd()].into_iter().enumerate() {
            let may_open =
                || rustix::fs::access(format!("/proc/self/fd/{}", at + 1), Access::WRITE_OK);
            let is_needed = match FileType::from_raw_mode(fstat(stream)?.st_mode) {
                FileType::Socket => true,
                FileType::Fifo | FileType::RegularFile => {
                    !open_to_all(stream) && (is_for_image || may_open().is_err())
                }
                _ => false,
            };
            stand_ins[at] = match &stand_ins[0] {
                // One pipe keeps the lines of both in their order.
                Some(first) if identity(stream)? == identity(io::stdout().as_fd())? => {
                    Some(first.try_clone()?)
                }
                _ => is_needed.then(|| relay.add(stream)).transpose()?,
            };
        }
        Ok((relay, stand_ins))
    }

    fn add(&mut self, sink: BorrowedFd<'_>) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        open_to_all(writer.as_fd());
        let (source, sink) = (Mutex::new(Some(reader)), sink.try_clone_to_owned()?);
        self.0.push(Arc::new(Stream { source, sink, has_lost_data: AtomicBool::new(false) }));
        Ok(writer)
    }

    pub fn start(&self) -> io::Result<()> {
        for stream in self.0.clone() {
            std::thread::Builder::new()
                .spawn(move || stream.follow().or_log("pass on the output"))?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies what the command has written so far, and says whether all of its output has arrived.
    pub fn flush(&self) -> bool {
        self.0.iter().for_each(|stream| _ = stream.copy());
        !self.0.iter().any(|stream| stream.has_lost_data.load(Relaxed))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.flush();
    }
}

pub fn await_events(stream: &impl AsFd, wanted: PollFlags) -> rustix::io::Result<PollFlags> {
    let mut watched = [PollFd::new(stream, wanted)];
    retry_on_intr(|| poll(&mut watched, None))?;
    Ok(watched[0].revents())
}

impl Stream {
    fn follow(&self) -> io::Result<()> {
        let source = self.source.lock().as_ref().map(PipeReader::try_clone).transpose()?;
        let Some(source) = source else { return Ok(()) };
        while await_events(&source, PollFlags::IN)?.contains(PollFlags::IN) && self.copy() {}
        Ok(())
    }

    /// Returns whether the sink takes more.
    fn copy(&self) -> bool {
        let mut source = self.source.lock();
        if let Some(Err(error)) = source.as_mut().map(|source| self.copy_from(source)) {
            // A reader that has gone is no failure.
            if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
                self.has_lost_data.store(true, Relaxed);
                output::error(Error::io("cannot write the command's output", error));
            }
            *source = None;
        }
        source.is_some()
    }

    fn copy_from(&self, source: &mut PipeReader) -> io::Result<()> {
        let mut data = vec![0; ioctl_fionread(&*source)? as usize];
        source.read_exact(&mut data)?;
        let mut rest = &data[..];
        while !rest.is_empty() {
            match retry_on_intr(|| rustix::io::write(&self.sink, rest)) {
                Err(Errno::AGAIN) => drop(await_events(&self.sink, PollFlags::OUT)?),
                written => rest = &rest[written?..],
            }
        }
        Ok(())
    }
}
