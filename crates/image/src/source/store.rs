//! The files of an image, which are in a directory or are the members of an archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};
use tar::EntryType;

use crate::limits;
use crate::stream::{self, Compression, Observed};
use archive::tar::{Reader, cut_short};

/// A file, or part of one, with a position of its own.
#[derive(Clone)]
pub struct Slice {
    file: Arc<File>,
    start: u64,
    end: u64,
}

impl Slice {
    fn whole(file: File) -> io::Result<Self> {
        Ok(Self { start: 0, end: file.metadata()?.len(), file: Arc::new(file) })
    }

    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    fn skip(&mut self, length: u64) -> io::Result<()> {
        self.start = self.start.saturating_add(length).min(self.end);
        Ok(())
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.len().min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.start)?;
        self.start += length as u64;
        Ok(length)
    }
}

pub enum Member {
    Data {
        start: u64,
        length: u64,
    },
    /// To the member of this name.
    Link(String),
}

pub enum Store {
    Directory(PathBuf),
    Archive(Slice, HashMap<String, Member>),
}

pub enum Opened {
    Image(Store),
    RootFilesystem(Slice),
}

impl Store {
    /// What cannot be read at any offset is first copied into `scratch`.
    pub fn open(mut file: File, path: &Path, scratch: &Path) -> Result<Opened> {
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return Ok(Opened::Image(Self::Directory(path.into())));
        }
        let temporary = || tempfile::tempfile_in(scratch).context("cannot write to the cache");
        if !kind.is_file() {
            let mut copy = temporary()?;
            let (_, input) = stream::decompress(file)?;
            let keep = |piece: &[u8]| copy.write_all(piece);
            let mut archive = Reader::new(BufReader::new(Observed(input, keep)), stream::discard);
            while archive.next_entry()?.is_some() {}
            archive.finish()?;
            drop(archive);
            file = copy;
        }
        let whole = Slice::whole(file)?;
        ensure!(whole.len() > 0, InvalidInput, "it is empty");
        let (compression, input) = stream::decompress(whole.clone())?;
        let found = if compression == Compression::None {
            members(&mut Reader::new(whole.clone(), Slice::skip))?.map(|it| (whole.clone(), it))
        } else {
            let mut copy = temporary()?;
            let keep = |piece: &[u8]| copy.write_all(piece);
            let input = BufReader::with_capacity(stream::CHUNK, Observed(input, keep));
            let mut archive = Reader::new(input, stream::discard);
            let members = members(&mut archive)?;
            drop(archive);
            Some(Slice::whole(copy)?).zip(members)
        };
        Ok(match found {
            Some((archive, members)) => Opened::Image(Self::Archive(archive, members)),
            None => Opened::RootFilesystem(whole),
        })
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Directory(dir) => dir.join(name).exists(),
            Self::Archive(_, members) => members.contains_key(name),
        }
    }

    pub fn file(&self, name: &str) -> Result<Slice> {
        let missing = "it is missing; save or fetch the image again";
        let mut name = &normalize(name).context("its name leads out of the image")?;
        match self {
            Self::Directory(dir) => {
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = match rustix::fs::open(dir.join(name), flags, Mode::empty()) {
                    Err(errno) if errno.kind() == ErrorKind::NotFound => {
                        bail!(NotFound, "{missing}")
                    }
                    file => File::from(file.map_err(io::Error::from)?),
                };
                ensure!(file.metadata()?.is_file(), InvalidInput, "it is not a regular file");
                Ok(Slice::whole(file)?)
            }
            Self::Archive(archive, members) => {
                for _ in 0..limits::SYMLINKS_IN_PATH {
                    match *members.get(name).context(missing)? {
                        Member::Link(ref other) => name = other,
                        Member::Data { start, length } if start + length <= archive.end => {
                            return Ok(Slice { start, end: start + length, ..archive.clone() });
                        }
                        Member::Data { .. } => return Err(cut_short()),
                    }
                }
                bail!(InvalidInput, "its links form a loop")
            }
        }
    }
}

/// `None` if it leads above the top.
fn normalize(name: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in name.split('/').filter(|part| !["", "."].contains(part)) {
        if part == ".." {
            parts.pop()?;
        } else {
            parts.push(part);
        }
    }
    Some(parts.join("/"))
}

/// The archive's files by name, or `None` as soon as it is seen to be a root filesystem.
fn members(archive: &mut Reader<impl Read>) -> Result<Option<HashMap<String, Member>>> {
    const OF_A_ROOT: [&str; 8] = ["bin", "dev", "etc", "lib", "proc", "sbin", "usr", "var"];
    const LONGEST_NAME: usize = 200;
    let (mut members, mut last) = (HashMap::new(), String::new());
    while let Some(entry) = archive.next_entry().with_context(|| match &*last {
        "" => "cannot read it".into(),
        last => format!("cannot read it past the start of {last}"),
    })? {
        let Some(name) = normalize(&String::from_utf8_lossy(&entry.path)) else { continue };
        if name.split('/').next().is_some_and(|top| OF_A_ROOT.contains(&top))
            || members.len() > limits::MEMBERS
        {
            return Ok(None);
        }
        if name.len().max(entry.link.len()) > LONGEST_NAME {
            continue;
        }
        let link = String::from_utf8_lossy(&entry.link);
        let member = match entry.kind {
            EntryType::Regular => Some(Member::Data {
                start: archive.position(),
                length: entry.size.min(limits::ARCHIVE_BYTES),
            }),
            EntryType::Link => normalize(&link).map(Member::Link),
            EntryType::Symlink => normalize(&format!("{name}/../{link}")).map(Member::Link),
            _ => None,
        };
        members.extend(member.map(|member| (name.clone(), member)));
        last = name;
    }
    ensure!(archive.has_end_marker, InvalidInput, "it is cut short, in or after {last:?}";
        "save or fetch the image again");
    archive.finish()?;
    let has = |name: &str| members.contains_key(name);
    let has_blobs = members.keys().any(|name| name.starts_with("blobs/sha"));
    let has_config = || {
        members.keys().any(|name| {
            name != "manifest.json" && (name.ends_with(".json") || name.starts_with("sha256:"))
        })
    };
    let is_image = has("oci-layout") || has_blobs || has("manifest.json") && has_config();
    Ok(is_image.then_some(members))
}
