//! Sizes and durations as people type them.

use std::time::Duration;

const SIZE_UNITS: [(&str, u64); 4] =
    [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;

/// Reads `4096`, `64M`, `64MiB` or `1.5g`. Every unit is binary.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = split(text);
    if unit.is_empty() || unit == "b" {
        return scale(number, 1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let (_, factor) = SIZE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(prefix))?;
    matches!(rest, "" | "b" | "i" | "ib").then(|| scale(number, *factor))?
}

/// Reads `500ms`, `1.5s`, `2m` or `1h`. A bare number means seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let (number, unit) = split(text);
    let nanoseconds = match unit.as_str() {
        "ns" => 1,
        "us" | "µs" => 1000,
        "ms" => MILLISECOND,
        "" | "s" | "sec" => SECOND,
        "m" | "min" => 60 * SECOND,
        "h" => 3600 * SECOND,
        _ => return None,
    };
    scale(number, nanoseconds).map(Duration::from_nanos)
}

/// Writes a size in the largest unit that loses nothing.
pub fn format_size(bytes: u64) -> String {
    let unit =
        SIZE_UNITS.iter().find(|(_, factor)| bytes >= *factor && bytes.is_multiple_of(*factor));
    unit.map_or_else(|| bytes.to_string(), |(name, factor)| format!("{}{name}", bytes / factor))
}

/// Writes a duration in the largest unit, up to seconds, that loses nothing.
pub(crate) fn format_duration(duration: Duration) -> String {
    match u64::from(duration.subsec_nanos()) {
        0 => format!("{}s", duration.as_secs()),
        fraction if fraction.is_multiple_of(MILLISECOND) => format!("{}ms", duration.as_millis()),
        _ => format!("{}ns", duration.as_nanos()),
    }
}

fn split(text: &str) -> (&str, String) {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    (number, unit.trim_start().to_lowercase())
}

/// Multiplies a decimal number exactly. Rounds up, because zero often means "no limit".
fn scale(number: &str, factor: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    digits.checked_mul(factor.into())?.div_ceil(divisor).try_into().ok()
}

/// Reads a limit that may be switched off.
pub fn parse_limit(text: &str, parse: impl Fn(&str) -> Option<u64>) -> Option<Option<u64>> {
    let is_off = ["off", "none", "unlimited"].iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_off || parse_size(text) == Some(0) { Some(None) } else { parse(text).map(Some) }
}
