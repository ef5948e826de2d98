//! Writing one layer as a plain tar, with its index after it. One thread decompresses and verifies it, while
//! another writes it and reads its headers.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use archive::Slice;
use archive::tar::{Dialect, Reader, Tree, Zeros, cut_short};
use host::fs::Handle;
use host::{Context, OrLog, Result};
use layer::View;

use crate::digest::{Digest, Digesting};
use crate::stream::{self, CHUNK, Observed, Sent};

/// The disk gets this much at a time while the rest is read, so that the fsync has little to wait for.
const WRITEBACK_STEP: u64 = 4 << 20;

/// A layer that has been written and verified, and is not durable yet.
pub struct Spooled {
    /// Of the archive without its compression.
    pub digest: Digest,
    /// The size of that archive.
    pub bytes: u64,
    tree: Tree,
    archive: Handle,
}

/// What a layer's archive has to match.
pub struct Expected {
    pub compressed: Option<Digest>,
    pub plain: Option<Digest>,
}

impl Spooled {
    /// Makes the file `path`. `advance` is told of each piece of `content` that is read, and can
    /// end the work with an error.
    pub fn write(
        (content, expected): (Slice, &Expected),
        dialect: Dialect,
        path: &Path,
        advance: impl Fn(u64) -> io::Result<()> + Send,
    ) -> Result<Self> {
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        let (archive, mut bytes) = (Handle::adopt(file.into())?, 0);
        let (producer, consumer) =
            stream::channel(|chunk: &[u8]| append(&archive, &mut bytes, chunk));
        let (read, indexed) = std::thread::scope(|scope| {
            let reading = std::thread::Builder::new().spawn_scoped(scope, move || {
                let input = Observed(content, |piece: &[u8]| advance(piece.len() as u64));
                read_verified(input, expected, producer)
            })?;
            let mut reader = Reader::new(consumer, stream::discard);
            let indexed = Tree::read(&mut reader, dialect, Zeros::BecomeHoles).and_then(|tree| {
                let is_vouched_for = expected.plain.is_some() || expected.compressed.is_some();
                if is_vouched_for { Ok(tree) } else { reader.require_clean_end().map(|()| tree) }
            });
            drop(reader);
            let read = reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            io::Result::Ok((read, indexed))
        })?;
        // Damage explains whatever was made of it.
        let digest = read?;
        let tree = indexed?;
        Ok(Self { digest: digest.ok_or_else(cut_short)?, bytes, tree, archive })
    }

    /// Whether it has hard links to files that it lacks.
    pub fn needs_layers_below(&self) -> bool {
        self.tree.needs_layers_below()
    }

    /// Takes what it needs from the layers `below`, adds the index, and makes all of it durable.
    pub fn finish(mut self, below: &View) -> Result<()> {
        let mut length = self.bytes;
        self.tree.borrow(below, &self.archive, &mut length)?;
        let index = self.tree.into_index(length, layer::hash(self.digest.hex().as_bytes()))?;
        let write =
            || self.archive.write_all_at(&index, length).and_then(|()| self.archive.fsync());
        write().context("cannot write it to the disk")
    }
}

/// A chunk of zeros stays a hole.
fn append(archive: &Handle, end: &mut u64, chunk: &[u8]) -> io::Result<()> {
    static ZEROS: [u8; CHUNK] = [0; CHUNK];
    if chunk != ZEROS {
        archive.write_all_at(chunk, *end)?;
    }
    *end += chunk.len() as u64;
    if end.is_multiple_of(WRITEBACK_STEP) {
        archive.start_writeback().or_debug("start writeback");
    }
    Ok(())
}

/// Returns the digest of the plain archive, unless the consumer gave up before its end.
fn read_verified(
    mut input: impl Read,
    expected: &Expected,
    out: stream::Producer,
) -> Result<Option<Digest>> {
    let (compressed, plain) = (expected.compressed.as_ref(), expected.plain.as_ref());
    let send = |input: &mut dyn Read| {
        let mut output = Digesting::like(plain, stream::decompress(input)?.1)?;
        match out.send(&mut output).context("cannot read or decompress it")? {
            Sent::All => output.finish(plain).map(Some),
            Sent::Part => Ok(None),
        }
    };
    if compressed.is_none() || compressed == plain {
        return send(&mut input);
    }
    let mut input = Digesting::like(compressed, input)?;
    let sent = send(&mut input);
    if !matches!(sent, Ok(None)) {
        io::copy(&mut input, &mut io::sink())?;
        input.finish(compressed)?;
    }
    sent
}
