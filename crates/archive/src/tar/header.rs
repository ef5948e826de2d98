//! One header block, read as the engines read it.
//!
//! The `tar` crate is not used: it drops the prefix of a long name in some dialects, and refuses
//! signed checksums and some ways to pad a number.

use std::ops::Range;

use host::fs::FileType;

use crate::cursor::until_nul;

pub const BLOCK: u64 = 512;

pub const MODE: Range<usize> = 100..108;
pub const UID: Range<usize> = 108..116;
pub const GID: Range<usize> = 116..124;
pub const SIZE: Range<usize> = 124..136;
pub const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
pub const MAJOR: Range<usize> = 329..337;
pub const MINOR: Range<usize> = 337..345;

/// What an entry makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    New(FileType),
    HardLink,
}

pub struct Header(pub [u8; BLOCK as usize]);

/// In octal, padded with spaces or NULs, or else in base 256 after a high bit.
pub fn number(field: &[u8]) -> Option<i64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let sign_extended = i64::from((first << 1).cast_signed() >> 1);
        let append = |sum: i64, &byte| sum.checked_mul(256)?.checked_add(i64::from(byte));
        return rest.iter().try_fold(sign_extended, append);
    }
    let start = field.iter().position(|byte| !b" \0".contains(byte)).unwrap_or(field.len());
    let digit = |byte: &u8| char::from(*byte).to_digit(8).map(i64::from);
    let mut digits = until_nul(&field[start..]).trim_ascii_end().iter();
    digits.try_fold(0, |sum, byte| Some(sum * 8 + digit(byte)?))
}

/// Whether the checksum is right. Some programs have added the bytes as signed numbers.
pub fn is_header(block: &[u8; BLOCK as usize]) -> bool {
    let others = || block[..CHECKSUM.start].iter().chain(&block[CHECKSUM.end..]);
    let sum = |value: fn(u8) -> i32| others().map(|&it| value(it)).sum::<i32>() + 8 * 32;
    let is = |value| number(&block[CHECKSUM]) == Some(sum(value).into());
    is(i32::from) || is(|byte| byte.cast_signed().into())
}

impl Header {
    pub fn flag(&self) -> u8 {
        self.0[156]
    }

    pub fn number(&self, field: Range<usize>) -> Option<i64> {
        number(&self.0[field])
    }

    pub fn link(&self) -> &[u8] {
        until_nul(&self.0[157..257])
    }

    pub fn is_gnu(&self) -> bool {
        self.0[257..265] == *b"ustar  \0"
    }

    pub fn path(&self) -> Vec<u8> {
        let (name, prefix) = (until_nul(&self.0[..100]), self.prefix());
        if prefix.is_empty() { name.into() } else { [prefix, b"/", name].concat() }
    }

    fn prefix(&self) -> &[u8] {
        let (whole, is_ustar) = (until_nul(&self.0[345..500]), self.0[257..263] == *b"ustar\0");
        let has_times = || [345..357, 357..369].into_iter().all(|it| self.number(it).is_some());
        match () {
            // star keeps two times at the end of the field.
            () if is_ustar && self.0[508..] == *b"tar\0" => until_nul(&self.0[345..476]),
            () if is_ustar => whole,
            // GNU has two times here, where Go before 1.8 wrote a prefix.
            () if self.is_gnu() && !has_times() && whole.is_ascii() => whole,
            () => b"",
        }
    }
}

#[test]
fn numbers_may_be_padded_in_any_way_or_binary() {
    for field in
        [&b"0000644\0"[..], b"   644 \0", b"\0\x00644\0x", b"644     ", b"\x80\0\0\x01\xa4"]
    {
        assert_eq!(number(field), Some(0o644), "{field:?}");
    }
    assert_eq!([&b"\0\0"[..], b"\xff\xfe", b"9\0"].map(number), [Some(0), Some(-2), None]);
    assert_eq!(number(&[0x81; 12]), None);
}
