//! One file's part of a patch, in git's format.

use std::io::{self, Write};
use std::ops::Range;

use fuse_overlay::FileVersion;
use imara_diff::Token;
use sha1::Sha1;
use sha2::Sha256;

use crate::binary;
use crate::contents::{Contents, git_mode, hole_bytes, quoted};
use crate::lines::Lines;

const CONTEXT: u32 = 3;

/// Git's format has no holes, and spells out each of their zeros.
const MOST_HOLE_BYTES: u64 = 256 << 20;

/// Whether the patch would be mostly the zeros of a sparse file.
pub fn is_too_sparse(old: Option<&FileVersion>, new: Option<&FileVersion>) -> io::Result<bool> {
    Ok(hole_bytes(old, new)? > MOST_HOLE_BYTES
        && !matches!(Contents::of(old, new)?, Contents::Same))
}

/// Writes nothing for a change that git has no word for, such as of an owner or a time.
pub fn write(
    out: &mut impl Write,
    name: &[u8],
    [old, new]: [Option<&FileVersion>; 2],
    sha256: bool,
) -> io::Result<()> {
    let modes = (old.map(git_mode), new.map(git_mode));
    if let (Some(from), Some(to)) = modes
        && (from ^ to) & libc::S_IFMT != 0
    {
        return [[old, None], [None, new]]
            .into_iter()
            .try_for_each(|it| write(out, name, it, sha256));
    }
    let contents = Contents::of(old, new)?;
    if matches!(contents, Contents::Same) && modes.0 == modes.1 {
        return Ok(());
    }
    // All is read before the first line, so that a file which fails leaves no half of a patch.
    let has_index = !matches!(contents, Contents::Same) || old.is_none() || new.is_none();
    let object_id = if sha256 { binary::object_id::<Sha256> } else { binary::object_id::<Sha1> };
    let ids = has_index.then(|| [old, new].map(object_id));
    let ids = ids.map(|[old, new]| io::Result::Ok((old?, new?))).transpose()?;
    let (a, b) = (quoted("a/", name), quoted("b/", name));
    writeln!(out, "diff --git {a} {b}")?;
    match modes {
        (None, Some(mode)) => writeln!(out, "new file mode {mode:o}")?,
        (Some(mode), None) => writeln!(out, "deleted file mode {mode:o}")?,
        (Some(from), Some(to)) if from != to => {
            writeln!(out, "old mode {from:o}\nnew mode {to:o}")?
        }
        _ => {}
    }
    let Some((old_id, new_id)) = ids else { return Ok(()) };
    write!(out, "index {old_id}..{new_id}")?;
    match modes {
        (Some(from), Some(to)) if from == to => writeln!(out, " {to:o}")?,
        _ => writeln!(out)?,
    }
    match contents {
        Contents::Same => Ok(()),
        // Without its number the error is not passed over, which would leave half a patch.
        Contents::Binary => {
            binary::write(out, old, new).map_err(|it| io::Error::new(it.kind(), it))
        }
        Contents::Text(before, after) => {
            // patch(1) ends a name at a space, unless a tab follows it.
            let end = if name.contains(&b' ') { "\t" } else { "" };
            let label =
                |file: Option<_>, name| file.map_or("/dev/null".into(), |_| format!("{name}{end}"));
            writeln!(out, "--- {}\n+++ {}", label(old, a), label(new, b))?;
            write_hunks(out, &before, &after)
        }
    }
}

/// imara-diff's own printer takes only UTF-8, and does not mark a missing last line end.
fn write_hunks(out: &mut impl Write, old: &[u8], new: &[u8]) -> io::Result<()> {
    let Lines { input, hunks } = Lines::compare(old, new)?;
    let write_lines = |out: &mut dyn Write, sign: u8, side: &[Token], lines: Range<u32>| {
        side[lines.start as usize..lines.end as usize].iter().try_for_each(|&token| {
            let line = input.interner[token];
            let end = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
            [&[sign], line, end.as_bytes()].iter().try_for_each(|part| out.write_all(part))
        })
    };
    for group in hunks.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let lead = first.before.start.min(CONTEXT);
        let trail = (input.before.len() as u32 - last.before.end).min(CONTEXT);
        let span = |start: u32, end: u32| {
            let (start, length) = (start - lead, end + trail + lead - start);
            format!("{},{length}", start + u32::from(length > 0))
        };
        let spans =
            (span(first.before.start, last.before.end), span(first.after.start, last.after.end));
        writeln!(out, "@@ -{} +{} @@", spans.0, spans.1)?;
        let mut position = first.before.start - lead;
        for hunk in group {
            write_lines(out, b' ', &input.before, position..hunk.before.start)?;
            write_lines(out, b'-', &input.before, hunk.before.clone())?;
            write_lines(out, b'+', &input.after, hunk.after.clone())?;
            position = hunk.before.end;
        }
        write_lines(out, b' ', &input.before, position..position + trail)?;
    }
    Ok(())
}
