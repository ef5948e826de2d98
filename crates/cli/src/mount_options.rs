//! The flags that every mounting command shares, and the help on mount options.

use std::cell::OnceCell;
use std::ffi::OsString;

use daemon::Setup;
use fuse_overlay::Options;
use host::{ErrorKind, Result};
use terminal::output;
use terminal::output::HEADING;

use crate::config::{Config, Section};

/// `-o` and the budget flags, to be flattened into a command's arguments.
#[derive(clap::Args, Debug)]
pub struct MountOptions {
    /// Mount options, separated by commas; `tricklefs mount --help` lists them
    #[arg(short = 'o', long = "options", value_name = "OPTIONS")]
    options: Vec<OsString>,
    #[command(flatten)]
    budget: BudgetFlags,
    #[arg(skip)]
    config: OnceCell<Config>,
}

impl MountOptions {
    /// Like [`for_mount`], with the budget flags after `-o`. The caller adds the layers.
    pub fn to_setup(&self) -> Result<Setup> {
        let config = Config::load()?;
        configured(self.config.get_or_init(|| config), &self.lists())
    }

    /// The flags and the files' overrides, to be set once more over options from elsewhere.
    pub fn overrides(&self) -> Vec<OsString> {
        let of_files = self.config.get().into_iter().flat_map(|it| it.options(Section::Overrides));
        self.lists().into_iter().chain(of_files).collect()
    }

    fn lists(&self) -> Vec<OsString> {
        // Quoted, so that a comma in the value cannot start another option.
        let flags =
            self.budget.settings().map(|(name, value)| format!("{name}=\"{value}\"").into());
        self.options.iter().cloned().chain(flags).collect()
    }
}

#[derive(clap::Args, Debug)]
pub struct BudgetFlags {
    /// The most bytes on their way to the disk, such as 1M
    #[arg(long, value_name = "SIZE", help_heading = BUDGET)]
    flush_inflight: Option<String>,
    /// The most bytes flushed per second, such as 64M
    #[arg(long, value_name = "SIZE", help_heading = BUDGET)]
    flush_rate: Option<String>,
    /// The most flush operations per second
    #[arg(long, value_name = "N", help_heading = BUDGET)]
    flush_iops: Option<String>,
    /// How long data may rest before it is flushed, such as 500ms
    #[arg(long, value_name = "TIME", help_heading = BUDGET)]
    flush_age: Option<String>,
    /// The backlog at which this mount's writers are slowed, such as 1.5G
    #[arg(long, value_name = "SIZE", help_heading = BUDGET)]
    max_dirty: Option<String>,
    /// The most disk space that the upper layer may take, such as 10G
    #[arg(long, value_name = "SIZE", help_heading = CAP)]
    max_size: Option<String>,
    /// The most files and directories that the upper layer may hold
    #[arg(long, value_name = "N", help_heading = CAP)]
    max_inodes: Option<String>,
}

pub const BUDGET: &str = "Writeback budget";
const CAP: &str = "Disk cap";

impl BudgetFlags {
    /// The flags that were given, as names and values of mount options.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let flags = [
            ("flush_inflight", &self.flush_inflight),
            ("flush_rate", &self.flush_rate),
            ("flush_iops", &self.flush_iops),
            ("flush_age", &self.flush_age),
            ("max_dirty", &self.max_dirty),
            ("max_size", &self.max_size),
            ("max_inodes", &self.max_inodes),
        ];
        flags.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)))
    }
}

/// The options of a mount: the arguments of each `-o`, between the defaults and the overrides of the
/// configuration files.
pub fn for_mount(lists: &[OsString]) -> Result<Setup> {
    configured(&Config::load()?, lists)
}

/// Reads the arguments of each `-o` and the environment alone.
pub fn parse(lists: &[OsString]) -> Result<Options> {
    configured(&Config::default(), lists).map(|setup| setup.options)
}

/// Also prints the warnings.
fn configured(config: &Config, lists: &[OsString]) -> Result<Setup> {
    let mut options = Options::new();
    let mut warnings: Vec<_> = config.warnings.iter().map(ToString::to_string).collect();
    warnings.iter().for_each(output::warn);
    config.options(Section::Defaults).try_for_each(|it| options.parse(it).map(drop))?;
    options.read_environment();
    warnings.extend(add(&mut options, lists)?);
    config.options(Section::Overrides).try_for_each(|it| options.parse(it).map(drop))?;
    Ok(Setup { options, warnings, ..Setup::default() })
}

/// Sets the arguments of each `-o`, and prints and returns the warnings.
pub fn add(options: &mut Options, lists: &[OsString]) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for list in lists {
        let new = options.parse(list).map_err(|error| error.with_kind(ErrorKind::Usage))?;
        warnings.extend(new.into_iter().inspect(|warning| output::warn(warning)));
    }
    Ok(warnings)
}

pub const SYNTAX: &str = r#"Mount options are separated by commas, and a later one wins. `\,`, `\:`, `\"` and `\\` stand for those characters, and a value in double quotes may hold commas. Relative paths start at the caller's directory. An unknown option gives a warning, and a bad value an error. A switch takes `on`, `off`, `1` or `0`, and its bare name means `on`.

A SIZE is written `4096`, `64M`, `64MiB` or `1.5g`, always in powers of 1024, and a TIME `500ms`, `30s`, `2m`, `1h` or as a number of seconds. `off` lifts a limit."#;

/// Every mount option, for `--help`.
pub fn help() -> String {
    const COLUMN: usize = 24;
    let mut help = format!("\n{SYNTAX}\n");
    for group in Options::REFERENCE {
        let title = group.title.to_lowercase();
        help += &format!("\n{HEADING}Mount options, {title}:{HEADING:#}\n");
        for option in group.options {
            let mut form = option.form.to_owned();
            if form.len() > COLUMN {
                form += &format!("\n  {:COLUMN$}", "");
            }
            help += &format!("  {form:COLUMN$}  {}\n", option.text);
        }
    }
    help
}
