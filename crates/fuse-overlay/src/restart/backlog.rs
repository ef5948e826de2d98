//! The backlog of the last server. No data is lost, but nobody knows any more which is unwritten.

use std::ffi::OsString;

use crate::durability::RecordKind;
use crate::overlay::Overlay;
use crate::sys::{OrLog, Result, ResultExt};

/// The records that the last server left in the session's directory.
pub struct OldRecords(Vec<OsString>);

/// Runs before the first request. From here on, barriers and the drain cover the old backlog.
pub fn restore(overlay: &Overlay) -> Result<OldRecords> {
    let Ok(upper) = overlay.tree.writable() else { return Ok(OldRecords(Vec::new())) };
    overlay.durability.inherit_own_backlog();
    let entries =
        upper.session.existing().map(|session| session.dir.entries().found()).transpose()?;
    let names = entries.into_iter().flatten().flatten().map(|entry| entry.name);
    let mut records: Vec<_> =
        names.filter_map(|name| Some((RecordKind::parse(&name)?.0, name))).collect();
    // Such a record says how to read another, and so has to outlast it.
    records.sort_by_key(|(kind, _)| *kind == RecordKind::Moving);
    Ok(OldRecords(records.into_iter().map(|(_, name)| name).collect()))
}

/// Finds the old backlog, so that it is flushed, and retires the records once it is durable. That
/// may take long, so it runs beside requests.
pub fn catch_up(Overlay { tree, durability, .. }: &Overlay, OldRecords(records): OldRecords) {
    let adopted = tree.catch_up(|| durability.adopt_inherited(None).or_log("take over a backlog"));
    let (Some(()), Ok(upper), false) = (adopted, tree.writable(), records.is_empty()) else {
        return;
    };
    // After a write error the records are for the next mount to judge.
    if durability.writeback().barrier().finish().is_ok() && !durability.has_abandoned_records() {
        for name in records {
            upper.session.get().and_then(|it| it.dir.remove_tree(&name)).or_log("retire a record");
        }
    }
}
