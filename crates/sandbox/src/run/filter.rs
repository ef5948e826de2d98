//! The seccomp filter of a run, which holds a few rare system calls for [the listener](super::listener).

use std::io::{self, ErrorKind};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use host::ids::IdKind;
use host::{Error, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, seccomp_data, sock_filter};

use crate::sys;

/// The calls that can be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Sync,
    Syncfs,
    /// Only where it asks for a listener, of which a process can have one.
    Seccomp,
    Chown,
    Lchown,
    Fchown,
    Fchownat,
}

const HELD: [(&str, Call); 7] = [
    ("sync", Call::Sync),
    ("syncfs", Call::Syncfs),
    ("seccomp", Call::Seccomp),
    ("chown", Call::Chown),
    ("lchown", Call::Lchown),
    ("fchown", Call::Fchown),
    ("fchownat", Call::Fchownat),
];
const SET_USER: [&str; 3] = ["setuid", "setreuid", "setresuid"];
const SET_GROUP: [&str; 4] = ["setgid", "setregid", "setresgid", "setgroups"];

/// An AUDIT_ARCH, and the number that it has for the call of a name.
type Architecture = (u32, fn(&str) -> Option<u32>);

/// Older architectures have a second version of some calls, for ids of 32 bits.
fn find<Table: FromStr>(name: &str) -> Option<Table> {
    format!("{name}32").parse().or_else(|_| name.parse()).ok()
}

fn native(name: &str) -> Option<u32> {
    find::<syscalls::Sysno>(name).map(|call| call.id().cast_unsigned())
}

fn x86(name: &str) -> Option<u32> {
    find::<syscalls::x86::Sysno>(name).map(|call| call.id().cast_unsigned())
}

fn arm(name: &str) -> Option<u32> {
    find::<syscalls::arm::Sysno>(name).map(|call| call.id().cast_unsigned())
}

/// Those whose programs this machine may run.
fn architectures() -> Vec<Architecture> {
    match std::env::consts::ARCH {
        "x86_64" => vec![
            (0xc000_003e, native),
            (0xc000_003e, |name| Some(0x4000_0000 | native(name)?)), // x32
            (0x4000_0003, x86),
        ],
        "aarch64" => vec![(0xc000_00b7, native), (0x4000_0028, arm)],
        "x86" => vec![(0x4000_0003, native)],
        "arm" => vec![(0x4000_0028, native)],
        "riscv64" => vec![(0xc000_00f3, native)],
        "loongarch64" => vec![(0xc000_0102, native)],
        "powerpc64" => vec![(0xc000_0015, native)],
        "s390x" => vec![(0x8000_0016, native)],
        _ => Vec::new(),
    }
}

/// Tells which call the listener has received.
pub struct Calls(Vec<(u32, u32, Call)>);

impl Calls {
    pub fn new() -> Self {
        let of = |(arch, number): Architecture| {
            HELD.into_iter().filter_map(move |(name, call)| Some((arch, number(name)?, call)))
        };
        Self(architectures().into_iter().flat_map(of).collect())
    }

    pub fn find(&self, held: &seccomp_data) -> Option<Call> {
        self.0.iter().find(|it| (it.0, it.1) == (held.arch, held.nr.cast_unsigned())).map(|it| it.2)
    }
}

/// The kinds of id of which this user namespace has only root's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Lacking {
    pub users: bool,
    pub groups: bool,
}

impl Lacking {
    pub fn here() -> Self {
        let lacks = |kind: IdKind| matches!(&kind.map()[..], [only] if only.inside == (0..1));
        Self { users: lacks(IdKind::User), groups: lacks(IdKind::Group) }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Filter {
    pub holds_syncs: bool,
    /// The calls that name an id of these kinds are to succeed.
    pub lacking: Lacking,
}

fn step(code: u32, k: u32, [jt, jf]: [usize; 2]) -> sock_filter {
    sock_filter { code: code as u16, jt: jt as u8, jf: jf as u8, k }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_ABS, offset as u32, [0, 0])
}

/// Its lower half.
fn load_argument(index: usize) -> sock_filter {
    load(
        offset_of!(seccomp_data, args)
            + 8 * index
            + if cfg!(target_endian = "big") { 4 } else { 0 },
    )
}

fn answer(verdict: u32) -> sock_filter {
    step(BPF_RET, verdict, [0, 0])
}

/// As an error number of 0.
const SUCCEED: u32 = libc::SECCOMP_RET_ERRNO;

impl Filter {
    /// Filters the calls of this thread and of all that it starts, and returns the listener.
    pub fn install(self) -> Result<OwnedFd> {
        sys::install_filter_with_listener(&self.program(true)).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::ResourceBusy => "the container around this one has the only listener",
                _ => "use a kernel and a container that allow seccomp filters",
            };
            let loss = match self.lacking == Lacking::default() {
                true => "sync and syncfs are no barriers",
                false => "sync and syncfs are no barriers, and chown records nothing,",
            };
            Error::io(format!("{loss} in a run, which gets no seccomp listener"), error)
                .remedy(remedy)
        })
    }

    /// The calls about ids then succeed, and do nothing.
    pub fn install_without_listener(self) -> io::Result<()> {
        sys::install_filter(&self.program(false))
    }

    /// What to do once a call is known to be `call`. Going past the end allows it.
    fn rule(self, call: Call, has_listener: bool) -> Vec<sock_filter> {
        let hold = answer(if has_listener { libc::SECCOMP_RET_USER_NOTIF } else { SUCCEED });
        let owner = match call {
            Call::Sync | Call::Syncfs if self.holds_syncs && has_listener => return vec![hold],
            Call::Seccomp if has_listener => {
                let flag = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32;
                return vec![load_argument(1), step(BPF_JMP | BPF_JSET, flag, [0, 1]), hold];
            }
            Call::Sync | Call::Syncfs | Call::Seccomp => return Vec::new(),
            Call::Chown | Call::Lchown | Call::Fchown => 1,
            Call::Fchownat => 2,
        };
        // tar and dpkg give nearly every file to root, and the kernel can do that.
        let is = |id: u32, skipped: usize| step(BPF_JMP | BPF_JEQ, id, [skipped, 0]);
        let unless_known = |index| [load_argument(index), is(0, 2), is(u32::MAX, 1), hold];
        let ids = [(owner, self.lacking.users), (owner + 1, self.lacking.groups)];
        ids.into_iter().filter(|id| id.1).flat_map(|id| unless_known(id.0)).collect()
    }

    /// The kernel works out beforehand that every other call is allowed, so none of them runs this.
    fn program(self, has_listener: bool) -> Vec<sock_filter> {
        let held = HELD.map(|(name, call)| (name, self.rule(call, has_listener)));
        // With one id, none of these could change anything.
        let users = SET_USER.iter().filter(|_| self.lacking.users);
        let setters = users.chain(SET_GROUP.iter().filter(|_| self.lacking.groups));
        let mut rules = Vec::from_iter(held.into_iter().filter(|(_, rule)| !rule.is_empty()));
        rules.extend(setters.map(|&name| (name, vec![answer(SUCCEED)])));
        let mut program = Vec::new();
        for (arch, number) in architectures() {
            let mut of_arch = Vec::new();
            for (name, rule) in &rules {
                let Some(number) = number(name) else { continue };
                of_arch.push(load(offset_of!(seccomp_data, nr)));
                of_arch.push(step(BPF_JMP | BPF_JEQ, number, [0, rule.len()]));
                of_arch.extend(rule);
            }
            program.push(load(offset_of!(seccomp_data, arch)));
            program.push(step(BPF_JMP | BPF_JEQ, arch, [0, of_arch.len()]));
            program.extend(of_arch);
        }
        program.push(answer(libc::SECCOMP_RET_ALLOW));
        program
    }
}

/// Holds sync and syncfs, as a run does.
pub fn hold_syncs() -> Result<OwnedFd> {
    Filter { holds_syncs: true, ..Filter::default() }.install()
}

#[test]
fn each_jump_fits_and_each_name_is_that_of_a_call() {
    let filter = Filter { holds_syncs: true, lacking: Lacking { users: true, groups: true } };
    assert!(filter.program(true).len() / architectures().len() < 128);
    let names = HELD.iter().map(|it| &it.0).chain(&SET_USER).chain(&SET_GROUP);
    assert!(names.into_iter().all(|name| x86(name).is_some()));
    assert_eq!(x86("chown"), Some(212));
    assert_eq!(architectures()[0].1("fchownat"), Some(libc::SYS_fchownat as u32));
}
