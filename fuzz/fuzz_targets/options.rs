//! Any option string is applied, or refused in one line with nothing changed.
#![no_main]

use std::ffi::{OsStr};
use std::os::unix::ffi::{OsStrExt};

use fuse_overlay::{Options};

/// Bytes from 0x80 on stand for the options' names, which chance would take long to spell.
fn spell(input: &[u8]) -> Vec<u8> {
    let names: Vec<_> = Options::known().map(|(name, _)| name).collect();
    let name = |byte: u8| names.get(usize::from(byte.checked_sub(0x80)?));
    input
        .iter()
        .flat_map(|&byte| name(byte).map_or(vec![byte], |name| name.bytes().collect()))
        .collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut options = Options::new();
    let messages = match options.parse(OsStr::from_bytes(&spell(input))) {
        Ok(warnings) => warnings,
        Err(error) => {
            assert_eq!(format!("{options:?}"), format!("{:?}", Options::new()));
            vec![error.to_string()]
        }
    };
    for message in messages.into_iter().chain(options.check().err().map(|error| error.to_string()))
    {
        assert!(!message.is_empty() && !message.contains('\n'), "{message:?}");
    }
});
