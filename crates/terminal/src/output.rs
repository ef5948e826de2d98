//! Text for people.
//!
//! Commands print with `writeln!(output::stdout(), ...)?` and never with `println!`, which panics
//! on a closed pipe. They use the styles freely: the streams drop them unless they lead to a
//! terminal, and obey NO_COLOR.

use std::fmt::Display;
use std::io::{StdoutLock, Write};

use anstream::AutoStream;
use anstyle::{AnsiColor, Style};
pub use indicatif::ProgressBar;
use indicatif::{ProgressFinish, ProgressStyle};

pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

pub fn stdout() -> AutoStream<StdoutLock<'static>> {
    anstream::stdout().lock()
}

pub fn error(message: impl Display) {
    note(format_args!("{BAD}error:{BAD:#} {}", printable(&message.to_string())));
}

pub fn warn(message: impl Display) {
    note(format_args!("{NOTABLE}warning:{NOTABLE:#} {}", printable(&message.to_string())));
}

/// One line on stderr, after the program's name.
pub fn note(message: impl Display) {
    // If stderr fails there is nowhere left to say so.
    anstream::stderr().write_all(format!("tricklefs: {message}\n").as_bytes()).ok();
}

/// A line on a terminal, laid out by one of indicatif's templates, and erased on drop.
pub fn progress(template: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::no_length().with_style(style.progress_chars("#-"));
    bar.with_finish(ProgressFinish::AndClear)
}

/// Escapes control characters, so that a file name cannot break a line or steer the terminal.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}

/// A name on one line, from which its bytes can be recovered.
pub fn escape(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        text += &printable(&chunk.valid().replace('\\', r"\\"));
        text.extend(chunk.invalid().iter().map(|byte| format!(r"\x{byte:02x}")));
    }
    text
}

/// As in `1 entry` and `2 entries`.
pub fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

/// A number of bytes, as in `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.1} {}", bytes as f64 / 1024_u64.pow(power) as f64, UNITS[power as usize])
        }
    }
}

/// The same as [`escape`], for a path.
pub fn escape_path(path: &std::path::Path) -> String {
    escape(path.as_os_str().as_encoded_bytes())
}

/// A word of a command line, in quotes unless it is plain.
pub fn quote(word: &std::ffi::OsStr) -> String {
    let text = word.to_string_lossy();
    let is_plain = |it: char| it.is_alphanumeric() || "%+,-./:=@_".contains(it);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => text.into_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
