//! Git's object ids, and its patch for a file that is not text.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use fuse_overlay::FileVersion;
use sha1::Digest;

const PIECE: u64 = 256 << 10;
const LINE_BYTES: usize = 52;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

fn each_piece(
    file: Option<&FileVersion>,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let Some(file) = file else { return Ok(()) };
    let mut buffer = vec![0; file.size.min(PIECE) as usize];
    (0..file.size).step_by(PIECE as usize).try_for_each(|offset| {
        let piece = &mut buffer[..(file.size - offset).min(PIECE) as usize];
        file.read_exact_at(piece, offset)?;
        take(piece)
    })
}

/// All zeros for a file that is missing.
pub fn object_id<H: Digest>(file: Option<&FileVersion>) -> io::Result<String> {
    let mut hasher = H::new_with_prefix(format!("blob {}\0", size(file)));
    each_piece(file, |piece| {
        hasher.update(piece);
        Ok(())
    })?;
    let id = file.map(|_| hasher.finalize()).unwrap_or_default();
    Ok(id.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Both versions in full: the old one is for `git apply --reverse`.
pub fn write(
    out: &mut impl Write,
    old: Option<&FileVersion>,
    new: Option<&FileVersion>,
) -> io::Result<()> {
    writeln!(out, "GIT binary patch")?;
    for file in [new, old] {
        writeln!(out, "literal {}", size(file))?;
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        each_piece(file, |piece| {
            encoder.write_all(piece)?;
            let whole_lines = encoder.get_ref().len() / LINE_BYTES * LINE_BYTES;
            write_lines(out, encoder.get_mut().drain(..whole_lines).as_slice())
        })?;
        write_lines(out, &encoder.finish()?)?;
        writeln!(out)?;
    }
    Ok(())
}

/// Each line starts with a letter for its number of bytes.
fn write_lines(out: &mut impl Write, data: &[u8]) -> io::Result<()> {
    data.chunks(LINE_BYTES).try_for_each(|bytes| {
        let mut line = vec![BASE_85[9 + bytes.len()]];
        for group in bytes.chunks(4) {
            let number =
                u32::from_be_bytes(std::array::from_fn(|at| group.get(at).copied().unwrap_or(0)));
            line.extend(
                (0..5).rev().map(|place| BASE_85[(number / 85_u32.pow(place) % 85) as usize]),
            );
        }
        line.push(b'\n');
        out.write_all(&line)
    })
}

pub fn size(file: Option<&FileVersion>) -> u64 {
    file.map_or(0, |file| file.size)
}
