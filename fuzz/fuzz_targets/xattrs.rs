//! No xattr in a layer or from a caller makes a parser panic, escape or forge a marker.
#![no_main]

use std::ffi::{OsStr};
use std::os::unix::ffi::{OsStrExt};

use layer::format::names::{Marker, shown_xattr, stored_xattr};
use layer::format::{Note, Override, OwnerOverride, Redirect, acl, index};

const PREFIXES: [&str; 7] = [
    "",
    "trusted.overlay.",
    "user.overlay.",
    "user.overlay.overlay.",
    "user.containers.override_",
    "user.fuseoverlayfs.",
    "security.",
];

/// Gives `value` to every parser of xattr values, and panics if one breaks its promise.
fn parse_xattr_value(value: &[u8]) {
    if let Ok(note) = Note::parse(value) {
        assert_eq!(Note::parse(&note.encode()), Ok(note));
    }
    if let Ok(owner) = Override::parse(value) {
        assert_eq!(Override::parse(&owner.encode()), Ok(owner));
    }
    if let Some(extra) = index::parse_extra_links(value) {
        assert_eq!(index::parse_extra_links(&index::encode_extra_links(extra)), Some(extra));
    }
    let names = match Redirect::parse(value) {
        Ok(Redirect::Sibling(name)) => vec![name],
        Ok(Redirect::Absolute(path)) => path,
        Err(_) => Vec::new(),
    };
    let leaves = |name: &[u8]| matches!(name, b"" | b"." | b"..") || name.contains(&b'/');
    assert!(!names.iter().any(|name| leaves(name.as_bytes())), "a redirect leaves the layers");
    let mapped = acl::map_acl(value, |uid| uid / 2, |gid| gid / 3);
    assert_eq!(acl::mode_bits(&mapped), acl::mode_bits(value));
    assert!(acl::mode_bits(value) <= 0o777 && acl::mode_without(value, 0o640) & !0o640 == 0);
    assert_eq!(acl::map_capability(value, |uid| uid), value);
}

/// Panics if `name`, set from inside a mount, could become a marker or read back as another name.
fn parse_xattr_name(name: &[u8]) {
    let name = OsStr::from_bytes(name);
    for mode in OwnerOverride::ALL.map(Some).into_iter().chain([None]) {
        if let Some(stored) = stored_xattr(name, mode) {
            assert_eq!(Marker::of(&stored), None);
            assert!(OwnerOverride::ALL.iter().all(|mode| mode.xattr() != &*stored));
            assert_eq!(shown_xattr(&stored, mode).as_deref(), Some(name));
        }
        assert!(Marker::of(name).is_none() || shown_xattr(name, mode).is_none());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    parse_xattr_value(input);
    for prefix in PREFIXES {
        parse_xattr_name(&[prefix.as_bytes(), input].concat());
    }
});
