//! The flags that every mounting command shares, and the help on mount options.

use std::cell::OnceCell;
use std::ffi::OsString;

use fuse_overlay::Options;
use host::{ErrorKind, Result};

use crate::config::{Config, Section};
use crate::logging;
use crate::output::HEADING;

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
    pub fn to_options(&self) -> Result<Options> {
        let config = Config::load()?;
        configured(self.config.get_or_init(|| config), &self.lists())
    }

    /// Sets the flags and the files' overrides once more, over options that came from elsewhere.
    /// It repeats no warning.
    pub fn reassert(&self, options: &mut Options) -> Result<()> {
        for list in self.lists() {
            options.parse(list)?;
        }
        self.config.get().map_or(Ok(()), |config| config.apply(Section::Overrides, options))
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

const BUDGET: &str = "Writeback budget";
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
pub fn for_mount(lists: &[OsString]) -> Result<Options> {
    configured(&Config::load()?, lists)
}

fn configured(config: &Config, lists: &[OsString]) -> Result<Options> {
    let mut options = Options::new();
    config.warnings.iter().cloned().for_each(logging::warn_of_mount);
    config.apply(Section::Defaults, &mut options)?;
    let mut options = parse_onto(options, lists)?;
    config.apply(Section::Overrides, &mut options)?;
    Ok(options)
}

/// Reads the arguments of each `-o` and the environment alone, and prints any warnings.
pub fn parse(lists: &[OsString]) -> Result<Options> {
    parse_onto(Options::new(), lists)
}

fn parse_onto(mut options: Options, lists: &[OsString]) -> Result<Options> {
    options.read_environment();
    for list in lists {
        options
            .parse(list)
            .map_err(|error| error.with_kind(ErrorKind::Usage))?
            .into_iter()
            .for_each(logging::warn_of_mount);
    }
    Ok(options)
}

/// Every mount option, for `--help`.
pub fn help() -> String {
    const COLUMN: usize = 24;
    let mut help = String::new();
    for group in Options::REFERENCE {
        let title = group.title.to_lowercase();
        help += &format!("\n{HEADING}Mount options, {title}:{HEADING:#}\n");
        for option in group.options {
            let equals = if option.value.is_empty() { "" } else { "=" };
            let mut form = format!("{}{equals}{}", option.names.join(", "), option.value);
            if form.len() > COLUMN {
                form += &format!("\n  {:COLUMN$}", "");
            }
            help += &format!("  {form:COLUMN$}  {}\n", option.summary);
        }
    }
    help
}
