//! Finding, and mending, what is wrong with an unmounted upper layer and its workdir.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;
use layer::DirLayer;
use layer::format::names::{self, Marker};
use layer::format::{Malformed, Note, Override, Redirect};

use super::apply::STAGING_DIR;
use super::unfollowed::ignores_redirect;
use super::{Context, Problem, ProblemKind, is_of_one_entry, make_durable, no_upper};
use crate::durability::RecordKind;
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{self, Access, Errno, Handle, Place, ResultExt};
use crate::tree::Tree;
use crate::upper::{Journal, Predecessors, STATE_DIR, Upper};

const UNFINISHED_APPLY: &str = "left by an apply that did not finish; run `tricklefs apply` again";
const DANGLING: &str = "it was renamed from a directory that no lower layer has; \
    name all the lowers, or give that directory up with --repair --force";

/// How a problem with one upper entry is mended.
enum Cure {
    None,
    /// The directory keeps what the upper has in it.
    CutOff,
    RemoveXattr(std::ffi::OsString),
}

/// What a repair does about a redirect that leads to nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dangling {
    /// The redirect stays, since the wrong lower layers may have been named.
    Keep,
    Drop,
}

type Finding = (ProblemKind, String, Cure);

fn problem(kind: ProblemKind, path: PathBuf, detail: &str) -> Problem {
    Problem { kind, path, detail: detail.into(), repaired: false }
}

fn unreadable(errno: Errno) -> Finding {
    (ProblemKind::Unreadable, format!("it cannot be read: {errno}"), Cure::None)
}

/// What dead daemons left in the workdir. Opening the layers for writing deals with all of it.
pub(super) fn survey_workdir(work: &Path) -> Result<Vec<Problem>> {
    let path = work.join(STATE_DIR);
    let survey = || {
        let Some(state_dir) = Handle::open_root(&path).found()? else { return Ok(Vec::new()) };
        let mut problems = Vec::new();
        if let Some(journal) = Journal::find(&Handle::open_root(work)?)? {
            let path = journal.dir.place().describe();
            problems.push(problem(ProblemKind::Staging, path, UNFINISHED_APPLY));
        }
        for session in Predecessors::find(&Arc::new(state_dir))?.dead {
            let home = path.join(session.dir.place().describe().file_name().unwrap_or_default());
            for entry in session.dir.entries()? {
                let detail = match RecordKind::parse(&entry.name) {
                    Some((RecordKind::Copies, _)) => "copied-up files may lack their data",
                    Some((RecordKind::Replaced, _)) => {
                        "a file that replaced another may lack its data"
                    }
                    _ => continue,
                };
                problems.push(problem(ProblemKind::Unfinished, home.join(entry.name), detail));
            }
            let detail = "left by a daemon that did not finish";
            problems.push(problem(ProblemKind::Staging, home, detail));
        }
        Ok(problems)
    };
    survey().doing("read", &path)
}

fn mend(upper: &Upper, place: Place<'_>, cure: Cure) -> sys::Result<bool> {
    let open = || upper.layer.open(place, Access::Path);
    let file = match cure {
        Cure::None => return Ok(false),
        Cure::RemoveXattr(name) => {
            open().and_then(|it| upper.remove_xattr(&it, &name).map(|()| it))?
        }
        Cure::CutOff => {
            let dir = open()?;
            upper.make_opaque(&dir)?;
            upper.remove_redirect(&dir).map(|()| dir)?
        }
    };
    let stat = file.stat()?;
    if stat.is_dir() || stat.is_file() {
        make_durable(&upper.layer, &file)?;
    }
    Ok(true)
}

/// Repairs what it can if the overlay is writable.
pub(super) fn check(overlay: &Overlay, dangling: Dangling) -> Result<Vec<Problem>> {
    let tree = &*overlay.tree;
    let layer = tree.upper_layer().map_err(|_| no_upper())?;
    let mut problems =
        Vec::from_iter(overlay.top_lower.as_ref().map_or(Ok(None), check_top_lower)?);
    let mut waiting = vec![(tree.root.clone(), layer.path.clone())];
    while let Some((dir, dir_path)) = waiting.pop() {
        let list = |handle: Arc<Handle>| {
            Ok((layer.with_access(&[handle.place()], || handle.entries())?, handle))
        };
        let (entries, handle) = match tree.upper_dir(&dir).and_then(list) {
            Err(errno) if is_of_one_entry(errno) && !dir.is_root() => {
                problems.push(problem(ProblemKind::Unreadable, dir_path, &unreadable(errno).1));
                continue;
            }
            listed => listed.doing("list", &dir_path)?,
        };
        for entry in entries {
            let (path, place) = (dir_path.join(&entry.name), handle.entry(&entry.name));
            // One repair may uncover the next problem.
            while let Some((kind, detail, cure)) = match examine(tree, &dir, &handle, &entry.name) {
                Err(errno) if is_of_one_entry(errno) => Some(unreadable(errno)),
                found => found.doing("read", &path)?,
            } {
                let repaired = match tree.writable() {
                    Ok(_) if kind == ProblemKind::Dangling && dangling == Dangling::Keep => false,
                    Ok(upper) => mend(upper, place, cure).doing("repair", &path)?,
                    Err(_) => false,
                };
                problems.push(Problem { kind, path: path.clone(), detail, repaired });
                if !repaired {
                    break;
                }
            }
            // What cannot be looked up has just been reported.
            let child = tree.child(&dir, &entry.name).ok().flatten();
            waiting.extend(child.filter(|it| it.is_dir() && it.is_upper()).map(|it| (it, path)));
        }
    }
    Ok(problems)
}

/// Only `apply` writes to a lower layer, so this is never repaired here.
fn check_top_lower(top: &DirLayer) -> Result<Option<Problem>> {
    let path = top.path.join(STAGING_DIR);
    let found = top.root.entry(OsStr::new(STAGING_DIR)).stat().found().doing("read", &path)?;
    Ok(found.map(|_| problem(ProblemKind::Staging, path, UNFINISHED_APPLY)))
}

fn examine(
    tree: &Tree,
    parent: &Arc<Node>,
    dir: &Handle,
    name: &OsStr,
) -> sys::Result<Option<Finding>> {
    let (layer, place) = (tree.upper_layer()?, dir.entry(name));
    let is_dir = layer.with_access(&[place], || place.stat())?.is_dir();
    if let Some(finding) = malformed_marker(tree, place, is_dir)? {
        return Ok(Some(finding));
    }
    let marks = layer.marks(place).unless(&[Errno::IO])?;
    let Some(marks) = marks.filter(|_| ignores_redirect(tree, place) != Ok(true)) else {
        let detail = "its markers were written without privilege; add -o userxattr";
        return Ok(Some((ProblemKind::Malformed, detail.into(), Cure::None)));
    };
    let (detail, cure) = match tree.child(parent, name).unless(&[Errno::IO, Errno::LOOP])? {
        None if marks.metacopy => ("no lower layer has the data of this file", Cure::None),
        None => {
            let detail = "it merges with a malformed entry of a lower layer";
            return Ok(Some((ProblemKind::Malformed, detail.into(), Cure::None)));
        }
        Some(Some(node))
            if is_dir && marks.redirect.is_some() && !marks.opaque && node.stack().is_none() =>
        {
            (DANGLING, Cure::CutOff)
        }
        Some(_) => return Ok(None),
    };
    Ok(Some((ProblemKind::Dangling, detail.into(), cure)))
}

fn malformed_marker(tree: &Tree, place: Place<'_>, is_dir: bool) -> sys::Result<Option<Finding>> {
    let layer = tree.upper_layer()?;
    for name in layer.marker_names(place)? {
        let marker = Marker::of(&name).map(|(_, marker)| marker);
        let is_override = layer.owner_override.is_some_and(|mode| mode.xattr() == name);
        if marker.is_none() && !is_override {
            continue;
        }
        let value = layer.stored_xattr(place, &name)?.unwrap_or_default();
        let remove = Cure::RemoveXattr(name);
        let (verdict, cure) = match marker {
            None => (Override::parse(&value).map(drop), remove),
            Some(Marker::Redirect) if is_dir => (Redirect::parse(&value).map(drop), Cure::CutOff),
            // Without it, a metadata-only file could get the data of another.
            Some(Marker::Redirect) => (Redirect::parse(&value).map(drop), Cure::None),
            Some(Marker::Opaque) if !matches!(&value[..], b"y" | b"x") => {
                (Err(Malformed("its opaque marker is neither y nor x")), remove)
            }
            Some(Marker::Note) => {
                let is_ours = value.first() <= Note::default().encode().first();
                let matters =
                    matches!(place, Place::Entry(_, it) if names::looks_like_whiteout(it));
                let cure = if is_ours && !matters { remove } else { Cure::None };
                (Note::parse(&value).map(drop), cure)
            }
            Some(_) => continue,
        };
        if let Err(Malformed(why)) = verdict {
            return Ok(Some((ProblemKind::Malformed, why.into(), cure)));
        }
    }
    Ok(None)
}
