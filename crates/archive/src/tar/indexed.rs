//! Serving a tar from its index, of which only the pages in use are read.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use host::ensure;
use host::fs::{FileType, NAME_MAX, RawEntry};

use super::index::{EXTENT, Extent, HEADER, MAGIC, RECORD, ROW, Record, Status};
use crate::cursor::{Cursor, field};
use crate::fault::{Result, check};
use crate::format::{Attributes, Entry, Format, Source, Visit, check_name};
use crate::limits;
use crate::volume::Volume;

const MALFORMED: &str = "its index is malformed";

pub struct IndexedTar {
    archive: Volume,
    index: Volume,
    pub id: u64,
}

#[derive(Clone, Copy)]
pub struct Body {
    count: u32,
    content: u64,
    xattrs: u64,
}

/// The overlay's own root has the number 1.
fn ino(record: u64) -> u64 {
    record + 2
}

impl IndexedTar {
    pub fn open(archive: Volume, index: Volume) -> host::Result<Self> {
        let header = (index.region.length >= HEADER as u64)
            .then(|| Cursor::raw(&index, 0)?.array::<HEADER>());
        let header = header.transpose()?.unwrap_or([0; HEADER]);
        ensure!(header.starts_with(MAGIC) && field::<8>(&header, 24) == archive.region.length, InvalidInput,
            "the cache's copy of it is damaged"; "run `tricklefs cache prune --all`");
        Ok(Self { archive, index, id: field::<8>(&header, 16) })
    }

    fn at(&self, table: u64, row: u64, bytes: usize) -> Result<Cursor<'_, Volume>> {
        Cursor::raw(&self.index, table.saturating_add(row * bytes as u64))
    }

    fn entry(&self, number: u64) -> Result<Entry<Body>> {
        let Record { kind, status, is_implied, nlink, count, size, filled, content, xattrs } =
            Record::decode(&self.at(HEADER as u64, number, RECORD)?.array()?);
        check(kind != FileType::Unknown && nlink > 0 && size < 1 << 63, MALFORMED)?;
        let Status { perm, uid, gid, mtime } = status;
        let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
        let (ino, rdev) = (ino(number), if is_device { content } else { 0 });
        let attributes =
            Attributes { ino, kind, perm, nlink, uid, gid, rdev, size, filled, mtime, is_implied };
        Ok(Entry { attributes, body: Body { count, content, xattrs } })
    }

    fn name<'a>(&self, row: &[u8; ROW], buffer: &'a mut [u8; NAME_MAX]) -> Result<&'a [u8]> {
        let name = &mut buffer[..row[8].into()];
        Cursor::raw(&self.index, field::<4>(row, 0))?.fill(name)?;
        Ok(name)
    }

    fn extent(&self, file: &Body, number: u32) -> Result<Extent> {
        let bytes = self.at(file.content, number.into(), EXTENT)?.array::<EXTENT>()?;
        let [offset, length, position] = [0, 8, 16].map(|at| field::<8>(&bytes, at));
        check(length > 0 && (offset | length | position) < 1 << 63, MALFORMED)?;
        Ok(Extent { offset, length, position })
    }

    /// The value of the first xattr whose name is `wanted`.
    fn find_xattr(
        &self,
        entry: &Body,
        mut wanted: impl FnMut(Vec<u8>) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        if entry.xattrs == 0 {
            return Ok(None);
        }
        let mut input = Cursor::raw(&self.index, entry.xattrs)?;
        for _ in 0..input.u32()? {
            let (name, value) = (input.u32()? as usize, input.u32()? as usize);
            check((1..=NAME_MAX).contains(&name) && value <= limits::XATTR_BYTES, MALFORMED)?;
            if wanted(input.bytes(name)?) {
                return input.bytes(value).map(Some);
            }
            input.skip(value)?;
        }
        Ok(None)
    }
}

impl Format for IndexedTar {
    type Body = Body;

    fn volume(&self) -> &Volume {
        &self.archive
    }

    fn root(&self) -> Result<Entry<Body>> {
        self.entry(0)
    }

    fn find(&self, dir: &Entry<Body>, name: &[u8]) -> Result<Option<Entry<Body>>> {
        let (mut rows, mut buffer) = (0..u64::from(dir.body.count), [0; NAME_MAX]);
        while !rows.is_empty() {
            let middle = rows.start.midpoint(rows.end);
            let row = self.at(dir.body.content, middle, ROW)?.array()?;
            match self.name(&row, &mut buffer)?.cmp(name) {
                Ordering::Less => rows.start = middle + 1,
                Ordering::Greater => rows.end = middle,
                Ordering::Equal => return self.entry(field::<4>(&row, 4)).map(Some),
            }
        }
        Ok(None)
    }

    fn list(&self, dir: &Entry<Body>) -> Result<Vec<RawEntry>> {
        let read = |number: u32| {
            let (row, mut buffer) =
                (self.at(dir.body.content, number.into(), ROW)?.array()?, [0; _]);
            let name = self.name(&row, &mut buffer)?;
            check_name(name)?;
            let kind = FileType::from_raw_mode(u32::from(row[9]) << 12);
            Ok(RawEntry {
                name: OsStr::from_bytes(name).into(),
                ino: ino(field::<4>(&row, 4)),
                kind,
            })
        };
        (0..dir.body.count).map(read).collect()
    }

    fn target(&self, symlink: &Entry<Body>) -> Result<Vec<u8>> {
        Cursor::raw(&self.index, symlink.body.content)?.bytes(symlink.attributes.size as usize)
    }

    fn xattr_names(&self, entry: &Entry<Body>) -> Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        let note = |name| {
            names.push(name);
            false
        };
        self.find_xattr(&entry.body, note).map(|_| names)
    }

    fn xattr(&self, entry: &Entry<Body>, wanted: &[u8]) -> Result<Option<Vec<u8>>> {
        self.find_xattr(&entry.body, |name| name == wanted)
    }

    fn map(&self, file: &Entry<Body>, mut range: Range<u64>, visit: Visit) -> Result<()> {
        let (file, mut candidates) = (&file.body, 0..file.body.count);
        while candidates.len() > 1 {
            let middle = candidates.start.midpoint(candidates.end);
            match self.extent(file, middle)?.offset <= range.start {
                true => candidates.start = middle,
                false => candidates.end = middle,
            }
        }
        let mut next = candidates.start;
        while !range.is_empty() {
            let (end, source) =
                match (next < file.count).then(|| self.extent(file, next)).transpose()? {
                    None => (range.end, Source::Hole),
                    Some(extent) if range.start < extent.offset => (extent.offset, Source::Hole),
                    Some(Extent { offset, length, position }) => {
                        next += 1;
                        (offset + length, Source::Stored(position + (range.start - offset)))
                    }
                };
            let end = end.clamp(range.start, range.end);
            if range.start < end && visit(range.start..end, source)?.is_break() {
                break;
            }
            range.start = end;
        }
        Ok(())
    }
}
