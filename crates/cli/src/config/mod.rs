//! The configuration files, which give mount options to mounts whose caller passes none.
//!
//! Options apply in this order, and a later one wins: the `[defaults]` of the machine's file and
//! of the user's, the command line, and then the `[overrides]` of the two files.

mod files;
mod parse;

use std::path::PathBuf;

use fuse_overlay::Options;
use host::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Defaults,
    Overrides,
}

impl Section {
    pub fn name(self) -> &'static str {
        match self {
            Self::Defaults => "defaults",
            Self::Overrides => "overrides",
        }
    }
}

/// One key of a file.
#[derive(Debug)]
pub struct Setting {
    pub section: Section,
    pub key: String,
    /// The value as the file spells it.
    pub value: String,
    /// `FILE:LINE`
    pub origin: String,
    /// The same for `-o`. `None` takes back a flag that has no opposite.
    option: Option<String>,
}

#[derive(Debug, Default)]
pub struct Config {
    /// The files that were looked for.
    pub files: Vec<PathBuf>,
    /// In the order in which they apply.
    settings: Vec<Setting>,
    pub warnings: Vec<String>,
}

impl Config {
    /// Fails for a file that is there and cannot be understood, since it may hold a limit.
    pub fn load() -> Result<Self> {
        let mut config = Self { files: files::locations(), ..Self::default() };
        let usage = |error: Error| error.with_kind(host::ErrorKind::Usage);
        for path in &config.files {
            if let Some(text) = files::read(path, &mut config.warnings).map_err(usage)? {
                let settings = parse::settings(path, &text, &mut config.warnings);
                config.settings.extend(settings.map_err(usage)?);
            }
        }
        config.settings.sort_by_key(|setting| setting.section);
        Ok(config)
    }

    pub fn apply(&self, section: Section, options: &mut Options) -> Result<()> {
        let settings = self.in_force().filter(|setting| setting.section == section);
        for option in settings.filter_map(|setting| setting.option.as_ref()) {
            options.parse(option)?;
        }
        Ok(())
    }

    /// The last setting of each key.
    pub fn in_force(&self) -> impl Iterator<Item = &Setting> {
        let is_last = |&(index, setting): &(usize, &Setting)| {
            self.settings[index + 1..].iter().all(|later| later.key != setting.key)
        };
        self.settings.iter().enumerate().filter(is_last).map(|(_, setting)| setting)
    }
}
