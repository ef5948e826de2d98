//! The user that the command runs as, where that is not simply root.

use std::ffi::{OsStr, OsString};
use std::fs::{self};
use std::io;
use std::process::Command;

use host::accounts::{self, Table};
use host::ids::IdKind;
use host::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use rustix::process::{getegid, geteuid};

use crate::sys;

#[derive(Clone)]
pub struct Account {
    uid: u32,
    gid: u32,
    /// `None` for the caller, who stays the owner of what root owns inside.
    groups: Option<Vec<u32>>,
}

impl Account {
    pub fn current() -> Self {
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups: None }
    }

    /// From an image's `USER[:GROUP]`. Call it inside the new root.
    pub fn of_image(text: &str) -> Result<Self> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let user = if user.is_empty() { "0" } else { user };
        let (users, groups) = (Table::read("/etc/passwd"), Table::read("/etc/group"));
        let unknown = |name, table| {
            format!("the image runs as {name}, whom its /etc/{table} lacks; try --user")
        };
        let row = users.find(user);
        let uid =
            row.as_ref().map(|row| row.id).or(user.parse().ok()).or((user == "root").then_some(0));
        let uid = uid.with_context(|| unknown(user, "passwd"))?;
        if !group.is_empty() {
            let gid = groups.find(group).map(|row| row.id).or(group.parse().ok());
            let gid =
                gid.or((group == "root").then_some(0)).with_context(|| unknown(group, "group"))?;
            return Ok(Self { uid, gid, groups: Some(vec![gid]) });
        }
        let gid = row.as_ref().and_then(|row| accounts::number(row.rest.first()?)).unwrap_or(0);
        let is_member = |list: &&OsStr| {
            row.as_ref()
                .is_some_and(|row| list.to_string_lossy().split(',').any(|name| name == row.name))
        };
        let others =
            groups.rows().filter(|row| row.rest.first().is_some_and(is_member)).map(|row| row.id);
        Ok(Self { uid, gid, groups: Some([gid].into_iter().chain(others).collect()) })
    }

    /// Call it inside the new root.
    pub fn home(&self) -> OsString {
        let users = Table::read("/etc/passwd");
        let home = users.find(&self.uid.to_string()).and_then(|row| row.home());
        home.filter(|home| !home.is_empty())
            .unwrap_or(if self.uid == 0 { "/root" } else { "/" }.as_ref())
            .into()
    }

    /// Has the command start as this user.
    pub fn assume_in(self, command: &mut Command) -> Result<()> {
        let Self { uid, gid, groups } = self;
        let (own_uid, own_gid) = (geteuid().as_raw(), getegid().as_raw());
        let is_us = (uid, gid) == (own_uid, own_gid);
        match groups {
            Some(mut groups) if IdKind::User.has(uid) && IdKind::Group.has(gid) => {
                groups.retain(|&group| IdKind::Group.has(group));
                let groups: Vec<_> = groups.into_iter().map(Gid::from_raw).collect();
                sys::before_exec(command, move || {
                    // A namespace with one id may not drop the caller's groups.
                    setgroups(&groups).or_else(|errno| {
                        if errno == nix::errno::Errno::EPERM { Ok(()) } else { Err(errno) }
                    })?;
                    setgid(Gid::from_raw(gid))?;
                    Ok(setuid(Uid::from_raw(uid))?)
                });
            }
            _ if is_us => {}
            // In a namespace inside this one, our own id can have any number.
            _ => {
                ensure!(fs::exists("/proc/self/uid_map")?, Unsupported,
                    "cannot run as user {uid} while /proc is empty inside";
                    "start the container with `--security-opt systempaths=unconfined`");
                sys::before_exec(command, move || -> io::Result<()> {
                    // Only then are the files in /proc/self ours.
                    nix::sys::prctl::set_dumpable(true)?;
                    unshare(CloneFlags::CLONE_NEWUSER)?;
                    IdKind::User.map_own(uid, own_uid)?;
                    IdKind::Group.map_own(gid, own_gid)
                });
            }
        }
        Ok(())
    }
}
