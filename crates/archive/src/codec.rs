//! Decompressing one block of a squashfs.

use std::cell::RefCell;
use std::io::Read;

use flate2::{Decompress, FlushDecompress, Status};

use crate::fault::{Fault, Result};

/// mksquashfs uses no larger dictionary than a block, which has at most 1 MiB.
const XZ_MEMORY_KIB: u32 = 4 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Codec {
    Gzip,
    Lzo,
    Xz,
    Lz4,
    Zstd,
}

impl Codec {
    /// Fails if there are more than `most` bytes in it.
    pub fn decode(self, input: &[u8], most: usize) -> Result<Vec<u8>> {
        let into_zeros = |decode: &dyn Fn(&mut [u8]) -> Option<usize>| {
            let mut output = vec![0; most];
            let length = decode(&mut output)?;
            output.truncate(length);
            Some(output)
        };
        let output = match self {
            Self::Gzip => into_zeros(&|output| inflate(input, output)),
            Self::Lzo => into_zeros(&|output| lzokay::decompress::decompress(input, output).ok()),
            Self::Lz4 => into_zeros(&|output| lz4_flex::block::decompress_into(input, output).ok()),
            Self::Xz => unxz(input, most),
            Self::Zstd => unzstd(input, most),
        };
        let output = output.filter(|output| (1..=most).contains(&output.len()));
        output.ok_or(Fault::Damaged("a block does not decompress"))
    }
}

fn inflate(input: &[u8], output: &mut [u8]) -> Option<usize> {
    let mut stream = Decompress::new(true);
    let status = stream.decompress(input, output, FlushDecompress::Finish).ok()?;
    (status == Status::StreamEnd).then_some(stream.total_out() as usize)
}

fn unxz(input: &[u8], most: usize) -> Option<Vec<u8>> {
    let mut output = Vec::with_capacity(most);
    let stream = lzma_rust2::XzReader::new_mem_limit(input, false, XZ_MEMORY_KIB);
    stream.take(most as u64 + 1).read_to_end(&mut output).ok().map(|_| output)
}

fn unzstd(input: &[u8], most: usize) -> Option<Vec<u8>> {
    thread_local!(static CONTEXT: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default());
    CONTEXT.with_borrow_mut(|context| {
        let mut output = Vec::with_capacity(most);
        context.decompress_to_buffer(input, &mut output).ok().map(|_| output)
    })
}
