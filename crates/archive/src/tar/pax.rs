//! What extension headers say about the entry that follows them.

use host::fs::Timespec;

use crate::cursor::until_nul;

const LONGEST_NUMBER: usize = 64;

#[derive(Default)]
pub struct Extensions(Vec<(Vec<u8>, Vec<u8>)>);

impl Extensions {
    /// `None` if a record is malformed. A value may hold any byte, as a file capability does.
    pub fn add_records(&mut self, mut records: &[u8]) -> Option<()> {
        while records.first().is_some_and(|&byte| byte != 0) {
            let space = records.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = records.split_at_checked(decimal(&records[..space])?)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            self.0.push((record[..equals].to_vec(), record[equals + 1..].to_vec()));
            records = rest;
        }
        Some(())
    }

    pub fn add_name(&mut self, key: &str, name: &[u8]) {
        self.0.push((key.into(), until_nul(name).into()));
    }

    /// Takes from `other` the records that may stand for a whole archive, where this has none.
    pub fn fall_back_on(&mut self, other: &Self) {
        for key in ["uid", "gid", "mtime"] {
            if let (None, Some(value)) = (self.get(key), other.get(key)) {
                self.0.push((key.into(), value.iter().take(LONGEST_NUMBER).copied().collect()));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let found = self.0.iter().rfind(|(name, _)| name == key.as_bytes());
        found.map(|(_, value)| &value[..]).filter(|value| !value.is_empty())
    }

    /// The records whose keys start with `prefix`, in order, and without it.
    pub fn under(&self, prefix: &'static str) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(prefix.as_bytes())?, &**value)))
    }
}

pub fn decimal<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub fn time(text: &[u8]) -> Option<Timespec> {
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
