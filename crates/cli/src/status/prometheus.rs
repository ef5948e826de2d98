//! Status in Prometheus's text format.

use std::collections::HashSet;

use daemon::client::Report;
use fuse_overlay::OpenRequest;
use terminal::output::printable;

use super::histogram;
use super::row::Row;

/// The name after `tricklefs_`, the help, and the value, if the mount has one. A name that ends in
/// `_total` is a counter. One with `_seconds` has its value in milliseconds here.
type Metric = (&'static str, &'static str, fn(&Report) -> Option<u64>);

/// A daemon's report must not multiply into a page of any length.
const MOST_KINDS: usize = 128;
const LONGEST_LABEL: usize = 4096;

const METRICS: &[Metric] = &[
    ("warnings", "Warnings about the mount's options.", |it| Some(it.warnings.len() as u64)),
    ("restarts_total", "Servers that died and were replaced.", |it| Some(it.history.restarts)),
    ("upgrades_total", "Handovers to another binary.", |it| Some(it.history.upgrades)),
    ("dirty_bytes", "Bytes not yet on the disk.", |it| Some(it.status.writeback.dirty_bytes)),
    ("dirty_inodes", "Inodes not yet durable.", |it| Some(it.status.writeback.dirty_inodes)),
    ("oldest_change_age_seconds", "Age of the oldest change that is not yet durable.", |it| {
        Some(it.status.writeback.oldest_age_ms)
    }),
    ("requests_in_flight", "Requests that were read and are not yet answered.", |it| {
        Some(it.status.traffic.in_flight)
    }),
    ("oldest_request_age_seconds", "Age of the oldest request in flight.", |it| {
        Some(it.status.traffic.oldest_request.as_ref().map_or(0, |request| request.age_ms))
    }),
    ("syncfs_is_barrier", "1 if syncfs waits until the changes are durable.", |it| {
        Some(it.status.syncfs_is_barrier.into())
    }),
    ("read_bytes_total", "Bytes read for programs, without the kernel's cache hits.", |it| {
        Some(it.status.traffic.read_bytes)
    }),
    (
        "written_bytes_total",
        "Bytes written for programs, without passthrough and copy-ups.",
        |it| Some(it.status.traffic.written_bytes),
    ),
    ("flush_bytes_per_second", "Recent flush rate.", |it| Some(it.status.writeback.flush_rate)),
    ("flushed_bytes_total", "Bytes flushed.", |it| Some(it.status.writeback.flushed_bytes)),
    ("throttled_seconds_total", "Time for which writers were held back.", |it| {
        Some(it.status.writeback.throttled_ms)
    }),
    ("write_errors_total", "Errors met while flushing.", |it| Some(it.status.writeback.errors)),
    ("copy_ups_total", "Entries copied to the upper layer.", |it| Some(it.status.facts.copy_ups)),
    ("upper_bytes", "Disk space that counts against the cap.", |it| it.status.upper_bytes),
    ("upper_inodes", "Inodes that count against the cap.", |it| it.status.upper_inodes),
    ("max_size_bytes", "The cap on the upper layer's disk space.", |it| it.status.cap.max_size),
    ("max_inodes", "The cap on the upper layer's inodes.", |it| it.status.cap.max_inodes),
];

pub fn render(rows: &[Row]) -> String {
    let labelled = labelled(rows);
    let reports: Vec<_> = labelled
        .iter()
        .filter_map(|(labels, row)| match row {
            Row::Answering { report, .. } => Some((labels, report)),
            Row::Silent { .. } => None,
        })
        .collect();
    let answering: Vec<_> = reports.iter().map(|&(labels, it)| (labels, &it.status)).collect();
    let states = labelled.iter().map(|(labels, row)| (with(labels, "state", row.state()), 1.0));
    let mut text = family("mount_state", "Always 1, with the label `state`.", states);
    let owners = labelled.iter().map(|(labels, row)| (with_owner(labels, row), 1.0));
    text +=
        &family("mount_info", "Always 1, with `uid`, `container_id` and `container_name`.", owners);
    let versions = reports.iter().map(|&(labels, it)| (with(labels, "version", &it.version), 1.0));
    text += &family("daemon_info", "Always 1, with the label `version`.", versions);
    let pids =
        labelled.iter().filter_map(|(labels, row)| Some((labels.clone(), row.pid()?.into())));
    text += &family("server_pid", "The process that serves the mount.", pids);
    // A quick request would only add a series that nobody needs.
    let slow = labelled
        .iter()
        .filter_map(|(labels, row)| Some((with_request(labels, row.slow_request()?), 1.0)));
    text += &family(
        "slow_request_info",
        "1 while a request is a second old, with its `kind`, `path`, `caller` and `caller_pid`.",
        slow,
    );
    for (name, help, value) in METRICS {
        let unit = if name.contains("_seconds") { 1e3 } else { 1.0 };
        let values = reports.iter().filter_map(|&(labels, it)| Some((labels.clone(), value(it)?)));
        text += &family(name, help, values.map(|(labels, value)| (labels, value as f64 / unit)));
    }
    let requests = answering.iter().flat_map(|(labels, status)| {
        // Any other name is no request's, and might repeat one once it is escaped.
        let is_name = |kind: &str| kind.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let kinds = status.requests.iter().filter(move |(kind, _)| is_name(kind)).take(MOST_KINDS);
        kinds.map(move |(kind, &count)| (with(labels, "kind", kind), count as f64))
    });
    text += &histogram::render(answering.iter().map(|&(labels, it)| (labels, &it.traffic)));
    text + &family("requests_total", "FUSE requests received, by `kind`.", requests)
}

fn family(name: &str, help: &str, samples: impl Iterator<Item = (String, f64)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP tricklefs_{name} {help}\n# TYPE tricklefs_{name} {kind}\n");
    text.extend(samples.map(|(labels, value)| format!("tricklefs_{name}{{{labels}}} {value}\n")));
    text
}

/// One repeated series would make Prometheus drop the scrape. No restart changes these labels.
fn labelled(rows: &[Row]) -> Vec<(String, &Row)> {
    let labels =
        |row: &Row| with(&format!("mountpoint=\"{}\"", escape(row.mountpoint())), "id", &row.id());
    // What is alike is one mount that was bound onto itself.
    let mut seen = HashSet::new();
    rows.iter().map(|row| (labels(row), row)).filter(|(it, _)| seen.insert(it.clone())).collect()
}

fn with_request(labels: &str, request: &OpenRequest) -> String {
    let known = [
        ("kind", Some(request.kind.clone())),
        ("path", request.path.clone()),
        ("caller", request.command.clone()),
        ("caller_pid", request.pid.map(|pid| pid.to_string())),
    ];
    with_known(labels, known)
}

fn with_owner(labels: &str, row: &Row) -> String {
    let known = [
        ("uid", row.uid().map(|uid| uid.to_string())),
        ("container_id", row.container().map(|it| it.id.clone())),
        ("container_name", row.container().and_then(|it| it.name.clone())),
    ];
    with_known(labels, known)
}

fn with_known<const N: usize>(labels: &str, known: [(&str, Option<String>); N]) -> String {
    let known = known.into_iter().filter_map(|(name, value)| Some((name, value?)));
    known.fold(labels.into(), |labels, (name, value)| with(&labels, name, &value))
}

fn with(labels: &str, name: &str, value: &str) -> String {
    format!("{labels},{name}=\"{}\"", escape(value))
}

/// The format has an escape for the newline only. Other controls are spelled out.
fn escape(value: &str) -> String {
    let value = &value[..value.floor_char_boundary(LONGEST_LABEL)];
    let lines = value.split('\n').map(|it| printable(it).replace('\\', r"\\").replace('"', "\\\""));
    lines.collect::<Vec<_>>().join(r"\n")
}
