//! The file names and xattr names that have a meaning in a layer.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use host::fs::NAME_MAX;

use crate::format::OwnerOverride;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
pub const OPAQUE_FILE: &str = ".wh..wh..opq";
pub const FOREIGN_OPAQUE: &str = "user.fuseoverlayfs.opaque";
const FOREIGN_ORIGIN: &str = "user.fuseoverlayfs.origin";
pub const ACCESS_ACL: &str = "system.posix_acl_access";
pub const DEFAULT_ACL: &str = "system.posix_acl_default";
/// The machine's policy gives it, by where a file is.
pub const SECURITY_LABEL: &str = "security.selinux";
pub const CAPABILITY: &str = "security.capability";

/// Stands for the xattrs of a file whose names are too many to list. No xattr has this name.
pub const UNLISTED: &str = "";
const OVERRIDE_PREFIX: &[u8] = b"user.containers.override_";
const FOREIGN_PREFIXES: [&[u8]; 3] =
    [b"user.fuseoverlayfs.", b"security.fuseoverlayfs.", OVERRIDE_PREFIX];
const ESCAPE: &[u8] = b"overlay.";

fn join(parts: &[&[u8]]) -> OsString {
    OsString::from_vec(parts.concat())
}

/// The name that the whiteout file `name` hides.
pub fn hidden_by(name: &OsStr) -> Option<&OsStr> {
    name.as_bytes().strip_prefix(WHITEOUT_PREFIX).map(OsStr::from_bytes)
}

/// Whether this is the `user.` xattr in which a layer records one of another namespace.
pub fn is_recorded(stored: &OsStr) -> bool {
    stored.as_bytes().starts_with(OVERRIDE_PREFIX)
}

pub fn is_acl(name: &OsStr) -> bool {
    name == ACCESS_ACL || name == DEFAULT_ACL
}

pub fn looks_like_whiteout(name: &OsStr) -> bool {
    hidden_by(name).is_some()
}

/// The whiteout file for `name`, unless that would be too long.
pub fn whiteout_file(name: &OsStr) -> Option<OsString> {
    Some(join(&[WHITEOUT_PREFIX, name.as_bytes()])).filter(|file| file.len() <= NAME_MAX)
}

/// Where overlay markers live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Namespace {
    Trusted,
    User,
}

impl Namespace {
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Trusted => "trusted.overlay.",
            Self::User => "user.overlay.",
        }
    }

    pub fn xattr(self, marker: Marker) -> OsString {
        join(&[self.prefix().as_bytes(), marker.suffix().as_bytes()])
    }

    fn split(name: &[u8]) -> Option<(Self, &[u8])> {
        [Self::Trusted, Self::User]
            .into_iter()
            .find_map(|space| Some((space, name.strip_prefix(space.prefix().as_bytes())?)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    Opaque,
    Redirect,
    Metacopy,
    Whiteout,
    Origin,
    Nlink,
    Note,
}

impl Marker {
    const ALL: [Self; 7] = {
        use Marker::*;
        [Opaque, Redirect, Metacopy, Whiteout, Origin, Nlink, Note]
    };

    fn suffix(self) -> &'static str {
        match self {
            Self::Opaque => "opaque",
            Self::Redirect => "redirect",
            Self::Metacopy => "metacopy",
            Self::Whiteout => "whiteout",
            Self::Origin => "origin",
            Self::Nlink => "nlink",
            Self::Note => "tricklefs",
        }
    }

    /// Which marker the stored xattr `name` is.
    pub fn of(name: &OsStr) -> Option<(Namespace, Self)> {
        let (space, suffix) = match name.as_bytes() {
            _ if name == FOREIGN_OPAQUE => return Some((Namespace::User, Self::Opaque)),
            _ if name == FOREIGN_ORIGIN => return Some((Namespace::User, Self::Origin)),
            other => Namespace::split(other)?,
        };
        let mut all = Self::ALL.into_iter();
        all.find(|marker| marker.suffix().as_bytes() == suffix).map(|marker| (space, marker))
    }
}

impl OwnerOverride {
    pub const ALL: [Self; 3] = [Self::Security, Self::Containers, Self::Legacy];

    pub fn xattr(self) -> &'static OsStr {
        OsStr::new(match self {
            Self::Security => "security.fuseoverlayfs.override_stat",
            Self::Containers => "user.containers.override_stat",
            Self::Legacy => "user.fuseoverlayfs.override_stat",
        })
    }
}

/// Every stored name that is a marker, or records an owner.
pub fn of_overlays() -> impl Iterator<Item = OsString> {
    let own =
        [Namespace::Trusted, Namespace::User].map(|it| Marker::ALL.map(|marker| it.xattr(marker)));
    let foreign = [FOREIGN_OPAQUE, FOREIGN_ORIGIN].map(OsStr::new);
    let foreign = foreign.into_iter().chain(OwnerOverride::ALL.map(OwnerOverride::xattr));
    own.into_iter().flatten().chain(foreign.map(Into::into))
}

/// Whether a layer in this mode keeps `name` behind a prefix, having no right to set it.
fn is_protected(name: &[u8], mode: Option<OwnerOverride>) -> bool {
    mode == Some(OwnerOverride::Containers)
        && (name.starts_with(b"security.") || name.starts_with(b"trusted."))
}

/// Whether fuse-overlayfs or an engine keeps a record of its own in the xattr `name`.
pub fn is_foreign(name: &[u8]) -> bool {
    FOREIGN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// How a layer stores the xattr that programs know as `shown`. `None` if they may not use it.
pub fn stored_xattr(shown: &OsStr, mode: Option<OwnerOverride>) -> Option<Cow<'_, OsStr>> {
    let name = shown.as_bytes();
    if is_foreign(name) {
        None
    } else if let Some((space, rest)) = Namespace::split(name) {
        Some(join(&[space.prefix().as_bytes(), ESCAPE, rest]).into())
    } else if is_protected(name, mode) {
        Some(join(&[OVERRIDE_PREFIX, name]).into())
    } else {
        Some(shown.into())
    }
}

/// The inverse of [`stored_xattr`]. `None` for a marker.
pub fn shown_xattr(stored: &OsStr, mode: Option<OwnerOverride>) -> Option<OsString> {
    let name = stored.as_bytes();
    let shown = match (Namespace::split(name), name.strip_prefix(OVERRIDE_PREFIX)) {
        (Some((space, rest)), _) => join(&[space.prefix().as_bytes(), rest.strip_prefix(ESCAPE)?]),
        (None, Some(rest)) => join(&[rest]),
        (None, None) => stored.into(),
    };
    (stored_xattr(&shown, mode)? == stored).then_some(shown)
}
