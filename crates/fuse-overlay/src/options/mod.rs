//! What a mount is made of, and how it behaves.

mod cap;
mod flags;
mod parse;
mod syntax;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use cap::Cap;
pub(crate) use flags::{Access, MountFlags};
use host::{Result, bail, ensure};
use layer::format::OwnerOverride;
pub use table::{OptionGroup, OptionSpec};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The layers and settings of one overlay.
///
/// The layers have builder methods. Everything else is set as on a command line, by
/// [`parse`](Self::parse).
///
/// ```
/// let mut options = fuse_overlay::Options::new().lower("image").upper("upper").work("work");
/// let warnings = options.parse("flush_rate=32M,index=on")?;
/// assert!(warnings.is_empty());
/// # Ok::<(), fuse_overlay::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Options {
    /// Topmost first.
    pub(crate) lowers: Vec<PathBuf>,
    /// Reached only through the redirects of metadata-only files.
    pub(crate) data_lowers: Vec<PathBuf>,
    pub(crate) upper: Option<PathBuf>,
    pub(crate) work: Option<PathBuf>,
    /// Directories that no lower layer shows.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) read_only: bool,
    pub(crate) volatile: bool,
    pub(crate) budget: writeback::Budget,
    pub(crate) cap: Cap,
    pub(crate) redirect_dir: RedirectDir,
    pub(crate) index: bool,
    /// A change of attributes leaves the data in its lower layer.
    pub(crate) metacopy: bool,
    pub(crate) userxattr: bool,
    /// Write `.wh.` files even where whiteout devices can be made.
    pub(crate) whiteout_files: bool,
    pub(crate) uids: IdOptions,
    pub(crate) gids: IdOptions,
    /// Show lower entries whose owner this user namespace cannot map as root's.
    pub(crate) unmapped_to_root: bool,
    pub(crate) xattr_permissions: Option<OwnerOverride>,
    pub(crate) static_nlink: bool,
    pub(crate) acl: bool,
    pub(crate) xattrs: bool,
    pub(crate) ino32: bool,
    pub(crate) io: IoMode,
    pub(crate) writeback_cache: bool,
    /// `None` does without OPEN where the kernel is known to be safe for that.
    pub(crate) no_open: Option<bool>,
    /// How long the kernel may trust entries and attributes.
    pub(crate) timeout: Duration,
    /// `None` picks a number that suits the machine.
    pub(crate) threads: Option<usize>,
    /// How long a thread may look out for the next request before it sleeps.
    pub(crate) busy_poll: Duration,
    pub(crate) disabled: Vec<Feature>,
    pub(crate) mount: MountFlags,
    log_file: Option<PathBuf>,
    debug: bool,
    restart: bool,
    /// Each list that has been parsed.
    pub(crate) given: Vec<OsString>,
    #[cfg(test)]
    pub(crate) overrides: Overrides,
}

/// What an overlay otherwise finds out from the machine.
#[cfg(test)]
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub descriptors: Option<usize>,
    /// Treats the upper filesystem as one whose journal keeps records in order.
    pub journal: bool,
    /// Treats it as btrfs.
    pub transactions: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            lowers: Vec::new(),
            data_lowers: Vec::new(),
            upper: None,
            work: None,
            hidden: Vec::new(),
            read_only: false,
            volatile: false,
            budget: writeback::Budget::default(),
            cap: Cap::default(),
            redirect_dir: RedirectDir::On,
            index: false,
            metacopy: false,
            userxattr: false,
            whiteout_files: false,
            uids: IdOptions::default(),
            gids: IdOptions::default(),
            unmapped_to_root: false,
            xattr_permissions: None,
            static_nlink: false,
            acl: true,
            xattrs: true,
            ino32: false,
            io: IoMode::Cached,
            writeback_cache: false,
            no_open: None,
            timeout: DEFAULT_TIMEOUT,
            threads: None,
            busy_poll: Duration::from_micros(200),
            disabled: Vec::new(),
            mount: MountFlags::default(),
            log_file: None,
            debug: false,
            restart: true,
            given: Vec::new(),
            #[cfg(test)]
            overrides: Overrides::default(),
        }
    }
}

impl Options {
    /// The defaults, with no layer yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a read-only layer below those added before: a directory, a squashfs, a SIF or a tar.
    /// A compressed tar is served from the user's cache.
    #[must_use]
    pub fn lower(mut self, layer: impl Into<PathBuf>) -> Self {
        self.lowers.push(layer.into());
        self
    }

    /// Sets the layer that takes the changes. Without one the mount is read-only.
    #[must_use]
    pub fn upper(mut self, directory: impl Into<PathBuf>) -> Self {
        self.upper = Some(directory.into());
        self
    }

    /// Sets the staging directory, which must be on the upper layer's filesystem.
    #[must_use]
    pub fn work(mut self, directory: impl Into<PathBuf>) -> Self {
        self.work = Some(directory.into());
        self
    }

    /// Keeps a directory that lies in a lower layer out of the overlay, and out of `apply`'s reach.
    #[must_use]
    pub fn hide(mut self, directory: impl Into<PathBuf>) -> Self {
        self.hidden.push(directory.into());
        self
    }

    /// Sets the name that the mount table shows as the mount's source, as `fsname=` does.
    #[must_use]
    pub fn source(mut self, name: impl Into<OsString>) -> Self {
        self.mount.source = Some(name.into());
        self
    }

    /// The read-only layers, topmost first.
    pub fn lower_dirs(&self) -> &[PathBuf] {
        &self.lowers
    }

    /// The data-only layers, in the order in which they are searched.
    pub fn data_dirs(&self) -> &[PathBuf] {
        &self.data_lowers
    }

    /// The layer that takes the changes.
    pub fn upper_dir(&self) -> Option<&Path> {
        self.upper.as_deref()
    }

    /// The staging directory.
    pub fn work_dir(&self) -> Option<&Path> {
        self.work.as_deref()
    }

    /// The file named by `log_file=`. The library logs through the `log` crate; where that goes
    /// is up to the program.
    pub fn log_file(&self) -> Option<&Path> {
        self.log_file.as_deref()
    }

    /// Whether changes are flushed, as they are unless the mount is `volatile` or `ro`.
    pub fn is_durable(&self) -> bool {
        !self.volatile && !self.read_only
    }

    /// Whether `debug` was given.
    pub fn is_debug(&self) -> bool {
        self.debug
    }

    /// False after `restart=off`. A [`Mount`](crate::Mount) starts no process in either case.
    pub fn restarts(&self) -> bool {
        self.restart
    }

    /// Checks that the options fit together, without looking at any directory.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.lowers.is_empty(), InvalidInput, "no lower layer is given";
            "name one with lowerdir=DIR");
        if self.upper.is_some() && self.work.is_none() {
            bail!(InvalidInput, "upperdir needs a workdir";
                "add workdir=DIR, an empty directory on the same filesystem");
        }
        if self.io == IoMode::Passthrough && self.writeback_cache {
            bail!(InvalidInput, "io=passthrough cannot be combined with writeback=1";
                "drop one of them");
        }
        Ok(())
    }

    /// A shorter timeout is how users say that the lower layers change under the mount.
    pub(crate) fn expects_lower_changes(&self) -> bool {
        self.timeout < DEFAULT_TIMEOUT
    }

    pub(crate) fn allows(&self, feature: Feature) -> bool {
        !self.disabled.contains(&feature)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedirectDir {
    On,
    /// Follow redirects but write none: renaming a lower directory gives EXDEV.
    Follow,
    NoFollow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoMode {
    Cached,
    Passthrough,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdOptions {
    /// Empty for the identity.
    pub map: Vec<IdRange>,
    pub squash: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRange {
    pub on_disk: u32,
    pub shown: u32,
    pub count: u32,
}

/// Something that an old kernel or an awkward filesystem lacks. `disable=` forces its fallback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    NoOpen,
    KillprivV2,
    DirectCreate,
    ReadAhead,
    Passthrough,
    /// Telling the time of birth, which costs a request for each file whose `statx` asks for it.
    Statx,
    Idmap,
    /// Having the kernel send the requests of the last server again.
    Resend,
    /// Having the kernel pass syncfs(2) and sync(2) on.
    Syncfs,
    /// Mounting a directory of a filesystem that is attached nowhere.
    BindRoot,
    XattrAt,
    Cachestat,
    Reflink,
    CopyFileRange,
    RenameWhiteout,
    /// RENAME_EXCHANGE and RENAME_NOREPLACE on the upper filesystem.
    RenameFlags,
    WhiteoutDevices,
    UpperXattrs,
    /// Relying on the upper filesystem's journal to keep metadata changes in order.
    OrderedJournal,
    /// An upper filesystem whose `st_blocks` counts a write at once.
    BlockCounts,
}

impl Feature {
    const NAMES: &[(&str, Self)] = &[
        ("no_open", Self::NoOpen),
        ("killpriv_v2", Self::KillprivV2),
        ("direct_create", Self::DirectCreate),
        ("read_ahead", Self::ReadAhead),
        ("passthrough", Self::Passthrough),
        ("statx", Self::Statx),
        ("idmap", Self::Idmap),
        ("resend", Self::Resend),
        ("syncfs", Self::Syncfs),
        ("bind_root", Self::BindRoot),
        ("xattr_at", Self::XattrAt),
        ("cachestat", Self::Cachestat),
        ("reflink", Self::Reflink),
        ("copy_file_range", Self::CopyFileRange),
        ("rename_whiteout", Self::RenameWhiteout),
        ("rename_flags", Self::RenameFlags),
        ("whiteout_devices", Self::WhiteoutDevices),
        ("upper_xattrs", Self::UpperXattrs),
        ("ordered_journal", Self::OrderedJournal),
        ("block_counts", Self::BlockCounts),
    ];
}
