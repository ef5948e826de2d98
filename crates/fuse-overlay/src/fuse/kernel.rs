//! Faults of the running kernel that its FUSE flags do not tell.

use std::ops::Range;

use host::Version;

/// The releases that have CVE-2025-68821. If the daemon takes no OPEN, its own memory reclaim can
/// wait for a readahead that only it can answer. The long-term series got the fault by a backport.
const NO_OPEN_DEADLOCKS: [Range<Version>; 5] = [
    [5, 15, 196]..[5, 15, 198],
    [6, 1, 158]..[6, 1, 160],
    [6, 6, 115]..[6, 6, 120],
    [6, 9, 0]..[6, 12, 64],
    [6, 13, 0]..[6, 18, 3],
];

pub fn no_open_can_deadlock() -> bool {
    let system = rustix::system::uname();
    // Only Ubuntu has this file.
    let signature = std::fs::read_to_string("/proc/version_signature").unwrap_or_default();
    let build = format!("{} {signature}", system.version().to_string_lossy());
    has_deadlock(&system.release().to_string_lossy(), &build)
}

/// A release may stay at 6.1.0 throughout. The true one is then a word of `build`, perhaps after
/// the epoch of its package.
fn has_deadlock(release: &str, build: &str) -> bool {
    let release = host::parse_version(release);
    let words = build.split([' ', ':']).filter(|word| word.contains('.')).map(host::parse_version);
    let version = words.filter(|word| word[..2] == release[..2]).fold(release, Version::max);
    NO_OPEN_DEADLOCKS.iter().any(|range| range.contains(&version))
}

#[test]
fn only_unfixed_releases_have_the_deadlock() {
    for release in ["6.9.0", "6.12.63+deb13-amd64", "6.14.0-37-generic", "6.18.2"] {
        assert!(has_deadlock(release, "#1 SMP"), "{release}");
    }
    for release in ["5.10.0-36-amd64", "6.8.0-90-generic", "6.12.64", "6.18.3", "7.0.0"] {
        assert!(!has_deadlock(release, "#1 SMP"), "{release}");
    }
    for (release, build, expected) in [
        ("6.1.0-41-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.158-1 (2025-11-09)", true),
        ("6.1.0-43-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.162-1 (2026-02-08)", false),
        ("6.12.47+rpt-rpi-v8", "#1 SMP PREEMPT Debian 1:6.12.47-1+rpt1 (2025-09-16)", true),
        ("6.1.0-rpi8-rpi-v8", "#1 SMP PREEMPT Debian 1:6.1.158-1+rpt1 (2025-11-20)", true),
        ("6.12.47-custom", "#1 SMP Debian build Tue Sep 16 06:12:70 UTC 2025", true),
        ("5.15.0-165-generic", "#175-Ubuntu SMP Ubuntu 5.15.0-165.175-generic 5.15.196\n", true),
        ("6.8.0-90-generic", "#91~22.04.1-Ubuntu SMP Ubuntu 6.8.0-90.91-generic 6.8.12\n", false),
    ] {
        assert_eq!(has_deadlock(release, build), expected, "{build}");
    }
}
