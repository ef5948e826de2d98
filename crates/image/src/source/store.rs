//! The files of an image, which are in a directory or are the members of an archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::limits::SYMLINKS_IN_PATH;
use archive::tar::{Reader, Type, cut_short};
use archive::{Kind, Slice};
use host::fs::{FileType, Handle};
use host::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};

use crate::limits;
use crate::stream::{self, Observed};

pub fn slice_of(file: File) -> io::Result<Slice> {
    Slice::whole(Arc::new(Handle::adopt(file.into())?))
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
    /// What cannot be read at any offset is first copied into `scratch`. `is_image` decides on an
    /// archive whose names do not.
    pub fn open(
        mut file: File,
        path: &Path,
        scratch: &Path,
        is_image: fn(&Self) -> bool,
    ) -> Result<Opened> {
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return Ok(Opened::Image(Self::Directory(path.into())));
        }
        let temporary = || tempfile::tempfile_in(scratch).context("cannot write to the cache");
        if !kind.is_file() {
            let mut copy = temporary()?;
            let (kind, input) = stream::decompress(file)?;
            ensure!(!matches!(kind, Kind::Squashfs | Kind::Sif), InvalidInput,
                "a squashfs or a SIF is read where it is, so it cannot come through a pipe";
                "save it to a file");
            let keep = |piece: &[u8]| copy.write_all(piece);
            let mut archive = Reader::new(BufReader::new(Observed(input, keep)), stream::discard);
            while archive.next_entry()?.is_some() {}
            archive.finish()?;
            drop(archive);
            file = copy;
        }
        let whole = slice_of(file)?;
        ensure!(whole.size() > 0, InvalidInput, "it is empty");
        let (kind, input) = stream::decompress(whole.clone())?;
        let found = if !matches!(kind, Kind::Compressed(_)) {
            members(&mut Reader::new(whole.clone(), Slice::skip))?.map(|it| (whole.clone(), it))
        } else {
            let mut copy = temporary()?;
            let keep = |piece: &[u8]| copy.write_all(piece);
            let input = BufReader::with_capacity(stream::CHUNK, Observed(input, keep));
            let mut archive = Reader::new(input, stream::discard);
            let members = members(&mut archive)?;
            drop(archive);
            Some(slice_of(copy)?).zip(members)
        };
        let store = found.map(|(archive, members)| {
            (has_names_of_image(&members), Self::Archive(archive, members))
        });
        Ok(match store {
            Some((has_names, store)) if has_names || is_image(&store) => Opened::Image(store),
            _ => Opened::RootFilesystem(whole),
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
                Ok(slice_of(file)?)
            }
            Self::Archive(archive, members) => {
                for _ in 0..SYMLINKS_IN_PATH {
                    match *members.get(name).context(missing)? {
                        Member::Link(ref other) => name = other,
                        Member::Data { start, length } => {
                            return archive.part(start, length).ok_or_else(cut_short);
                        }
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
            Type::New(FileType::RegularFile) => {
                Some(Member::Data { start: archive.position(), length: entry.size })
            }
            Type::HardLink => normalize(&link).map(Member::Link),
            Type::New(FileType::Symlink) => {
                normalize(&format!("{name}/../{link}")).map(Member::Link)
            }
            _ => None,
        };
        members.extend(member.map(|member| (name.clone(), member)));
        last = name;
    }
    archive.finish().map(|()| Some(members))
}

fn has_names_of_image(members: &HashMap<String, Member>) -> bool {
    let is_digest = |name: &String| {
        let start = name.trim_start_matches("sha256:").as_bytes().get(..64);
        start.is_some_and(|start| start.iter().all(u8::is_ascii_hexdigit))
    };
    let has = |name: &str| members.contains_key(name);
    has("oci-layout")
        || members.keys().any(|name| name.starts_with("blobs/sha"))
        || (has("manifest.json") || has("repositories")) && members.keys().any(is_digest)
}
