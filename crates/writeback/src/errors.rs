//! Write errors. The kernel reports each one once, to whoever waits first, so they are kept here.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use crate::source::FileId;

/// Past this many failed files, every file counts as failed.
const MAX_FAILED_FILES: usize = 1 << 16;

/// Data that may not have reached the disk.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "writing {} to the disk failed: {}; recent changes may be lost, so check the disk and its free space",
    .path.as_ref().map_or(format!("inode {file}"), |path| format!("{path:?}")),
    io::Error::from_raw_os_error(*.errno)
)]
pub struct WriteError {
    /// The file that failed last.
    pub file: FileId,
    /// The system's error number.
    pub errno: i32,
    /// What the file's [`Source`](crate::Source) called it.
    pub path: Option<PathBuf>,
}

impl WriteError {
    pub(crate) fn new(file: FileId, path: Option<PathBuf>, error: &io::Error) -> Self {
        Self { file, errno: error.raw_os_error().unwrap_or(libc::EIO), path }
    }
}

impl From<WriteError> for io::Error {
    fn from(error: WriteError) -> Self {
        io::Error::new(io::Error::from_raw_os_error(error.errno).kind(), error)
    }
}

/// A change in what is remembered of one file's write errors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The file has had this error.
    Latched(WriteError),
    /// An fsync has reported that.
    Reported,
    /// The file is gone.
    Discarded,
}

/// A system call under way that may take a file's error from the kernel.
struct Call {
    number: u64,
    /// `None` once the file is discarded, since its id may name another file by now.
    file: Option<FileId>,
}

#[derive(Default)]
pub(crate) struct Errors {
    /// Each failed file, with the error that its next fsync has to report.
    failed: HashMap<FileId, Option<i32>>,
    overflow: Option<i32>,
    calls: Vec<Call>,
    last_call: u64,
    pub count: u64,
    pub last: Option<WriteError>,
    pub listener: Option<Box<dyn Fn(FileId, Failure) + Send>>,
}

impl Errors {
    fn tell(&self, file: FileId, failure: Failure) {
        if let Some(listener) = &self.listener {
            listener(file, failure);
        }
    }

    pub fn latch(&mut self, error: WriteError) {
        let WriteError { file, errno, .. } = error;
        if self.failed.len() < MAX_FAILED_FILES {
            self.failed.insert(file, Some(errno));
        } else {
            self.overflow = Some(errno);
        }
        self.tell(file, Failure::Latched(error.clone()));
        self.count += 1;
        self.last = Some(error);
    }

    pub fn has_failed(&self, file: FileId) -> bool {
        self.overflow.is_some() || self.failed.contains_key(&file)
    }

    pub fn failed_files(&self) -> usize {
        self.failed.len()
    }

    pub fn has_failed_files(&self) -> bool {
        self.overflow.is_some() || !self.failed.is_empty()
    }

    pub fn unreported(&self, file: FileId) -> Option<io::Error> {
        self.failed.get(&file).copied().flatten().map(io::Error::from_raw_os_error)
    }

    pub fn take_unreported(&mut self, file: FileId) -> Option<io::Error> {
        let unreported = self.failed.get_mut(&file).and_then(Option::take);
        let unreported = unreported.inspect(|_| self.tell(file, Failure::Reported));
        unreported.or(self.overflow).map(io::Error::from_raw_os_error)
    }

    pub fn forget(&mut self, file: FileId) {
        if self.failed.remove(&file).is_some() {
            self.tell(file, Failure::Discarded);
        }
        let calls = self.calls.iter_mut().filter(|call| call.file == Some(file));
        calls.for_each(|call| call.file = None);
    }

    pub fn begin_call(&mut self, file: FileId) -> u64 {
        self.last_call += 1;
        self.calls.push(Call { number: self.last_call, file: Some(file) });
        self.last_call
    }

    /// Returns the call's file, unless that was discarded meanwhile.
    pub fn end_call(&mut self, number: u64) -> Option<FileId> {
        let index = self.calls.iter().position(|call| call.number == number)?;
        self.calls.swap_remove(index).file
    }

    pub fn last_call(&self) -> u64 {
        self.last_call
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn has_call(&self, file: FileId, up_to: u64) -> bool {
        self.calls.iter().any(|call| call.file == Some(file) && call.number <= up_to)
    }
}
