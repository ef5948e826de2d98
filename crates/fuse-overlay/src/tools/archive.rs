//! Tar headers in the POSIX format: ustar, after PAX records for what that cannot hold.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{major, minor};
use tar::{EntryType, Header};

use super::attributes::Attributes;
use crate::sys::{Timespec, bytes_in};

const BLOCK: u64 = 512;
const LARGEST_ID: u64 = 0o7777777;
const LARGEST_NUMBER: u64 = 0o77777777777;
/// Go's reader and ours take a sparse file's map up to 1 MiB.
const MOST_RANGES: usize = 20_000;

#[derive(Default)]
struct PaxRecords(Vec<u8>);

impl PaxRecords {
    fn add(&mut self, key: &[u8], value: &[u8]) {
        // The length counts its own digits.
        let rest = key.len() + value.len() + 3;
        let with_digits_of = |length: usize| rest + length.to_string().len();
        self.0.extend(format!("{} ", with_digits_of(with_digits_of(rest))).bytes());
        self.0.extend([key, b"=", value, b"\n"].concat());
    }

    /// Returns what the header's own field is to hold.
    fn number(&mut self, key: &str, value: u64, largest: u64) -> u64 {
        if value <= largest {
            return value;
        }
        self.add(key.as_bytes(), value.to_string().as_bytes());
        0
    }

    fn text(&mut self, key: &str, value: &[u8], field: &mut [u8]) {
        if value.len() > field.len() {
            self.add(key.as_bytes(), value);
        }
        let length = value.len().min(field.len());
        field[..length].copy_from_slice(&value[..length]);
    }

    fn time(&mut self, Timespec { tv_sec, tv_nsec }: Timespec) -> u64 {
        let whole = u64::try_from(tv_sec).ok().filter(|&seconds| seconds <= LARGEST_NUMBER);
        if whole.is_none() || tv_nsec != 0 {
            let nanos = i128::from(tv_sec) * 1_000_000_000 + i128::from(tv_nsec);
            let (sign, nanos) = (if nanos < 0 { "-" } else { "" }, nanos.unsigned_abs());
            let text = format!("{sign}{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000);
            self.add(b"mtime", text.as_bytes());
        }
        whole.unwrap_or(0)
    }
}

/// `attributes.target` is that of a hard link too.
pub fn write_header(
    out: &mut dyn Write,
    name: &[u8],
    kind: EntryType,
    attributes: &Attributes,
) -> io::Result<()> {
    write_with_records(out, name, kind, attributes, PaxRecords::default())
}

/// Begins a regular file in GNU's sparse format 1.0. The bytes of `data` have to follow.
pub fn write_sparse_header(
    out: &mut dyn Write,
    name: &[u8],
    attributes: &Attributes,
    data: &[Range<u64>],
) -> io::Result<()> {
    // GNU tar takes the size from the map, so a hole at the end needs an entry.
    let (size, mut records) = (attributes.size, PaxRecords::default());
    let end = data.last().is_none_or(|last| last.end < size).then_some(size..size);
    let mut map = format!("{}\n", data.len() + end.iter().len());
    map.extend(data.iter().chain(&end).map(|it| format!("{}\n{}\n", it.start, it.end - it.start)));
    records.add(b"GNU.sparse.major", b"1");
    records.add(b"GNU.sparse.minor", b"0");
    records.add(b"GNU.sparse.name", name);
    records.add(b"GNU.sparse.realsize", size.to_string().as_bytes());
    let size = (map.len() as u64).next_multiple_of(BLOCK) + bytes_in(data);
    let stored = Attributes { size, ..attributes.clone() };
    // A reader that lacks the format must not take the map for the file.
    let stand_in: Vec<_> = b"GNUSparseFile.0/".iter().chain(name).copied().take(100).collect();
    write_with_records(
        out,
        stand_in.strip_suffix(b"/").unwrap_or(&stand_in),
        EntryType::Regular,
        &stored,
        records,
    )?;
    out.write_all(map.as_bytes())?;
    pad(out, map.len() as u64)
}

/// Joins the `data` ranges that are closest to each other, until readers take their map. It also
/// makes each but the last a whole number of blocks.
pub fn fit_to_sparse_map(data: Vec<Range<u64>>, size: u64) -> Vec<Range<u64>> {
    let mut by_gap = Vec::from_iter(1..data.len());
    by_gap.sort_by_key(|&at| Reverse(data[at].start - data[at - 1].end));
    let (joining, mut joined) =
        (HashSet::<usize>::from_iter(by_gap.into_iter().skip(MOST_RANGES)), Vec::new());
    for (at, range) in data.into_iter().enumerate() {
        let end = range.end.next_multiple_of(BLOCK).min(size);
        let start = range.start - range.start % BLOCK;
        match joined.last_mut() {
            Some(Range { end: last, .. }) if start <= *last || joining.contains(&at) => *last = end,
            _ => joined.push(start..end),
        }
    }
    joined
}

fn write_with_records(
    out: &mut dyn Write,
    name: &[u8],
    kind: EntryType,
    attributes: &Attributes,
    mut records: PaxRecords,
) -> io::Result<()> {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(attributes.perm);
    records.text("path", name, &mut header.as_old_mut().name);
    records.text("linkpath", attributes.target.as_bytes(), &mut header.as_old_mut().linkname);
    header.set_uid(records.number("uid", attributes.uid.into(), LARGEST_ID));
    header.set_gid(records.number("gid", attributes.gid.into(), LARGEST_ID));
    header.set_size(records.number("size", attributes.size, LARGEST_NUMBER));
    header.set_mtime(records.time(attributes.mtime));
    header.set_device_major(major(attributes.rdev))?;
    header.set_device_minor(minor(attributes.rdev))?;
    header.set_cksum();
    for (name, value) in &attributes.xattrs {
        records.add(&[b"SCHILY.xattr.", name.as_bytes()].concat(), value);
    }
    if !records.0.is_empty() {
        let mut extension = Header::new_ustar();
        extension.set_entry_type(EntryType::XHeader);
        extension.set_path("PaxHeader")?;
        extension.set_size(records.0.len() as u64);
        extension.set_cksum();
        out.write_all(extension.as_bytes())?;
        out.write_all(&records.0)?;
        pad(out, records.0.len() as u64)?;
    }
    out.write_all(header.as_bytes())
}

/// Fills the block in which `size` bytes of data end.
pub fn pad(out: &mut dyn Write, size: u64) -> io::Result<()> {
    out.write_all(&[0; BLOCK as usize][..(size.next_multiple_of(BLOCK) - size) as usize])
}

pub fn finish(out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&[0; 2 * BLOCK as usize])?;
    out.flush()
}

#[test]
fn a_map_that_is_too_long_loses_only_the_holes_that_it_must() {
    let data = Vec::from_iter((0..MOST_RANGES as u64 + 3).map(|at| at << 20..(at << 20) + 4096));
    assert_eq!(fit_to_sparse_map(data, u64::MAX).len(), MOST_RANGES + 1);
}
