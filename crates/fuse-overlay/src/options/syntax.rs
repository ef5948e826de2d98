//! Splitting an option string: commas, colons, quotes and backslashes.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use host::{Result, ensure, failure};

/// A backslash before any other byte is an ordinary character.
const ESCAPABLE: &[u8] = b",:\\\"";

/// One `name` or `name=value`.
pub(super) struct Item<'a> {
    pub name: &'a [u8],
    pub value: Option<Value<'a>>,
}

/// A value without its quotes, and with its escapes still in place.
#[derive(Clone, Copy)]
pub(super) struct Value<'a>(pub &'a [u8]);

impl<'a> Value<'a> {
    pub fn unescaped(self) -> OsString {
        OsString::from_vec(characters(self.0).map(|character| character.byte).collect())
    }

    pub fn text(self) -> String {
        self.unescaped().to_string_lossy().into_owned()
    }

    /// The parts between colons, empty ones included.
    pub fn parts(self) -> Vec<Value<'a>> {
        let mut parts = Vec::new();
        let mut rest = self.0;
        while let Some(colon) = find(rest, b":") {
            parts.push(Value(&rest[..colon]));
            rest = &rest[colon + 1..];
        }
        parts.push(Value(rest));
        parts
    }
}

pub(super) fn escape(text: &[u8]) -> Vec<u8> {
    let escaped = |byte: &u8| ESCAPABLE.contains(byte).then_some(b'\\').into_iter().chain([*byte]);
    text.iter().flat_map(escaped).collect()
}

/// Splits at commas and drops empty options.
pub(super) fn split(mut text: &[u8]) -> Result<Vec<Item<'_>>> {
    ensure!(!text.contains(&0), InvalidInput, "the mount options contain a NUL byte");
    let mut items = Vec::new();
    while !text.is_empty() {
        let (name, rest) = text.split_at(find(text, b"=,").unwrap_or(text.len()));
        let (value, rest) = match rest.strip_prefix(b"=") {
            Some(rest) => take_value(name, rest).map(|(value, rest)| (Some(value), rest))?,
            None => (None, rest),
        };
        let name = name.trim_ascii();
        if !name.is_empty() || value.is_some() {
            items.push(Item { name, value });
        }
        text = rest.strip_prefix(b",").unwrap_or(rest);
    }
    Ok(items)
}

/// Only a quote that opens a value is special: engines do not escape quotes inside paths.
fn take_value<'a>(name: &[u8], text: &'a [u8]) -> Result<(Value<'a>, &'a [u8])> {
    let Some(quoted) = text.strip_prefix(b"\"") else {
        let (value, rest) = text.split_at(find(text, b",").unwrap_or(text.len()));
        return Ok((Value(value), rest));
    };
    match find(quoted, b"\"").map(|end| (&quoted[..end], &quoted[end + 1..])) {
        Some((value, rest @ ([] | [b',', ..]))) => Ok((Value(value), rest)),
        _ => Err(failure!(InvalidInput, "the quote in option {} is unbalanced",
                name.escape_ascii(); "quote the whole value, or write \\\" for a quote character")),
    }
}

struct Character {
    offset: usize,
    byte: u8,
    escaped: bool,
}

fn characters(text: &[u8]) -> impl Iterator<Item = Character> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let escaped = matches!(text[next..], [b'\\', byte, ..] if ESCAPABLE.contains(&byte));
        let offset = next + usize::from(escaped);
        let byte = *text.get(offset)?;
        next = offset + 1;
        Some(Character { offset, byte, escaped })
    })
}

/// The offset of the first of `wanted` that is not escaped.
fn find(text: &[u8], wanted: &[u8]) -> Option<usize> {
    characters(text)
        .find(|character| !character.escaped && wanted.contains(&character.byte))
        .map(|character| character.offset)
}
