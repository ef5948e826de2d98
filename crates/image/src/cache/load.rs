//! From a reference to layers in the cache.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use archive::tar::Dialect;
use archive::{BlockCache, Slice};
use host::fs::Handle;
use host::{Context, OrLog, Result};
use layer::View;
use parking_lot::Mutex;

use super::entry::{Entry, Held, LAYERS, lock_shared, open_to_lock};
use super::{Cache, Facts, Memo, STAGING, read_json, write_json};
use crate::digest::{Chain, Digest, name_for};
use crate::image::{Image, Unpacked};
use crate::in_place;
use crate::source::{Blob, Contents, Source, cannot_use};
use crate::spool::{Expected, Spooled};

/// Is told, from any thread, how many bytes of how many have been read.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Each takes two threads, and more would only compete for the disk.
const MOST_AT_ONCE: usize = 4;

/// When to ask a registry for an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pull {
    /// Only if the cache has none of that name.
    IfMissing,
    /// Every time.
    Always,
}

/// `layers` are bottom first.
fn unpacked(image: Image, layers: Vec<Held>) -> Unpacked {
    // A layer that comes again further up leaves nothing of its first time to be seen.
    let mut seen = HashSet::new();
    let layers = layers.into_iter().rev().filter(|layer| seen.insert(layer.entry.clone()));
    let (lowers, locks) = layers.map(|layer| (layer.entry.content(), layer.lock)).unzip();
    Unpacked { image, lowers, locks }
}

/// A layer that the cache lacks.
struct Job {
    position: usize,
    label: String,
    content: Slice,
    expected: Expected,
    /// Becomes the layer's directory.
    staged: Entry,
}

enum Slot {
    Ready(Digest, Held),
    /// Written, and waiting for the layers below it.
    Incomplete(Box<(Job, Spooled)>),
    /// The image has the same layer further down.
    Repeated(Job),
}

/// The layers under the next one of an image.
#[derive(Default)]
struct Below {
    chain: Chain,
    held: Vec<Held>,
    /// Has the first `viewed` of them. Few images need any opened.
    view: View,
    viewed: usize,
    blocks: Arc<BlockCache>,
}

impl Below {
    fn view(&mut self) -> Result<&View> {
        for Held { entry, .. } in &self.held[self.viewed..] {
            self.view.put_on_top(entry.content(), entry.open_root(&self.blocks)?)?;
        }
        self.viewed = self.held.len();
        Ok(&self.view)
    }
}

/// Brings the layers of one source into a cache.
struct Loader<'a> {
    cache: &'a Cache,
    dialect: Dialect,
    progress: Progress<'a>,
}

impl Cache {
    /// Finds the image that `reference` names, and adds the layers that the cache lacks. A squashfs
    /// or a SIF stays where it is.
    ///
    /// The call may start threads, all of which it joins before it returns.
    pub fn load(&self, reference: &OsStr, pull: Pull, progress: Progress) -> Result<Unpacked> {
        let loader = Loader { cache: self, dialect: Dialect::Image, progress };
        let loaded = Source::parse(reference).and_then(|source| loader.load(&source, pull));
        loaded.with_context(|| cannot_use(reference))
    }

    /// The layers of an image that was loaded before. Any that were pruned are read again.
    pub fn reload(&self, image: &Image, progress: Progress) -> Result<Unpacked> {
        let loader = Loader { cache: self, dialect: Dialect::Image, progress };
        if let Some(unpacked) = loader.hold_all(image)? {
            return Ok(unpacked);
        }
        let found = self.load(&image.reference(), Pull::IfMissing, progress);
        found.and_then(|found| image.confirm(found)).context("its layers are not in the cache")
    }

    /// A compressed tar as one plain layer, whatever it holds.
    pub(crate) fn load_lower(&self, path: &Path, progress: Progress) -> Result<Unpacked> {
        let source = Source::Path { path: path.into(), name: None };
        Loader { cache: self, dialect: Dialect::Plain, progress }.load(&source, Pull::IfMissing)
    }
}

impl Loader<'_> {
    fn load(&self, source: &Source, pull: Pull) -> Result<Unpacked> {
        let (cache, reference, stamp) = (self.cache, source.reference(), source.stamp());
        let shown = reference.display().to_string();
        // No image's reference starts like this.
        let key = if self.dialect == Dialect::Plain { format!("lower {shown}") } else { shown };
        let memo_path = cache.memo_path(&key);
        let is_valid = |memo: &Memo| {
            let may_be_asked = matches!(source, Source::Path { .. });
            stamp.is_some() && memo.stamp == stamp && (memo.image.is_current() || !may_be_asked)
        };
        let remembered = || match read_json::<Memo>(&memo_path) {
            Some(memo) if pull == Pull::IfMissing && is_valid(&memo) => self.hold_all(&memo.image),
            _ => Ok(None),
        };
        if let Some(unpacked) =
            remembered()?.map_or_else(|| in_place::load(source), |it| Ok(Some(it)))?
        {
            return Ok(unpacked);
        }
        let staging = cache.stage()?;
        // Runs that start together wait for one of them to do the work.
        let turn = open_to_lock(&cache.root.join(STAGING).join(name_for(key.as_bytes())), true)?;
        turn.lock().or_debug("wait for other loads of the image");
        if let Some(unpacked) = remembered()? {
            return Ok(unpacked);
        }
        let contents = match source {
            Source::Path { path, .. } if self.dialect == Dialect::Plain => {
                Contents::of_one_tar(Slice::whole(Handle::open_root_or_file(path)?.into())?)
            }
            _ => source.read(staging.dir.path())?,
        };
        let (digests, layers) = self.add_all(contents.layers, staging.dir.path())?;
        let memo = Memo {
            stamp,
            image: Image::new(reference, digests, contents.process, contents.configuration),
        };
        if read_json::<Memo>(&memo_path).as_ref() != Some(&memo) {
            let staged = staging.dir.path().join("memo");
            write_json(&staged, &memo)?;
            fs::rename(staged, memo_path)?;
        }
        Ok(unpacked(memo.image, layers))
    }

    /// Where a new layer goes: on its own, and if it has copies from the layers `below`.
    fn places(&self, layer: &Digest, below: &Chain) -> [Entry; 2] {
        match self.dialect {
            Dialect::Image => Entry::of_image(&self.cache.root, layer, below),
            Dialect::Plain => [(); 2].map(|()| Entry::of_lower(&self.cache.root, layer)),
        }
    }

    /// An unpacked layer comes first, since the uppers on it know its inode numbers.
    fn find(&self, layer: &Digest, below: &Chain) -> Result<Option<Held>> {
        let unpacked = Entry::unpacked(&self.cache.root, self.cache.owners, layer, below);
        let unpacked = unpacked.into_iter().filter(|_| self.dialect == Dialect::Image);
        unpacked.chain(self.places(layer, below)).find_map(|it| it.hold().transpose()).transpose()
    }

    fn hold_all(&self, image: &Image) -> Result<Option<Unpacked>> {
        let mut below = Chain::default();
        let find = |layer| self.find(layer, &below).inspect(|_| below.add(layer));
        let held: Result<Option<Vec<_>>> = image.layers.iter().map(find).collect();
        Ok(held?.map(|layers| unpacked(image.clone(), layers)))
    }

    /// Both lists are bottom first.
    fn add_all(
        &self,
        blobs: Vec<(Blob, Option<Digest>)>,
        staging: &Path,
    ) -> Result<(Vec<Digest>, Vec<Held>)> {
        let (mut slots, mut jobs, mut known) = (Vec::new(), Vec::new(), Chain::default());
        let mut to_write = HashSet::new();
        for (position, (blob, plain)) in blobs.into_iter().enumerate() {
            let Blob { label, content, digest: compressed } = blob;
            let content = content.with_context(|| format!("cannot use {label}"))?;
            let held = plain.as_ref().map(|it| self.find(it, &known)).transpose()?.flatten();
            plain.iter().for_each(|digest| known.add(digest));
            match plain.clone().zip(held) {
                Some((digest, held)) => slots.push((position, Slot::Ready(digest, held))),
                None => {
                    let staged = Entry(staging.join(position.to_string()));
                    let is_new = plain.as_ref().is_none_or(|it| to_write.insert(it.clone()));
                    let expected = Expected { compressed, plain };
                    let job = Job { position, label, content, expected, staged };
                    if is_new {
                        jobs.push(job)
                    } else {
                        slots.push((position, Slot::Repeated(job)))
                    }
                }
            }
        }
        slots.extend(self.run(jobs)?);
        slots.sort_by_key(|(position, _)| *position);
        let (mut digests, mut below) = (Vec::new(), Below::default());
        for (_, slot) in slots {
            let (digest, held) = self.complete(slot, &mut below)?;
            below.chain.add(&digest);
            below.held.push(held);
            digests.push(digest);
        }
        Ok((digests, below.held))
    }

    fn complete(&self, slot: Slot, below: &mut Below) -> Result<(Digest, Held)> {
        match slot {
            Slot::Ready(digest, held) => Ok((digest, held)),
            Slot::Repeated(job) => {
                let plain = job.expected.plain.clone();
                let held = plain.as_ref().map(|it| self.find(it, &below.chain)).transpose()?;
                match plain.zip(held.flatten()) {
                    Some(ready) => Ok(ready),
                    None => self.complete(self.write(job, |_| Ok(()))?, below),
                }
            }
            Slot::Incomplete(waiting) => {
                let (job, layer) = *waiting;
                let published = self.publish(&job.staged, layer, below);
                published.with_context(|| format!("cannot use {}", job.label))
            }
        }
    }

    /// The first failure ends the other jobs too.
    fn run(&self, mut jobs: Vec<Job>) -> Result<Vec<(usize, Slot)>> {
        jobs.sort_by_key(|job| job.content.size());
        let total = jobs.iter().map(|job| job.content.size()).sum();
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = jobs.len().min(processors.clamp(2, MOST_AT_ONCE));
        let (done, has_failed) = (AtomicU64::new(0), AtomicBool::new(false));
        let advance = |bytes| {
            (self.progress)(done.fetch_add(bytes, Relaxed) + bytes, total);
            if has_failed.load(Relaxed) {
                Err(io::Error::other("another layer has failed"))
            } else {
                Ok(())
            }
        };
        let (jobs, outcome) = (Mutex::new(jobs), Mutex::new(Ok(Vec::new())));
        let next = || jobs.lock().pop().filter(|_| !has_failed.load(Relaxed));
        let work = || {
            while let Some(job) = next() {
                let (position, label) = (job.position, job.label.clone());
                let slot = self.write(job, advance);
                let mut outcome = outcome.lock();
                match (&mut *outcome, slot) {
                    (Ok(slots), Ok(slot)) => slots.push((position, slot)),
                    (Ok(_), Err(error)) => {
                        *outcome = Err(error).context(format!("cannot use {label}"));
                        has_failed.store(true, Relaxed);
                    }
                    (Err(_), _) => {}
                }
            }
        };
        std::thread::scope(|scope| {
            (0..workers)
                .try_for_each(|_| std::thread::Builder::new().spawn_scoped(scope, work).map(drop))
        })?;
        outcome.into_inner()
    }

    fn write(&self, job: Job, advance: impl Fn(u64) -> io::Result<()> + Send) -> Result<Slot> {
        fs::create_dir(&job.staged.0)?;
        let input = (job.content.clone(), &job.expected);
        let layer = Spooled::write(input, self.dialect, &job.staged.content(), advance);
        let layer = layer.map_err(|error| match error.kind() {
            host::ErrorKind::NoSpace => error.remedy(format!(
                "run `tricklefs cache prune`, or move the cache {}",
                self.cache.root.display()
            )),
            _ => error,
        })?;
        if layer.needs_layers_below() {
            return Ok(Slot::Incomplete(Box::new((job, layer))));
        }
        // Only now is the digest of a root filesystem known.
        let found = (job.position == 0).then(|| self.find(&layer.digest, &Chain::default()));
        if let Some(held) = found.transpose()?.flatten() {
            return Ok(Slot::Ready(layer.digest, held));
        }
        let (digest, held) = self.publish(&job.staged, layer, &mut Below::default())?;
        Ok(Slot::Ready(digest, held))
    }

    /// If another process is quicker, its copy is taken.
    fn publish(&self, staged: &Entry, layer: Spooled, below: &mut Below) -> Result<(Digest, Held)> {
        let facts = Facts { digest: layer.digest.clone(), bytes: layer.bytes };
        let [alone, completed] = self.places(&facts.digest, &below.chain);
        let entry = if layer.needs_layers_below() { completed } else { alone };
        if let Some(held) = entry.clone().hold()? {
            return Ok((facts.digest, held));
        }
        layer.finish(below.view()?)?;
        write_json(&staged.facts(), &facts)?.sync_all()?;
        File::open(&staged.0)?.sync_all()?;
        let lock = File::open(staged.content())?;
        lock_shared(&lock)?;
        while let Err(error) = fs::rename(&staged.0, &entry.0) {
            if !matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) {
                return Err(error.into());
            }
            if let Some(held) = entry.clone().hold()? {
                return Ok((facts.digest, held));
            }
        }
        File::open(self.cache.root.join(LAYERS))?.sync_all()?;
        Ok((facts.digest, Held { entry, lock }))
    }
}
