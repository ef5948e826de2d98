//! The id maps of user namespaces.

use std::fmt::Display;
use std::ops::Range;
use std::sync::OnceLock;
use std::{fs, io};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IdKind {
    User,
    Group,
}

/// One line of a map.
#[derive(Clone, PartialEq, Eq)]
pub struct IdRange {
    pub inside: Range<u32>,
    /// As the reader's namespace numbers them, or its parent if the map is the reader's own.
    pub outside: Range<u32>,
}

const IDENTITY: IdRange = IdRange { inside: 0..u32::MAX, outside: 0..u32::MAX };

static SETTLED: OnceLock<[OnceLock<Vec<IdRange>>; 2]> = OnceLock::new();

/// Says that this process stays in its user namespace, so that each map need be read only once.
pub fn settle() {
    SETTLED.get_or_init(Default::default);
}

impl IdKind {
    pub fn name(self) -> &'static str {
        if self == Self::User { "uid" } else { "gid" }
    }

    pub fn map_of(self, pid: impl Display) -> io::Result<Vec<IdRange>> {
        fs::read_to_string(format!("/proc/{pid}/{}_map", self.name())).map(|text| parse(&text))
    }

    /// A kernel without user namespaces has no map to read.
    pub fn map(self) -> Vec<IdRange> {
        let read = || self.map_of("self").unwrap_or_else(|_| vec![IDENTITY]);
        SETTLED.get().map_or_else(read, |maps| maps[self as usize].get_or_init(read).clone())
    }

    /// Whether `id` exists in this user namespace.
    pub fn has(self, id: u32) -> bool {
        self.map().iter().any(|range| range.inside.contains(&id))
    }

    /// In a new user namespace, gives the id that this process had `outside` the number `inside`.
    pub fn map_own(self, inside: u32, outside: u32) -> io::Result<()> {
        if self == Self::Group {
            fs::write("/proc/self/setgroups", "deny")?;
        }
        fs::write(format!("/proc/self/{}_map", self.name()), format!("{inside} {outside} 1"))
    }
}

/// Whether some user is unmapped here.
pub fn in_user_namespace() -> bool {
    IdKind::User.map() != [IDENTITY]
}

/// Whether this is root outside any user namespace, who can give a file to anyone.
pub fn is_real_root() -> bool {
    rustix::process::geteuid().is_root() && !in_user_namespace()
}

/// This user's id outside its user namespace, inside which every rootless user is 0.
pub fn outer_uid() -> u32 {
    let uid = rustix::process::geteuid().as_raw();
    outward(uid, &IdKind::User.map()).unwrap_or(uid)
}

fn parse(map: &str) -> Vec<IdRange> {
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let [inside, outside] = [inside, outside].map(|first| first..first.saturating_add(count));
        Some(IdRange { inside, outside })
    };
    map.lines().filter_map(range).collect()
}

fn outward(id: u32, map: &[IdRange]) -> Option<u32> {
    let range = map.iter().find(|range| range.inside.contains(&id))?;
    range.outside.start.checked_add(id - range.inside.start)
}

#[test]
fn a_rootless_user_is_known_by_the_outer_id() {
    let map = parse("         0       1000          1\n         1     100000      65536\n");
    assert_eq!([0, 5, 70_000].map(|uid| outward(uid, &map)), [Some(1000), Some(100_004), None]);
}
