//! Reading a tar archive, entry by entry, in bounded memory.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use host::fs::{FileType, Timespec};
use host::{Context, Error, Result, bail, ensure, failure};
use rustix::fs::makedev;

use super::header::{self, BLOCK, Header, Type, is_header};
use super::pax::{self, Extensions, decimal};
use crate::fault::cut_short;
use crate::limits;

/// In GNU's own header for a sparse file, and in each block that continues its map.
const SPARSE_MAP: Range<usize> = 386..483;
const SPARSE_SIZE: Range<usize> = 483..495;
const MORE_SPARSE_MAP: Range<usize> = 0..505;

pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Type,
    /// Where a symlink or hard link leads.
    pub link: Vec<u8>,
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    pub rdev: u64,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The access ACL and the default ACL as text, or empty.
    pub text_acls: [Vec<u8>; 2],
    /// With the holes.
    pub size: u64,
    /// The offset and length of each piece of data that the archive has for it, in order.
    pub extents: Vec<(u64, u64)>,
}

pub struct Reader<R> {
    input: R,
    skip: fn(&mut R, u64) -> io::Result<()>,
    position: u64,
    next_header: u64,
    /// Whether a block of zeros has ended the archive, rather than the end of the input.
    has_end_marker: bool,
    has_more_after_end: bool,
    /// `None` where global headers count for nothing, as for the engines.
    global: Option<Extensions>,
}

fn explain(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => cut_short(),
        _ => error.into(),
    }
}

pub fn malformed(what: &str) -> Error {
    failure!(InvalidInput, "its {what} is malformed"; "build or fetch the archive again")
}

fn no_archive() -> Error {
    failure!(InvalidInput, "it is not a tar archive";
        "a layer is a directory, a squashfs, a SIF, or a tar with gzip, zstd, xz, bzip2 or no compression")
}

/// The record `key`, or else the header's `field`.
fn number<T: TryFrom<i64>>(
    (header, field): (&Header, Range<usize>),
    (extensions, key): (&Extensions, &str),
) -> Result<T> {
    let found = extensions.get(key).map_or_else(|| header.number(field), decimal);
    found.and_then(|number| number.try_into().ok()).ok_or_else(|| malformed(key))
}

impl<R: Read> Reader<R> {
    /// `skip` passes over data that is not wanted.
    pub fn new(input: R, skip: fn(&mut R, u64) -> io::Result<()>) -> Self {
        Self {
            input,
            skip,
            position: 0,
            next_header: 0,
            has_end_marker: false,
            has_more_after_end: false,
            global: None,
        }
    }

    pub fn heed_global_headers(&mut self) {
        self.global.get_or_insert_default();
    }

    /// After [`Self::next_entry`], where that entry's data starts.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Reads the current entry's data, of which the caller must not ask for more than it has.
    pub fn read_data(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.input.read_exact(buffer).map_err(explain)?;
        self.position += buffer.len() as u64;
        Ok(())
    }

    /// Without a digest, only a marker with nothing but zeros after it shows that no entry is missing.
    pub fn require_clean_end(&self) -> Result<()> {
        ensure!(!self.has_more_after_end, InvalidInput,
            "more follows the end of the tar archive, at byte {}", self.position;
            "if it is several archives, give each as a layer, and else fetch it again");
        if self.has_end_marker { Ok(()) } else { Err(cut_short()) }
    }

    /// Reads what follows the last entry, so that digests and checksums cover all the input.
    pub fn finish(&mut self) -> Result<()> {
        let mut rest = Vec::new();
        let mut input = self.input.by_ref().take(limits::TRAILING_BYTES + 1);
        input.read_to_end(&mut rest).map_err(explain)?;
        match rest.iter().position(|&byte| byte != 0) {
            // Images of disks start with zeros.
            Some(_) if self.position == BLOCK => return Err(no_archive()),
            Some(at) if at < BLOCK as usize => bail!(InvalidInput,
                "it is damaged: the tar header before byte {} is all zeros", self.position;
                "save or fetch it again"),
            found => self.has_more_after_end = found.is_some(),
        }
        ensure!(rest.len() as u64 <= limits::TRAILING_BYTES, InvalidInput,
            "more than 16 MiB follow the end of the archive"; "save it again");
        Ok(())
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut extensions, start) = (Extensions::default(), self.next_header);
        loop {
            let Some(header) = self.header()? else {
                return if extensions.is_empty() { Ok(None) } else { Err(cut_short()) };
            };
            if !b"xXgLKV".contains(&header.flag()) {
                self.global.iter().for_each(|global| extensions.fall_back_on(global));
                let path = extensions.get("GNU.sparse.name").or(extensions.get("path"));
                let path = path.map_or_else(|| header.path(), <[u8]>::to_vec);
                let entry = self.entry(&path, &header, &extensions, start);
                return entry.with_context(|| at_entry(&path)).map(Some);
            }
            let size = number((&header, header::SIZE), (&Extensions::default(), "size"))?;
            self.expect_header_bytes(start, size)?;
            self.expect_data(size)?;
            let mut data = vec![0; size as usize];
            self.read_data(&mut data)?;
            match header.flag() {
                b'x' | b'X' => {
                    extensions.add_records(&data).ok_or_else(|| malformed("PAX header"))?
                }
                b'g' if self.global.is_some() => {
                    let (mut read, mut kept) = (Extensions::default(), Extensions::default());
                    read.add_records(&data).ok_or_else(|| malformed("PAX header"))?;
                    [&read].into_iter().chain(&self.global).for_each(|it| kept.fall_back_on(it));
                    self.global = Some(kept);
                }
                b'L' => extensions.add_name("path", &data),
                b'K' => extensions.add_name("linkpath", &data),
                _ => {}
            }
        }
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let (at, mut bytes) = (self.next_header, Vec::with_capacity(2 * BLOCK as usize));
        let padding = at.next_multiple_of(BLOCK) - at;
        (self.skip)(&mut self.input, at - self.position).map_err(explain)?;
        self.input.by_ref().take(padding + BLOCK).read_to_end(&mut bytes).map_err(explain)?;
        self.position = at + padding + BLOCK;
        self.next_header = self.position;
        let block = bytes.get(padding as usize..).unwrap_or_default();
        // Some builders end a layer right after its last entry's data.
        if block.iter().all(|&byte| byte == 0) {
            self.has_end_marker = block.len() == BLOCK as usize;
            return Ok(None);
        }
        match block.first_chunk() {
            Some(block) if is_header(block) => Ok(Some(Header(*block))),
            _ if at == 0 => Err(no_archive()),
            Some(_) => bail!(InvalidInput,
                "it is damaged: the tar header at byte {} has a wrong checksum", at + padding;
                "save or fetch it again"),
            None => Err(cut_short()),
        }
    }

    fn expect_header_bytes(&self, start: u64, more: u64) -> Result<()> {
        let total = (self.position - start.next_multiple_of(BLOCK)).saturating_add(more);
        ensure!(total <= limits::HEADER_BYTES, InvalidInput,
            "an entry's headers pass the limit of 1 MiB"; "give the entry fewer xattrs");
        Ok(())
    }

    /// Reads one more block of a map of holes.
    fn map_block(&mut self, start: u64) -> Result<[u8; BLOCK as usize]> {
        ensure!(self.position - start < limits::MAP_BYTES, InvalidInput,
            "the map of its holes passes the limit of 16 MiB"; "pack it without --sparse");
        let mut block = [0; BLOCK as usize];
        self.read_data(&mut block).map(|()| block)
    }

    fn expect_data(&mut self, size: u64) -> Result<()> {
        self.next_header = self.position.saturating_add(size);
        ensure!(self.next_header <= limits::ARCHIVE_BYTES, InvalidInput,
            "the archive passes the limit of 64 GiB"; "split it into layers");
        Ok(())
    }

    fn entry(
        &mut self,
        path: &[u8],
        header: &Header,
        pax: &Extensions,
        start: u64,
    ) -> Result<Entry> {
        // Only these have data, whatever the size of the others says.
        let has_data = b"\x0007SD".contains(&header.flag());
        let stored = if has_data { number((header, header::SIZE), (pax, "size"))? } else { 0 };
        let kind = match header.flag() {
            0 | b'0' if path.ends_with(b"/") && stored == 0 => Type::New(FileType::Directory),
            0 | b'0' | b'7' | b'S' => Type::New(FileType::RegularFile),
            b'1' => Type::HardLink,
            b'2' => Type::New(FileType::Symlink),
            b'3' => Type::New(FileType::CharacterDevice),
            b'4' => Type::New(FileType::BlockDevice),
            b'5' | b'D' => Type::New(FileType::Directory),
            b'6' => Type::New(FileType::Fifo),
            other => bail!(InvalidInput, "its type, {:?}, is unknown", char::from(other);
                "pack it again with `tar --format=posix`"),
        };
        let id = |field, key| match number((header, field), (pax, key))? {
            u32::MAX => Err(malformed(key)),
            id => Ok(id),
        };
        let mtime = match pax.get("mtime") {
            Some(text) => pax::time(text).ok_or_else(|| malformed("mtime"))?,
            None => {
                Timespec { tv_sec: number((header, header::MTIME), (pax, "mtime"))?, tv_nsec: 0 }
            }
        };
        let rdev = match header.flag() {
            b'3' | b'4' => makedev(
                number((header, header::MAJOR), (pax, "SCHILY.devmajor"))?,
                number((header, header::MINOR), (pax, "SCHILY.devminor"))?,
            ),
            _ => 0,
        };
        let (size, extents) = self.layout(header, pax, stored, start)?;
        let link = pax.get("linkpath").unwrap_or(header.link()).to_vec();
        ensure!(path.len().max(link.len()) <= limits::PATH_BYTES, InvalidInput,
            "a name passes the limit of 4,095 bytes"; "shorten it in the archive");
        Ok(Entry {
            path: path.into(),
            kind,
            link,
            perm: header.number(header::MODE).ok_or_else(|| malformed("mode"))? as u32 & 0o7777,
            uid: id(header::UID, "uid")?,
            gid: id(header::GID, "gid")?,
            mtime,
            rdev,
            xattrs: pax.under("SCHILY.xattr.").map(|it| (it.0.into(), it.1.into())).collect(),
            text_acls: ["SCHILY.acl.access", "SCHILY.acl.default"]
                .map(|key| pax.get(key).unwrap_or_default().into()),
            size,
            extents,
        })
    }

    /// The size and extents of a file for which the archive has `stored` bytes.
    fn layout(
        &mut self,
        header: &Header,
        pax: &Extensions,
        stored: u64,
        start: u64,
    ) -> Result<(u64, Vec<(u64, u64)>)> {
        let pax_size = pax.get("GNU.sparse.realsize").or(pax.get("GNU.sparse.size"));
        let gnu_map = (header.flag() == b'S').then(|| self.gnu_map(header, start)).transpose()?;
        self.expect_data(stored)?;
        let (size, map) = match (gnu_map, pax_size) {
            (Some(map), _) => (header.number(SPARSE_SIZE), map),
            (None, Some(size)) if pax.get("GNU.sparse.major") == Some(b"1") => {
                (decimal(size), self.leading_map(start)?)
            }
            (None, Some(size)) => (decimal(size), map_in_records(pax)),
            (None, None) => return Ok((stored, vec![(0, stored)])),
        };
        let check = |(size, map): (i64, Vec<u64>)| {
            let (size, (pairs, [])) = (u64::try_from(size).ok()?, map.as_chunks()) else {
                return None;
            };
            let (mut end, mut total) = (0, 0);
            for &[offset, length] in pairs {
                end = offset.checked_add(length).filter(|&it| offset >= end && it <= size)?;
                total += length;
            }
            let extents = pairs.iter().map(|&[offset, length]| (offset, length)).collect();
            (total == self.next_header - self.position).then_some((size, extents))
        };
        size.zip(map).and_then(check).ok_or_else(|| malformed("map of holes"))
    }

    /// The map starts in the header, and may go on in blocks of its own. A flag ends each part.
    fn gnu_map(&mut self, header: &Header, start: u64) -> Result<Option<Vec<u64>>> {
        let (mut numbers, mut part) = (Vec::new(), header.0[SPARSE_MAP].to_vec());
        loop {
            let pieces = part.as_chunks::<24>().0.iter().take_while(|piece| piece[0] != 0);
            numbers.extend(pieces.flat_map(|piece| piece.chunks(12)).map(header::number));
            if part.last() == Some(&0) {
                return Ok(numbers.into_iter().map(|it| it?.try_into().ok()).collect());
            }
            part = self.map_block(start)?[MORE_SPARSE_MAP].to_vec();
        }
    }

    /// The map precedes the data, as lines: a count, then each offset and length.
    fn leading_map(&mut self, start: u64) -> Result<Option<Vec<u64>>> {
        let (mut numbers, mut line) = (Vec::<u64>::new(), Vec::new());
        while self.position + BLOCK <= self.next_header {
            for byte in self.map_block(start)? {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                let Some(value) = decimal(&std::mem::take(&mut line)) else { return Ok(None) };
                numbers.push(value);
                if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                    return Ok(Some(numbers.split_off(1)));
                }
            }
        }
        Ok(None)
    }
}

/// GNU's formats 0.0 and 0.1 have the map in the PAX header, as many records or as one.
fn map_in_records(pax: &Extensions) -> Option<Vec<u64>> {
    let is_of_map = |(key, _): &(&[u8], _)| matches!(*key, b"offset" | b"numbytes" | b"map");
    let values = pax.under("GNU.sparse.").filter(is_of_map).filter(|(_, value)| !value.is_empty());
    values.flat_map(|(_, value)| value.split(|&byte| byte == b',')).map(decimal).collect()
}

/// The start of a message about one entry.
pub fn at_entry(path: &[u8]) -> String {
    format!("at the entry {:?}", String::from_utf8_lossy(&path[..path.len().min(200)]))
}
