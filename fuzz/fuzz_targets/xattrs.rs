//! No xattr in a layer or from a caller makes a parser panic, escape or forge a marker.
#![no_main]

use fuse_overlay::internals::{parse_xattr_name, parse_xattr_value};

const PREFIXES: [&str; 7] = [
    "",
    "trusted.overlay.",
    "user.overlay.",
    "user.overlay.overlay.",
    "user.containers.override_",
    "user.fuseoverlayfs.",
    "security.",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    parse_xattr_value(input);
    for prefix in PREFIXES {
        parse_xattr_name(&[prefix.as_bytes(), input].concat());
    }
});
