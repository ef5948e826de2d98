//! The command line of fuse-overlayfs, which container engines and mount(8) use.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser};
use host::Result;

use crate::{mount_options, remount};

/// Mount an overlay, with the command line of fuse-overlayfs
///
/// Container engines and mount(8) call it so, and under the name `fuse-overlayfs` the program takes no
/// other form. After a failure nothing is mounted and the layers are unchanged.
#[derive(Parser)]
#[command(
    name = "tricklefs",
    version,
    args_override_self = true,
    override_usage = "tricklefs [-f] [-d] -o OPTIONS [SOURCE] MOUNTPOINT"
)]
pub struct Args {
    /// Mount options, separated by commas
    #[arg(short, value_name = "OPTIONS")]
    options: Vec<OsString>,
    /// Stay in the foreground
    #[arg(short)]
    foreground: bool,
    /// Log every request, in the foreground
    #[arg(short, long)]
    debug: bool,
    /// Serve requests on one thread
    #[arg(short)]
    single_threaded: bool,
    /// A directory, or /dev/fd/N for a FUSE descriptor that is already mounted. A word before it
    /// names the mount's source, and cannot be `mount` or `run`
    #[arg(value_name = "MOUNTPOINT", required = true)]
    first: PathBuf,
    #[arg(hide = true)]
    second: Option<PathBuf>,
}

const EXAMPLES: &str = "\
Examples:
  tricklefs -o lowerdir=app:base,upperdir=upper,workdir=work merged
  mount -t fuse.tricklefs overlay /merged -o lowerdir=/app:/base";

impl Args {
    /// Laying out the options' help would take a noticeable part of each mount's time.
    pub fn from_arguments(arguments: &[OsString]) -> Self {
        Self::try_parse_from(arguments).unwrap_or_else(|_| {
            let matches = Self::with_help().get_matches_from(arguments);
            Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
        })
    }

    fn with_help() -> clap::Command {
        Self::command().after_help(format!("{EXAMPLES}\n{}", mount_options::help()))
    }
}

pub fn run(args: Args) -> Result<()> {
    let Args { options: mut lists, foreground, debug, single_threaded, first, second } = args;
    if let Some(options) = remount::requested(&lists) {
        let is_from_mount = second.is_some() && is_from_mount_helper(&options.join(","));
        return remount::run(&options, second.as_ref().unwrap_or(&first), is_from_mount);
    }
    lists.extend(debug.then(|| "debug".into()));
    lists.extend(single_threaded.then(|| "threaded=0".into()));
    let mut setup = mount_options::for_mount(&lists)?;
    if second.is_some() && !first.as_os_str().is_empty() {
        setup.options = setup.options.source(&first);
    }
    let mountpoint = second.unwrap_or(first);
    if foreground || debug {
        return daemon::serve(setup, &mountpoint, || ());
    }
    daemon::spawn(setup, &mountpoint)
}

/// Whether the arguments are in this form, rather than one of `commands` or a slip for one.
pub fn recognises(arguments: &[OsString], commands: impl FnOnce() -> Vec<String>) -> bool {
    let [program, rest @ ..] = arguments else { return false };
    if Path::new(program).file_name() == Some(OsStr::new("fuse-overlayfs")) {
        return true;
    }
    let words: Vec<_> = rest.iter().map(|word| word.to_string_lossy()).collect();
    match &words[..] {
        [] => false,
        [first, ..] if first.starts_with("--") => first == "--debug",
        [first, ..] if first.starts_with('-') => !["-h", "-V"].contains(&&**first),
        // mount(8) calls like this, whatever the source is named.
        [source, _, flag, list] if flag == "-o" && is_from_mount_helper(list) => {
            source != "mount" && source != "run"
        }
        [first, others @ ..] => {
            let positionals = count_positionals(others) + 1;
            let resembles = |command: &String| {
                // A lone word is the mountpoint, unless it is exactly a command.
                let slips = if positionals == 1 { 0 } else { 1 + usize::from(command.len() > 4) };
                strsim::damerau_levenshtein(first, command) <= slips
            };
            others.iter().any(|word| word.starts_with("-o")) && !commands().iter().any(resembles)
        }
    }
}

fn is_from_mount_helper(list: &str) -> bool {
    list.starts_with("rw,") || list.starts_with("ro,")
}

fn count_positionals(words: &[impl AsRef<str>]) -> usize {
    let mut words = words.iter().map(AsRef::as_ref);
    let mut count = 0;
    while let Some(word) = words.next() {
        match word {
            "-o" => drop(words.next()),
            _ => count += usize::from(!word.starts_with('-')),
        }
    }
    count
}

#[cfg(test)]
mod tests {
    fn is_engine_form(line: &str) -> bool {
        let arguments: Vec<_> = line.split(' ').map(Into::into).collect();
        super::recognises(&arguments, || ["mount", "run", "sync", "status"].map(Into::into).into())
    }

    #[test]
    fn callers_of_fuse_overlayfs_are_recognised() {
        for line in [
            "tricklefs -o lowerdir=a merged",
            "tricklefs -olowerdir=a merged",
            "tricklefs -f -o lowerdir=a /dev/fd/3",
            "tricklefs merged -o lowerdir=a",
            "tricklefs mnt -o lowerdir=a",
            "tricklefs fun -o lowerdir=a",
            "tricklefs overlay /merged -o lowerdir=a,dev,suid",
            "tricklefs none /merged -o lowerdir=a",
            "tricklefs status /merged -o rw,lowerdir=a,dev,suid",
            "tricklefs runc /merged -o ro,lowerdir=a,dev,suid",
            "/usr/bin/fuse-overlayfs status",
        ] {
            assert!(is_engine_form(line), "{line}");
        }
    }

    #[test]
    fn commands_and_slips_for_them_are_not() {
        for line in [
            "tricklefs",
            "tricklefs --help",
            "tricklefs -V",
            "tricklefs stauts /merged",
            "tricklefs mount merged -o lowerdir=a",
            "tricklefs mount merged -o ro,lowerdir=a",
            "tricklefs mont -o lowerdir=a merged",
            "tricklefs moutn merged -o lowerdir=a",
            "tricklefs run -o volatile",
            "tricklefs run -- gcc -o x x.c",
            "tricklefs rnu -- gcc -o x x.c",
        ] {
            assert!(!is_engine_form(line), "{line}");
        }
    }
}
