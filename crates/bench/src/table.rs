//! The results as text.

use std::io::{self, Write};

use terminal::output::{HEADING, printable};

use crate::comparison::Comparison;
use crate::results::{Figure, Results};
use crate::sample::number;
use crate::verdict;

const LINE: usize = 100;
const COLUMN_TITLE: usize = 11;

pub fn print(results: &Results, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}", results.setting())?;
    writeln!(
        out,
        "Medians; lower is better. * marks the best overlay, and ? rounds that disagree.\n"
    )?;
    figures(results, out)?;
    let causes = results.causes().map(|(figures, why)| format!("{}: {why}", titles(&figures)));
    section(out, "Slowed by the disk", causes)?;
    section(out, "Skipped", results.skipped.iter().map(|(what, why)| format!("{what}: {why}")))?;
    section(out, "Verdict", verdict::paragraphs(results).into_iter())
}

pub fn titles(figures: &[&Figure]) -> String {
    Vec::from_iter(figures.iter().map(|figure| format!("\"{}\"", figure.title))).join(", ")
}

fn section(
    out: &mut impl Write,
    title: &str,
    paragraphs: impl Iterator<Item = String>,
) -> io::Result<()> {
    let shape = textwrap::Options::new(LINE).initial_indent("  ").subsequent_indent("    ");
    let shape = shape.word_splitter(textwrap::WordSplitter::NoHyphenation).break_words(false);
    let text: String =
        paragraphs.map(|it| textwrap::fill(&printable(&it), &shape) + "\n").collect();
    if text.is_empty() { Ok(()) } else { write!(out, "\n{HEADING}{title}{HEADING:#}\n{text}") }
}

fn figures(results: &Results, out: &mut impl Write) -> io::Result<()> {
    let head = head(results);
    let rows: Vec<_> = results.figures.iter().map(|figure| cells(results, figure)).collect();
    let width = |column: usize| head.iter().chain(&rows).map(|it| it[column].chars().count()).max();
    let widths: Vec<_> = (0..head[0].len()).filter_map(width).collect();
    let line = |cells: &[String]| {
        let others = cells.iter().zip(&widths).skip(1);
        let others: String = others.map(|(cell, width)| format!(" {cell:>width$}")).collect();
        format!("{:1$}{others}", cells[0], widths[0]).trim_end().to_owned()
    };
    head.iter().try_for_each(|cells| writeln!(out, "{}", line(cells)))?;
    let mut scenario = None;
    for (figure, cells) in results.figures.iter().zip(&rows) {
        if scenario.replace(figure.scenario) != Some(figure.scenario) {
            writeln!(out, "{HEADING}{}{HEADING:#}", figure.scenario.name())?;
        }
        writeln!(out, "{}", line(cells))?;
    }
    Ok(())
}

/// The columns' titles, on as many rows as the longest needs.
fn head(results: &Results) -> Vec<Vec<String>> {
    let names = results.contenders.iter().map(|(name, _)| name.clone());
    let ratios = results.rivals().map(|it| format!("{} vs {}", results.name(0), results.name(it)));
    let wrap = |title: String| -> Vec<String> {
        textwrap::wrap(&printable(&title), COLUMN_TITLE).iter().map(|it| format!("{it} ")).collect()
    };
    let titles: Vec<_> = [String::new()].into_iter().chain(names).chain(ratios).map(wrap).collect();
    let row = |at: usize| titles.iter().map(|it| it.get(at).cloned().unwrap_or_default()).collect();
    (0..titles.iter().map(Vec::len).max().unwrap_or(1)).map(row).collect()
}

/// Each cell ends in its mark or a space, so that the digits line up.
fn cells(results: &Results, figure: &Figure) -> Vec<String> {
    let best = results.best(figure);
    let medians = (0..results.contenders.len()).map(|contender| {
        let median = figure.summary(contender).map_or("-".into(), |it| number(it.median));
        median + if best.contains(&contender) { "*" } else { " " }
    });
    let ratios = results.rivals().map(|rival| {
        let words = Comparison::of(figure, 0, rival).map(|it| it.in_words(figure.unit));
        let words = words.unwrap_or_default();
        format!(" {words}{}", if words.ends_with('?') { "" } else { " " })
    });
    let title = format!("  {} ({})", figure.title, figure.unit.symbol());
    [title].into_iter().chain(medians).chain(ratios).collect()
}
