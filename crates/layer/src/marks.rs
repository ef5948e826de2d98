//! The overlay markers on one entry.

use std::ffi::OsStr;

use host::fs::{Errno, Result, ResultExt};

use crate::format::names::{self, Marker, Namespace};
use crate::format::{Malformed, Note, Redirect, index};
use crate::{AsPlace, Inode, Layer};

#[derive(Clone, Debug, Default)]
pub struct Marks {
    pub opaque: bool,
    pub redirect: Option<Redirect>,
    pub metacopy: bool,
    pub origin: Option<Vec<u8>>,
    /// For an indexed file: what to add to its link count.
    pub extra_links: i32,
    pub was_indexed: bool,
    pub note: Note,
}

impl Layer {
    pub fn marks(&self, place: impl AsPlace) -> Result<Marks> {
        let mut marks = Marks::default();
        let refuse = |why| self.refuse(place, why);
        for name in self.marker_names(place)? {
            let Some((space, marker)) = Marker::of(&name) else { continue };
            let believed = space == Namespace::Trusted || self.reading.namespace == space;
            let Some(value) = self.stored_xattr(place, &name)? else { continue };
            match marker {
                Marker::Opaque => marks.opaque |= value == b"y",
                Marker::Whiteout => {}
                Marker::Redirect if believed => {
                    marks.redirect = Some(Redirect::parse(&value).map_err(refuse)?);
                }
                Marker::Redirect => log::warn!(
                    "ignoring the user.overlay.redirect of {:?}; mount with userxattr to follow it",
                    place.as_place().describe()
                ),
                Marker::Metacopy if believed => marks.metacopy = true,
                Marker::Metacopy => {
                    return Err(refuse(Malformed("it has user.overlay.metacopy; add userxattr")));
                }
                Marker::Origin => marks.origin = Some(value),
                Marker::Nlink => {
                    marks.was_indexed = true;
                    marks.extra_links = index::parse_extra_links(&value).unwrap_or(0);
                }
                // The marker of our own namespace wins where an upper was written both with privilege and without.
                Marker::Note
                    if space == self.reading.namespace || marks.note == Note::default() =>
                {
                    marks.note = Note::parse(&value).map_err(refuse)?;
                }
                Marker::Note => {}
            }
        }
        Ok(marks)
    }

    /// Reads one marker, whatever is wrong with the others. One that we may not read is absent.
    pub(crate) fn has_marker(
        &self,
        place: impl AsPlace,
        wanted: Marker,
        accepts: fn(&[u8]) -> bool,
    ) -> Result<bool> {
        let found = self.find_marker(place, wanted, accepts);
        Ok(found.unless(&[Errno::ACCESS, Errno::PERM, Errno::NOENT])?.unwrap_or(false))
    }

    /// Like [`Self::has_marker`], but fails where it may not read.
    pub(crate) fn find_marker(
        &self,
        place: impl AsPlace,
        wanted: Marker,
        accepts: fn(&[u8]) -> bool,
    ) -> Result<bool> {
        for name in self.marker_names(place)? {
            if Marker::of(&name).is_some_and(|(_, marker)| marker == wanted)
                && self.stored_xattr(place, &name)?.is_some_and(|value| accepts(&value))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The marks of the directory `dir`, which is `name` in `parent`, with `opaque` set for each
    /// way of saying so.
    pub fn dir_marks(&self, parent: &dyn Inode, name: &OsStr, dir: &dyn Inode) -> Result<Marks> {
        let mut marks = self.marks(dir.place())?;
        marks.opaque = marks.opaque
            || self.has_opaque_file(dir)?
            || marks.redirect.is_none() && self.has_whiteout_file(parent, name)?;
        if marks.opaque {
            marks.redirect = None;
        } else if marks.redirect.is_some() && !self.reading.follow_redirects {
            self.refuse(dir.place(), Malformed("it was renamed, and redirect_dir is nofollow"));
            return Err(Errno::PERM);
        }
        Ok(marks)
    }

    pub fn has_opaque_file(&self, dir: &dyn Inode) -> Result<bool> {
        // Nothing can be reached inside a directory that we may not search, merged or not.
        let found = self.is_marker_file(dir, OsStr::new(names::OPAQUE_FILE));
        Ok(found.unless(&[Errno::ACCESS])?.unwrap_or(false))
    }
}
