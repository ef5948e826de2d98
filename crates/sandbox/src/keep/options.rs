//! The file `options` of a keep directory, which people may edit.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fuse_overlay::Options;
use host::{Result, ensure};
use terminal::output;

/// The mount options of a keep directory.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct KeptOptions {
    /// Absolute, and topmost first.
    pub lowers: Vec<PathBuf>,
    /// Every other option, as it was written, after a `datadir+` for each `::` of `lowerdir=`.
    others: Vec<OsString>,
    /// The user's comment lines, with their line ends.
    comments: Vec<u8>,
}

impl KeptOptions {
    pub(super) fn new(lowers: Vec<PathBuf>, others: Vec<OsString>) -> Self {
        Self { lowers, others, comments: Vec::new() }
    }

    pub(super) fn parse(text: &[u8]) -> Result<Self> {
        ensure!(!text.contains(&0), InvalidInput, "it has NUL bytes, as UTF-16 does";
            "save it as UTF-8");
        let (mut layers, mut others) = (Options::new(), Vec::new());
        let mut comments = Vec::new();
        for item in items(without_bom(text)) {
            let names_layer = ["lowerdir", "upperdir", "workdir"]
                .iter()
                .any(|it| item.starts_with(it.as_bytes()));
            match OsStr::from_bytes(item) {
                _ if item.starts_with(b"#") => comments.extend([item, b"\n"].concat()),
                item if names_layer => drop(layers.parse(item)?),
                item => others.push(item.to_owned()),
            }
        }
        ensure!(layers.upper_dir().or(layers.work_dir()).is_none(), InvalidInput,
            "a keep directory has its own upper and work directory";
            "remove upperdir= and workdir=");
        let lowers = layers.lower_dirs().to_vec();
        ensure!(lowers.iter().chain(layers.data_dirs()).all(|it| it.is_absolute()), InvalidInput,
            "lowerdir= needs absolute paths here"; "start each with /");
        others.splice(..0, layers.of_layers(Path::new("/")));
        Ok(Self { lowers, others, comments })
    }

    pub fn require(&mut self, option: &str) {
        if !self.others.iter().any(|known| known == option) {
            self.others.push(option.into());
        }
    }

    /// Sets all but the lowers, and prints any warnings.
    pub fn configure(&self, options: &mut Options) -> Result<()> {
        for item in &self.others {
            options.parse(item)?.into_iter().for_each(output::warn);
        }
        Ok(())
    }

    pub fn to_line(&self) -> Vec<u8> {
        let lowers =
            self.lowers.iter().map(|it| Options::escape(it)).collect::<Vec<_>>().join(&b':');
        let lowers = (!lowers.is_empty()).then(|| [b"lowerdir=", &lowers[..]].concat());
        let others = self.others.iter().map(|item| item.as_bytes().to_vec());
        let line = lowers.into_iter().chain(others).collect::<Vec<_>>().join(&b',');
        [&self.comments, &line, &b"\n"[..]].concat()
    }
}

pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Splits at commas and line ends, and leaves out blank lines. A comment is one item.
fn items(mut text: &[u8]) -> Vec<&[u8]> {
    let mut items = Vec::new();
    loop {
        text = text.trim_ascii_start();
        let length = match text {
            [] => return items,
            [b'#', ..] => {
                let length = text.iter().position(|&byte| byte == b'\n').unwrap_or(text.len());
                items.push(text[..length].trim_ascii_end());
                length
            }
            _ => {
                let length = item_length(text);
                let (whole, trimmed) = (&text[..length], text[..length].trim_ascii_end());
                let item = if names_lowers(whole) { whole } else { trimmed };
                items.extend(Some(item).filter(|item| !item.is_empty()));
                length
            }
        };
        text = text.get(length + 1..).unwrap_or_default();
    }
}

fn item_length(text: &[u8]) -> usize {
    let (mut quoted, mut escaped, mut first_line_end) = (false, false, None);
    let mut end = text.len() - usize::from(text.ends_with(b"\n"));
    for (at, &byte) in text[..end].iter().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'\n' if !quoted && !text.starts_with(b"lowerdir=") => return at,
            b'\n' if !quoted => first_line_end = first_line_end.or(Some(at)),
            b',' if !quoted => {
                end = at;
                break;
            }
            _ => {}
        }
    }
    first_line_end.filter(|_| !names_lowers(&text[..end])).unwrap_or(end)
}

/// The format has no escape for a line end or a space, and a lower's name may have either.
fn names_lowers(item: &[u8]) -> bool {
    let mut options = Options::new();
    item.starts_with(b"lowerdir=")
        && options.parse(OsStr::from_bytes(item)).is_ok()
        && options.lower_dirs().iter().chain(options.data_dirs()).all(|layer| layer.exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_reads_alike_however_an_editor_saved_it() {
        for text in [
            "lowerdir=/a\\,b:/c,noacl\n",
            "\u{feff}lowerdir=/a\\,b:/c,noacl",
            "\r\n# mine, not yours\r\nlowerdir=/a\\,b:/c \r\n\r\nnoacl\r\n\r\n",
            "noacl, lowerdir=/a\\,b:/c,\n",
        ] {
            let line = KeptOptions::parse(text.as_bytes()).unwrap().to_line();
            let comment = if text.contains('#') { "# mine, not yours\n" } else { "" };
            assert_eq!(line, format!("{comment}lowerdir=/a\\,b:/c,noacl\n").as_bytes(), "{text:?}");
        }
    }

    #[test]
    fn a_lower_may_have_white_space_anywhere_in_its_name() {
        let parent = tempfile::tempdir().unwrap();
        let lowers = vec![parent.path().join("two\nlines ")];
        std::fs::create_dir(&lowers[0]).unwrap();
        let options = KeptOptions { lowers, ..KeptOptions::default() };
        assert!(KeptOptions::parse(&options.to_line()).unwrap() == options);
    }
}
