//! Showing how files differ. A daemon does this for a live mount, and a command for other layers.

mod binary;
mod choice;
mod listing;
mod omissions;
mod patch;
mod stat;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use fuse_overlay::{FileVersion, Selected};
use host::Result;
use imara_diff::{Algorithm, Diff, InternedInput};
use serde::{Deserialize, Serialize};

pub use self::choice::{Choice, escape_glob};
pub use self::listing::{Conflicts, Listing};
use self::omissions::Omissions;

/// A larger file counts as binary, so that it need not fit into memory.
const LARGEST_TEXT: u64 = 32 << 20;

/// What to show of the changed files.
#[derive(Debug, Serialize, Deserialize)]
pub struct Review {
    pub stat: bool,
    pub patch: bool,
    /// The directory of the tree at which the names start.
    pub base: OsString,
}

impl Review {
    /// What it leaves out is logged as warnings.
    pub fn write(&self, changes: &Selected, out: &mut dyn Write) -> Result<()> {
        changes.review(|changes| self.write_review(changes, out))?
    }

    fn write_review(&self, changes: &fuse_overlay::Review, out: &mut dyn Write) -> Result<()> {
        let (mut out, mut table) = (BufWriter::new(out), stat::Table::default());
        let (paths, mut omissions) = (changes.conflicts(), Omissions::new(changes.details()?));
        let conflicts = Conflicts::new(&paths);
        if self.stat {
            self.each_file(changes, &mut omissions, |_, name, old, new| table.add(name, old, new))?;
            table.write(&mut out)?;
        }
        if self.patch {
            if !table.is_empty() {
                writeln!(out)?;
            }
            self.each_file(changes, &mut omissions, |path, name, old, new| {
                match conflicts.cover(path) {
                    // Its patch would undo the user's own change.
                    true => Ok(()),
                    false => patch::write(&mut out, name, old, new),
                }
            })?;
        }
        out.flush()?;
        let fate = if self.patch { ", and is left out of the patch" } else { "" };
        for path in &paths {
            log::warn!("conflict: {} has changed in the lower layer too{fate}", escape(path));
        }
        omissions.warn();
        Ok(())
    }

    fn each_file(
        &self,
        changes: &fuse_overlay::Review,
        omissions: &mut Omissions,
        mut visit: impl FnMut(
            &Path,
            &[u8],
            Option<&FileVersion>,
            Option<&FileVersion>,
        ) -> io::Result<()>,
    ) -> Result<()> {
        let visited = changes.compare(|path, old, new| {
            let name = path.strip_prefix(&self.base).or(path.strip_prefix("/")).unwrap_or(path);
            if git_refuses(name, old.into_iter().chain(new)) {
                omissions.add_refused(path, new.is_none());
                return Ok(());
            }
            visit(path, name.as_os_str().as_encoded_bytes(), old, new)
        });
        visited
    }
}

fn escape(path: &Path) -> String {
    crate::output::escape(path.as_os_str().as_encoded_bytes())
}

/// `git apply` refuses a whole patch that has a name which could mean `.git` on any system, or a
/// symlink for `.gitmodules`.
fn git_refuses<'a>(name: &Path, mut versions: impl Iterator<Item = &'a FileVersion>) -> bool {
    let name = name.to_string_lossy().to_ascii_lowercase();
    let has = |wanted: [&str; 2]| {
        let parts = name.split(['/', '\\']).filter_map(|part| part.split(':').next());
        parts.map(|part| part.trim_end_matches(['.', ' '])).any(|part| wanted.contains(&part))
    };
    let is_symlink = |file: &FileVersion| file.mode & libc::S_IFMT == libc::S_IFLNK;
    has([".git", "git~1"]) || has([".gitmodules", "gitmod~1"]) && versions.any(is_symlink)
}

/// How the contents of two versions of a file compare. One that is missing counts as empty.
enum Contents {
    Same,
    Binary,
    Text(Vec<u8>, Vec<u8>),
}

impl Contents {
    fn of(old: Option<&FileVersion>, new: Option<&FileVersion>) -> io::Result<Self> {
        if size(old).max(size(new)) > LARGEST_TEXT {
            let same = size(old) == size(new) && binary::object_id(old)? == binary::object_id(new)?;
            return Ok(if same { Self::Same } else { Self::Binary });
        }
        let read = |file: Option<&FileVersion>| {
            let mut data = vec![0; size(file) as usize];
            file.map_or(Ok(()), |file| file.read_exact_at(&mut data, 0)).map(|()| data)
        };
        let (old, new) = (read(old)?, read(new)?);
        Ok(match () {
            () if old == new => Self::Same,
            () if old.contains(&0) || new.contains(&0) => Self::Binary,
            () => Self::Text(old, new),
        })
    }
}

fn size(file: Option<&FileVersion>) -> u64 {
    file.map_or(0, |file| file.size)
}

/// Each line keeps its line end.
fn diff_lines<'a>(old: &'a [u8], new: &'a [u8]) -> (InternedInput<&'a [u8]>, Diff) {
    let lines = InternedInput::new(old, new);
    let mut diff = Diff::compute(Algorithm::Histogram, &lines);
    diff.postprocess_lines(&lines);
    (lines, diff)
}

/// The only modes that git knows.
fn git_mode(file: &FileVersion) -> u32 {
    match file.mode & libc::S_IFMT {
        libc::S_IFLNK => 0o120_000,
        _ if file.mode & 0o100 != 0 => 0o100_755,
        _ => 0o100_644,
    }
}

/// A name as git writes it: in C's quotes, if it has a byte that could be misread.
fn quoted(prefix: &str, name: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = name.iter().map(escape).collect();
    if escaped.len() == name.len() {
        format!("{prefix}{escaped}")
    } else {
        format!("\"{prefix}{escaped}\"")
    }
}
