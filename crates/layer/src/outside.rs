//! A helper outside the user namespace, for the groups and ACL entries that have no number inside.

use std::ffi::OsStr;
use std::io::{self};
use std::os::fd::{AsFd, OwnedFd};

use host::descriptors;
use host::fs::{Access, Errno, Handle, Result, XattrFlags};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};

use crate::AsPlace;
use crate::format::names::{ACCESS_ACL, DEFAULT_ACL};

/// The longest xattr, and the bytes before it.
const LONGEST: usize = (64 << 10) + 4;
const GROUP: u8 = 0;
const SET_GROUP: u8 = 1;
const ACL: u8 = 2;
const SET_ACL: u8 = 3;
const ACLS: [&str; 2] = [ACCESS_ACL, DEFAULT_ACL];

/// The way to a process that has stayed outside the user namespace in which an apply runs.
///
/// Inside, a user's other groups cannot be named, nor the ids in most ACLs. With a helper, files
/// keep those. Make the [pair](Self::pair), have a child process [serve](Self::serve) one end, and
/// then enter the namespace.
#[derive(Debug)]
pub struct Outside(OwnedFd);

impl Outside {
    /// The end for [`Layers::helped_by`](crate::Layers::helped_by), and the helper's.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), Self(theirs)))
    }

    /// Answers requests until the other end is closed.
    pub fn serve(self) -> io::Result<()> {
        while let (request, Some(file)) = self.receive()? {
            let reply = match Handle::adopt(file).and_then(|file| answer(&file, &request)) {
                Ok(value) => [&0_i32.to_le_bytes()[..], &value].concat(),
                Err(errno) => errno.raw_os_error().to_le_bytes().into(),
            };
            send(&self.0, &reply, SendFlags::NOSIGNAL)?;
        }
        Ok(())
    }

    fn receive(&self) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut message = vec![0; LONGEST];
        let (length, mut files) = descriptors::receive(&self.0, &mut message)?;
        message.truncate(length);
        Ok((message, files.pop()))
    }

    fn ask(&self, file: impl AsPlace, request: u8, name: &str, value: &[u8]) -> Result<Vec<u8>> {
        let file = file.as_place().on_disk().ok_or(Errno::OPNOTSUPP)?.open(Access::Path)?;
        let message = [&[request, u8::from(name == DEFAULT_ACL)], value].concat();
        // EPIPE would pass for a closed stdout, of which a command says nothing.
        descriptors::send(&self.0, &message, &[file.as_fd()]).or(Err(Errno::CONNRESET))?;
        let reply = self.receive()?.0;
        let (errno, value) = reply.split_first_chunk().ok_or(Errno::CONNRESET)?;
        match i32::from_le_bytes(*errno) {
            0 => Ok(value.into()),
            errno => Err(Errno::from_raw_os_error(errno)),
        }
    }

    pub fn group(&self, file: impl AsPlace) -> Result<u32> {
        number(&self.ask(file, GROUP, "", &[])?)
    }

    pub fn set_group(&self, file: impl AsPlace, group: u32) -> Result<()> {
        self.ask(file, SET_GROUP, "", &group.to_le_bytes()).map(drop)
    }

    /// Empty if the file has none.
    pub fn acl(&self, file: impl AsPlace, name: &str) -> Result<Vec<u8>> {
        self.ask(file, ACL, name, &[])
    }

    pub fn set_acl(&self, file: impl AsPlace, name: &str, acl: &[u8]) -> Result<()> {
        self.ask(file, SET_ACL, name, acl).map(drop)
    }
}

impl AsFd for Outside {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn number(bytes: &[u8]) -> Result<u32> {
    bytes.try_into().map(u32::from_le_bytes).map_err(|_| Errno::PROTO)
}

fn answer(file: &Handle, request: &[u8]) -> Result<Vec<u8>> {
    let (&[request, acl], value) = request.split_first_chunk().ok_or(Errno::PROTO)?;
    let name = OsStr::new(ACLS.get(usize::from(acl)).ok_or(Errno::PROTO)?);
    match request {
        GROUP => Ok(file.stat()?.gid.to_le_bytes().into()),
        SET_GROUP => file.chown(None, Some(number(value)?)).map(|()| Vec::new()),
        ACL => Ok(file.place().xattr(name)?.unwrap_or_default()),
        SET_ACL => file.set_xattr(name, value, XattrFlags::empty()).map(|()| Vec::new()),
        _ => Err(Errno::PROTO),
    }
}
