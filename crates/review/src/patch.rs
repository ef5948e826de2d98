//! One file's part of a patch, in git's format.

use std::io::{self, Write};
use std::ops::Range;

use fuse_overlay::FileVersion;
use imara_diff::{Hunk, Token};

use crate::binary;
use crate::contents::{Contents, diff_lines, git_mode, quoted};

const CONTEXT: u32 = 3;

/// Writes nothing for a change that git has no word for, such as of an owner or a time.
pub fn write(
    out: &mut impl Write,
    name: &[u8],
    old: Option<&FileVersion>,
    new: Option<&FileVersion>,
) -> io::Result<()> {
    let modes = (old.map(git_mode), new.map(git_mode));
    if let (Some(from), Some(to)) = modes
        && (from ^ to) & libc::S_IFMT != 0
    {
        return write(out, name, old, None).and_then(|()| write(out, name, None, new));
    }
    let contents = Contents::of(old, new)?;
    if matches!(contents, Contents::Same) && modes.0 == modes.1 {
        return Ok(());
    }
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
    if matches!(contents, Contents::Same) && old.is_some() && new.is_some() {
        return Ok(());
    }
    write!(out, "index {}..{}", binary::object_id(old)?, binary::object_id(new)?)?;
    match modes {
        (Some(from), Some(to)) if from == to => writeln!(out, " {to:o}")?,
        _ => writeln!(out)?,
    }
    match contents {
        Contents::Same => Ok(()),
        Contents::Binary => binary::write(out, old, new),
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
    let (input, diff) = diff_lines(old, new);
    let write_lines = |out: &mut dyn Write, sign: u8, side: &[Token], lines: Range<u32>| {
        side[lines.start as usize..lines.end as usize].iter().try_for_each(|&token| {
            let line = input.interner[token];
            let end = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
            [&[sign], line, end.as_bytes()].iter().try_for_each(|part| out.write_all(part))
        })
    };
    let hunks: Vec<Hunk> = diff.hunks().collect();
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
