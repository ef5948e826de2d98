//! Whether one contender has beaten another, and by how much.

use crate::results::Figure;
use crate::sample::Unit;

/// Ratios vary by about this much from one run to the next.
const TIE: f64 = 1.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Win,
    Loss,
    Tie,
}

#[derive(Clone, Copy)]
pub struct Comparison {
    /// Our median over theirs, so below 1 is better.
    pub ratio: f64,
    /// Three in four pairs of samples are in the order of the medians.
    is_steady: bool,
}

impl Comparison {
    /// `None` unless both have a finite median.
    pub fn of(figure: &Figure, us: usize, them: usize) -> Option<Self> {
        let [ours, theirs] = [us, them].map(|contender| figure.samples(contender));
        let middle =
            |contender| Some(figure.summary(contender)?.median).filter(|it| it.is_finite());
        let (our_median, their_median) = (middle(us)?, middle(them)?);
        let order = our_median.total_cmp(&their_median);
        let pairs = ours.iter().flat_map(|one| theirs.iter().map(|other| one.total_cmp(other)));
        let agreeing = pairs.filter(|&pair| pair == order).count();
        Some(Self {
            ratio: if order.is_eq() { 1.0 } else { our_median / their_median },
            is_steady: 4 * agreeing >= 3 * ours.len() * theirs.len(),
        })
    }

    /// The geometric mean, which is steady if a figure that went the same way is.
    pub fn of_all(figures: &[&Figure], us: usize, them: usize) -> Option<Self> {
        let all: Vec<_> = figures.iter().filter_map(|figure| Self::of(figure, us, them)).collect();
        let product = all.iter().map(|it| it.ratio).reduce(|product, ratio| product * ratio)?;
        let mean = Self { ratio: product.powf(1.0 / all.len() as f64), is_steady: false };
        let is_steady = all.iter().any(|it| it.is_steady && it.by_medians() == mean.by_medians());
        Some(Self { is_steady, ..mean })
    }

    pub fn by_medians(self) -> Outcome {
        match self.ratio {
            ratio if ratio > TIE => Outcome::Loss,
            ratio if ratio < 1.0 / TIE => Outcome::Win,
            _ => Outcome::Tie,
        }
    }

    /// `None` if the medians differ and the rounds disagree.
    pub fn outcome(self) -> Option<Outcome> {
        Some(self.by_medians()).filter(|&outcome| self.is_steady || outcome == Outcome::Tie)
    }

    /// The larger over the smaller, as in `2.5×`. `None` if the smaller is zero.
    pub fn factor(self) -> Option<String> {
        match self.ratio.max(1.0 / self.ratio) {
            f64::INFINITY => None,
            factor @ 9.95.. => Some(format!("{factor:.0}×")),
            factor => Some(format!("{factor:.1}×")),
        }
    }

    /// What we are, as in `2.5× slower`.
    pub fn in_words(self, unit: Unit) -> String {
        let is_time = matches!(unit, Unit::Micros | Unit::Millis);
        let word = match (self.by_medians(), is_time) {
            (Outcome::Tie, _) => return "the same".into(),
            (Outcome::Win, true) => "faster",
            (Outcome::Loss, true) => "slower",
            (Outcome::Win, false) => "less",
            (Outcome::Loss, false) => "more",
        };
        let factor = self.factor().map(|factor| factor + " ").unwrap_or_default();
        format!("{factor}{word}{}", if self.is_steady { "" } else { "?" })
    }
}
