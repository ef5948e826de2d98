//! Finding one path in a stack of layers, without a mount. No symlink or redirect is followed.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::fs::{Result, Stat};
use host::process::Owner;

use crate::format::names::Namespace;
use crate::{Exclusions, Inode, Layer, LayerPlace, OverrideTrust, Probe, Reading, Role};

/// One directory of one layer.
type Dir<'a> = (&'a Layer, Arc<dyn Inode>);

/// It has no layer at first.
#[derive(Default)]
pub struct View {
    /// Bottom first.
    layers: Vec<(Layer, Arc<dyn Inode>)>,
}

/// The entry that gives a path its attributes.
pub struct Viewed<'a> {
    pub layer: &'a Layer,
    pub stat: Stat,
    inode: Arc<dyn Inode>,
    /// `None` for a directory, which is `inode` itself.
    name: Option<OsString>,
}

impl Viewed<'_> {
    pub fn place(&self) -> LayerPlace<'_> {
        LayerPlace { inode: &*self.inode, entry: self.name.as_deref() }
    }

    pub fn open(&self) -> Result<Arc<dyn Inode>> {
        self.inode.open_at(self.name.as_deref(), host::fs::Access::Read)
    }
}

impl View {
    pub fn put_on_top(&mut self, path: PathBuf, root: Arc<dyn Inode>) -> Result<()> {
        let reading = Reading {
            namespace: Namespace::User,
            follow_redirects: true,
            lowers_change: false,
            trust: OverrideTrust::new(false, Owner::overflow()),
            exclusions: Exclusions::default(),
        };
        let layer = Layer::new(path, &*root, Role::Lower, Arc::new(reading))?;
        if layer.hides_all_below {
            self.layers.clear();
        }
        self.layers.push((layer, root));
        Ok(())
    }

    /// `path` is relative, and empty for the root.
    pub fn find(&self, path: &Path) -> Result<Option<Viewed<'_>>> {
        let mut dirs: Vec<Dir> = self.layers.iter().rev().map(|it| (&it.0, it.1.clone())).collect();
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            match step(&dirs, name)? {
                Step::Merged(next) => dirs = next,
                Step::File(file) => return Ok(names.peek().is_none().then_some(*file)),
            }
        }
        let shown = dirs.iter().find(|(_, dir)| !dir.is_implied()).or(dirs.first());
        let view = |(layer, inode): &Dir<'_>| layer.stat(inode.place());
        let Some((dir, stat)) = shown.zip(shown.map(view).transpose()?) else { return Ok(None) };
        Ok(Some(Viewed { layer: dir.0, stat, inode: dir.1.clone(), name: None }))
    }
}

enum Step<'a> {
    /// Topmost first, and empty if nothing has the name.
    Merged(Vec<Dir<'a>>),
    File(Box<Viewed<'a>>),
}

fn step<'a>(dirs: &[Dir<'a>], name: &OsStr) -> Result<Step<'a>> {
    let mut merged = Vec::new();
    for &(layer, ref parent) in dirs {
        match layer.probe(&**parent, name, true)? {
            Probe::Missing => {}
            Probe::Found(stat) if stat.is_dir() => {
                let dir = layer.open_subdir(&**parent, name)?;
                merged.push((layer, dir.clone()));
                if layer.dir_marks(&**parent, name, &*dir)?.opaque {
                    break;
                }
            }
            Probe::Found(stat) if merged.is_empty() => {
                let (inode, name) = (parent.clone(), Some(name.into()));
                return Ok(Step::File(Box::new(Viewed { layer, stat, inode, name })));
            }
            _ => break,
        }
    }
    Ok(Step::Merged(merged))
}
