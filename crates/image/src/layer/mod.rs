//! Unpacking one layer into a directory that nobody else can reach yet.
//!
//! Whiteouts stay the `.wh.` files that they are in the archive, which takes no privilege.

mod attributes;
mod durable;
mod inherit;
mod tree;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use host::{Context, Error, Result, bail, ensure};
use oci_spec::image::Digest;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, linkat, makedev, mknodat, openat, symlinkat};
use tar::EntryType;

pub use self::attributes::{Owners, recorded_owner};
pub use self::inherit::Merged;
use self::tree::{Tree, split};
use crate::digest::Digesting;
use crate::limits;
use crate::source::Slice;
use crate::stream::{self, Observed, Sent};
use archive::tar::{Entry, Reader, cut_short};

const WHITEOUT: &[u8] = b".wh.";

/// A layer whose archive has been unpacked and verified.
pub struct Layer {
    /// Of the archive without its compression.
    pub digest: Digest,
    /// The size of that archive.
    pub bytes: u64,
    unpacker: Unpacker,
}

/// What a layer's archive has to match.
pub struct Expected<'a> {
    pub compressed: Option<&'a Digest>,
    pub plain: Option<&'a Digest>,
}

impl Layer {
    /// Makes the directory `root`. `advance` is told of each piece of `content` that is read, and
    /// can end the work with an error.
    pub fn unpack(
        content: Slice,
        expected: &Expected,
        root: &Path,
        owners: Owners,
        advance: impl Fn(u64) -> io::Result<()> + Send,
    ) -> Result<Self> {
        let mut unpacker = Unpacker::new(root, owners)?;
        let (producer, consumer) = stream::channel();
        let (read, unpacked) = std::thread::scope(|scope| {
            let reading = std::thread::Builder::new().spawn_scoped(scope, move || {
                let input = Observed(content, |piece: &[u8]| advance(piece.len() as u64));
                read_verified(input, expected, producer)
            })?;
            let mut archive = Reader::new(consumer, stream::discard);
            let unpacked = unpacker
                .unpack(&mut archive)
                .map(|()| (archive.position(), archive.has_end_marker));
            drop(archive);
            let read = reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            io::Result::Ok((read, unpacked))
        })?;
        // Damage explains whatever the unpacker made of it.
        let digest = read?;
        let (bytes, has_end_marker) = unpacked?;
        let digest = digest.filter(|_| has_end_marker || expected.plain.is_some());
        Ok(Self { digest: digest.ok_or_else(cut_short)?, bytes, unpacker })
    }

    /// Whether it has directories without an entry, or hard links to files that it lacks.
    pub fn needs_layers_below(&self) -> bool {
        self.unpacker.tree.has_implied_directories() || !self.unpacker.links_below.is_empty()
    }

    /// Takes what it needs from the layers `below`, and makes all of it durable.
    pub fn finish(mut self, below: &mut Merged) -> Result<()> {
        let tree = &mut self.unpacker.tree;
        inherit::links(tree, &self.unpacker.links_below, below)?;
        for (path, acl) in &self.unpacker.default_acls {
            if let Some(dir) = tree.find_directory(&split(path)?)? {
                attributes::set_default_acl(&dir, acl)?;
            }
        }
        tree.leave()?;
        if tree.has_implied_directories() {
            inherit::directories(tree.path(), Some(below), tree.owners)?;
        }
        durable::sync_tree(tree.path()).context("cannot write it to the disk")
    }
}

/// Returns the digest of the plain archive, unless the consumer gave up before its end.
fn read_verified(
    input: impl Read,
    expected: &Expected,
    out: stream::Producer,
) -> Result<Option<Digest>> {
    let send = |input: &mut dyn Read| {
        let mut plain = Digesting::like(expected.plain, stream::decompress(input)?.1)?;
        match out.send(&mut plain).context("cannot read or decompress it")? {
            Sent::All => plain.finish(expected.plain).map(Some),
            Sent::Part => Ok(None),
        }
    };
    let mut input = input;
    if expected.compressed.is_none() || expected.compressed == expected.plain {
        return send(&mut input);
    }
    let mut compressed = Digesting::like(expected.compressed, input)?;
    let sent = send(&mut compressed);
    if !matches!(sent, Ok(None)) {
        io::copy(&mut compressed, &mut io::sink())?;
        compressed.finish(expected.compressed)?;
    }
    sent
}

struct Unpacker {
    tree: Tree,
    /// The hard links whose target this layer lacks, and those targets.
    links_below: Vec<(Vec<u8>, Vec<u8>)>,
    /// Set last, or the directory's entries would inherit them.
    default_acls: Vec<(Vec<u8>, Vec<u8>)>,
    deferred_bytes: usize,
    buffer: Vec<u8>,
}

impl Unpacker {
    fn new(root: &Path, owners: Owners) -> Result<Self> {
        Ok(Self {
            tree: Tree::create(root, owners)?,
            links_below: Vec::new(),
            default_acls: Vec::new(),
            deferred_bytes: 0,
            buffer: vec![0; stream::CHUNK],
        })
    }

    fn unpack(&mut self, archive: &mut Reader<impl Read>) -> Result<()> {
        while let Some(entry) = archive.next_entry()? {
            self.add(&entry, archive).map_err(|error| {
                let error = match error.kind() {
                    host::ErrorKind::NoSpace => error.remedy("prune the cache, or move it"),
                    _ => error,
                };
                let entry = String::from_utf8_lossy(&entry.path);
                Error::caused_by(format!("at the entry {entry:?}"), error)
            })?;
        }
        archive.finish()
    }

    fn add(&mut self, entry: &Entry, archive: &mut Reader<impl Read>) -> Result<()> {
        self.tree.count_entry()?;
        let path = split(&entry.path)?;
        let Some((&name, parent)) = path.split_last() else {
            ensure!(entry.kind == EntryType::Directory, InvalidInput,
                "the root must be a directory"; "build the image again");
            self.tree.leave()?;
            return self.describe_directory(&File::open(self.tree.path())?, entry);
        };
        if let Some(hidden) =
            name.strip_prefix(WHITEOUT).filter(|_| entry.kind != EntryType::Directory)
        {
            ensure!(!matches!(hidden, b"" | b"." | b".."), InvalidInput,
                "it is a whiteout for no name"; "build the image again");
            return self.create_file(parent, name).map(drop);
        }
        let owners = self.tree.owners;
        match entry.kind {
            EntryType::Directory => {
                let dir = self.tree.make_directory(parent, name)?;
                self.describe_directory(&dir, entry)
            }
            EntryType::Link => self.link(entry, parent, name),
            EntryType::Regular => {
                let file = self.create_file(parent, name)?;
                self.write_data(&file, entry, archive)?;
                attributes::describe(&file, entry, owners)
            }
            EntryType::Symlink if entry.link.is_empty() || entry.link.contains(&0) => {
                bail!(InvalidInput, "it is a symlink without a valid target")
            }
            // Such a device is a whiteout to every overlay.
            EntryType::Char if entry.device == (0, 0) => {
                self.create_file(parent, &[WHITEOUT, name].concat()).map(drop)
            }
            kind if owners == Owners::Recorded => {
                let file = self.create_file(parent, name)?;
                if kind == EntryType::Symlink {
                    file.write_all_at(&entry.link, 0)?;
                }
                attributes::describe(&file, entry, owners)
            }
            kind => {
                let device = makedev(entry.device.0, entry.device.1);
                self.tree.replace(parent, name, |dir| {
                    let make = |kind| mknodat(dir, name, kind, Mode::empty(), device);
                    match kind {
                        EntryType::Symlink => symlinkat(&*entry.link, dir, name),
                        EntryType::Char => make(FileType::CharacterDevice),
                        EntryType::Block => make(FileType::BlockDevice),
                        _ => make(FileType::Fifo),
                    }
                })?;
                attributes::describe_special(self.tree.enter(parent)?, name, entry)
            }
        }
    }

    fn create_file(&mut self, parent: &[&[u8]], name: &[u8]) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = |dir: &File| openat(dir, name, flags, Mode::RUSR | Mode::WUSR);
        Ok(self.tree.replace(parent, name, create)?.into())
    }

    fn describe_directory(&mut self, dir: &File, entry: &Entry) -> Result<()> {
        if let Some(acl) = attributes::default_acl(entry) {
            self.defer(entry.path.len() + acl.len())?;
            self.default_acls.push((entry.path.clone(), acl.to_vec()));
        }
        attributes::describe(dir, entry, self.tree.owners)
    }

    fn defer(&mut self, bytes: usize) -> Result<()> {
        self.deferred_bytes += bytes + 100;
        ensure!(self.deferred_bytes <= limits::DEFERRED_BYTES, InvalidInput,
            "its default ACLs and hard links into other layers pass the limit of 16 MiB";
            "squash some of them");
        Ok(())
    }

    fn link(&mut self, entry: &Entry, parent: &[&[u8]], name: &[u8]) -> Result<()> {
        let target = split(&entry.link)?;
        let (&old_name, old_parent) =
            target.split_last().context("it is a hard link to the root")?;
        let Some((old_dir, found)) = self.tree.find(old_parent, old_name)? else {
            self.defer(entry.path.len() + entry.link.len())?;
            self.links_below.push((entry.path.clone(), entry.link.clone()));
            return Ok(());
        };
        ensure!(!FileType::from_raw_mode(found.st_mode).is_dir(), InvalidInput,
            "it is a hard link to a directory"; "build the image again");
        // GNU tar writes a file that it was given twice as a link to itself.
        if target.split_last() == Some((&name, parent)) {
            return Ok(());
        }
        self.tree
            .replace(parent, name, |dir| linkat(&old_dir, old_name, dir, name, AtFlags::empty()))
    }

    /// Long runs of zeros become holes, which is what they were before a builder packed them.
    fn write_data(
        &mut self,
        file: &File,
        entry: &Entry,
        archive: &mut Reader<impl Read>,
    ) -> Result<()> {
        static ZEROS: [u8; stream::CHUNK] = [0; stream::CHUNK];
        let mut written_to = 0;
        for &(start, length) in &entry.extents {
            for offset in (start..start + length).step_by(stream::CHUNK) {
                let piece = &mut self.buffer
                    [..(start + length - offset).min(stream::CHUNK as u64) as usize];
                archive.read_data(piece)?;
                if *piece != ZEROS {
                    file.write_all_at(piece, offset)?;
                    written_to = offset + piece.len() as u64;
                }
            }
        }
        if written_to != entry.size {
            file.set_len(entry.size)?;
        }
        durable::start_writing(file);
        Ok(())
    }
}
