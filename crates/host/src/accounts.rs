//! Users, groups and subordinate ids.
//!
//! A static binary cannot load the modules behind getpwuid(3), and inside an image they would be
//! the image's. So the files are read here, and the system's own programs ask any other service.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use crate::OrLog;
use crate::ids::IdKind;

const LONGEST_TABLE: u64 = 16 << 20;

/// The text of /etc/passwd, /etc/group or /etc/subuid. What cannot be read counts as empty.
#[derive(Default)]
pub struct Table(pub Vec<u8>);

/// A user or a group.
pub struct Row<'a> {
    pub name: &'a OsStr,
    pub id: u32,
    /// A user's group, description, home and shell, or a group's members.
    pub rest: Vec<&'a OsStr>,
}

impl<'a> Row<'a> {
    pub fn home(&self) -> Option<&'a OsStr> {
        self.rest.get(2).copied()
    }
}

impl Table {
    pub fn read(path: impl AsRef<Path>) -> Self {
        let (path, mut text) = (path.as_ref(), Vec::new());
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        file.and_then(|file| file.take(LONGEST_TABLE).read_to_end(&mut text))
            .or_debug(format_args!("read {}", path.display()));
        Self(text)
    }

    fn printed_by(command: &mut Command) -> Self {
        Self(command.output().map_or(Vec::new(), |output| output.stdout))
    }

    /// A table that has the user, if this machine knows them.
    pub fn with_user(uid: u32) -> Self {
        let (local, uid) = (Self::read("/etc/passwd"), uid.to_string());
        match local.find(&uid) {
            Some(_) => local,
            None => Self::printed_by(Command::new("getent").args(["passwd", &uid])),
        }
    }

    fn lines(&self, separator: u8) -> impl Iterator<Item = Vec<&OsStr>> {
        let lines = self.0.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        lines.map(move |line| line.split(|&it| it == separator).map(OsStr::from_bytes).collect())
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.lines(b':').filter_map(|fields| {
            Some(Row { name: fields[0], id: number(fields.get(2)?)?, rest: fields[3..].into() })
        })
    }

    /// By name or by number.
    pub fn find(&self, key: &str) -> Option<Row<'_>> {
        let number = key.parse::<u32>().ok();
        self.rows().find(|row| number.map_or(row.name == key, |number| number == row.id))
    }

    /// From lines that end in an owner, a first id and a count. The kernel refuses ranges that
    /// overlap, so those are left out.
    fn ranges(&self, separator: u8, name: &OsStr, uid: u32) -> Vec<Range<u32>> {
        let mut ranges: Vec<Range<u32>> = Vec::new();
        for fields in self.lines(separator) {
            let [.., owner, first, count] = fields[..] else { continue };
            let (Some(first), Some(count @ 1..)) = (number(first), number(count)) else { continue };
            let Some(end) = first.checked_add(count) else { continue };
            let overlaps = ranges.iter().any(|other| other.start < end && first < other.end);
            if (owner == name || number(owner) == Some(uid)) && !overlaps {
                ranges.push(first..end);
            }
        }
        ranges
    }
}

pub fn number(field: &OsStr) -> Option<u32> {
    field.to_str()?.parse().ok()
}

/// The caller's.
pub fn subordinate_ids(kind: IdKind) -> Vec<Range<u32>> {
    let id = rustix::process::geteuid().as_raw();
    let (uid, users) = (id.to_string(), Table::with_user(id));
    let name = users.find(&uid).map_or(uid.as_ref(), |user| user.name);
    let local = Table::read(format!("/etc/sub{}", kind.name())).ranges(b':', name, id);
    if !local.is_empty() {
        return local;
    }
    let of_groups = (kind == IdKind::Group).then_some("-g");
    Table::printed_by(Command::new("getsubids").args(of_groups).arg(name)).ranges(b' ', name, id)
}

#[test]
fn ranges_are_found_by_name_or_number_and_bad_lines_are_skipped() {
    let table =
        "other:1:5\nme:100:10\n1000:200:5\nme:105:10\nme:300:0\nme:x:1\nme:4294967295:9\n\nme:400";
    assert_eq!(Table(table.into()).ranges(b':', "me".as_ref(), 1000), [100..110, 200..205]);
}
