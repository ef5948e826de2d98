//! The histogram of request latency.

use fuse_overlay::Traffic;

/// A daemon's report must not multiply into a page of any length.
const MOST_BUCKETS: usize = 32;

/// The metric in Prometheus's text format, for mounts with these labels.
pub fn render<'a>(mounts: impl Iterator<Item = (&'a String, &'a Traffic)>) -> String {
    const NAME: &str = "tricklefs_request_duration_seconds";
    let seconds = |microseconds: u64| microseconds as f64 / 1e6;
    let mut text = format!(
        "# HELP {NAME} A histogram of the time from reading a FUSE request to answering it.\n# TYPE {NAME} histogram\n"
    );
    for (labels, traffic) in mounts {
        let mut below = -1.0;
        for &(bound, count) in traffic.latency_buckets.iter().take(MOST_BUCKETS) {
            // A repeated bound would be a repeated series.
            if seconds(bound) > below {
                below = seconds(bound);
                text += &format!("{NAME}_bucket{{{labels},le=\"{below}\"}} {count}\n");
            }
        }
        let (count, sum) = (traffic.latency_count, seconds(traffic.latency_sum_us));
        text += &format!(
            "{NAME}_bucket{{{labels},le=\"+Inf\"}} {count}\n\
             {NAME}_sum{{{labels}}} {sum}\n{NAME}_count{{{labels}}} {count}\n"
        );
    }
    text
}

/// The same for people, as the bounds within which most requests were answered.
pub fn summary(traffic: &Traffic) -> Option<String> {
    let within = |percent: u128| {
        let is_enough = |&&(_, count): &&(u64, u64)| {
            u128::from(count) * 100 >= u128::from(traffic.latency_count) * percent
        };
        match traffic.latency_buckets.iter().find(is_enough) {
            Some(&(bound, _)) => format!("{percent}% within {} ms", bound as f64 / 1e3),
            None => format!("over {}% past every bound", 100 - percent),
        }
    };
    (traffic.latency_count > 0).then(|| format!("{}, {}", within(50), within(99)))
}
