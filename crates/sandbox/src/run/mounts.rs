//! The mounts that a run's flags ask for: `--bind`, `--overlay` with its caches, and the caller's name.

use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use host::fs::Handle;
use host::process::Owner;
use host::{Context, OrLog, Result, bail, ensure};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive};
use serde::{Deserialize, Serialize};

use super::binds::Bind;
use super::caches::Cache;
use super::root::{MOUNT_POINTS, make_tree_read_only};
use super::tree::{Tree, join};

#[derive(Serialize, Deserialize)]
pub struct Mounts {
    pub binds: Vec<Bind>,
    /// The only directories that can be changed, unless there are none.
    pub writable: Vec<OsString>,
    /// Where the overlay with the caches is mounted, if some directories are `writable`.
    pub discarded: OsString,
    /// The run's own directories, which no bind shows.
    pub hidden: Vec<OsString>,
}

/// What a command needs beside the flags. Each gives way to a bind at or above it.
pub struct Needs {
    pub home: Option<PathBuf>,
    pub caches: Vec<Cache>,
    /// Of a home or a cache that has to be made.
    pub owner: Option<Owner>,
    /// Files of this machine, each with the path that it has inside.
    pub files: Vec<(PathBuf, &'static str)>,
}

enum Source<'a> {
    Bind(&'a Bind),
    /// Opened before any mount can cover it.
    Overlay(Handle),
    File(PathBuf),
}

impl Mounts {
    pub fn attach(&self, tree: &Tree, needs: Needs) -> Result<()> {
        let mut planned = Vec::new();
        for bind in &self.binds {
            let target = tree.resolve(bind.target.as_ref()).with_context(|| cannot_bind(bind))?;
            planned.push((target, Source::Bind(bind)));
        }
        for dir in &self.writable {
            let cannot_overlay = || format!("cannot overlay {}", dir.display());
            let target = tree.resolve(dir.as_ref()).with_context(cannot_overlay)?;
            let source = Handle::open_root(&tree.outside(&target)).with_context(cannot_overlay)?;
            planned.push((target, Source::Overlay(source)));
        }
        for (at, (target, source)) in planned.iter().enumerate().take(self.binds.len()) {
            let is_same = |other: &Source| matches!((source, other), (Source::Bind(a), Source::Bind(b)) if a == b);
            ensure!(planned[at + 1..].iter().all(|it| it.0 != *target || is_same(&it.1)), InvalidInput,
                "{} is the target of a --bind, and of another or of --overlay", target.display();
                "leave one of them out");
        }
        let needed = self.plan(tree, needs, &planned)?;
        planned.extend(needed);
        planned.sort_by_key(|(target, _)| target.components().count());
        for (target, source) in planned {
            match source {
                Source::Bind(bind) => self.bind(tree, bind).with_context(|| cannot_bind(bind))?,
                Source::Overlay(dir) => {
                    let source = format!("/proc/self/fd/{}", dir.as_fd().as_raw_fd());
                    let bind = || {
                        Ok::<_, std::io::Error>(mount_bind(
                            source,
                            tree.outside(&tree.resolve(&target)?),
                        )?)
                    };
                    bind().with_context(|| format!("cannot overlay {}", target.display()))?;
                }
                Source::File(file) => {
                    let bind = || {
                        tree.make(&target, false, None)?;
                        std::io::Result::Ok(super::root::bind_read_only(
                            &file,
                            &tree.outside(&target),
                        )?)
                    };
                    bind().with_context(|| format!("cannot set up {}", target.display()))?;
                }
            }
        }
        Ok(())
    }

    fn plan(
        &self,
        tree: &Tree,
        needs: Needs,
        asked: &[(PathBuf, Source)],
    ) -> Result<Vec<(PathBuf, Source<'static>)>> {
        let (binds, _) = asked.split_at(self.binds.len());
        let outside_of = |mounts: &[(PathBuf, Source)], path: &Path| {
            let target = tree.resolve(path).ok()?;
            let is_special =
                MOUNT_POINTS.iter().any(|name| target.iter().nth(1) == Some(name.as_ref()));
            let is_covered = mounts.iter().any(|(other, _)| target.starts_with(other));
            (!is_special && !is_covered && target.parent().is_some()).then_some(target)
        };
        let make = |dir: &Path| {
            tree.make(dir, true, needs.owner).or_debug(format_args!("make {}", dir.display()));
        };
        needs.home.iter().filter_map(|home| outside_of(binds, home)).for_each(|home| make(&home));
        let files = needs.files.into_iter();
        let mut planned: Vec<_> = files
            .filter_map(|(file, path)| {
                Some((outside_of(binds, path.as_ref())?, Source::File(file)))
            })
            .collect();
        let mut caches = Vec::new();
        for cache in needs.caches.iter().filter(|_| !self.writable.is_empty()) {
            let Some(target) = outside_of(asked, &cache.path) else { continue };
            if cache.is_made_if_missing {
                make(&target);
            }
            caches.extend(Some(target).filter(|it| tree.outside(it).is_dir()));
        }
        caches.sort();
        caches.dedup_by(|inner, outer| inner.starts_with(outer));
        // Only now, since the second overlay remembers what the first one lacked.
        for target in caches {
            let source = Handle::open_root(&join(self.discarded.as_ref(), &target));
            let source = source.with_context(|| format!("cannot overlay {}", target.display()))?;
            planned.push((target, Source::Overlay(source)));
        }
        Ok(planned)
    }

    fn bind(&self, tree: &Tree, bind: &Bind) -> Result<()> {
        // A bind above this one may have other symlinks than the overlay.
        let (source, target) = (Path::new(&bind.source), tree.resolve(bind.target.as_ref())?);
        ensure!(target.parent().is_some(), InvalidInput, "that would cover the whole overlay";
            "name another place after a colon");
        let is_dir = fs::metadata(source)?.is_dir();
        tree.make(&target, is_dir, None)?;
        let point = tree.outside(&target);
        match (is_dir, fs::symlink_metadata(&point)?.is_dir()) {
            (true, false) => {
                bail!(InvalidInput, "only the source is a directory"; "name another place")
            }
            (false, true) => {
                bail!(InvalidInput, "only the target is a directory"; "name a file in it")
            }
            _ => mount_bind_recursive(source, &point)?,
        }
        for own in self.hidden.iter().filter_map(|dir| Path::new(dir).strip_prefix(source).ok()) {
            mount("tmpfs", point.join(own), "tmpfs", MountFlags::RDONLY, Some(c"mode=755"))?;
        }
        if bind.is_read_only {
            make_tree_read_only(&point)?;
        }
        Ok(())
    }
}

fn cannot_bind(bind: &Bind) -> String {
    format!("cannot bind {} to {}", bind.source.display(), bind.target.display())
}
