//! A disk and a clock that exist only in memory, and a rig that steps the real flusher over them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::device::{Device, Status, Transfer};
use crate::engine::{Activity, Engine};
use crate::flusher::{Flusher, Next};
use crate::policy::Cost;
use crate::ranges::{PAGE, whole_pages};
use crate::share::Share;
use crate::{Budget, FileId, Source, Writeback};

const NANOSECONDS_PER_BYTE: u64 = 5;
const FSYNC_TIME: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct FakeFile {
    pub id: FileId,
    pub dirty: BTreeSet<u64>,
    in_flight: BTreeSet<u64>,
    pub size: u64,
    /// Counts changes, so that an fsync can be said to have covered a number of them.
    pub version: u64,
    pub durable_version: u64,
    pub is_unlinked: bool,
}

/// One call that reached the disk.
pub struct Access {
    pub at: Duration,
    pub id: FileId,
    pub cost: Cost,
    pub is_fsync: bool,
}

#[derive(Default)]
pub struct World {
    pub now: Duration,
    /// Every file that ever existed.
    pub files: Vec<FakeFile>,
    by_id: HashMap<FileId, usize>,
    descriptors: HashMap<RawFd, (usize, Weak<File>)>,
    pub accesses: Vec<Access>,
    pub most_in_flight: u64,
    in_flight: u64,
    pub most_open: usize,
    pub open_errno: Option<i32>,
    pub write_errno: Option<i32>,
    pub lacks_cachestat: bool,
}

type Race = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Disk {
    pub world: Mutex<World>,
    /// One of these runs in the middle of each call.
    pub races: Mutex<VecDeque<Race>>,
}

fn pages(range: &Range<u64>) -> Range<u64> {
    let range = whole_pages(range.clone());
    range.start / PAGE..range.end / PAGE
}

fn fail_with(errno: Option<i32>) -> io::Result<()> {
    errno.map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(errno)))
}

impl World {
    pub fn index(&mut self, id: FileId) -> usize {
        *self.by_id.entry(id).or_insert_with(|| {
            self.files.push(FakeFile { id, ..FakeFile::default() });
            self.files.len() - 1
        })
    }

    pub fn file(&mut self, id: FileId) -> &mut FakeFile {
        let index = self.index(id);
        &mut self.files[index]
    }

    pub fn bytes_written(&self) -> u64 {
        self.accesses.iter().map(|access| access.cost.bytes).sum()
    }

    fn opened(&mut self, file: BorrowedFd) -> &mut FakeFile {
        &mut self.files[self.descriptors[&file.as_raw_fd()].0]
    }
}

impl Disk {
    fn race(&self) {
        let race = self.races.lock().pop_front();
        race.into_iter().for_each(|race| race());
    }
}

impl Device for Disk {
    fn now(&self) -> Duration {
        self.world.lock().now
    }

    fn status(&self, file: BorrowedFd) -> io::Result<Status> {
        let mut world = self.world.lock();
        let file = world.opened(file);
        let status = Status {
            is_linked: !file.is_unlinked,
            size: file.size,
            changed_at: file.version.into(),
        };
        drop(world);
        self.race();
        Ok(status)
    }

    fn dirty_ranges(&self, file: BorrowedFd, _size: u64) -> Option<Vec<Range<u64>>> {
        let mut world = self.world.lock();
        let ranges =
            world.opened(file).dirty.iter().map(|page| page * PAGE..(page + 1) * PAGE).collect();
        (!world.lacks_cachestat).then_some(ranges)
    }

    fn data_ranges(&self, file: BorrowedFd, _size: u64) -> Vec<Range<u64>> {
        std::iter::once(0..self.world.lock().opened(file).size).collect()
    }

    fn transfer(&self, fd: BorrowedFd, range: &Range<u64>, transfer: Transfer) -> io::Result<()> {
        let mut world = self.world.lock();
        let mut result = Ok(());
        if transfer != Transfer::Finish {
            let (at, file) = (world.now, world.opened(fd));
            let started: Vec<_> = file.dirty.extract_if(pages(range), |_| true).collect();
            let (id, bytes) = (file.id, started.len() as u64 * PAGE);
            file.in_flight.extend(started);
            world.in_flight += bytes;
            world.most_in_flight = world.most_in_flight.max(world.in_flight);
            world.accesses.push(Access { at, id, cost: Cost::of_write(bytes), is_fsync: false });
        }
        if transfer != Transfer::Start {
            let bytes =
                world.opened(fd).in_flight.extract_if(pages(range), |_| true).count() as u64 * PAGE;
            world.in_flight -= bytes;
            world.now += Duration::from_nanos(bytes * NANOSECONDS_PER_BYTE);
            result = fail_with(world.write_errno);
        }
        drop(world);
        self.race();
        result
    }

    fn fsync(&self, fd: BorrowedFd, data_only: bool) -> io::Result<()> {
        let mut world = self.world.lock();
        let (at, result, file) = (world.now, fail_with(world.write_errno), world.opened(fd));
        let (id, bytes) = (file.id, std::mem::take(&mut file.dirty).len() as u64 * PAGE);
        if result.is_ok() && !data_only {
            file.durable_version = file.version;
        }
        world.accesses.push(Access { at, id, cost: Cost { bytes, operations: 1 }, is_fsync: true });
        world.now += FSYNC_TIME + Duration::from_nanos(bytes * NANOSECONDS_PER_BYTE);
        drop(world);
        self.race();
        result
    }

    fn most_threads(&self) -> usize {
        1
    }

    fn reserve(&self, share: &Share, time: Duration) -> Duration {
        share.reserve_at(time, self.now())
    }
}

struct FakeSource {
    disk: Arc<Disk>,
    index: usize,
    engine: Weak<Engine>,
}

impl FakeSource {
    fn assert_unlocked(&self) {
        let Some(engine) = self.engine.upgrade().filter(|_| !std::thread::panicking()) else {
            return;
        };
        assert!(
            engine.state.try_lock_for(Duration::from_secs(5)).is_some(),
            "a source was used under the lock"
        );
    }
}

impl Source for FakeSource {
    fn open(&self) -> io::Result<Option<Arc<dyn AsFd + Send + Sync>>> {
        self.assert_unlocked();
        let mut world = self.disk.world.lock();
        fail_with(world.open_errno)?;
        let file = Arc::new(File::open("/dev/null")?);
        world.descriptors.retain(|_, (_, file)| file.strong_count() > 0);
        world.descriptors.insert(file.as_raw_fd(), (self.index, Arc::downgrade(&file)));
        world.most_open = world.most_open.max(world.descriptors.len());
        Ok(Some(file))
    }
}

impl Drop for FakeSource {
    fn drop(&mut self) {
        self.assert_unlocked();
    }
}

/// Changes fake files and reports the changes, as a real program would.
#[derive(Clone)]
pub struct Program {
    pub disk: Arc<Disk>,
    pub writeback: Writeback,
}

impl Program {
    pub fn source(&self, id: FileId) -> Arc<dyn Source> {
        let index = self.disk.world.lock().index(id);
        Arc::new(FakeSource {
            disk: Arc::clone(&self.disk),
            index,
            engine: Arc::downgrade(&self.writeback.engine),
        })
    }

    pub fn write_silently(&self, id: FileId, range: &Range<u64>) {
        let mut world = self.disk.world.lock();
        let file = world.file(id);
        file.dirty.extend(pages(range));
        file.size = file.size.max(range.end);
        file.version += 1;
    }

    pub fn write(&self, id: FileId, range: Range<u64>) {
        self.write_silently(id, &range);
        self.writeback.wrote(id, range, || self.source(id));
    }

    pub fn truncate(&self, id: FileId, size: u64) {
        let mut world = self.disk.world.lock();
        let file = world.file(id);
        file.dirty.split_off(&size.div_ceil(PAGE));
        (file.size, file.version) = (size, file.version + 1);
        drop(world);
        self.writeback.truncated(id, size);
        self.writeback.changed(id, || self.source(id));
    }

    /// The id then names a new file.
    pub fn delete(&self, id: FileId) {
        let mut world = self.disk.world.lock();
        world.file(id).is_unlinked = true;
        world.by_id.remove(&id);
        drop(world);
        self.writeback.discard(id);
    }

    pub fn with_file<T>(&self, id: FileId, action: impl FnOnce(BorrowedFd) -> T) -> T {
        action(self.source(id).open().unwrap().unwrap().as_fd())
    }

    pub fn fsync(&self, id: FileId, data_only: bool) -> io::Result<()> {
        self.with_file(id, |file| self.writeback.fsync(id, file, data_only))
    }
}

pub struct Rig {
    program: Program,
    flusher: Flusher,
}

impl std::ops::Deref for Rig {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl Rig {
    pub fn new(options: &str) -> Rig {
        let mut budget = Budget::default();
        for (option, value) in options.split(',').filter_map(|option| option.split_once('=')) {
            budget.set(option, value).unwrap();
        }
        let disk = Arc::new(Disk::default());
        let engine = Engine::new(budget, disk.clone(), Share::join(None));
        // The test is the flusher's thread.
        engine.state.lock().flusher = Activity::Running;
        Rig {
            program: Program { disk, writeback: Writeback { engine } },
            flusher: Flusher::default(),
        }
    }

    pub fn world(&self) -> parking_lot::MutexGuard<'_, World> {
        self.disk.world.lock()
    }

    /// Takes a step, sleeping until `deadline` at most. Returns false if the flusher has nothing left to do.
    pub fn step(&mut self, deadline: Duration) -> bool {
        let engine = &self.program.writeback.engine;
        let next = self.flusher.step(engine, &mut engine.state.lock());
        if let Next::Sleep(until) | Next::Pace(until) = next {
            let mut world = self.world();
            assert!(until > world.now, "the flusher would spin");
            world.now = until.min(deadline).max(world.now);
        }
        next != Next::Stop
    }

    pub fn run_for(&mut self, time: Duration) {
        let deadline = self.disk.now() + time;
        self.run_until(deadline, |rig| rig.disk.now() >= deadline);
        let mut world = self.world();
        world.now = world.now.max(deadline);
    }

    /// Runs until the flusher stops.
    pub fn finish(&mut self) {
        self.run_until(Duration::MAX, |_| false);
    }

    pub fn run_until(&mut self, deadline: Duration, mut is_done: impl FnMut(&Rig) -> bool) {
        let ended = (0..200_000).any(|_| is_done(self) || !self.step(deadline));
        assert!(ended, "the flusher never finishes");
    }
}
