//! A patch or its table on a terminal: in colour, and with no byte of a file steering the terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use terminal::output::{self, BAD, GOOD, HEADING};

/// Takes the output of a review, line by line.
pub struct Colouring<W> {
    out: W,
    line: Vec<u8>,
    part: Part,
}

#[derive(Clone, Copy)]
enum Part {
    Table,
    Header,
    Hunk,
    Binary,
}

impl<W: Write> Colouring<W> {
    pub fn new(out: W) -> Self {
        Self { out, line: Vec::new(), part: Part::Table }
    }

    fn end_line(&mut self) -> io::Result<()> {
        let pieces: Vec<_> =
            String::from_utf8_lossy(&self.line).split('\t').map(output::printable).collect();
        let text = pieces.join("\t");
        self.line.clear();
        self.part = match self.part {
            _ if text.starts_with("diff --git ") => Part::Header,
            Part::Header if text.starts_with("@@") => Part::Hunk,
            Part::Header if text == "GIT binary patch" => {
                let hint = "a patch that goes to a file has their content";
                writeln!(self.out, "Binary files differ; {hint}")?;
                Part::Binary
            }
            part => part,
        };
        let style = match (self.part, text.as_bytes().first()) {
            (Part::Binary, _) => return Ok(()),
            (Part::Table, _) => {
                let without_removed = text.trim_end_matches('-');
                let start = without_removed.trim_end_matches('+');
                let (added, removed) =
                    (&without_removed[start.len()..], &text[without_removed.len()..]);
                return writeln!(self.out, "{start}{GOOD}{added}{GOOD:#}{BAD}{removed}{BAD:#}");
            }
            (Part::Header, _) => HEADING,
            (Part::Hunk, Some(b'+')) => GOOD,
            (Part::Hunk, Some(b'-')) => BAD,
            (Part::Hunk, Some(b'@')) => AnsiColor::Cyan.on_default(),
            (Part::Hunk, _) => Style::new(),
        };
        writeln!(self.out, "{style}{text}{style:#}")
    }
}

impl<W: Write> Write for Colouring<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") {
                self.end_line()?;
            }
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
