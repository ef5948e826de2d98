//! `run --ask`: the question at the end of a run.
//!
//! A run cannot leave its user namespace, and `apply` has to start outside. So the question is put by
//! a process that is forked before the run, and each answer is an ordinary command on the keep directory.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IsTerminal, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use fuse_overlay::Change;
use host::{Context, OrLog, Result, child, failure, namespace};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::Pid;
use sandbox::keep::{self, Keep};
use sandbox::run::{self, HeldSignals};
use serde::{Deserialize, Serialize};
use terminal::output;

/// With more changes than this, a patch would push their table off the screen.
const MOST_IN_A_PATCH: usize = 20;

#[derive(Serialize, Deserialize)]
struct Outcome {
    changes: usize,
    /// The entries of `/` that have changes.
    tops: Vec<OsString>,
}

pub struct Asker {
    pub keep: PathBuf,
    process: Pid,
    channel: PipeWriter,
}

struct Question {
    terminal: File,
    /// As the caller's shell had set them.
    settings: Termios,
    keep: PathBuf,
    /// Whether the keep directory was made for the question's sake.
    is_temporary: bool,
}

impl Asker {
    /// Call it before any thread is started.
    pub fn start(keep: Option<&Path>) -> Result<Self> {
        let terminal = match io::stdin().is_terminal() {
            true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
            false => File::open("/dev/tty"),
        };
        let terminal = terminal.map_err(|_| {
            failure!(Usage, "--ask needs a terminal"; "use --keep DIR, and then `diff` and `apply`")
        })?;
        let settings = tcgetattr(&terminal)?;
        let temporary = || {
            let parent = host::scratch::default_parent();
            let made = tempfile::Builder::new().prefix("tricklefs-changes.").tempdir_in(&parent);
            made.map(tempfile::TempDir::keep)
                .with_context(|| format!("cannot write to {}", parent.display()))
        };
        let (is_temporary, keep) =
            (keep.is_none(), keep.map_or_else(temporary, |dir| Ok(dir.into()))?);
        let (question, (mut reader, channel)) =
            (Question { terminal, settings, keep: keep.clone(), is_temporary }, io::pipe()?);
        let writer = channel.as_raw_fd();
        let process = child::fork(|| {
            drop(host::descriptors::take_descriptors(|number, _| number != writer));
            let mut wait = || {
                let (signals, mut message) = (HeldSignals::hold()?, Vec::new());
                reader.read_to_end(&mut message)?;
                signals.release()?;
                question.settle(serde_json::from_slice(&message).ok()).map(|()| 0)
            };
            run::status_of(wait())
        })?;
        Ok(Self { keep, process, channel })
    }

    /// Returns whether all went well. There are no `changes` after a failure.
    pub fn ask(mut self, changes: Option<&[Change]>) -> Result<bool> {
        if let Some(changes) = changes {
            let top = |it: &Change| it.path.iter().take(2).collect::<PathBuf>().into_os_string();
            let tops = std::collections::BTreeSet::from_iter(changes.iter().map(top));
            let outcome = Outcome { changes: changes.len(), tops: tops.into_iter().collect() };
            self.channel.write_all(&serde_json::to_vec(&outcome)?)?;
        }
        drop(self.channel);
        Ok(child::wait(self.process)? == 0)
    }
}

impl Question {
    fn settle(&self, outcome: Option<Outcome>) -> Result<()> {
        match outcome {
            Some(Outcome { changes: 0, .. }) if self.is_temporary => self.discard(),
            Some(Outcome { changes: 0, .. }) => Ok(()),
            Some(outcome) => self.put(&outcome),
            None if !self.is_temporary => Ok(()),
            None if keep::is_keep_directory(&self.keep) => {
                self.say_kept();
                Ok(())
            }
            None => {
                fs::remove_dir(&self.keep).or_debug("remove the keep directory");
                Ok(())
            }
        }
    }

    fn put(&self, outcome: &Outcome) -> Result<()> {
        let keep = Keep::open(&self.keep)?;
        let lowers = keep.options()?.unwrap_or_default().lowers;
        let can_apply = lowers.first().is_some_and(|lower| lower.is_dir());
        // `apply` takes / only in parts, and it is the user who now asks for all of them.
        let needs_paths = lowers == [Path::new("/")] && keep.overlaid()?.is_empty();
        let paths = if needs_paths { &outcome.tops[..] } else { &[] };
        let answers = Vec::from_iter(
            ["show", "apply", "keep", "discard"]
                .into_iter()
                .filter(|&it| it != "apply" || can_apply),
        );
        let offer = answers.iter().map(|it| format!("[{}]{}", &it[..1], &it[1..]));
        let offer = offer.collect::<Vec<_>>().join(", ");
        // The command may have left the terminal in any state, and keys that were meant for it.
        tcsetattr(&self.terminal, SetArg::TCSAFLUSH, &self.settings).or_debug("reset the terminal");
        rustix::io::ioctl_fionbio(&self.terminal, false).or_debug("wait on the terminal");
        let mut terminal = BufReader::new(&self.terminal);
        loop {
            // A user who has sent stderr elsewhere still has to see the question.
            let question = format!("tricklefs: {offer}? ");
            let asked = match io::stderr().is_terminal() {
                true => io::stderr().write_all(question.as_bytes()),
                false => fs::write("/dev/tty", &question)
                    .or_else(|_| io::stderr().write_all(question.as_bytes())),
            };
            let mut line = Vec::new();
            let has_line = asked
                .and_then(|()| terminal.read_until(b'\n', &mut line))
                .is_ok_and(|length| length > 0);
            let word = String::from_utf8_lossy(&line).trim().to_lowercase();
            let answer =
                answers.iter().copied().find(|it| !word.is_empty() && it.starts_with(&word));
            match if has_line { answer } else { Some("keep") } {
                Some("show") if outcome.changes <= MOST_IN_A_PATCH => {
                    _ = self.call(&["diff", "--stat", "--patch"], &[])?
                }
                Some("show") => _ = self.call(&["diff", "--stat"], &[])?,
                Some("apply") if self.call(&["apply"], paths)? => {
                    output::note("applied");
                    return if self.is_temporary { self.discard() } else { Ok(()) };
                }
                Some("keep") => {
                    self.say_kept();
                    return Ok(());
                }
                Some("discard") => return self.discard().inspect(|()| output::note("discarded")),
                _ => {}
            }
        }
    }

    /// Returns whether the command has succeeded. It says itself why not.
    fn call(&self, words: &[&str], paths: &[OsString]) -> Result<bool> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("tricklefs").args(words).arg("--").arg(&self.keep).args(paths);
        Ok(command.status().context("cannot start tricklefs")?.success())
    }

    fn say_kept(&self) {
        let dir = output::escape_path(&self.keep);
        output::note(format!("kept in {dir}, for `diff`, `apply`, `export` and `run --keep`"));
    }

    fn discard(&self) -> Result<()> {
        let keep = Keep::open(&self.keep)?;
        keep.lock()?;
        // Some of the files may belong to subordinate ids.
        namespace::enter()?;
        keep.remove()
    }
}
