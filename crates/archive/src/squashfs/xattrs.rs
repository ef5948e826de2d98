//! Xattrs. An inode has the number of a list, which others may share, as lists may share a value.

use super::inode::NONE;
use super::tables::{Tables, address};
use crate::cursor::Cursor;
use crate::fault::{Fault, Result, check};
use crate::limits;

const PREFIXES: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];
/// In a key's type: the value is a reference to the real one.
const OUT_OF_LINE: u16 = 1 << 8;
const TABLE_HEADER: u64 = 16;
const LIST_ROW: u64 = 16;
const LONGEST_NAME: usize = 255;

struct List<'a> {
    tables: &'a Tables,
    input: Cursor<'a, Tables>,
    /// Where the blocks of keys and values start.
    pairs: u64,
    count: u32,
}

impl<'a> List<'a> {
    fn open(tables: &'a Tables, number: u32) -> Result<Option<Self>> {
        // mksquashfs may leave the numbers in an archive that has no table.
        if number == NONE || tables.xattrs == u64::MAX {
            return Ok(None);
        }
        let mut header = Cursor::raw(&tables.volume, tables.xattrs)?;
        let (pairs, lists) = (header.u64()?, header.u32()?);
        check(number < lists, "an entry's xattrs are missing")?;
        let mut row = tables.row(tables.xattrs + TABLE_HEADER, number.into(), LIST_ROW)?;
        let (reference, count) = (row.u64()?, row.u32()?);
        check(count <= limits::XATTRS, "an entry passes the limit of 16,384 xattrs")?;
        Ok(Some(Self {
            tables,
            input: Cursor::new(tables, address(pairs, reference))?,
            pairs,
            count,
        }))
    }

    /// The next name, and whether its value is out of line.
    fn key(&mut self) -> Result<(Vec<u8>, bool)> {
        let malformed = Fault::Damaged("an xattr has an impossible name");
        let (kind, length) = (self.input.u16()?, usize::from(self.input.u16()?));
        let prefix = PREFIXES.get(usize::from(kind & !OUT_OF_LINE)).ok_or(malformed)?;
        let name = [prefix, &self.input.bytes(length)?[..]].concat();
        let is_possible = name.len() <= LONGEST_NAME && !name.contains(&0);
        is_possible.then_some((name, kind & OUT_OF_LINE != 0)).ok_or(malformed)
    }

    fn value_length(&mut self) -> Result<usize> {
        let length = self.input.u32()? as usize;
        check(length <= limits::XATTR_BYTES, "an xattr is too long").map(|()| length)
    }

    fn skip_value(&mut self) -> Result<()> {
        let length = self.value_length()?;
        self.input.skip(length)
    }

    fn into_value(mut self, is_out_of_line: bool) -> Result<Vec<u8>> {
        let mut length = self.value_length()?;
        if is_out_of_line {
            self.input = Cursor::new(self.tables, address(self.pairs, self.input.u64()?))?;
            length = self.value_length()?;
        }
        self.input.bytes(length)
    }
}

pub fn names(tables: &Tables, number: u32) -> Result<Vec<Vec<u8>>> {
    let Some(mut list) = List::open(tables, number)? else { return Ok(Vec::new()) };
    (0..list.count).map(|_| list.key().and_then(|key| list.skip_value().map(|()| key.0))).collect()
}

pub fn value(tables: &Tables, number: u32, wanted: &[u8]) -> Result<Option<Vec<u8>>> {
    let Some(mut list) = List::open(tables, number)? else { return Ok(None) };
    for _ in 0..list.count {
        match list.key()? {
            (name, is_out_of_line) if name == wanted => {
                return list.into_value(is_out_of_line).map(Some);
            }
            _ => list.skip_value()?,
        }
    }
    Ok(None)
}
