//! Status for people.

use std::collections::BTreeMap;
use std::time::Duration;

use anstyle::Style;
use daemon::client::{self, Report};
use daemon::container::Container;
use fuse_overlay::{State, Status};
use serde_json::Value;
use terminal::output::{BAD, GOOD, HEADING, NOTABLE, printable, size};

use super::histogram;
use super::row::Row;

const COLUMNS: [&str; 9] =
    ["STATE", "PID", "DIRTY", "FILES", "OLDEST", "FLUSHING", "THROTTLED", "IN-FLIGHT", "ERRORS"];

pub fn table(rows: &[Row], is_verbose: bool) -> String {
    if rows.is_empty() {
        return "no tricklefs mounts\n".into();
    }
    let mut titles = COLUMNS.map(String::from).to_vec();
    let mut cells: Vec<_> = rows.iter().map(|row| cells(row).to_vec()).collect();
    let mut add_column = |title: &str, cell: fn(&Row) -> Option<String>| {
        titles.push(title.into());
        let values = rows.iter().map(|row| cell(row).unwrap_or("-".into()));
        cells.iter_mut().zip(values).for_each(|(cells, value)| cells.push(value));
    };
    if is_verbose {
        add_column("COPY-UPS", |row| Some(row.status()?.facts.copy_ups.to_string()));
        add_column("REQUESTS", |row| {
            Some(row.status()?.requests.values().copied().fold(0, u64::saturating_add).to_string())
        });
    }
    if rows.iter().filter_map(Row::uid).any(|uid| !client::is_us(uid)) {
        add_column("USER", |row| Some(row.uid()?.to_string()));
    }
    if rows.iter().any(|row| share_of_cap(row).is_some()) {
        add_column("CAP-USED", share_of_cap);
    }
    if rows.iter().any(|row| row.container().is_some()) {
        add_column("CONTAINER", |row| Some(printable(row.container()?.brief())));
    }
    let width = |column: usize| cells.iter().chain([&titles]).map(|row| row[column].len()).max();
    let widths: Vec<_> = (0..titles.len()).filter_map(width).collect();
    let line = |style: Style, cells: &[String], last: &str| {
        let state = format!("{style}{:1$}{style:#}", cells[0], widths[0]);
        let figures =
            cells.iter().zip(&widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}"));
        format!("{state}{}  {}", figures.collect::<String>(), printable(last))
    };
    let titles = line(Style::new(), &titles, "MOUNTPOINT");
    let lines =
        rows.iter().zip(&cells).map(|(row, cells)| line(style(row), cells, row.mountpoint()));
    let waiting = rows.iter().filter_map(|row| {
        let line = printable(&format!("{}: {}", row.mountpoint(), row.slow_request()?));
        Some(format!("{BAD}waiting:{BAD:#} {line}"))
    });
    let lines = lines.chain(waiting).chain(warnings(rows));
    lines.fold(format!("{HEADING}{titles}{HEADING:#}\n"), |table, line| table + &line + "\n")
}

/// Of the space or of the inodes, whichever is nearer to its limit.
fn share_of_cap(row: &Row) -> Option<String> {
    let Status { cap, upper_bytes, upper_inodes, .. } = row.status()?;
    let percent =
        |used: Option<u64>, most: Option<u64>| used?.saturating_mul(100).checked_div(most?);
    let fullest = percent(*upper_bytes, cap.max_size).max(percent(*upper_inodes, cap.max_inodes));
    Some(format!("{}%", fullest?))
}

/// One line for each warning, however many of an engine's mounts have it.
fn warnings(rows: &[Row]) -> impl Iterator<Item = String> {
    let mut mounts: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for row in rows {
        let Row::Answering { report, .. } = row else { continue };
        report.warnings.iter().for_each(|it| mounts.entry(it).or_default().push(row.mountpoint()));
    }
    mounts.into_iter().map(|(warning, mounts)| {
        let place = match mounts[..] {
            [mountpoint] => printable(mountpoint),
            _ => format!("{} mounts", mounts.len()),
        };
        format!("{NOTABLE}warning:{NOTABLE:#} {place}: {}", printable(warning))
    })
}

fn cells(row: &Row) -> [String; COLUMNS.len()] {
    let pid = row.pid().map_or("-".into(), |pid| pid.to_string());
    let Row::Answering { report, .. } = row else {
        let mut known = [row.state().into(), pid].into_iter();
        return std::array::from_fn(|_| known.next().unwrap_or("-".into()));
    };
    let Status { writeback, traffic, .. } = &report.status;
    [
        row.state().into(),
        pid,
        size(writeback.dirty_bytes),
        writeback.dirty_inodes.to_string(),
        time(writeback.oldest_age_ms),
        size(writeback.flush_rate) + "/s",
        time(writeback.throttled_ms),
        traffic.in_flight.to_string(),
        writeback.errors.to_string(),
    ]
}

fn style(row: &Row) -> Style {
    match row {
        _ if row.slow_request().is_some() => BAD,
        Row::Answering { report, .. } if report.status.writeback.errors > 0 => BAD,
        Row::Answering { report, .. } if report.status.state == State::Mounted => GOOD,
        Row::Answering { .. } => NOTABLE,
        Row::Silent { .. } => BAD,
    }
}

pub fn details(row: &Row, is_verbose: bool) -> serde_json::Result<String> {
    let mut fields = Vec::new();
    if let Some(Container { id, name }) = row.container() {
        let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        fields.push(("container".to_owned(), format!("{id}{name}")));
    }
    fields.extend(row.uid().map(|uid| ("user".into(), uid.to_string())));
    fields.extend(row.pid().map(|pid| ("pid".into(), pid.to_string())));
    match row {
        Row::Answering { report, .. } => {
            fields.extend(fields_of(report));
            fields.extend(if is_verbose { internals(report)? } else { Vec::new() });
        }
        Row::Silent { state, mountpoint, pid, .. } => {
            fields.push(("problem".into(), state.explain(mountpoint.as_ref(), *pid).to_string()));
        }
    }
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let (name, style, state) = (printable(row.mountpoint()), style(row), row.state());
    let waiting =
        row.slow_request().map(|it| printable(&format!(", and waiting: {it}"))).unwrap_or_default();
    let mut text = format!("{HEADING}{name}{HEADING:#}: {style}{state}{waiting}{style:#}\n");
    text.extend(
        fields.iter().map(|(name, value)| format!("  {name:width$}  {}\n", printable(value))),
    );
    Ok(text)
}

fn fields_of(report: &Report) -> Vec<(String, String)> {
    let Report { status, warnings, .. } = report;
    let Status { layout, writeback, .. } = status;
    let mut fields = Vec::new();
    let mut add = |name: &str, value: String| fields.push((name.to_owned(), value));
    warnings.iter().for_each(|warning| add("warning", warning.clone()));
    add("version", report.version.clone());
    let next = if report.restartable { "" } else { "; a crash would end the mount" };
    add("restarts", format!("{}{next}", report.history.restarts));
    layout.lowers.iter().for_each(|lower| add("lower", lower.clone()));
    layout.upper.iter().for_each(|upper| add("upper", upper.clone()));
    layout.work.iter().for_each(|work| add("work", work.clone()));
    let access = if status.read_only { "read-only" } else { "writable" };
    let volatile = if layout.volatile { ", volatile" } else { "" };
    add("mode", format!("{access}{volatile}, io={}", status.io));
    add("syncfs", if status.syncfs_is_barrier { "a barrier" } else { "no barrier" }.into());
    add("log", report.log.log_file.clone().unwrap_or("syslog".into()));
    report.log.debug.then(|| add("debug", "yes".into()));
    let sharing = if writeback.shared { "shared on the device" } else { "this mount's own" };
    add("budget", format!("{} ({sharing})", status.budget));
    if let (Some(bytes), Some(inodes)) = (status.upper_bytes, status.upper_inodes) {
        add("cap", format!("{} ({} and {inodes} inodes in use)", status.cap, size(bytes)));
    }
    add("dirty bytes", size(writeback.dirty_bytes));
    add("dirty inodes", writeback.dirty_inodes.to_string());
    add("oldest change", time(writeback.oldest_age_ms));
    let rate = size(writeback.flush_rate);
    add("flushed", format!("{}, now {rate}/s", size(writeback.flushed_bytes)));
    add("throttled", time(writeback.throttled_ms));
    add("write errors", writeback.errors.to_string());
    writeback.last_error.iter().for_each(|error| add("last error", error.clone()));
    fields
}

fn internals(Report { status, history, .. }: &Report) -> serde_json::Result<Vec<(String, String)>> {
    let mut fields = Vec::new();
    let mut add = |name: &str, value: String| fields.push((name.replace('_', " "), value));
    add("upgrades", history.upgrades.to_string());
    add("read", size(status.traffic.read_bytes));
    add("written", size(status.traffic.written_bytes));
    histogram::summary(&status.traffic).into_iter().for_each(|summary| add("latency", summary));
    let oldest = status.traffic.oldest_request.as_ref().map(|it| format!("; the oldest is {it}"));
    add("in flight", format!("{}{}", status.traffic.in_flight, oldest.unwrap_or_default()));
    if let Value::Object(facts) = serde_json::to_value(&status.facts)? {
        facts.iter().for_each(|(name, fact)| add(name, plain(fact)));
    }
    let mut requests: Vec<_> = status.requests.iter().filter(|&(_, &count)| count > 0).collect();
    requests.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    add("requests", listed(requests.iter().map(|(name, count)| format!("{name} {count}"))));
    Ok(fields)
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Bool(fact) => if *fact { "yes" } else { "no" }.into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.clone(),
        Value::Array(items) => listed(items.iter().map(plain)),
        Value::Object(map) => listed(map.iter().map(|(name, it)| format!("{name} {}", plain(it)))),
    }
}

fn listed(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, item| list + ", " + &item).unwrap_or("none".into())
}

fn time(milliseconds: u64) -> String {
    match milliseconds {
        ..1000 => format!("{milliseconds} ms"),
        _ => format!("{:.1} s", Duration::from_millis(milliseconds).as_secs_f64()),
    }
}
