//! The contract of docs/reference/durability.md as a model: which trees a power cut may leave after some steps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;

use super::tree::{Inode, Tree};
use super::workloads::Step;

/// A place in `Contract::files`.
type FileId = usize;

#[derive(Clone)]
struct File {
    latest: Inode,
    /// The parts of the data that must be there.
    safe: Vec<Range<usize>>,
    size_is_safe: bool,
    /// Recovery may still take it back.
    is_new_replacement: bool,
    earlier_modes: Vec<u32>,
    earlier_owners: Vec<u32>,
}

impl File {
    fn durable(latest: Inode) -> Self {
        Self {
            safe: std::iter::once(0..latest.data.len()).collect(),
            latest,
            size_is_safe: true,
            is_new_replacement: false,
            earlier_modes: Vec::new(),
            earlier_owners: Vec::new(),
        }
    }

    fn endanger(&mut self, lost: Range<usize>) {
        let outside = |safe: &Range<usize>| {
            [safe.start..safe.end.min(lost.start), safe.start.max(lost.end)..safe.end]
        };
        self.safe = self.safe.iter().flat_map(outside).filter(|part| !part.is_empty()).collect();
        self.size_is_safe = false;
    }

    fn allows(&self, found: &Inode) -> bool {
        let latest = &self.latest;
        found.kind == latest.kind
            && (found.mode == latest.mode || self.earlier_modes.contains(&found.mode))
            && (found.owner == latest.owner || self.earlier_owners.contains(&found.owner))
            && (found.data.len() == latest.data.len() || !self.size_is_safe)
            && self.safe.iter().all(|at| found.data.get(at.clone()) == latest.data.get(at.clone()))
    }
}

#[derive(Clone)]
pub struct Checkpoint {
    /// What a restore must give, if the checkpoint is there.
    pub state: Arc<Contract>,
    pub must_exist: bool,
}

#[derive(Clone)]
pub struct Contract {
    files: Vec<File>,
    /// What each path has named since it was last durable, with the present last.
    names: BTreeMap<PathBuf, Vec<Option<FileId>>>,
    /// For each durable file that is not removed, the paths that it has had since. It must have one.
    trails: Vec<Vec<(PathBuf, FileId)>>,
    /// A move or a removal is not durable yet. Only a journal makes those happen whole or not at all.
    pub needs_journal: bool,
    pub checkpoints: BTreeMap<&'static str, Checkpoint>,
    /// The state before the first step.
    start: Option<Arc<Contract>>,
    /// During a restore or a discard, the whole tree may be this one instead.
    destination: Option<Arc<Contract>>,
}

impl Contract {
    /// Allows this tree alone.
    pub fn exactly(tree: Tree) -> Self {
        let numbered = || tree.keys().cloned().zip(0..);
        Self {
            names: numbered().map(|(path, id)| (path, vec![Some(id)])).collect(),
            trails: numbered().map(|name| vec![name]).collect(),
            files: tree.into_values().map(File::durable).collect(),
            needs_journal: false,
            checkpoints: BTreeMap::new(),
            start: None,
            destination: None,
        }
    }

    /// From here on the step may have taken effect. `data` is what it writes.
    pub fn begin(&mut self, step: Step, data: &[u8]) {
        if self.start.is_none() {
            self.start = Some(self.clone().into());
        }
        self.needs_journal |= match step {
            Step::Rename(_, to) => self.named(to.as_ref()).is_none(),
            Step::Remove(_) | Step::Apply | Step::Restore(_) | Step::Discard => true,
            _ => false,
        };
        match step {
            Step::Create(path, _) => {
                self.create(path, FileType::RegularFile, 0o644);
                self.write(path, 0, data);
            }
            Step::Mkdir(path) => self.create(path, FileType::Directory, 0o755),
            Step::Write(path, offset, _) => self.write(path, offset, data),
            Step::Shorten(path, size) => {
                let file = self.file(path);
                Arc::make_mut(&mut file.latest.data).truncate(size);
                file.endanger(size..usize::MAX);
            }
            Step::Chmod(path, mode) => {
                let file = self.file(path);
                file.earlier_modes.push(std::mem::replace(&mut file.latest.mode, mode));
            }
            Step::Chown(path, owner) => {
                let file = self.file(path);
                file.earlier_owners.push(std::mem::replace(&mut file.latest.owner, owner));
            }
            Step::Link(from, to) => self.bind(to.as_ref(), self.named(from.as_ref())),
            Step::Rename(from, to) => {
                for (path, id) in self.present_under(from.as_ref()) {
                    let below = path.strip_prefix(from).unwrap();
                    self.rename(
                        id,
                        &path,
                        &Path::new(to).join(below).components().collect::<PathBuf>(),
                    );
                }
            }
            Step::Remove(root) => {
                self.present_under(root.as_ref()).iter().for_each(|(path, _)| self.bind(path, None))
            }
            Step::Checkpoint(name) => {
                let state = self.present().into();
                self.checkpoints.insert(name, Checkpoint { state, must_exist: false });
            }
            Step::DeleteCheckpoint(name) => {
                self.checkpoints.get_mut(name).unwrap().must_exist = false
            }
            Step::Restore(name) => self.destination = Some(self.checkpoints[name].state.clone()),
            Step::Discard => self.destination = self.start.clone(),
            _ => {}
        }
    }

    /// The step has reported success.
    pub fn succeed(&mut self, step: Step) {
        match step {
            Step::Fsync(path) => self.fsync(path),
            Step::Barrier
            | Step::Syncfs
            | Step::Flusher
            | Step::Apply
            | Step::Unmount
            | Step::UnmountWait => {
                *self = self.present();
            }
            Step::Checkpoint(name) => {
                *self = self.present();
                self.checkpoints.get_mut(name).unwrap().must_exist = true;
            }
            Step::Restore(_) | Step::Discard => {
                let Self { files, names, trails, .. } =
                    Self::clone(&self.destination.take().unwrap());
                (self.files, self.names, self.trails, self.needs_journal) =
                    (files, names, trails, false);
            }
            _ => {}
        }
    }

    /// Allows only what the mount shows now.
    pub fn present(&self) -> Self {
        let mut present = Self { needs_journal: false, ..self.clone() };
        present.files = self.files.iter().map(|file| File::durable(file.latest.clone())).collect();
        present.names.values_mut().for_each(|history| drop(history.drain(..history.len() - 1)));
        present.trails =
            self.present_under("".as_ref()).into_iter().map(|name| vec![name]).collect();
        present
    }

    pub fn check(&self, tree: &Tree) -> Result<(), String> {
        if self.destination.as_ref().is_some_and(|it| it.check(tree).is_ok()) {
            return Ok(());
        }
        let shows = |path: &Path, id: Option<FileId>| match (id, tree.get(path)) {
            (Some(id), Some(found)) => self.files[id].allows(found),
            (id, found) => id.is_none() && found.is_none(),
        };
        for path in self.names.keys().chain(tree.keys().filter(|p| !self.names.contains_key(*p))) {
            let history = self.names.get(path).map_or(&[None][..], Vec::as_slice);
            if !history.iter().any(|&id| shows(path, id)) {
                let latest = |id: &Option<FileId>| describe(id.map(|id| &self.files[id].latest));
                let allowed = history.iter().map(latest).collect::<Vec<_>>().join(" or ");
                return Err(format!("{path:?} is {}, not {allowed}", describe(tree.get(path))));
            }
        }
        let moved = self.trails.iter().filter(|trail| trail.len() > 1);
        match moved.into_iter().find(|trail| !trail.iter().any(|(path, id)| shows(path, Some(*id))))
        {
            Some(trail) => Err(format!("{:?} has neither its old name nor a new one", trail[0].0)),
            None => Ok(()),
        }
    }

    fn named(&self, path: &Path) -> Option<FileId> {
        *self.names.get(path)?.last()?
    }

    fn file(&mut self, path: &str) -> &mut File {
        let id = self.named(path.as_ref()).expect("a step names a file that exists");
        &mut self.files[id]
    }

    fn present_under(&self, root: &Path) -> Vec<(PathBuf, FileId)> {
        let paths = self.names.keys().filter(|path| path.starts_with(root));
        paths.filter_map(|path| Some((path.clone(), self.named(path)?))).collect()
    }

    /// What the path named until now may be gone for good.
    fn bind(&mut self, path: &Path, id: Option<FileId>) {
        self.trails.retain(|trail| trail.last().unwrap().0 != path);
        self.names.entry(path.to_owned()).or_insert_with(|| vec![None]).push(id);
    }

    fn create(&mut self, path: &str, kind: FileType, mode: u32) {
        self.files.push(File::durable(Inode { kind, data: Arc::default(), mode, owner: 0 }));
        self.bind(path.as_ref(), Some(self.files.len() - 1));
    }

    fn write(&mut self, path: &str, offset: usize, bytes: &[u8]) {
        let file = self.file(path);
        let data = Arc::make_mut(&mut file.latest.data);
        let rest = data.get(offset + bytes.len()..).unwrap_or_default();
        *data = [&data[..offset], bytes, rest].concat();
        file.endanger(offset..offset + bytes.len());
    }

    fn rename(&mut self, mut id: FileId, from: &Path, to: &Path) {
        if self.named(to).is_some() {
            // Under the name that it takes over, the file is whole or not there.
            let File { safe, .. } = File::durable(self.files[id].latest.clone());
            let source = self.files[id].clone();
            self.files.push(File { safe, size_is_safe: true, is_new_replacement: true, ..source });
            id = self.files.len() - 1;
        } else if self.names[from].len() > 1 {
            // A directory may move while a replacement inside it can still be taken back.
            let earlier = self.names[from].iter().filter(|id| id.is_some()).copied();
            let earlier: Vec<_> = earlier.collect();
            self.names.entry(to.to_owned()).or_insert_with(|| vec![None]).extend(earlier);
        }
        self.bind(to, Some(id));
        for trail in self.trails.iter_mut().filter(|trail| trail.last().unwrap().0 == from) {
            trail.push((to.to_owned(), id));
        }
        self.bind(from, None);
    }

    fn fsync(&mut self, path: &str) {
        let file = self.file(path);
        *file = File::durable(file.latest.clone());
        // The names in a directory are of no use while its own may be lost.
        if self.names[Path::new(path)].len() > 1 {
            return;
        }
        for (_, history) in
            self.names.iter_mut().filter(|(name, _)| name.parent() == Some(path.as_ref()))
        {
            let present = *history.last().unwrap();
            if !present.is_some_and(|id| self.files[id].is_new_replacement) {
                *history = vec![present];
            }
        }
    }
}

fn describe(inode: Option<&Inode>) -> String {
    let Some(Inode { kind, data, mode, owner }) = inode else { return "missing".to_owned() };
    let zeros = data.iter().filter(|&&byte| byte == 0).count();
    let start = String::from_utf8_lossy(&data[..data.len().min(30)]);
    let start = start.trim_end_matches([' ', '\0']);
    format!("[{kind:?} {mode:o} of {owner}, {} bytes, {zeros} zero, {start:?}]", data.len())
}
