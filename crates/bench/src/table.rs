//! The results as text.

use std::io::{self, Write};

use terminal::output::{HEADING, printable};

use crate::results::{Results, Summary};
use crate::sample::number;

const TITLE: usize = 36;
const CELL: usize = 15;

pub fn print(results: &Results, out: &mut impl Write) -> io::Result<()> {
    let Some((first, _)) = results.contenders.first() else { return Ok(()) };
    writeln!(out, "{}", results.setting())?;
    writeln!(out, "Medians ± half their range, and ratios to {first}. Lower is better.\n")?;
    let names =
        results.contenders.iter().map(|(name, _)| name.split_once(' ').unwrap_or((name, "")));
    let (upper, lower): (Vec<_>, Vec<_>) = names.unzip();
    row(out, "", upper)?;
    row(out, "", lower)?;
    for figures in results.figures.chunk_by(|one, next| one.scenario == next.scenario) {
        writeln!(out, "{HEADING}{}{HEADING:#}", figures[0].scenario.name())?;
        for figure in figures {
            let summaries: Vec<_> =
                (0..results.contenders.len()).map(|index| figure.summary(index)).collect();
            let title = format!("  {} ({})", figure.title, figure.unit.symbol());
            row(out, &title, summaries.iter().map(|it| it.as_ref().map_or("-".into(), cell)))?;
            let ratio =
                |summary: &Option<Summary>| Some(format!("{}×", number(summary.as_ref()?.ratio?)));
            let ratios = summaries[1..].iter().map(|summary| ratio(summary).unwrap_or_default());
            row(out, "", std::iter::once(String::new()).chain(ratios))?;
        }
    }
    if results.causes().next().is_some() {
        writeln!(out, "\n{HEADING}Slowed by the disk{HEADING:#}")?;
    }
    for (figures, why) in results.causes() {
        let titles = Vec::from_iter(figures.iter().map(|figure| format!("\"{}\"", figure.title)));
        writeln!(out, "  {}: {}", titles.join(", "), printable(why))?;
    }
    if !results.skipped.is_empty() {
        writeln!(out, "\n{HEADING}Skipped{HEADING:#}")?;
    }
    results.skipped.iter().try_for_each(|(what, why)| writeln!(out, "  {what}: {}", printable(why)))
}

fn cell(summary: &Summary) -> String {
    let spread = 50.0 * (summary.most - summary.least) / summary.median;
    if summary.samples > 1 && spread.is_finite() {
        format!("{} ±{spread:.0}%", number(summary.median))
    } else {
        number(summary.median)
    }
}

/// A row with nothing in it is left out.
fn row(
    out: &mut impl Write,
    title: &str,
    cells: impl IntoIterator<Item = impl AsRef<str>>,
) -> io::Result<()> {
    let cells: String = cells.into_iter().map(|cell| format!("{:>CELL$}", cell.as_ref())).collect();
    match format!("{title:TITLE$}{cells}").trim_end() {
        "" => Ok(()),
        line => writeln!(out, "{line}"),
    }
}
