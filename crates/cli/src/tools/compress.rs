//! Compressing an archive. The same input gives the same bytes.

use std::io::{self, Write};
use std::path::Path;

use flate2::write::GzEncoder;
use host::Result;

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
                let mut encoder = Unflushed(zstd::Encoder::new(&mut *out, 0)?);
                encoder.0.include_checksum(true)?;
                produce(&mut encoder)?;
                encoder.0.finish()?;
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
