//! Compressing an archive. The same input gives the same bytes.

use std::io::{self, Write};
use std::path::Path;

use flate2::write::GzEncoder;
use host::Result;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

/// The encoder takes its input whole, so it gets this much at a time, as one frame each.
const ZSTD_FRAME: usize = 4 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn for_name(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("gz" | "tgz") => Self::Gzip,
            Some("zst" | "zstd" | "tzst") => Self::Zstd,
            _ => Self::None,
        }
    }

    /// Compresses into `out` what `produce` writes.
    pub fn run(
        self,
        out: &mut dyn Write,
        produce: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::None => produce(out)?,
            Self::Gzip => {
                let mut encoder =
                    Unflushed(GzEncoder::new(&mut *out, flate2::Compression::default()));
                produce(&mut encoder)?;
                encoder.0.finish()?;
            }
            Self::Zstd => {
                let mut encoder = Zstd { out: &mut *out, frame: Vec::new() };
                produce(&mut encoder)?;
                encoder.end_frame()?;
            }
        }
        Ok(out.flush()?)
    }
}

/// A flush would leave a mark in the compressed stream.
struct Unflushed<W>(W);

impl<W: Write> Write for Unflushed<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Zstd<'a> {
    out: &'a mut dyn Write,
    frame: Vec<u8>,
}

impl Zstd<'_> {
    fn end_frame(&mut self) -> io::Result<()> {
        self.out.write_all(&compress_to_vec(&self.frame[..], CompressionLevel::Fastest))?;
        self.frame.clear();
        Ok(())
    }
}

impl Write for Zstd<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.frame.len() == ZSTD_FRAME {
            self.end_frame()?;
        }
        let taken = data.len().min(ZSTD_FRAME - self.frame.len());
        self.frame.extend(&data[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
