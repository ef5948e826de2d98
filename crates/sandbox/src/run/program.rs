//! The command that a run starts: its arguments, environment, working directory and user.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use host::{Context, Result, bail};
use image_layers::Process;

use super::account::Account;
use super::job::Job;

const ROOTS_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What an image gets of the caller's environment: how to reach the terminal and the network.
const PASSED_ON: [&str; 7] =
    ["TERM", "http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

pub struct Program {
    /// Never empty.
    pub words: Vec<OsString>,
    image: Option<Process>,
    /// The caller, for `--user`.
    caller: Option<Account>,
    directory: Option<PathBuf>,
}

impl Program {
    /// Call it before `namespace::enter`, while the caller is still themselves.
    pub fn new(job: &Job, stays_user: bool, image: Option<&Process>) -> Result<Self> {
        let owned = |words: &[String]| words.iter().map(OsString::from).collect::<Vec<_>>();
        let (mut words, default) = match (job.entrypoint, image) {
            (Some(program), _) => {
                (Vec::from_iter((!program.is_empty()).then(|| program.to_owned())), Vec::new())
            }
            // An empty word is how a Dockerfile takes an entrypoint away.
            (None, Some(image)) if image.entrypoint == [""] => (Vec::new(), owned(&image.command)),
            (None, Some(image)) => (owned(&image.entrypoint), owned(&image.command)),
            (None, None) => Default::default(),
        };
        words.extend(if job.command.is_empty() { default } else { job.command.into() });
        if words.is_empty() {
            let lack =
                if image.is_some() { "the image has no command" } else { "there is no command" };
            bail!(Usage, "{lack}"; "give one after --");
        }
        let caller = stays_user.then(Account::current);
        Ok(Self { words, image: image.cloned(), caller, directory: env::current_dir().ok() })
    }

    /// Makes the image's working directory, if that is missing. Call it inside the new root.
    pub fn make_directory(&self) -> Result<()> {
        let Some(image) = &self.image else { return Ok(()) };
        let dir = Path::new("/").join(&image.directory);
        fs::create_dir_all(&dir)
            .with_context(|| format!("cannot make the image's working directory {}", dir.display()))
    }

    /// Enters the working directory too. Call it inside the new root.
    pub fn command(&self, writable: &[PathBuf]) -> Result<Command> {
        let launcher = self.image.as_ref().map_or(Vec::new(), launcher);
        let words = [&launcher[..], &self.words].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        let account = match &self.image {
            Some(image) => Some(self.as_in_image(&mut command, image)?),
            None => {
                self.as_outside(&mut command);
                self.caller.clone()
            }
        };
        account.map_or(Ok(()), |account| account.assume_in(&mut command))?;
        let temporary = if self.image.is_some() { "/tmp".into() } else { env::temp_dir() };
        if !writable.is_empty() && !writable.iter().any(|dir| temporary.starts_with(dir)) {
            command.env("TMPDIR", "/dev/shm");
        }
        Ok(command)
    }

    fn as_outside(&self, command: &mut Command) {
        if self.directory.as_ref().is_none_or(|dir| env::set_current_dir(dir).is_err()) {
            command.env("PWD", "/");
        }
        if env::var_os("TMPDIR").is_some_and(|dir| !Path::new(&dir).is_dir()) {
            command.env_remove("TMPDIR");
        }
        if self.caller.is_some() {
            return;
        }
        // The command is root, and tools such as dpkg refuse to run without root's PATH.
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        for dir in ["/usr/local/sbin", "/usr/sbin", "/sbin"] {
            if !env::split_paths(&path).any(|known| known == Path::new(dir)) {
                path.push(format!(":{dir}"));
            }
        }
        command.env("PATH", path);
    }

    fn as_in_image(&self, command: &mut Command, image: &Process) -> Result<Account> {
        let dir = Path::new("/").join(&image.directory);
        env::set_current_dir(&dir).with_context(|| {
            format!("cannot enter the image's working directory {}", dir.display())
        })?;
        let account = self.caller.clone().map_or_else(|| Account::of_image(&image.user), Ok)?;
        command.env_clear().env("PATH", ROOTS_PATH).env("HOME", account.home());
        command.envs(PASSED_ON.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.envs(image.environment.iter().filter_map(|entry| entry.split_once('=')));
        Ok(account)
    }
}

/// What goes before the command, so that a shell reads the image's scripts first. Call it inside the new root.
fn launcher(image: &Process) -> Vec<OsString> {
    // Apptainer reads them with a shell of its own that has much of bash, and goes on after an error.
    const SCRIPT: &str = r#"alias source='command .'
        read_all() { for script in "$1"/*.sh; do [ ! -f "$script" ] || command . "$script"; done; }
        read_all "$1"; shift; exec "$@""#;
    const SHELLS: [&[&str]; 2] = [&["/bin/bash", "--norc"], &["/bin/sh"]];
    let scripts = &*image.environment_scripts;
    let shell =
        SHELLS.into_iter().find(|shell| !scripts.is_empty() && Path::new(shell[0]).exists());
    shell.map_or(Vec::new(), |shell| {
        shell.iter().chain(&["-c", SCRIPT, "tricklefs", scripts]).map(Into::into).collect()
    })
}
