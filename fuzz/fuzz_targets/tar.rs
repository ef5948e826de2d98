//! Any tar is refused, or can be read without an error. A damaged index gives nothing worse than EIO.
#![no_main]

mod walk;

use std::io;

use archive::tar::{Dialect, Reader, Tree, Zeros};
use walk::Errors;

/// Chance would take long to find a checksum.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for header in bytes.chunks_exact_mut(512).filter(|block| block[257] == b'u') {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

fn index_as_image(bytes: &[u8]) -> Option<Vec<u8>> {
    fn skip(input: &mut &[u8], length: u64) -> io::Result<()> {
        input.split_off(..length as usize).map(drop).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
    let tree = Tree::read(&mut Reader::new(bytes, skip), Dialect::Image, Zeros::BecomeHoles);
    tree.ok()?.into_index(bytes.len() as u64, 0).ok()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let bytes = with_checksums(input);
    if archive::Kind::of(&bytes) != archive::Kind::Tar {
        return;
    }
    if let Some(root) = walk::open(&bytes, false) {
        walk::read_all(&*root, Errors::Forbidden, &mut 300);
    }
    let Some(mut index) = index_as_image(&bytes) else { return };
    walk::read_all(
        &*walk::open(&[&bytes[..], &index].concat(), true).unwrap(),
        Errors::Forbidden,
        &mut 300,
    );
    let noise = layer::hash(input);
    let at = noise as usize % index.len();
    index[at] ^= (noise >> 56) as u8;
    if let Some(root) = walk::open(&[bytes, index].concat(), true) {
        walk::read_all(&*root, Errors::Allowed, &mut 300);
    }
});
