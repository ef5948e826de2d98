//! What the fuzz targets and the benchmarks reach. No part of the API.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use layer::format::names::{Marker, shown_xattr, stored_xattr};
use layer::format::{Note, Override, OwnerOverride, Redirect, acl, index};

use crate::node::Node;
use crate::ops::NewEntry;
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::FileType;
use crate::sys::process::Owner;
use crate::tree::check_name;
use crate::upper::FileSpec;

/// Gives `value` to every parser of xattr values, and panics if one breaks its promise.
pub fn parse_xattr_value(value: &[u8]) {
    if let Ok(note) = Note::parse(value) {
        assert_eq!(Note::parse(&note.encode()), Ok(note));
    }
    if let Ok(owner) = Override::parse(value) {
        assert_eq!(Override::parse(&owner.encode()), Ok(owner));
    }
    if let Some(extra) = index::parse_extra_links(value) {
        assert_eq!(index::parse_extra_links(&index::encode_extra_links(extra)), Some(extra));
    }
    let names = match Redirect::parse(value) {
        Ok(Redirect::Sibling(name)) => vec![name],
        Ok(Redirect::Absolute(path)) => path,
        Err(_) => Vec::new(),
    };
    assert!(names.iter().all(|name| check_name(name).is_ok()), "a redirect leaves the layers");
    let mapped = acl::map_acl(value, |uid| uid / 2, |gid| gid / 3);
    assert_eq!(acl::mode_bits(&mapped), acl::mode_bits(value));
    assert!(acl::mode_bits(value) <= 0o777 && acl::mode_without(value, 0o640) & !0o640 == 0);
    assert_eq!(acl::map_capability(value, |uid| uid), value);
}

/// Panics if `name`, set from inside a mount, could become a marker or read back as another name.
pub fn parse_xattr_name(name: &[u8]) {
    let name = OsStr::from_bytes(name);
    for mode in OwnerOverride::ALL.map(Some).into_iter().chain([None]) {
        if let Some(stored) = stored_xattr(name, mode) {
            assert_eq!(Marker::of(&stored), None);
            assert!(OwnerOverride::ALL.iter().all(|mode| mode.xattr() != &*stored));
            assert_eq!(shown_xattr(&stored, mode).as_deref(), Some(name));
        }
        assert!(Marker::of(name).is_none() || shown_xattr(name, mode).is_none());
    }
}

/// An overlay without a mount. Every method panics on an error.
pub struct Core(Arc<Overlay>);

pub struct File(Arc<Node>);

impl Core {
    pub fn open(options: &Options) -> Self {
        Self(Overlay::open(options, None).unwrap())
    }

    pub fn root(&self) -> File {
        File(self.0.tree.root.clone())
    }

    pub fn lookup(&self, dir: &File, name: &str) -> Option<File> {
        self.0.tree.lookup(&dir.0, name.as_ref()).unwrap().map(|entry| File(entry.node))
    }

    /// Looks every entry up, as READDIRPLUS does, and counts them.
    pub fn list(&self, dir: &File) -> usize {
        let mut count = 0;
        let listed = self.0.tree.read_dir(&dir.0, 0, |_| {
            count += 1;
            ControlFlow::Continue(())
        });
        listed.unwrap();
        count
    }

    pub fn create(&self, dir: &File, name: &str) -> File {
        let (kind, owner) = (FileType::RegularFile, Owner::current());
        let spec = FileSpec { kind, perm: 0o644, owner, rdev: 0, target: OsStr::new("") };
        File(self.0.create(&dir.0, name.as_ref(), &NewEntry { spec, umask: 0 }).unwrap().node)
    }

    pub fn unlink(&self, dir: &File, name: &str) {
        self.0.unlink(&dir.0, name.as_ref()).unwrap();
    }

    pub fn read(&self, file: &File, buffer: &mut [u8]) -> usize {
        crate::ops::read(&self.0.tree, &file.0, 0, buffer).unwrap()
    }

    pub fn write(&self, file: &File, data: &[u8]) -> usize {
        self.0.write(&file.0, 0, data, crate::ops::Writer::ROOT).unwrap()
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.0.drain(None).unwrap();
    }
}
