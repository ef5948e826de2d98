//! The results as an SVG chart: a small panel of bars for each figure.

use crate::comparison::{Comparison, Outcome};
use crate::contender::Family;
use crate::results::{Figure, Results};
use crate::sample::number;
use crate::table::titles;

const COLUMNS: usize = 3;
const MARGIN: usize = 20;
const HEADER: usize = 76;
const PANEL_WIDTH: usize = 310;
const PANEL_TITLE: usize = 12;
const PANEL_GAP: usize = 26;
const LABEL_WIDTH: usize = 124;
const LONGEST_BAR: f64 = 128.0;
const ROW: usize = 15;

/// The chart brings its own background, so it is legible even where the page's theme is not the system's.
const STYLE: &str = "\
text{font:11px system-ui,-apple-system,'Segoe UI',Helvetica,Arial,sans-serif;fill:#59636e}\
.card{fill:#fff;stroke:#d1d9e0}.strong{fill:#1f2328;font-weight:600}.heading{font-size:16px}.range{stroke:#1f2328}\
@media(prefers-color-scheme:dark){text{fill:#9198a1}.card{fill:#0d1117;stroke:#3d444d}\
.strong{fill:#f0f6fc}.range{stroke:#f0f6fc}}";

fn colour(family: Family) -> &'static str {
    match family {
        Family::Tricklefs => "#1f7ae0",
        Family::Kernel => "#d9822b",
        Family::KernelVolatile => "#e6b87d",
        Family::FuseOverlayfs => "#a786c9",
        Family::Plain => "#98a1ab",
    }
}

/// A run with more figures than this is drawn with the [`HEADLINES`] and the worst losses alone.
const MOST_FIGURES: usize = 15;
const HEADLINES: [&str; 14] = [
    "unmount",
    "durable",
    "neighbour_fsync",
    "rename",
    "append",
    "read_1k",
    "write_1k",
    "mount_last",
    "read_first",
    "unpack",
    "copy_up",
    "crowd",
    "container_memory",
    "archive_read",
];
/// In characters.
const NOTE_WIDTH: usize = 150;

/// Whether the first contender loses this figure to a rival, and no other of its scenario by more.
fn is_worst_loss(results: &Results, figure: &Figure) -> bool {
    results.rivals().any(|rival| {
        let siblings = results.figures.iter().filter(|it| it.scenario == figure.scenario);
        let compared = siblings.filter_map(|it| Some((it, Comparison::of(it, 0, rival)?)));
        let losses = compared.filter(|(_, it)| it.by_medians() == Outcome::Loss);
        let worst = losses.max_by(|(_, a), (_, b)| a.ratio.total_cmp(&b.ratio));
        worst.is_some_and(|(worst, _)| worst.name == figure.name)
    })
}

pub fn draw(results: &Results) -> String {
    let all_fit = results.figures.len() <= MOST_FIGURES;
    let is_shown = |figure: &&Figure| {
        all_fit || HEADLINES.contains(&&*figure.name) || is_worst_loss(results, figure)
    };
    let figures: Vec<_> = results.figures.iter().filter(is_shown).collect();
    let notes = results.causes().flat_map(|(slowed, why)| {
        let note = format!("† Slowed by the disk: {}: {why}", titles(&slowed));
        Vec::from_iter(textwrap::wrap(&note, NOTE_WIDTH).iter().map(|line| escape(line)))
    });
    let notes: Vec<_> = notes.collect();
    let panel_height = PANEL_TITLE + results.contenders.len() * ROW + PANEL_GAP;
    let width = 2 * MARGIN + COLUMNS * PANEL_WIDTH;
    let bottom = HEADER + figures.len().div_ceil(COLUMNS) * panel_height;
    let height = bottom + notes.len() * ROW;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img">
<title>Overlay filesystems compared by tricklefs bench</title>
<style>{STYLE}</style>
<rect class="card" x=".5" y=".5" width="{}" height="{}" rx="6"/>
<text class="strong heading" x="{MARGIN}" y="30">Overlay filesystems compared: shorter is better</text>
<text x="{MARGIN}" y="48">{}. Bars are medians, lines are ranges.</text>
"#,
        width - 1,
        height - 1,
        escape(&results.setting()),
    );
    for (index, figure) in figures.iter().enumerate() {
        let (x, y) =
            (MARGIN + index % COLUMNS * PANEL_WIDTH, HEADER + index / COLUMNS * panel_height);
        let is_slowed = results.causes().flat_map(|it| it.0).any(|it| it.name == figure.name);
        let panel = panel(figure, if is_slowed { " †" } else { "" }, &results.contenders);
        svg += &format!("<g transform=\"translate({x} {y})\">\n{panel}</g>\n");
    }
    for (row, line) in notes.iter().enumerate() {
        svg += &format!("<text x=\"{MARGIN}\" y=\"{}\">{line}</text>\n", bottom + row * ROW);
    }
    svg + "</svg>\n"
}

fn panel(figure: &Figure, mark: &str, contenders: &[(String, Family)]) -> String {
    let summaries = contenders.iter().enumerate().map(|(at, it)| (it, figure.summary(at)));
    let rows: Vec<_> =
        summaries.filter_map(|((name, family), it)| Some((name, *family, it?))).collect();
    let medians = rows.iter().map(|(_, _, summary)| summary.median);
    let largest = medians.filter(|median| median.is_finite()).fold(f64::MIN_POSITIVE, f64::max);
    // Ranges are cut at the panel's edge, so that one outlier does not flatten every bar.
    let x_of = |value: f64| LABEL_WIDTH as f64 + (value / largest * 0.9).min(1.0) * LONGEST_BAR;

    let (scenario, title, unit) =
        (figure.scenario.name(), escape(&figure.title), figure.unit.symbol());
    let mut svg = format!(
        "<text y=\"4\">{scenario}: <tspan class=\"strong\">{title}</tspan> ({unit}){mark}</text>\n"
    );
    for (row, (name, family, summary)) in rows.iter().enumerate() {
        let top = PANEL_TITLE + row * ROW;
        let class = if *family == Family::Tricklefs { " class=\"strong\"" } else { "" };
        let text = |x: f64, words: &str| {
            format!("<text{class} x=\"{x:.1}\" y=\"{}\">{}</text>", top + 10, escape(words))
        };
        svg += &text(0.0, name);
        let mut end = x_of(0.0);
        if summary.median.is_finite() {
            let (length, fill) = ((x_of(summary.median) - end).max(1.0), colour(*family));
            svg += &format!(
                r#"<rect x="{end}" y="{}" width="{length:.1}" height="10" fill="{fill}"/>"#,
                top + 1
            );
            end = x_of(summary.most);
            let (start, middle) = (x_of(summary.least), top + 6);
            svg += &format!(r#"<path class="range" d="M{start:.1} {middle}H{end:.1}"/>"#);
            end += 5.0;
        }
        svg += &text(end, &number(summary.median));
        svg.push('\n');
    }
    svg
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
