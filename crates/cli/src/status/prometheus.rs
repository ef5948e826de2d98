//! Status in Prometheus's text format.

use fuse_overlay::Status;

use super::Row;

/// The name after `tricklefs_`, the help, and the value. A name that ends in `_total` is a counter.
type Metric = (&'static str, &'static str, fn(&Status) -> f64);

const METRICS: &[Metric] = &[
    ("dirty_bytes", "Bytes that have not reached the disk.", |it| it.writeback.dirty_bytes as f64),
    ("dirty_inodes", "Inodes that are not yet durable.", |it| it.writeback.dirty_inodes as f64),
    ("oldest_change_age_seconds", "Age of the oldest change that is not yet durable.", |it| {
        it.writeback.oldest_age_ms as f64 / 1e3
    }),
    ("flush_bytes_per_second", "Recent flush rate.", |it| it.writeback.flush_rate as f64),
    ("flushed_bytes_total", "Bytes flushed.", |it| it.writeback.flushed_bytes as f64),
    ("throttled_seconds_total", "Time for which writers were held back.", |it| {
        it.writeback.throttled_ms as f64 / 1e3
    }),
    ("write_errors_total", "Errors met while flushing.", |it| it.writeback.errors as f64),
    ("copy_ups_total", "Entries copied to the upper layer.", |it| it.facts.copy_ups as f64),
];

pub fn render(rows: &[Row]) -> String {
    let answering: Vec<_> = rows
        .iter()
        .filter_map(|row| match row {
            Row::Answering { report, .. } => Some((labels(row), &report.status)),
            Row::Silent { .. } => None,
        })
        .collect();
    let states = rows.iter().map(|row| (format!("{},state=\"{}\"", labels(row), row.state()), 1.0));
    let mut text = family("mount_state", "Always 1; the label tells the state.", states);
    for (name, help, value) in METRICS {
        let samples = answering.iter().map(|(labels, status)| (labels.clone(), value(status)));
        text += &family(name, help, samples);
    }
    let requests = answering.iter().flat_map(|(labels, status)| {
        let kinds = status.requests.iter();
        kinds.map(move |(kind, &count)| {
            (format!("{labels},kind=\"{}\"", escape(kind)), count as f64)
        })
    });
    text + &family("requests_total", "FUSE requests received.", requests)
}

fn family(name: &str, help: &str, samples: impl Iterator<Item = (String, f64)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP tricklefs_{name} {help}\n# TYPE tricklefs_{name} {kind}\n");
    text.extend(samples.map(|(labels, value)| format!("tricklefs_{name}{{{labels}}} {value}\n")));
    text
}

/// The pid tells a mount from a predecessor that is still draining.
fn labels(row: &Row) -> String {
    let mountpoint = format!("mountpoint=\"{}\"", escape(row.mountpoint()));
    match row {
        Row::Answering { pid: Some(pid), .. } => format!("{mountpoint},pid=\"{pid}\""),
        _ => mountpoint,
    }
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
