//! Reading a tar archive, entry by entry, in bounded memory.
//!
//! The `tar` crate parses the headers. Its own reader is not used, because that takes an extension
//! header of any size into memory, and loses the PAX records from the first one with a newline in
//! its value, as a file capability may have.

use std::io::{self, ErrorKind, Read};

use host::{Context, Error, Result, bail, ensure, failure};
use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::limits;

const BLOCK: u64 = 512;

pub struct Entry {
    pub path: Vec<u8>,
    /// Never an extension, and `Regular` for every kind of file with data.
    pub kind: EntryType,
    /// Where a symlink or hard link leads.
    pub link: Vec<u8>,
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    /// Major and minor.
    pub device: (u32, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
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
    pub has_end_marker: bool,
}

/// What extension headers say about the entry that follows them.
#[derive(Default)]
struct Extensions(Vec<(Vec<u8>, Vec<u8>)>);

impl Extensions {
    fn add_pax(&mut self, mut records: &[u8]) -> Option<()> {
        while records.first().is_some_and(|&byte| byte != 0) {
            let space = records.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = records.split_at_checked(number(&records[..space])?)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            self.0.push((record[..equals].to_vec(), record[equals + 1..].to_vec()));
            records = rest;
        }
        Some(())
    }

    fn add_name(&mut self, key: &str, mut name: Vec<u8>) {
        name.truncate(name.iter().position(|&byte| byte == 0).unwrap_or(name.len()));
        self.0.push((key.into(), name));
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        let found = self.0.iter().rfind(|(name, _)| name == key.as_bytes());
        found.map(|(_, value)| &value[..]).filter(|value| !value.is_empty())
    }

    /// The record `key`, or else the header's `field`, which may be blank.
    fn number(&self, key: &str, field: &[u8], parsed: io::Result<u64>) -> Result<u64> {
        match self.get(key) {
            Some(text) => number(text).with_context(|| format!("its {key} is not a number")),
            None if field.iter().all(|byte| b"\0 ".contains(byte)) => Ok(0),
            None => Ok(parsed?),
        }
    }
}

fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn pax_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let tv_sec: i64 = seconds.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(match text.starts_with('-') && nanoseconds > 0 {
        true => {
            let tv_nsec = (1_000_000_000 - nanoseconds) as _;
            Timespec { tv_sec: tv_sec.checked_sub(1)?, tv_nsec }
        }
        false => Timespec { tv_sec, tv_nsec: nanoseconds as _ },
    })
}

fn explain(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => cut_short(),
        _ => error.into(),
    }
}

pub fn cut_short() -> Error {
    failure!(InvalidInput, "it is cut short"; "save or fetch the image again")
}

fn has_valid_checksum(header: &Header) -> bool {
    let mut copy = header.clone();
    copy.set_cksum();
    header.cksum().is_ok_and(|stated| Some(stated) == copy.cksum().ok())
}

impl<R: Read> Reader<R> {
    /// `skip` passes over data that is not wanted.
    pub fn new(input: R, skip: fn(&mut R, u64) -> io::Result<()>) -> Self {
        Self { input, skip, position: 0, next_header: 0, has_end_marker: false }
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

    /// Reads the padding after the last entry, so that digests and checksums cover all the input.
    pub fn finish(&mut self) -> Result<()> {
        let mut rest = self.input.by_ref().take(limits::TRAILING_BYTES + 1);
        let length = io::copy(&mut rest, &mut io::sink()).map_err(explain)?;
        ensure!(length <= limits::TRAILING_BYTES, InvalidInput,
            "more than 16 MiB follow the end of the archive"; "save the image again");
        Ok(())
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut extensions, start) = (Extensions::default(), self.next_header);
        loop {
            let Some(header) = self.header()? else {
                return if extensions.0.is_empty() { Ok(None) } else { Err(cut_short()) };
            };
            let kind = header.entry_type();
            if !b"xgLKV".contains(&kind.as_byte()) {
                let path = extensions.get("GNU.sparse.name").or(extensions.get("path"));
                let path = path.map_or_else(|| header.path_bytes().into_owned(), <[u8]>::to_vec);
                let shown = String::from_utf8_lossy(&path[..path.len().min(200)]).into_owned();
                let entry = self.entry(path, &header, extensions, start);
                return entry.with_context(|| format!("at the entry {shown:?}")).map(Some);
            }
            let size = header.entry_size()?;
            self.expect_header_bytes(start, size)?;
            self.expect_data(size)?;
            let mut data = vec![0; size as usize];
            self.read_data(&mut data)?;
            match kind {
                EntryType::XHeader => {
                    extensions.add_pax(&data).context("it has a malformed PAX header")?;
                }
                EntryType::GNULongName => extensions.add_name("path", data),
                EntryType::GNULongLink => extensions.add_name("linkpath", data),
                _ => {}
            }
        }
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let unread = self.next_header - self.position;
        let padding = unread % BLOCK;
        (self.skip)(&mut self.input, unread - padding).map_err(explain)?;
        let mut bytes = Vec::with_capacity(2 * BLOCK as usize);
        self.input.by_ref().take(padding + BLOCK).read_to_end(&mut bytes).map_err(explain)?;
        let at = self.next_header;
        self.position = at + BLOCK;
        self.next_header = self.position;
        let block = bytes.get(padding as usize..).unwrap_or_default();
        // Some builders end a layer right after its last entry's data.
        if block.iter().all(|&byte| byte == 0) {
            self.has_end_marker = block.len() == BLOCK as usize;
            return Ok(None);
        }
        let header = (block.len() == BLOCK as usize).then(|| Header::from_byte_slice(block));
        match header {
            Some(header) if has_valid_checksum(header) => Ok(Some(header.clone())),
            _ if at == 0 => bail!(InvalidInput, "it is not a tar archive"),
            Some(_) => bail!(InvalidInput,
                "it is damaged: the tar header at byte {at} has a wrong checksum";
                "save or fetch the image again"),
            None => Err(cut_short()),
        }
    }

    fn expect_header_bytes(&self, start: u64, more: u64) -> Result<()> {
        let total = (self.position - start).saturating_add(more);
        ensure!(total <= limits::HEADER_BYTES, InvalidInput,
            "an entry's headers pass the limit of 1 MiB"; "give the entry fewer xattrs");
        Ok(())
    }

    fn expect_data(&mut self, size: u64) -> Result<()> {
        let end = self.position.saturating_add(size);
        ensure!(end <= limits::ARCHIVE_BYTES, InvalidInput,
            "the archive passes the limit of 64 GiB"; "split it into layers");
        self.next_header = end.next_multiple_of(BLOCK);
        Ok(())
    }

    fn entry(
        &mut self,
        path: Vec<u8>,
        header: &Header,
        pax: Extensions,
        start: u64,
    ) -> Result<Entry> {
        use EntryType::*;
        let old = header.as_old();
        let kind = match header.entry_type() {
            Regular if path.ends_with(b"/") => Directory,
            Regular | Continuous | GNUSparse => Regular,
            kind @ (Directory | Link | Symlink | Char | Block | Fifo) => kind,
            other => bail!(InvalidInput, "its type, {:?}, is unknown", char::from(other.as_byte())),
        };
        let id = |key, field, parsed| {
            let id = u32::try_from(pax.number(key, field, parsed)?).ok();
            id.filter(|&id| id != u32::MAX).with_context(|| format!("its {key} is out of range"))
        };
        let mtime = match pax.get("mtime") {
            Some(text) => pax_time(text).context("its mtime is not a number")?,
            None => {
                let tv_sec = pax.number("mtime", &old.mtime, header.mtime())?.cast_signed();
                Timespec { tv_sec, tv_nsec: 0 }
            }
        };
        let device = match kind {
            Char | Block => {
                (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0))
            }
            _ => (0, 0),
        };
        let stored = match kind {
            Regular => pax.number("size", &old.size, header.entry_size())?,
            _ => 0,
        };
        let (size, extents) = self.layout(header, &pax, stored, start)?;
        let link = pax.get("linkpath").map(<[u8]>::to_vec);
        let link = link.or_else(|| header.link_name_bytes().map(Into::into)).unwrap_or_default();
        ensure!(path.len().max(link.len()) <= limits::PATH_BYTES, InvalidInput,
            "a name passes the limit of 4,095 bytes"; "shorten it in the image");
        let xattr = |(key, value): &(Vec<u8>, Vec<u8>)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()))
        };
        Ok(Entry {
            path,
            kind,
            link,
            perm: pax.number("mode", &old.mode, header.mode().map(u64::from))? as u32 & 0o7777,
            uid: id("uid", &old.uid, header.uid())?,
            gid: id("gid", &old.gid, header.gid())?,
            mtime,
            device,
            xattrs: pax.0.iter().filter_map(xattr).collect(),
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
        let malformed = || failure!(InvalidInput, "the map of its holes is malformed");
        let (size, extents, data) = if header.entry_type() == EntryType::GNUSparse {
            let gnu = header.as_gnu().ok_or_else(malformed)?;
            let extents = self.gnu_extents(gnu, start)?;
            self.expect_data(stored)?;
            (gnu.real_size()?, extents, stored)
        } else if pax.get("GNU.sparse.major") == Some(b"1") {
            self.expect_data(stored)?;
            let end = self.position + stored;
            let size = pax.get("GNU.sparse.realsize").and_then(number).ok_or_else(malformed)?;
            let extents = self.pax_extents(start, end)?.ok_or_else(malformed)?;
            (size, extents, end - self.position)
        } else {
            let is_sparse = pax.0.iter().any(|(key, _)| key.starts_with(b"GNU.sparse."));
            ensure!(!is_sparse, InvalidInput, "its holes are in a format from before 2006";
                "pack it without --sparse");
            self.expect_data(stored)?;
            return Ok((stored, vec![(0, stored)]));
        };
        let total = extents.iter().try_fold(0_u64, |total, &(offset, length)| {
            offset.checked_add(length).filter(|&end| end <= size).and(total.checked_add(length))
        });
        if total == Some(data) { Ok((size, extents)) } else { Err(malformed()) }
    }

    fn gnu_extents(&mut self, header: &tar::GnuHeader, start: u64) -> Result<Vec<(u64, u64)>> {
        let mut extents = Vec::new();
        let mut add = |pieces: &[GnuSparseHeader]| {
            for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
                extents.push((piece.offset()?, piece.length()?));
            }
            io::Result::Ok(())
        };
        add(&header.sparse)?;
        let mut has_more = header.is_extended();
        while has_more {
            self.expect_header_bytes(start, BLOCK)?;
            let mut more = GnuExtSparseHeader::new();
            self.read_data(more.as_mut_bytes())?;
            add(more.sparse())?;
            has_more = more.is_extended();
        }
        Ok(extents)
    }

    /// The map precedes the data, as lines: a count, then each offset and length.
    fn pax_extents(&mut self, start: u64, end: u64) -> Result<Option<Vec<(u64, u64)>>> {
        let (mut numbers, mut line) = (Vec::<u64>::new(), Vec::new());
        while self.position + BLOCK <= end {
            self.expect_header_bytes(start, BLOCK)?;
            let mut block = [0; BLOCK as usize];
            self.read_data(&mut block)?;
            for byte in block {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                let Some(value) = number(&std::mem::take(&mut line)) else { return Ok(None) };
                numbers.push(value);
                if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                    return Ok(Some(numbers[1..].chunks(2).map(|it| (it[0], it[1])).collect()));
                }
            }
        }
        Ok(None)
    }
}
