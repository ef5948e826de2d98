//! Reading the value of one option.

use std::path::PathBuf;
use std::time::Duration;

use super::syntax::Value;
use super::{Feature, IdRange};

/// On failure, what is wrong and what would be right. The caller names the option.
pub(super) type Parsed<T> = Result<T, String>;

pub(super) fn path(value: Value) -> Parsed<PathBuf> {
    match value.0 {
        [] => Err("the path is empty".into()),
        _ => Ok(value.unescaped().into()),
    }
}

/// The ordinary layers of `A:B::C::D`, and the data-only ones.
pub(super) fn layers(value: Value) -> Parsed<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut lowers, mut data) = (Vec::new(), Vec::new());
    let layer = |part: Option<Value>| {
        part.and_then(|part| path(part).ok())
            .ok_or("a layer's path is empty; write LAYER:LAYER, and \\: for a colon in a path")
    };
    let mut parts = value.parts().into_iter();
    lowers.push(layer(parts.next())?);
    while let Some(part) = parts.next() {
        if part.0.is_empty() {
            data.push(layer(parts.next())?);
        } else if data.is_empty() {
            lowers.push(layer(Some(part))?);
        } else {
            return Err("an ordinary layer follows a data-only one; put those after :: last".into());
        }
    }
    Ok((lowers, data))
}

pub(super) fn choice<T: Copy>(value: Value, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.as_bytes() == value.0);
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("expected one of {}", names.join(", "))
    })
}

/// fuse-overlayfs says 0 and 1, and the kernel off and on.
pub(super) fn switch(value: Value) -> Parsed<bool> {
    choice(value, &[("on", true), ("off", false), ("1", true), ("0", false)])
}

pub(super) fn number(value: Value, least: u32, most: u32) -> Parsed<u32> {
    let number = value.text().parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {least} to {most}"))
}

/// The highest number means "no id" to the kernel.
pub(super) fn id(value: Value) -> Parsed<u32> {
    number(value, 0, u32::MAX - 1)
}

pub(super) fn seconds(value: Value) -> Parsed<Duration> {
    // The kernel counts in jiffies; anything longer than this is "for ever" anyway.
    const LONGEST: f64 = u32::MAX as f64;
    match value.text().parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => Ok(Duration::from_secs_f64(seconds.abs().min(LONGEST))),
        _ => Err("expected a number of seconds, such as 0, 0.5 or 60".into()),
    }
}

pub(super) fn id_map(value: Value) -> Parsed<Vec<IdRange>> {
    // podman starts its list with a colon.
    let parts = Value(value.0.strip_prefix(b":").unwrap_or(value.0)).parts();
    let (triples, []) = parts.as_chunks::<3>() else {
        return Err("expected triples of id on disk, id shown and count, as in 0:1000:1".into());
    };
    let mut map: Vec<IdRange> = Vec::new();
    for &[on_disk, shown, count] in triples {
        let (on_disk, shown, count) = (id(on_disk)?, id(shown)?, number(count, 1, u32::MAX)?);
        if on_disk.max(shown).checked_add(count).is_none() {
            return Err(format!("the range {on_disk}:{shown}:{count} runs past the highest id"));
        }
        let overlaps = |other: &IdRange| {
            let meet =
                |ours: u32, theirs: u32| ours < theirs + other.count && theirs < ours + count;
            meet(on_disk, other.on_disk) || meet(shown, other.shown)
        };
        if map.iter().any(overlaps) {
            return Err(format!("the range {on_disk}:{shown}:{count} overlaps an earlier one"));
        }
        map.push(IdRange { on_disk, shown, count });
    }
    Ok(map)
}

pub(super) fn features(value: Value) -> Parsed<Vec<Feature>> {
    // Every supported kernel has these, so they have no fallback.
    let is_certain = |name: &Value| {
        ["no_opendir", "readdirplus", "cache_symlinks", "parallel_dirops"]
            .iter()
            .any(|it| it.as_bytes() == name.0)
    };
    let names = value.parts().into_iter().filter(|name| !is_certain(name));
    names.map(|name| choice(name, Feature::NAMES)).collect()
}

/// The label goes to the kernel inside quotes, so it must not be able to close them.
pub(super) fn label(value: Value) -> Parsed<String> {
    let label = value.text();
    let fits = |byte: u8| byte.is_ascii_graphic() && !b"\"\\".contains(&byte);
    if label.is_empty() || !label.bytes().all(fits) {
        return Err("expected an SELinux label, such as \"user:role:type:s0:c1,c2\"".into());
    }
    Ok(label)
}
