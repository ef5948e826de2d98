//! One measurement, and the statistics that all figures share.

use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Unit {
    Micros,
    Millis,
    Kibibytes,
    Mebibytes,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Micros => "µs",
            Self::Millis => "ms",
            Self::Kibibytes => "KiB",
            Self::Mebibytes => "MiB",
        }
    }
}

pub enum Value {
    Measured(f64),
    /// The contender finished without doing what is timed.
    Never,
    /// This machine cannot tell, for the given reason.
    Unknown(&'static str),
}

impl Value {
    pub const UNCOUNTED: Self =
        Self::Unknown("counting unwritten pages needs cachestat, of Linux 6.5");

    /// `time`, if no byte was left `unwritten` after it.
    pub fn until_durable(unwritten: &std::io::Result<u64>, time: Duration) -> Self {
        match unwritten {
            Ok(0) => Self::Measured(time.as_secs_f64() * 1e3),
            Ok(_) => Self::Never,
            Err(_) => Self::UNCOUNTED,
        }
    }
}

/// One figure of one contender in one round.
pub struct Sample {
    pub name: String,
    pub title: String,
    pub unit: Unit,
    pub value: Value,
}

impl Sample {
    pub fn new(
        name: impl Into<String>,
        title: impl Into<String>,
        unit: Unit,
        value: Value,
    ) -> Self {
        Self { name: name.into(), title: title.into(), unit, value }
    }

    pub fn millis(name: impl Into<String>, title: impl Into<String>, time: Duration) -> Self {
        Self::new(name, title, Unit::Millis, Value::Measured(time.as_secs_f64() * 1e3))
    }

    pub fn micros(name: impl Into<String>, title: impl Into<String>, time: Duration) -> Self {
        Self::new(name, title, Unit::Micros, Value::Measured(time.as_secs_f64() * 1e6))
    }
}

/// `values` must not be empty.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    match value {
        f64::INFINITY => "not flushed".to_owned(),
        0.0 | 99.95.. => format!("{value:.0}"),
        9.995.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
