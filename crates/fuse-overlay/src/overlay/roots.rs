//! The directories and archives that the options name, opened and checked against each other.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::{Archive, BlockCache};
use host::{Context, Error, Result, bail, ensure, failure};
use layer::{Inode, Layer, Reading, Role};

use crate::fds;
use crate::options::{Feature, Options};
use crate::saved::schema::{self, Fd};
use crate::saved::{SINGLE, Saved};
use crate::sys::{Errno, Handle, Stat, process};

const MOST_LAYERS: usize = 2000;
const FEWEST_DESCRIPTORS: u64 = 12;

/// A directory that the user named, or an archive in place of a lower one.
pub struct Root {
    role: &'static str,
    pub path: PathBuf,
    pub handle: Arc<Handle>,
    /// An archive has its id as the inode number, so that no other passes for it.
    pub stat: Stat,
    pub archive: Option<Archive>,
}

fn cannot_open(role: &str, path: &Path, errno: Errno) -> Error {
    let remedy = match errno {
        Errno::NOENT => "create it, or correct the path",
        Errno::NOTDIR if role == "lower" => "name a directory, or an archive in a regular file",
        Errno::NOTDIR => "name a directory",
        Errno::ACCESS => "give this user access to it",
        Errno::MFILE => "raise `ulimit -n`",
        _ => "check the path",
    };
    Error::io(format!("cannot open the {role} directory {path:?}"), errno).remedy(remedy)
}

impl Root {
    fn open(role: &'static str, path: &Path, options: &Options) -> Result<Self> {
        let root = Handle::open_root(path).and_then(|it| Self::new(role, path, it, options));
        root.map_err(|errno| cannot_open(role, path, errno))
    }

    fn open_lower(
        path: &Path,
        options: &Options,
        blocks: &Arc<BlockCache>,
        place: u32,
    ) -> Result<Self> {
        let failed = |errno| cannot_open("lower", path, errno);
        let handle = Arc::new(Handle::open_root_or_file(path).map_err(failed)?);
        let root = Self::new("lower", path, handle, options).map_err(failed)?;
        if root.stat.is_dir() {
            return Ok(root);
        }
        let open = || -> Result<Self> {
            let (handle, is_cached) =
                image_layers::locate_archive(root.handle.clone(), &|_, _| ())?;
            let archive = Archive::open(&handle, is_cached, blocks, place)?;
            Ok(Self { handle, ..root }.serving(archive)?)
        };
        open().with_context(|| format!("cannot use the lower {path:?}"))
    }

    /// The file is this archive.
    pub fn serving(self, archive: Archive) -> crate::sys::Result<Self> {
        let stat = Stat { ino: archive.id, ..archive.root.stat()? };
        Ok(Self { stat, archive: Some(archive), ..self })
    }

    pub fn new(
        role: &'static str,
        path: &Path,
        handle: impl Into<Arc<Handle>>,
        options: &Options,
    ) -> crate::sys::Result<Self> {
        let handle = handle.into();
        handle.allow_xattrat(options.allows(Feature::XattrAt));
        Ok(Self { role, path: path.into(), stat: handle.stat()?, handle, archive: None })
    }

    /// Itself and the directories above it, as far up as we may look.
    fn lineage(&self) -> Vec<(u64, u64)> {
        let holder = self
            .archive
            .as_ref()
            .and_then(|_| Handle::locate(self.handle.place().describe().parent()?).ok());
        let dir = holder.as_ref().unwrap_or(&self.handle);
        let start = holder.as_ref().and_then(|it| it.stat().ok()).unwrap_or(self.stat);
        let mut lineage = vec![start.identity()];
        for above in std::iter::successors(Some(PathBuf::from("..")), |up| Some(up.join(".."))) {
            match dir.entry(above.as_os_str()).stat_cached().map(|stat| stat.identity()) {
                Ok(identity) if lineage.last() != Some(&identity) => lineage.push(identity),
                _ => break,
            }
        }
        lineage
    }

    fn must_be_outside(&self, others: &[&Self]) -> Result<()> {
        let lineage = self.lineage();
        match others.iter().find(|other| lineage.contains(&other.stat.identity())) {
            Some(outer) => Err(failure!(InvalidInput,
                "the {} {} {:?} is, or lies inside, the {} directory {:?}", self.role, self.noun(),
                self.path, outer.role, outer.path; "use separate directories, side by side")),
            None => Ok(()),
        }
    }

    fn noun(&self) -> &'static str {
        if self.archive.is_some() { "archive" } else { "directory" }
    }

    pub fn inode(&self) -> Arc<dyn Inode> {
        self.archive.as_ref().map_or_else(|| self.handle.clone() as _, |it| it.root.clone())
    }

    /// The descriptors that keep its filesystem in use.
    pub fn descriptors(&self) -> impl Iterator<Item = &Arc<Handle>> {
        std::iter::once(&self.handle).chain(self.archive.iter().flat_map(|it| &it.index))
    }

    pub fn layer(&self, root: &dyn Inode, role: Role, reading: &Arc<Reading>) -> Result<Layer> {
        let problem = format!("cannot read the {} {} {:?}", self.role, self.noun(), self.path);
        Layer::new(self.path.clone(), root, role, reading.clone())
            .map_err(|errno| Error::io(problem, errno).remedy("check its permissions and its disk"))
    }
}

pub struct Roots {
    pub lowers: Vec<Root>,
    pub upper: Option<Root>,
    pub work: Option<Root>,
    pub descriptors: usize,
}

impl Roots {
    /// How many descriptors are left for the caches and for deleted files, with those of the `lowers`
    /// that are open.
    pub fn descriptor_budget(options: &Options, lowers: &[Root]) -> Result<usize> {
        let count = options.lowers.len() + options.data_lowers.len();
        ensure!(!options.lowers.is_empty(), InvalidInput, "no lower directory was given";
            "add lowerdir=DIR");
        ensure!(count <= MOST_LAYERS, InvalidInput,
            "{count} lower layers are more than {MOST_LAYERS}"; "merge some of them");
        let held = count.max(lowers.iter().flat_map(Root::descriptors).count());
        let (limit, needed) = (process::descriptor_limit(), held as u64 + fds::RESERVE);
        let descriptors = limit.saturating_sub(needed).min(u32::MAX.into());
        ensure!(descriptors >= FEWEST_DESCRIPTORS, InvalidInput,
            "a limit of {limit} open files is too low for {count} layers";
            "run `ulimit -n {}`", needed + 200);
        Ok(descriptors as usize)
    }

    pub fn open(options: &Options) -> Result<Self> {
        Self::descriptor_budget(options, &[])?;
        let (lowers, blocks) = (options.lowers.iter().chain(&options.data_lowers), Arc::default());
        let open = |role, path: Option<&Path>| {
            path.map(|path| Root::open(role, path, options)).transpose()
        };
        let open_lower =
            |(path, place): (&PathBuf, _)| Root::open_lower(path, options, &blocks, place);
        let lowers = lowers.zip(0..).map(open_lower).collect::<Result<Vec<_>>>()?;
        let descriptors = Self::descriptor_budget(options, &lowers)?;
        let (upper, work) =
            (open("upper", options.upper_dir())?, open("work", options.work_dir())?);
        let roots = Self { lowers, upper, work, descriptors };
        let size = 2 * roots.lowers.len() as u64 + fds::MOST.min(descriptors as u64) + fds::RESERVE;
        process::grow_descriptor_table(&roots.lowers[0].handle, size);
        if !options.read_only {
            roots.check_writable()?;
        }
        Ok(roots)
    }

    pub fn save(&self, saved: &Saved) {
        let fd = |root: &Root| Fd::of(&*root.handle);
        let [upper, work] = [&self.upper, &self.work].map(|root| root.as_ref().map(fd));
        let lowers = self.lowers.iter().map(fd).collect();
        saved.put(SINGLE, &schema::Roots { lowers, upper, work });
        for (root, place) in self.lowers.iter().zip(0..) {
            let Some(archive) = &root.archive else { continue };
            let (saved, index) = (saved.clone(), archive.index.as_deref().map(Fd::of));
            archive.save_with(move |known| saved.put(place, &schema::Archive { index, known }));
        }
    }

    fn check_writable(&self) -> Result<()> {
        let Some(upper) = &self.upper else { return Ok(()) };
        let work = self.work.as_ref().ok_or_else(|| {
            failure!(InvalidInput, "an upper directory needs a work directory";
                "add workdir=DIR, on the same filesystem")
        })?;
        upper.must_be_outside(&[work])?;
        work.must_be_outside(&[upper])?;
        // A rename between two mounts fails even if they are of one filesystem. The kernel checks
        // that first, so this finds it out without changing anything.
        let dot = OsStr::new(".");
        let moved = work.handle.rename(dot, &upper.handle, dot, crate::sys::RenameFlags::empty());
        if upper.stat.dev != work.stat.dev || moved == Err(Errno::XDEV) {
            bail!(InvalidInput,
                "the upper directory {:?} and the work directory {:?} are on different \
                 filesystems or mounts", upper.path, work.path;
                "put them side by side in one directory");
        }
        self.lowers.iter().try_for_each(|lower| lower.must_be_outside(&[upper, work]))
    }
}
