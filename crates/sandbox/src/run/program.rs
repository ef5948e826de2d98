//! The command that a run starts: its arguments, environment, working directory and user.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use host::accounts::Table;
use host::{Context, Error, Result, bail, ensure};
use image_layers::Process;
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::account::{Account, Caller};
use super::job::Job;

/// What an image gets of the caller's environment: how to reach the terminal and the network.
const PASSED_ON: [&str; 7] =
    ["TERM", "http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];
/// apt gives up root to download, and stops when it finds that it has not. /dev is the run's own.
const APT_CONFIG: (&str, &str) = ("/dev/.apt.conf", "APT::Sandbox::User \"root\";\n");

type Variables = Vec<(OsString, OsString)>;

pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(|value| &**value)
    }

    fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    fn remove(&mut self, name: &str) {
        self.0.remove(OsStr::new(name));
    }
}

#[derive(Serialize, Deserialize)]
pub struct Program {
    /// Never empty.
    pub words: Vec<OsString>,
    pub image: Option<Process>,
    /// For `--user`.
    pub caller: Option<Caller>,
    /// What it gets of the caller's environment.
    inherited: Variables,
    /// From `--env`.
    given: Variables,
    callers_directory: Option<OsString>,
    /// From `--workdir`.
    directory: Option<OsString>,
    /// Whether setuid(2) succeeds and changes nothing.
    pub cannot_leave_root: bool,
}

/// From `NAME=VALUE`, or from a `NAME` that the caller has.
fn variable(text: &OsString) -> Result<Option<(OsString, OsString)>> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default();
    ensure!(!name.is_empty(), Usage, "--env {text:?} has no name"; "write NAME=VALUE, or NAME");
    Ok(parts.next().map(Into::into).or_else(|| env::var_os(name)).map(|value| (name.into(), value)))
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
        let is_passed_on =
            |name: &OsString| image.is_none() || PASSED_ON.iter().any(|it| name == it);
        Ok(Self {
            words,
            image: image.cloned(),
            caller: stays_user.then(Caller::current),
            inherited: env::vars_os().filter(|(name, _)| is_passed_on(name)).collect(),
            given: job
                .environment
                .iter()
                .filter_map(|it| variable(it).transpose())
                .collect::<Result<_>>()?,
            callers_directory: env::current_dir().ok().map(Into::into),
            directory: job.directory.map(Into::into),
            cannot_leave_root: false,
        })
    }

    /// `None` for plain root. `read` gives the table that the command has at a path.
    pub fn account(&self, read: impl Fn(&str) -> Table) -> Result<Option<Account>> {
        use super::account::{GROUPS, USERS};
        Ok(match (&self.caller, &self.image) {
            (Some(caller), _) => Some(caller.account(&read(USERS))),
            (None, Some(image)) => {
                Some(Account::of_image(&image.user, &read(USERS), &read(GROUPS))?)
            }
            (None, None) => None,
        })
    }

    pub fn environment(&self, account: Option<&Account>) -> Environment {
        let mut environment = Environment(self.inherited.iter().cloned().collect());
        match (&self.image, account) {
            (Some(image), Some(account)) => {
                environment.set("PATH", Process::DEFAULT_PATH);
                environment.set("HOME", &account.home);
                let own = image.environment.iter().filter_map(|entry| entry.split_once('='));
                own.for_each(|(name, value)| environment.set(name, value));
            }
            (_, Some(account)) => {
                _ = environment.0.entry("HOME".into()).or_insert(account.home.clone())
            }
            // The command is root, and tools such as dpkg refuse to run without root's PATH.
            (_, None) => {
                let usual = "/usr/local/bin:/usr/bin:/bin".as_ref();
                let mut path = environment.get("PATH").unwrap_or(usual).to_owned();
                for dir in ["/usr/local/sbin", "/usr/sbin", "/sbin"] {
                    if !env::split_paths(&path).any(|known| known == Path::new(dir)) {
                        path.push(format!(":{dir}"));
                    }
                }
                environment.set("PATH", path);
            }
        }
        environment.0.extend(self.given.iter().cloned());
        environment
    }

    /// Enters the working directory, and makes an image's if it is missing. Call it inside the new root.
    pub fn enter_directory(&self, environment: &mut Environment) -> Result<()> {
        let given = self.directory.as_deref().map(Path::new);
        if let Some(image) = self.image.as_ref().filter(|_| given.is_none_or(Path::is_relative)) {
            let dir = Path::new("/").join(&image.directory);
            fs::create_dir_all(&dir).and_then(|()| env::set_current_dir(&dir)).with_context(
                || format!("cannot enter the image's working directory {}", dir.display()),
            )?;
        } else if self.image.is_none()
            && self.callers_directory.as_ref().is_none_or(|dir| env::set_current_dir(dir).is_err())
        {
            environment.set("PWD", "/");
        }
        if let Some(dir) = given {
            env::set_current_dir(dir).map_err(|error| {
                Error::io(format!("cannot enter the --workdir {}", dir.display()), error)
                    .remedy("name a directory that the command has, or --bind one there")
            })?;
            environment.set("PWD", env::current_dir()?);
        }
        Ok(())
    }

    /// Call it inside the new root, once that is read-only if it `is_restricted`.
    pub fn command(&self, mut environment: Environment, is_restricted: bool) -> Result<Command> {
        if !self.given.iter().any(|(name, _)| name == "TMPDIR") {
            let is_read_only =
                |dir: &OsStr| is_restricted && rustix::fs::access(dir, Access::WRITE_OK).is_err();
            let is_lacking = |dir: &OsStr| self.image.is_none() && !Path::new(dir).is_dir();
            if environment.get("TMPDIR").is_some_and(|dir| is_lacking(dir) || is_read_only(dir)) {
                environment.remove("TMPDIR");
            }
            if environment.get("TMPDIR").is_none() && is_read_only("/tmp".as_ref()) {
                environment.set("TMPDIR", "/dev/shm");
            }
        }
        if self.cannot_leave_root
            && environment.get("APT_CONFIG").is_none()
            && Path::new("/etc/apt").is_dir()
        {
            fs::write(APT_CONFIG.0, APT_CONFIG.1)?;
            environment.set("APT_CONFIG", APT_CONFIG.0);
        }
        let words = [self.launcher(&mut environment), self.words.clone()].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_clear().envs(environment.0);
        Ok(command)
    }

    /// What goes before the command, so that a shell reads the image's scripts first.
    fn launcher(&self, environment: &mut Environment) -> Vec<OsString> {
        const SHELLS: [&[&str]; 2] = [&["/bin/bash", "--norc"], &["/bin/sh"]];
        let Some(image) = self.image.as_ref().filter(|it| !it.environment_scripts.is_empty())
        else {
            return Vec::new();
        };
        let Some(shell) = SHELLS.into_iter().find(|shell| Path::new(shell[0]).exists()) else {
            return Vec::new();
        };
        // `--env` wins over the scripts. Its values may be secrets, so they stay out of the arguments.
        let mut then = String::new();
        for (name, value) in &self.given {
            let Some(name) = name.to_str().filter(|it| Process::is_shell_variable(it)) else {
                continue;
            };
            environment.set(format!("GIVEN_{name}_"), value);
            if !then.contains(&format!(" {name}=")) {
                then += &format!("command export {name}=\"$GIVEN_{name}_\"; unset GIVEN_{name}_\n");
            }
        }
        image.launcher(shell, "", &then).into_iter().map(Into::into).collect()
    }
}
