//! Readers that decompress, and that run ahead of their consumer.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use archive::{Compression, Kind};
use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use host::Result;

use crate::limits;

pub const CHUNK: usize = 128 << 10;

/// Also returns what the input was.
pub fn decompress<'a>(mut input: impl Read + 'a) -> Result<(Kind, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    input.by_ref().take(Kind::BYTES as u64).read_to_end(&mut start)?;
    let (kind, input) = (Kind::of(&start), Cursor::new(start).chain(input));
    let Kind::Compressed(compression) = kind else { return Ok((kind, Box::new(input))) };
    let input = BufReader::with_capacity(CHUNK, input);
    let output: Box<dyn Read> = match compression {
        Compression::Gzip => Box::new(Members(Some(GzDecoder::new(input)))),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        Compression::Xz => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, limits::XZ_MEMORY_KIB))
        }
        Compression::Bzip2 => Box::new(Members(Some(BzDecoder::new(input)))),
    };
    Ok((kind, output))
}

/// A decoder that stops at the end of one of the streams in its input.
trait Member: Read + Sized {
    fn rest(&mut self) -> &mut impl BufRead;
    fn next(self) -> Self;
}

impl<R: BufRead> Member for GzDecoder<R> {
    fn rest(&mut self) -> &mut impl BufRead {
        self.get_mut()
    }

    fn next(self) -> Self {
        Self::new(self.into_inner())
    }
}

impl<R: BufRead> Member for BzDecoder<R> {
    fn rest(&mut self) -> &mut impl BufRead {
        self.get_mut()
    }

    fn next(self) -> Self {
        Self::new(self.into_inner())
    }
}

/// The crates' own readers for several members refuse the zeros with which bsdtar pads the last.
struct Members<M>(Option<M>);

impl<M: Member> Read for Members<M> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let has_more = skip_zeros(member.rest())?;
            self.0 = self.0.take().filter(|_| has_more).map(M::next);
        }
        Ok(0)
    }
}

/// Returns whether anything follows them.
fn skip_zeros(input: &mut impl BufRead) -> io::Result<bool> {
    let mut input = input.take(archive::limits::TRAILING_BYTES);
    loop {
        let ahead = input.fill_buf()?;
        match ahead.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!input.get_mut().fill_buf()?.is_empty()),
            zeros => input.consume(zeros),
        }
    }
}

/// Reads past exactly `length` bytes.
pub fn discard(input: &mut impl BufRead, mut length: u64) -> io::Result<()> {
    while length > 0 {
        let step = length.min(input.fill_buf()?.len() as u64);
        if step == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        input.consume(step as usize);
        length -= step;
    }
    Ok(())
}

/// Shows each piece that is read to an observer.
pub struct Observed<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Observed<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        (self.1)(&buffer[..length])?;
        Ok(length)
    }
}

/// Carries a stream from one thread to another, a few chunks ahead. `keep` gets each whole chunk
/// before the consumer reads it.
pub fn channel<F>(keep: F) -> (Producer, Consumer<F>) {
    let ((sender, receiver), (returner, spent)) = (sync_channel(16), sync_channel(16));
    (Producer { sender, spent }, Consumer { receiver, returner, chunk: Cursor::default(), keep })
}

pub struct Producer {
    sender: SyncSender<Vec<u8>>,
    spent: Receiver<Vec<u8>>,
}

pub enum Sent {
    All,
    /// The consumer has gone.
    Part,
}

impl Producer {
    pub fn send(self, input: &mut impl Read) -> io::Result<Sent> {
        loop {
            let (mut chunk, mut filled) = (self.spent.try_recv().unwrap_or_default(), 0);
            chunk.resize(CHUNK, 0);
            while filled < CHUNK
                && let length @ 1.. = input.read(&mut chunk[filled..])?
            {
                filled += length;
            }
            chunk.truncate(filled);
            if filled == 0 {
                return Ok(Sent::All);
            }
            if self.sender.send(chunk).is_err() {
                return Ok(Sent::Part);
            }
        }
    }
}

pub struct Consumer<F> {
    receiver: Receiver<Vec<u8>>,
    returner: SyncSender<Vec<u8>>,
    chunk: Cursor<Vec<u8>>,
    keep: F,
}

impl<F: FnMut(&[u8]) -> io::Result<()>> BufRead for Consumer<F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.chunk.fill_buf()?.is_empty() {
            // Once the sender is gone, an empty chunk ends the stream.
            let next = Cursor::new(self.receiver.recv().unwrap_or_default());
            // A chunk that the producer has no room for is freed.
            self.returner.try_send(std::mem::replace(&mut self.chunk, next).into_inner()).ok();
            (self.keep)(self.chunk.get_ref())?;
        }
        self.chunk.fill_buf()
    }

    fn consume(&mut self, length: usize) {
        self.chunk.consume(length);
    }
}

impl<F: FnMut(&[u8]) -> io::Result<()>> Read for Consumer<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.chunk.read(buffer)
    }
}
