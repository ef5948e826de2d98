//! The file in the workdir that says what the lower layers had wherever the upper hides them.
//!
//! The baseline is the base of `apply`'s three-way merge. A record is appended just before the upper hides an
//! entry, so a new file costs nothing. A record that is lost leaves `apply` to judge by times.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use layer::DirLayer;
use layer::format::inode_key;
use parking_lot::Mutex;

use super::baseline_v1::{self, Superseded};
use super::{STATE_DIR, Upper};
use crate::base::{Header, History, PathKey, RECORD_BYTES, Record};
use crate::sys::{Access, Handle, RenameFlags, Result, ResultExt, Stat};

pub const BASELINE_FILE: &str = "baseline";
const STAGED: &str = "baseline.new";

pub struct Baseline {
    /// A leaf.
    log: Mutex<Log>,
    pub top_lower: Stat,
}

#[derive(Default)]
struct Log {
    file: Option<Arc<Handle>>,
    /// Only mounts and `apply` start a baseline. Other tools add to one that exists.
    may_create: bool,
    /// The names whose last record was for a change that was then refused.
    refused: HashSet<PathKey>,
    /// The names whose last record says that no lower layer has them.
    vacant: HashSet<PathKey>,
}

/// The baseline as it is at one moment.
#[derive(Default)]
pub struct Contents {
    /// `None` for an upper that has no baseline.
    pub header: Option<Header>,
    /// Oldest first.
    pub records: Vec<Record>,
    pub superseded: Superseded,
}

fn read_header(file: &Handle) -> Result<Option<Header>> {
    let mut bytes = [0; RECORD_BYTES];
    file.read_at(&mut bytes, 0).map(|_| Header::parse(&bytes))
}

fn encode(records: &[Record]) -> Vec<u8> {
    records.iter().map(Record::encode).collect::<Vec<_>>().into_flattened()
}

impl Baseline {
    /// `top_lower` is the root of the topmost lower layer.
    pub fn new(top_lower: Stat) -> Self {
        Self { log: Mutex::default(), top_lower }
    }

    fn roots(&self, upper: &DirLayer) -> [u64; 2] {
        [&upper.root_stat, &self.top_lower].map(inode_key)
    }

    fn inherited_header(&self, upper: &DirLayer) -> Result<Option<Header>> {
        let (since, roots) = (baseline_v1::since(upper, self.top_lower.ino)?, self.roots(upper));
        Ok(since.map(|since| Header { since, history: History::Version1, roots }))
    }

    /// From now on records are kept, also for an upper that has had none.
    pub fn allow(&self) {
        self.log.lock().may_create = true;
    }

    /// Like [`Self::allow`], after a restart.
    pub fn resume(&self, upper: &Upper) -> Result<()> {
        self.allow();
        let file =
            upper.session.existing().map(|it| it.state_dir.entry(OsStr::new(BASELINE_FILE)).stat());
        let size = file.transpose().found()?.flatten().map_or(0, |file| file.size);
        upper.session.overhead.baseline_bytes.store(size, Relaxed);
        Ok(())
    }

    /// The file, open to append. It starts afresh at `since` if the upper is empty.
    pub fn open(&self, upper: &Upper, since: i64) -> Result<Option<Arc<Handle>>> {
        let mut log = self.log.lock();
        if log.file.is_some() {
            return Ok(log.file.clone());
        }
        let (state_dir, layer) = (&upper.session.get()?.state_dir, &upper.layer);
        if !log.may_create && state_dir.entry(OsStr::new(BASELINE_FILE)).stat().found()?.is_none() {
            return Ok(None);
        }
        let (file, roots) =
            (state_dir.open_to_append(OsStr::new(BASELINE_FILE))?, self.roots(layer));
        let header = if upper.in_dir(&layer.root, || layer.root.is_empty())? {
            baseline_v1::remove(upper, state_dir)?;
            Some(Header { since, history: History::Complete, roots })
        } else if read_header(&file)?.is_none() {
            let unknown = Header { since, history: History::Unknown, roots };
            Some(self.inherited_header(layer)?.unwrap_or(unknown))
        } else {
            None
        };
        if let Some(header) = header {
            // ext4 writes a file out when it is closed, if it has been cut to nothing.
            if file.stat()?.size > 0 {
                file.truncate(0)?;
            }
            file.write_all_at(&header.encode(), 0)?;
        }
        upper.session.overhead.baseline_bytes.store(file.stat()?.size, Relaxed);
        Ok(Some(log.file.insert(Arc::new(file)).clone()))
    }

    /// Returns the file, for the caller to make durable.
    pub fn append(
        &self,
        upper: &Upper,
        since: i64,
        records: &[Record],
    ) -> Result<Option<Arc<Handle>>> {
        let file = self.open(upper, since)?;
        let (Some(file), bytes) = (file, encode(records)) else { return Ok(None) };
        file.write_all_at(&bytes, 0)?;
        upper.session.overhead.baseline_bytes.fetch_add(bytes.len() as u64, Relaxed);
        let Log { refused, vacant, .. } = &mut *self.log.lock();
        for record in records {
            refused.remove(&record.key);
            vacant.remove(&record.key);
        }
        Ok(Some(file))
    }

    pub fn was_refused(&self, key: PathKey) -> bool {
        self.log.lock().refused.contains(&key)
    }

    pub fn note_refused(&self, key: PathKey) {
        self.log.lock().refused.insert(key);
    }

    pub fn is_vacant(&self, key: PathKey) -> bool {
        self.log.lock().vacant.contains(&key)
    }

    pub fn note_vacant(&self, key: PathKey) {
        self.log.lock().vacant.insert(key);
    }

    /// Replaces all records, durably. No request may be running.
    pub fn rewrite(&self, upper: &Upper, header: Header, records: &[Record]) -> Result<()> {
        let (state_dir, staged) = (&upper.session.get()?.state_dir, OsStr::new(STAGED));
        state_dir.unlink(staged).found()?;
        let file = state_dir.create_file(staged, 0o600)?;
        file.write_all_at(&[&header.encode(), &encode(records)[..]].concat(), 0)?;
        file.fsync()?;
        upper.session.overhead.baseline_bytes.store(file.stat()?.size, Relaxed);
        self.close();
        state_dir.rename(staged, state_dir, OsStr::new(BASELINE_FILE), RenameFlags::empty())
    }

    /// For an upper that hides nothing any more. No request may be running.
    pub fn remove(&self, upper: &Upper) -> Result<()> {
        let state_dir = &upper.session.get()?.state_dir;
        self.close();
        upper.session.overhead.baseline_bytes.store(0, Relaxed);
        baseline_v1::remove(upper, state_dir)?;
        state_dir.unlink(OsStr::new(BASELINE_FILE)).found().map(drop)
    }

    pub fn close(&self) {
        let mut log = self.log.lock();
        *log = Log { may_create: log.may_create, ..Log::default() };
    }

    pub fn read(&self, upper: &DirLayer, work: Option<&Handle>) -> Result<Contents> {
        let open = |work: &Handle| work.open_dir(OsStr::new(STATE_DIR)).found();
        let state_dir = work.map(open).transpose()?.flatten();
        let open = |dir: &Handle| dir.entry(OsStr::new(BASELINE_FILE)).open(Access::Read).found();
        let file = state_dir.as_ref().map(open).transpose()?.flatten();
        let bytes = file.map(|file| file.read_all()).transpose()?.unwrap_or_default();
        let mut contents = Contents::default();
        if let Some((header, records)) = bytes.split_first_chunk() {
            (contents.header, contents.records) =
                (Header::parse(header), Record::parse_all(records));
        }
        if contents.header.is_none() {
            contents.header = self.inherited_header(upper)?;
        }
        if let Some((Header { history: History::Version1, .. }, dir)) =
            contents.header.zip(state_dir)
        {
            contents.superseded = Superseded::read(&dir)?;
        }
        Ok(contents)
    }
}
