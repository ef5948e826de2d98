//! The settings that the configuration files give to this user's mounts.

use super::finding::Finding;
use super::finding::Verdict::{Limit, Problem};
use crate::config::{Config, Setting};

pub fn examine() -> Vec<Finding> {
    let mut config = match Config::load() {
        Ok(config) => config,
        Err(error) => return vec![Finding::new("file", Problem, Err(error))],
    };
    let warnings = std::mem::take(&mut config.warnings);
    let warnings = warnings.into_iter().map(|warning| Finding::new("file", Limit, Err(warning)));
    let files = config.files.iter().map(|path| {
        let presence = if path.exists() { "present" } else { "absent" };
        Finding::new("file", Limit, Ok(format!("{} is {presence}", path.display())))
    });
    let settings = config.in_force().map(|Setting { section, key, value, origin, .. }| {
        Finding::new(key, Limit, Ok(format!("{value}, from [{}] at {origin}", section.name())))
    });
    files.chain(warnings).chain(settings).collect()
}
