//! From a reference to layers in the cache.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use host::{Context, Result, ensure};
use oci_spec::image::Digest;
use parking_lot::Mutex;

use super::{Cache, FACTS, FILES, Facts, Held, LAYERS, Memo, STAGING, read_json, write_json};
use crate::digest::{Chain, name_for};
use crate::image::Image;
use crate::layer::{Expected, Layer, Merged};
use crate::source::{Blob, Slice, Source};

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

/// An image whose layers are in the cache.
pub struct Unpacked {
    /// What there is to remember of it.
    pub image: Image,
    /// The image's layers, topmost first.
    pub lowers: Vec<PathBuf>,
    /// No layer is pruned while these are open, in this process or in one that inherits them.
    pub locks: Vec<File>,
}

impl Unpacked {
    /// `layers` are bottom first.
    fn new(image: Image, layers: Vec<Held>) -> Self {
        // A layer that comes again further up leaves nothing of its first time to be seen.
        let mut seen = HashSet::new();
        let layers = layers.into_iter().rev().filter(|layer| seen.insert(layer.files.clone()));
        let (lowers, locks) = layers.map(|layer| (layer.files, layer.lock)).unzip();
        Self { image, lowers, locks }
    }
}

/// A layer that the cache lacks.
struct Job {
    position: usize,
    label: String,
    content: Slice,
    compressed: Option<Digest>,
    plain: Option<Digest>,
    /// Becomes the layer's directory.
    dir: PathBuf,
}

enum Slot {
    Ready(Digest, Held),
    /// Unpacked, and waiting for the layers below it.
    Incomplete(Box<(Job, Layer)>),
    /// The image has the same layer further down.
    Repeated(Job),
}

impl Cache {
    /// Finds the image that `reference` names, and unpacks the layers that the cache lacks.
    ///
    /// The call may start threads, all of which it joins before it returns.
    pub fn load(&self, reference: &OsStr, pull: Pull, progress: Progress) -> Result<Unpacked> {
        let load = || self.load_from(&Source::parse(reference)?, pull, progress);
        load().with_context(|| format!("cannot use the image {}", reference.display()))
    }

    /// The layers of an image that was loaded before. Any that were pruned are unpacked again.
    pub fn reload(&self, image: &Image, progress: Progress) -> Result<Unpacked> {
        if let Some(unpacked) = self.hold_all(image)? {
            return Ok(unpacked);
        }
        let gone = "its layers are no longer in the cache";
        let found = self.load(image.source.as_ref(), Pull::IfMissing, progress).context(gone)?;
        ensure!(found.image.has_layers_of(image), InvalidInput,
            "{gone}, and {} is another image by now", image.source; "name the image with --image");
        Ok(Unpacked { image: image.clone(), ..found })
    }

    fn load_from(&self, source: &Source, pull: Pull, progress: Progress) -> Result<Unpacked> {
        let (reference, stamp) = (source.reference(), source.stamp());
        let memo_path = self.memo_path(&reference);
        let remembered = || match read_json::<Memo>(&memo_path) {
            Some(memo) if pull == Pull::IfMissing && stamp.is_some() && memo.stamp == stamp => {
                self.hold_all(&memo.image)
            }
            _ => Ok(None),
        };
        if let Some(unpacked) = remembered()? {
            return Ok(unpacked);
        }
        let staging = self.stage()?;
        // Runs that start together wait for one of them to do the work.
        let turn = File::create(self.root.join(STAGING).join(name_for(reference.as_bytes())))?;
        turn.lock()?;
        if let Some(unpacked) = remembered()? {
            return Ok(unpacked);
        }
        let contents = source.read(staging.dir.path())?;
        let (digests, layers) = self.unpack_all(contents.layers, staging.dir.path(), progress)?;
        let memo = Memo { stamp, image: Image::new(reference, digests, contents.process) };
        if read_json::<Memo>(&memo_path).as_ref() != Some(&memo) {
            let staged = staging.dir.path().join("memo");
            write_json(&staged, &memo)?;
            fs::rename(staged, memo_path)?;
        }
        Ok(Unpacked::new(memo.image, layers))
    }

    fn find(&self, layer: &Digest, below: &Chain) -> Result<Option<Held>> {
        let names = Self::names(self.owners, layer, below);
        names.iter().find_map(|name| self.hold(name).transpose()).transpose()
    }

    fn hold_all(&self, image: &Image) -> Result<Option<Unpacked>> {
        let mut below = Chain::default();
        let find = |layer| self.find(layer, &below).inspect(|_| below.add(layer));
        let held: Result<Option<Vec<_>>> = image.layers.iter().map(find).collect();
        Ok(held?.map(|layers| Unpacked::new(image.clone(), layers)))
    }

    /// Both lists are bottom first.
    fn unpack_all(
        &self,
        blobs: Vec<(Blob, Option<Digest>)>,
        staging: &Path,
        progress: Progress,
    ) -> Result<(Vec<Digest>, Vec<Held>)> {
        let (mut slots, mut jobs, mut known) = (Vec::new(), Vec::new(), Chain::default());
        let mut to_unpack = HashSet::new();
        for (position, (blob, plain)) in blobs.into_iter().enumerate() {
            let Blob { label, content, digest: compressed } = blob;
            let content = content.with_context(|| format!("cannot use {label}"))?;
            let held = plain.as_ref().map(|it| self.find(it, &known)).transpose()?.flatten();
            plain.iter().for_each(|digest| known.add(digest));
            match plain.clone().zip(held) {
                Some((digest, held)) => slots.push((position, Slot::Ready(digest, held))),
                None => {
                    let dir = staging.join(position.to_string());
                    let is_new = plain.as_ref().is_none_or(|it| to_unpack.insert(it.to_string()));
                    let job = Job { position, label, content, compressed, plain, dir };
                    if is_new {
                        jobs.push(job)
                    } else {
                        slots.push((position, Slot::Repeated(job)))
                    }
                }
            }
        }
        slots.extend(self.run(jobs, progress)?);
        slots.sort_by_key(|(position, _)| *position);
        let (mut digests, mut layers) = (Vec::new(), Vec::<Held>::new());
        let (mut chain, mut below) = (Chain::default(), Merged::default());
        for (_, slot) in slots {
            let (digest, held) = self.complete(slot, &chain, &mut below)?;
            chain.add(&digest);
            below.add(held.files.clone());
            digests.push(digest);
            layers.push(held);
        }
        Ok((digests, layers))
    }

    /// `chain` and `below` are the layers under this one.
    fn complete(&self, slot: Slot, chain: &Chain, below: &mut Merged) -> Result<(Digest, Held)> {
        match slot {
            Slot::Ready(digest, held) => Ok((digest, held)),
            Slot::Repeated(job) => {
                let held = job.plain.as_ref().map(|it| self.find(it, chain)).transpose()?.flatten();
                match job.plain.clone().zip(held) {
                    Some(ready) => Ok(ready),
                    None => self.complete(self.unpack(job, |_| Ok(()))?, chain, below),
                }
            }
            Slot::Incomplete(waiting) => {
                let (job, layer) = *waiting;
                let [_, name] = Self::names(self.owners, &layer.digest, chain);
                let published = self.publish(&job.dir, layer, below, &name);
                published.with_context(|| format!("cannot unpack {}", job.label))
            }
        }
    }

    /// The first failure ends the other jobs too.
    fn run(&self, mut jobs: Vec<Job>, progress: Progress) -> Result<Vec<(usize, Slot)>> {
        jobs.sort_by_key(|job| job.content.len());
        let total = jobs.iter().map(|job| job.content.len()).sum();
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = jobs.len().min(processors.clamp(2, MOST_AT_ONCE));
        let (done, has_failed) = (AtomicU64::new(0), AtomicBool::new(false));
        let advance = |bytes| {
            progress(done.fetch_add(bytes, Relaxed) + bytes, total);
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
                let slot = self.unpack(job, advance);
                let mut outcome = outcome.lock();
                match (&mut *outcome, slot) {
                    (Ok(slots), Ok(slot)) => slots.push((position, slot)),
                    (Ok(_), Err(error)) => {
                        *outcome = Err(error).context(format!("cannot unpack {label}"));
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

    fn unpack(&self, job: Job, advance: impl Fn(u64) -> io::Result<()> + Send) -> Result<Slot> {
        fs::create_dir(&job.dir)?;
        let expected = Expected { compressed: job.compressed.as_ref(), plain: job.plain.as_ref() };
        let (content, files) = (job.content.clone(), job.dir.join(FILES));
        let layer = Layer::unpack(content, &expected, &files, self.owners, advance)?;
        if layer.needs_layers_below() {
            return Ok(Slot::Incomplete(Box::new((job, layer))));
        }
        let [name, _] = Self::names(self.owners, &layer.digest, &Chain::default());
        let (digest, held) = self.publish(&job.dir, layer, &mut Merged::default(), &name)?;
        Ok(Slot::Ready(digest, held))
    }

    /// If another process is quicker, its copy is taken.
    fn publish(
        &self,
        dir: &Path,
        layer: Layer,
        below: &mut Merged,
        name: &str,
    ) -> Result<(Digest, Held)> {
        let facts = Facts { digest: layer.digest.clone(), bytes: layer.bytes };
        if let Some(held) = self.hold(name)? {
            return Ok((facts.digest, held));
        }
        layer.finish(below)?;
        write_json(&dir.join(FACTS), &facts)?.sync_all()?;
        let lock = File::open(dir)?;
        lock.sync_all()?;
        lock.lock_shared()?;
        let path = self.root.join(LAYERS).join(name);
        loop {
            match fs::rename(dir, &path) {
                Ok(()) => break,
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                    ) =>
                {
                    if let Some(held) = self.hold(name)? {
                        return Ok((facts.digest, held));
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.sync_layers()?;
        Ok((facts.digest, Held { files: path.join(FILES), lock }))
    }
}
