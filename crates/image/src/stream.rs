//! Readers that decompress, and that run ahead of their consumer.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use flate2::bufread::MultiGzDecoder;
use host::{Result, bail};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub const CHUNK: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// Goes by the first bytes, since the output of `docker save` has no media types.
pub fn decompress<'a>(mut input: impl Read + 'a) -> Result<(Compression, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    input.by_ref().take(6).read_to_end(&mut start)?;
    let compression = match start[..] {
        [0x1f, 0x8b, 8, ..] => Compression::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            bail!(Unsupported, "it is compressed with xz"; "run unxz on it first")
        }
        [b'B', b'Z', b'h', _, b'1', b'A'] => {
            bail!(Unsupported, "it is compressed with bzip2"; "run bunzip2 on it first")
        }
        _ => Compression::None,
    };
    let input = BufReader::with_capacity(CHUNK, Cursor::new(start).chain(input));
    let output: Box<dyn Read> = match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(MultiGzDecoder::new(input)),
        Compression::Zstd => Box::new(Zstd { input, frame: FrameDecoder::new(), in_frame: false }),
    };
    Ok((compression, output))
}

/// ruzstd's own reader stops after one frame, and a zstd:chunked layer has one for each file.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
    in_frame: bool,
}

impl<R: BufRead> Zstd<R> {
    fn begin_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.input) {
            Ok(()) => self.in_frame = true,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => discard(&mut self.input, length.into())?,
            Err(error) => return Err(corrupt(error)),
        }
        Ok(())
    }
}

fn corrupt(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("corrupt zstd stream: {cause}"))
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if !self.in_frame {
                if self.input.fill_buf()?.is_empty() {
                    return Ok(0);
                }
                self.begin_frame()?;
            } else if self.frame.can_collect() > 0 {
                return self.frame.read(buffer);
            } else if self.frame.is_finished() {
                let stated = self.frame.get_checksum_from_data();
                if stated.is_some() && stated != self.frame.get_calculated_checksum() {
                    return Err(corrupt("wrong checksum"));
                }
                self.in_frame = false;
            } else {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.input, one_block).map_err(corrupt)?;
            }
        }
    }
}

/// Reads past exactly `length` bytes.
pub fn discard(input: &mut impl Read, length: u64) -> io::Result<()> {
    match io::copy(&mut input.take(length), &mut io::sink())? == length {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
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

/// Carries a stream from one thread to another, a few chunks ahead.
pub fn channel() -> (Producer, Consumer) {
    let (sender, receiver) = sync_channel(16);
    (Producer(sender), Consumer { receiver, chunk: Cursor::default() })
}

pub struct Producer(SyncSender<Vec<u8>>);

pub enum Sent {
    All,
    /// The consumer has gone.
    Part,
}

impl Producer {
    pub fn send(self, input: &mut impl Read) -> io::Result<Sent> {
        loop {
            let mut chunk = Vec::with_capacity(CHUNK);
            if input.take(CHUNK as u64).read_to_end(&mut chunk)? == 0 {
                return Ok(Sent::All);
            }
            if self.0.send(chunk).is_err() {
                return Ok(Sent::Part);
            }
        }
    }
}

pub struct Consumer {
    receiver: Receiver<Vec<u8>>,
    chunk: Cursor<Vec<u8>>,
}

impl Read for Consumer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.fill_buf()?.is_empty() {
            // Once the sender is gone, an empty chunk ends the stream.
            self.chunk = Cursor::new(self.receiver.recv().unwrap_or_default());
        }
        self.chunk.read(buffer)
    }
}
