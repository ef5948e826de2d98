//! Samples, and the statistics drawn from them.

use std::path::Path;

use host::namespace::Ids;
use host::{Result, mount_table};
use serde_json::json;
use terminal::output;

use crate::causes::{Cause, Disk};
use crate::contender::Family;
use crate::sample::{Sample, Unit, Value, median};
use crate::scenarios::Scenario;

pub struct Figure {
    pub scenario: Scenario,
    pub name: String,
    pub title: String,
    pub unit: Unit,
    /// By contender, then by round. [`Value::Never`] is infinite.
    samples: Vec<Vec<f64>>,
}

pub struct Summary {
    pub median: f64,
    pub least: f64,
    pub most: f64,
    /// To the first contender's median, where both are finite and that one is not zero.
    pub ratio: Option<f64>,
}

impl Figure {
    pub fn samples(&self, contender: usize) -> &[f64] {
        &self.samples[contender]
    }

    /// `None` if the contender has no such figure.
    pub fn summary(&self, contender: usize) -> Option<Summary> {
        let median_of = |index: usize| {
            Some(&self.samples[index]).filter(|all| !all.is_empty()).map(|all| median(all))
        };
        let (samples, median) = (&self.samples[contender], median_of(contender)?);
        let base = median_of(0).filter(|base| base.is_finite());
        Some(Summary {
            median,
            least: samples.iter().copied().fold(f64::INFINITY, f64::min),
            most: samples.iter().copied().fold(0.0, f64::max),
            ratio: base.map(|base| median / base).filter(|ratio| ratio.is_finite()),
        })
    }
}

pub struct Results {
    kernel: String,
    cpus: usize,
    filesystem: String,
    rootless: bool,
    scale: f64,
    pub rounds: u32,
    pub contenders: Vec<(String, Family)>,
    /// In the order of the scenarios.
    pub figures: Vec<Figure>,
    /// What, and why.
    pub skipped: Vec<(String, String)>,
    causes: Vec<Cause>,
    pub progress: output::ProgressBar,
}

impl Results {
    pub fn new(directory: &Path, ids: Ids, scale: f64) -> Result<Self> {
        let filesystem = mount_table::kind_at(directory)?;
        if matches!(filesystem.as_str(), "tmpfs" | "ramfs" | "overlay")
            || filesystem.starts_with("fuse")
        {
            output::warn(format!(
                "the directory is on {filesystem}, which says little about a disk; choose another with --dir"
            ));
        }
        Ok(Self {
            kernel: host::kernel_release(),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            filesystem,
            rootless: ids != Ids::All,
            scale,
            rounds: 0,
            contenders: Vec::new(),
            figures: Vec::new(),
            skipped: Vec::new(),
            causes: Vec::new(),
            progress: output::progress("{msg}"),
        })
    }

    pub fn explain_by(&mut self, disk: &Disk) {
        self.causes = disk.causes(&self.filesystem);
    }

    /// Each cause, with the figures of this run that it has slowed.
    pub fn causes(&self) -> impl Iterator<Item = (Vec<&Figure>, &str)> {
        let slowed = |cause: &Cause| {
            Vec::from_iter(self.figures.iter().filter(|it| cause.figures.contains(&&*it.name)))
        };
        let causes = self.causes.iter().map(move |cause| (slowed(cause), &*cause.why));
        causes.filter(|(figures, _)| !figures.is_empty())
    }

    pub fn name(&self, contender: usize) -> &str {
        &self.contenders[contender].0
    }

    /// Those that the first contender is compared with. A yardstick counts where there is no other.
    pub fn rivals(&self) -> impl Iterator<Item = usize> {
        let is_choice = |&it: &usize| !self.contenders[it].1.is_yardstick();
        let others = 1..self.contenders.len();
        let has_choices = others.clone().any(|it| is_choice(&it));
        others.filter(move |it| is_choice(it) || !has_choices)
    }

    /// The overlays with the lowest median, unless all have the same.
    pub fn best(&self, figure: &Figure) -> Vec<usize> {
        let overlays =
            (0..self.contenders.len()).filter(|&it| self.contenders[it].1 != Family::Plain);
        let mut medians =
            Vec::from_iter(overlays.filter_map(|it| Some((it, figure.summary(it)?.median))));
        let lowest = medians.iter().map(|&(_, median)| median).fold(f64::INFINITY, f64::min);
        let best = Vec::from_iter(medians.extract_if(.., |it| it.1 == lowest).map(|it| it.0));
        if medians.is_empty() { Vec::new() } else { best }
    }

    pub fn is_empty(&self) -> bool {
        self.figures.is_empty()
    }

    pub fn show_progress(&self, step: &str) {
        match self.progress.is_hidden() {
            true => output::note(step),
            false => self.progress.set_message(step.to_owned()),
        }
    }

    pub fn skip(&mut self, what: &str, why: &str) {
        if self.skipped.iter().all(|(known, _)| known != what) {
            self.progress.suspend(|| output::warn(format!("skipping {what}: {why}")));
            self.skipped.push((what.to_owned(), why.to_owned()));
        }
    }

    pub fn record(&mut self, scenario: Scenario, contender: usize, samples: Vec<Sample>) {
        for Sample { name, title, unit, value } in samples {
            let value = match value {
                Value::Measured(value) => value,
                Value::Never => f64::INFINITY,
                Value::Unknown(why) => {
                    self.skip(&format!("\"{title}\""), why);
                    continue;
                }
            };
            let index =
                self.figures.iter().position(|figure| figure.name == name).unwrap_or_else(|| {
                    let samples = vec![Vec::new(); self.contenders.len()];
                    let index = self.figures.partition_point(|figure| figure.scenario <= scenario);
                    self.figures.insert(index, Figure { scenario, name, title, unit, samples });
                    index
                });
            self.figures[index].samples[contender].push(value);
        }
    }

    /// A contender that has failed must not be recommended for its earlier rounds.
    pub fn withdraw(&mut self, scenario: Scenario, contender: usize) {
        let figures = self.figures.iter_mut().filter(|figure| figure.scenario == scenario);
        figures.for_each(|figure| figure.samples[contender].clear());
        self.figures.retain(|figure| figure.samples.iter().any(|all| !all.is_empty()));
    }

    /// The conditions of the run, in one line.
    pub fn setting(&self) -> String {
        let user = if self.rootless { "rootless" } else { "as root" };
        let scale =
            if self.scale == 1.0 { String::new() } else { format!(", scale {}", self.scale) };
        let rounds = output::count(self.rounds.into(), "round", "rounds");
        let Self { kernel, cpus, filesystem, .. } = self;
        format!("Linux {kernel}, {cpus} CPUs, {filesystem}, {user}, {rounds}{scale}")
    }

    /// An infinite number becomes `null`.
    pub fn to_json(&self) -> serde_json::Value {
        let figure = |figure: &Figure| {
            let results = self.contenders.iter().enumerate().filter_map(|(index, (name, _))| {
                let Summary { median, least, most, ratio } = figure.summary(index)?;
                let samples = &figure.samples[index];
                let result = json!({"median": median, "min": least, "max": most, "ratio": ratio, "samples": samples});
                Some((name.clone(), result))
            });
            json!({
                "scenario": figure.scenario.name(),
                "name": figure.name,
                "title": figure.title,
                "unit": figure.unit.symbol(),
                "best": Vec::from_iter(self.best(figure).into_iter().map(|it| self.name(it))),
                "results": results.collect::<serde_json::Map<_, _>>(),
            })
        };
        let cause = |(figures, why): (Vec<&Figure>, &str)| json!({"figures": Vec::from_iter(figures.iter().map(|it| &it.name)), "why": why});
        json!({
            "causes": self.causes().map(cause).collect::<Vec<_>>(),
            "version": env!("CARGO_PKG_VERSION"),
            "kernel": self.kernel,
            "cpus": self.cpus,
            "filesystem": self.filesystem,
            "rootless": self.rootless,
            "scale": self.scale,
            "rounds": self.rounds,
            "contenders": self.contenders.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            "figures": self.figures.iter().map(figure).collect::<Vec<_>>(),
            "skipped": self.skipped.iter().map(|(what, why)| json!({"what": what, "why": why})).collect::<Vec<_>>(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_has_the_median_the_range_and_a_ratio_only_where_one_makes_sense() {
        let samples = vec![vec![4.0, 1.0, 2.0], vec![3.0, 9.0], vec![f64::INFINITY], vec![]];
        let figure = Figure {
            scenario: Scenario::Storm,
            name: "a".into(),
            title: "a".into(),
            unit: Unit::Millis,
            samples,
        };
        let digest =
            |index| figure.summary(index).map(|it| (it.median, it.least, it.most, it.ratio));
        assert_eq!(digest(0), Some((2.0, 1.0, 4.0, Some(1.0))));
        assert_eq!(digest(1), Some((6.0, 3.0, 9.0, Some(3.0))));
        assert_eq!(digest(2), Some((f64::INFINITY, f64::INFINITY, f64::INFINITY, None)));
        assert_eq!(digest(3), None);
    }
}
