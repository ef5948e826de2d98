//! The kernel's index of copied-up hard links: `WORKDIR/index/<origin in hex>`.

use std::ffi::{OsStr, OsString};

/// The value of `overlay.origin` for a lower file with this handle.
pub fn origin(handle_type: u8, uuid: [u8; 16], handle: &[u8]) -> Vec<u8> {
    const MAGIC: u8 = 0xfb;
    let length = (5 + uuid.len() + handle.len()) as u8;
    let big_endian = u8::from(cfg!(target_endian = "big"));
    [&[0, MAGIC, length, big_endian, handle_type], &uuid[..], handle].concat()
}

pub fn entry_name(origin: &[u8]) -> OsString {
    origin.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into()
}

pub fn is_entry_name(name: &OsStr) -> bool {
    let rest = name.as_encoded_bytes().strip_prefix(b"00fb");
    rest.is_some_and(|rest| rest.len() >= 38 && rest.iter().all(u8::is_ascii_hexdigit))
}

/// The value of `overlay.nlink`: what to add to the upper inode's link count.
pub fn encode_extra_links(extra: i32) -> Vec<u8> {
    format!("U{extra:+}").into_bytes()
}

pub fn parse_extra_links(value: &[u8]) -> Option<i32> {
    str::from_utf8(value.strip_prefix(b"U")?).ok()?.parse().ok()
}
