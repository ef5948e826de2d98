//! The command's files while they are still mounted below this machine's root.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Component, Path, PathBuf};

use host::accounts::Table;
use host::fs::Handle;
use host::process::Owner;
use rustix::io::Errno;

use crate::keep::list_of;

/// As in the kernel.
const MOST_SYMLINKS: usize = 40;

pub struct Tree {
    root: PathBuf,
    /// Gets the path of each entry that is made in the overlay, and a NUL.
    made: File,
}

/// `root` and an absolute path below it.
pub fn join(root: &Path, path: &Path) -> PathBuf {
    root.iter().chain(path.iter().skip(1)).collect()
}

impl Tree {
    pub fn new(root: &Path, made: &Path) -> io::Result<Self> {
        Ok(Self { root: root.into(), made: File::create(made)? })
    }

    /// Where an absolute path leads for the command, whose root no symlink leaves. Its end may be missing.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let (mut resolved, mut rest, mut followed) = (PathBuf::from("/"), path.to_owned(), 0);
        loop {
            let mut components = rest.components();
            let Some(first) = components.next() else { return Ok(resolved) };
            let mut next = components.as_path().to_owned();
            match first {
                Component::ParentDir => _ = resolved.pop(),
                Component::CurDir => {}
                name => resolved.push(name),
            }
            if self.outside(&resolved).is_symlink() {
                next = fs::read_link(self.outside(&resolved))?.join(next);
                resolved.pop();
                followed += 1;
            }
            if followed > MOST_SYMLINKS {
                return Err(Errno::LOOP.into());
            }
            rest = next;
        }
    }

    /// What this process calls a `resolved` path.
    pub fn outside(&self, resolved: &Path) -> PathBuf {
        join(&self.root, resolved)
    }

    pub fn table(&self, path: &str) -> Table {
        let resolved = self.resolve(path.as_ref());
        resolved.map(|path| Table::read(self.outside(&path))).unwrap_or_default()
    }

    /// Makes what is missing of a `resolved` path, with a directory or an empty file at its end.
    pub fn make(&self, resolved: &Path, is_dir: bool, owner: Option<Owner>) -> io::Result<()> {
        let is_missing = |path: &&Path| {
            self.outside(path).symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound)
        };
        let missing: Vec<_> = resolved.ancestors().take_while(is_missing).collect();
        for path in missing.into_iter().rev() {
            let new = self.outside(path);
            let dir = Handle::locate(&new.with_file_name("."))?;
            let before = dir.stat()?;
            let is_in_overlay = before.dev == self.root.metadata()?.dev();
            if is_in_overlay {
                (&self.made).write_all(&list_of(&[path.into()]))?;
            }
            match is_dir || path != resolved {
                true => fs::create_dir(&new)?,
                false => drop(File::create_new(&new)?),
            }
            if let Some(Owner { uid, gid }) = owner {
                lchown(&new, Some(uid), Some(gid))?;
            }
            if is_in_overlay {
                dir.set_times(before.atime, before.mtime)?;
            }
        }
        Ok(())
    }
}
