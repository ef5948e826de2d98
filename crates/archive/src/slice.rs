//! A file, or part of one, as a stream with a position of its own.

use std::io::{self, Read};
use std::sync::Arc;

use host::fs::Handle;

#[derive(Clone)]
pub struct Slice {
    file: Arc<Handle>,
    start: u64,
    end: u64,
}

impl Slice {
    pub fn whole(file: Arc<Handle>) -> io::Result<Self> {
        Ok(Self { start: 0, end: file.stat()?.size, file })
    }

    /// `None` unless all of it is there.
    pub fn part(&self, offset: u64, length: u64) -> Option<Self> {
        let start = self.start.checked_add(offset)?;
        let end = start.checked_add(length).filter(|&end| end <= self.end)?;
        Some(Self { file: self.file.clone(), start, end })
    }

    /// The bytes that are left.
    pub fn size(&self) -> u64 {
        self.end - self.start
    }

    pub fn skip(&mut self, length: u64) -> io::Result<()> {
        *self = self
            .part(length, self.size().saturating_sub(length))
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(())
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size().min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.start)?;
        self.start += length as u64;
        Ok(length)
    }
}
