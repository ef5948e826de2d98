//! The configuration files, which give mount options to mounts whose caller passes none.
//!
//! Options apply in this order, and a later one wins: the `[defaults]` of the machine's file and
//! of the user's, the command line, and then the `[overrides]` of the two files.

mod files;
mod parse;
mod setting;

use std::ffi::OsString;
use std::path::PathBuf;

use host::{Error, Result};
pub use setting::{Section, Setting};

#[derive(Debug, Default)]
pub struct Config {
    /// The files that were looked for.
    pub files: Vec<PathBuf>,
    /// In the order in which they apply.
    settings: Vec<Setting>,
    pub warnings: Vec<Error>,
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

    /// As `-o` would spell them.
    pub fn options(&self, section: Section) -> impl Iterator<Item = OsString> {
        let settings = self.in_force().filter(move |setting| setting.section == section);
        settings.filter_map(|setting| setting.option.as_ref().map(Into::into))
    }

    /// The last setting of each key.
    pub fn in_force(&self) -> impl Iterator<Item = &Setting> {
        let is_last = |&(index, setting): &(usize, &Setting)| {
            self.settings[index + 1..].iter().all(|later| later.key != setting.key)
        };
        self.settings.iter().enumerate().filter(is_last).map(|(_, setting)| setting)
    }
}
