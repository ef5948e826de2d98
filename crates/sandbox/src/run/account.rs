//! The user that the command runs as, where that is not simply root.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{env, fs};

use host::accounts::{self, Table};
use host::ids::IdKind;
use host::process::Owner;
use host::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

pub const USERS: &str = "/etc/passwd";
pub const GROUPS: &str = "/etc/group";

pub struct Account {
    pub uid: u32,
    pub gid: u32,
    /// `None` for the caller, who stays the owner of what root owns inside.
    groups: Option<Vec<u32>>,
    pub home: OsString,
}

/// Who has started a run with `--user`.
#[derive(Serialize, Deserialize)]
pub struct Caller {
    uid: u32,
    gid: u32,
    name: OsString,
    group: OsString,
    home: OsString,
}

impl Caller {
    /// Call it before `namespace::enter`.
    pub fn current() -> Self {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let (users, groups) = (Table::with_user(uid), Table::read(GROUPS));
        let row = users.find(&uid.to_string());
        let field = |known: Option<&OsStr>, variable: &str| {
            let fits = |it: &OsString| {
                !it.is_empty() && !it.as_bytes().iter().any(|it| b":\n".contains(it))
            };
            known.map(Into::into).filter(fits).or_else(|| env::var_os(variable).filter(fits))
        };
        let name = field(row.as_ref().map(|row| row.name), "USER").unwrap_or_else(|| "user".into());
        let home = field(row.as_ref().and_then(|row| row.home()), "HOME");
        let home = home.unwrap_or_else(|| ["/home/".as_ref(), &*name].join("".as_ref()));
        let group =
            groups.find(&gid.to_string()).map_or_else(|| name.clone(), |row| row.name.into());
        Self { uid, gid, name, group, home }
    }

    /// Where the tables inside have the caller's number, they decide.
    pub fn account(&self, users: &Table) -> Account {
        let home = home_in(users, self.uid).unwrap_or_else(|| self.home.clone());
        Account { uid: self.uid, gid: self.gid, groups: None, home }
    }

    /// The path and the new text of each table that lacks the caller.
    pub fn added_to(&self, users: Table, groups: Table) -> Vec<(&'static str, Vec<u8>)> {
        let (uid, gid) = (self.uid, self.gid);
        let (name, home) = (self.name.as_bytes(), self.home.as_bytes());
        let user = [name, format!(":x:{uid}:{gid}::").as_bytes(), home, b":/bin/sh\n"].concat();
        let group = [self.group.clone().into_vec(), format!(":x:{gid}:\n").into()].concat();
        let tables = [(USERS, users, uid, user), (GROUPS, groups, gid, group)].into_iter();
        let lacking = tables.filter(|(_, table, id, _)| table.find(&id.to_string()).is_none());
        // The first row of a name counts.
        lacking.map(|(path, table, _, row)| (path, [row, table.0].concat())).collect()
    }
}

fn home_in(users: &Table, uid: u32) -> Option<OsString> {
    users.find(&uid.to_string())?.home().filter(|home| !home.is_empty()).map(Into::into)
}

impl Account {
    /// From an image's `USER[:GROUP]`.
    pub fn of_image(text: &str, users: &Table, groups: &Table) -> Result<Self> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let user = if user.is_empty() { "0" } else { user };
        let unknown = |name, table| {
            format!("the image runs as {name}, whom its /etc/{table} lacks; try --user")
        };
        let row = users.find(user);
        let uid =
            row.as_ref().map(|row| row.id).or(user.parse().ok()).or((user == "root").then_some(0));
        let uid = uid.with_context(|| unknown(user, "passwd"))?;
        let home =
            home_in(users, uid).unwrap_or_else(|| if uid == 0 { "/root" } else { "/" }.into());
        if !group.is_empty() {
            let gid = groups.find(group).map(|row| row.id).or(group.parse().ok());
            let gid =
                gid.or((group == "root").then_some(0)).with_context(|| unknown(group, "group"))?;
            return Ok(Self { uid, gid, groups: Some(vec![gid]), home });
        }
        let gid = row.as_ref().and_then(|row| accounts::number(row.rest.first()?)).unwrap_or(0);
        let is_member = |list: &&OsStr| {
            row.as_ref()
                .is_some_and(|row| list.to_string_lossy().split(',').any(|name| name == row.name))
        };
        let others =
            groups.rows().filter(|row| row.rest.first().is_some_and(is_member)).map(|row| row.id);
        Ok(Self { uid, gid, groups: Some([gid].into_iter().chain(others).collect()), home })
    }

    /// The ids that it has in this user namespace, unless it is our own under another number.
    pub fn owner(&self) -> Option<Owner> {
        let exists =
            self.groups.is_some() && IdKind::User.has(self.uid) && IdKind::Group.has(self.gid);
        exists.then_some(Owner { uid: self.uid, gid: self.gid })
    }

    /// Makes this process the user. `exists` is whether it had an [owner](Self::owner) while /proc was ours.
    pub fn assume(&self, exists: bool) -> Result<()> {
        let (uid, gid, ours) = (self.uid, self.gid, Owner::current());
        if exists {
            let groups = self.groups.iter().flatten().filter(|&&group| IdKind::Group.has(group));
            match setgroups(&Vec::from_iter(groups.copied().map(Gid::from_raw))) {
                // A namespace with one id may not drop the caller's groups.
                Err(nix::errno::Errno::EPERM) => {}
                outcome => outcome?,
            }
            setgid(Gid::from_raw(gid))?;
            setuid(Uid::from_raw(uid))?;
        } else if (uid, gid) != (ours.uid, ours.gid) {
            ensure!(fs::exists("/proc/self/uid_map")?, Unsupported, "/proc is empty inside";
                "start the container with `--security-opt systempaths=unconfined`");
            // In a namespace inside this one, our own id can have any number.
            unshare(CloneFlags::CLONE_NEWUSER)?;
            IdKind::User.map_own(uid, ours.uid)?;
            IdKind::Group.map_own(gid, ours.gid)?;
        }
        Ok(())
    }
}
