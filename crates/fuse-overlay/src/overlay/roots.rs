//! The directories that the options name, opened and checked against each other.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Error, Result, bail, ensure, failure};
use layer::{Inode, Layer, Reading, Role};

use crate::fds;
use crate::options::{Feature, Options};
use crate::saved::schema::{self, Fd};
use crate::saved::{SINGLE, Saved};
use crate::sys::{Errno, Handle, Stat, process};

const MOST_LAYERS: usize = 2000;
const FEWEST_DESCRIPTORS: u64 = 12;

/// A directory that the user named.
pub struct Root {
    role: &'static str,
    pub path: PathBuf,
    pub handle: Arc<Handle>,
    pub stat: Stat,
}

impl Root {
    fn open(role: &'static str, path: &Path, options: &Options) -> Result<Self> {
        Handle::open_root(path).and_then(|handle| Self::new(role, path, handle, options)).map_err(
            |errno| {
                let remedy = match errno {
                    Errno::NOENT => "create it, or correct the path",
                    Errno::NOTDIR => "name a directory; unpack or mount an image first",
                    Errno::ACCESS => "give this user access to it",
                    _ => "check the path",
                };
                Error::io(format!("cannot open the {role} directory {path:?}"), errno)
                    .remedy(remedy)
            },
        )
    }

    pub fn new(
        role: &'static str,
        path: &Path,
        handle: impl Into<Arc<Handle>>,
        options: &Options,
    ) -> crate::sys::Result<Self> {
        let handle = handle.into();
        handle.allow_xattrat(options.allows(Feature::XattrAt));
        Ok(Self { role, path: path.into(), stat: handle.stat()?, handle })
    }

    /// Itself and the directories above it, as far up as we may look.
    fn lineage(&self) -> Vec<(u64, u64)> {
        let mut lineage = vec![self.stat.identity()];
        for above in std::iter::successors(Some(PathBuf::from("..")), |up| Some(up.join(".."))) {
            match self.handle.entry(above.as_os_str()).stat_cached().map(|stat| stat.identity()) {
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
                "the {} directory {:?} is, or lies inside, the {} directory {:?}", self.role,
                self.path, outer.role, outer.path; "use separate directories, side by side")),
            None => Ok(()),
        }
    }

    pub fn layer(&self, root: &dyn Inode, role: Role, reading: &Arc<Reading>) -> Result<Layer> {
        let problem = format!("cannot read the {} directory {:?}", self.role, self.path);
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
    /// How many descriptors are left for the caches and for deleted files.
    pub fn descriptor_budget(options: &Options) -> Result<usize> {
        let count = options.lowers.len() + options.data_lowers.len();
        ensure!(!options.lowers.is_empty(), InvalidInput, "no lower directory was given";
            "add lowerdir=DIR");
        ensure!(count <= MOST_LAYERS, InvalidInput,
            "{count} lower layers are more than {MOST_LAYERS}"; "merge some of them");
        let (limit, needed) = (process::descriptor_limit(), count as u64 + fds::RESERVE);
        let descriptors = limit.saturating_sub(needed).min(u32::MAX.into());
        ensure!(descriptors >= FEWEST_DESCRIPTORS, InvalidInput,
            "a limit of {limit} open files is too low for {count} layers";
            "run `ulimit -n {}`", needed + 200);
        Ok(descriptors as usize)
    }

    pub fn open(options: &Options) -> Result<Self> {
        let descriptors = Self::descriptor_budget(options)?;
        let lowers = options.lowers.iter().chain(&options.data_lowers);
        let open = |role, path: Option<&Path>| {
            path.map(|path| Root::open(role, path, options)).transpose()
        };
        let lowers =
            lowers.map(|path| Root::open("lower", path, options)).collect::<Result<_>>()?;
        let (upper, work) =
            (open("upper", options.upper_dir())?, open("work", options.work_dir())?);
        let roots = Self { lowers, upper, work, descriptors };
        let size = roots.lowers.len() as u64 + fds::MOST.min(descriptors as u64) + fds::RESERVE;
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
