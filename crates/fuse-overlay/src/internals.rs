//! What the benchmarks reach. No part of the API.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::node::Node;
use crate::ops::NewEntry;
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::FileType;
use crate::sys::process::Owner;
use crate::upper::FileSpec;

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
