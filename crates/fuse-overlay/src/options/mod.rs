//! What a mount is made of, and how it behaves.

use std::path::PathBuf;
use std::time::Duration;

/// The layers and settings of one overlay.
#[derive(Clone, Debug)]
pub struct Options {
    /// Topmost first.
    pub(crate) lowers: Vec<PathBuf>,
    /// Reached only through the redirects of metadata-only files.
    pub(crate) data_lowers: Vec<PathBuf>,
    pub(crate) upper: Option<PathBuf>,
    pub(crate) work: Option<PathBuf>,
    pub(crate) read_only: bool,
    pub(crate) volatile: bool,
    pub(crate) budget: writeback::Budget,
    pub(crate) redirect_dir: RedirectDir,
    pub(crate) index: bool,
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
    /// How long the kernel may trust entries and attributes.
    pub(crate) timeout: Duration,
    /// `None` picks a number that suits the machine.
    pub(crate) threads: Option<usize>,
    pub(crate) disabled: Vec<Feature>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            lowers: Vec::new(),
            data_lowers: Vec::new(),
            upper: None,
            work: None,
            read_only: false,
            volatile: false,
            budget: writeback::Budget::default(),
            redirect_dir: RedirectDir::On,
            index: false,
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
            timeout: Duration::from_secs(365 * 24 * 3600),
            threads: None,
            disabled: Vec::new(),
        }
    }
}

impl Options {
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

/// The xattr in which a layer keeps owners and modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerOverride {
    /// `xattr_permissions=1`
    Security,
    /// `xattr_permissions=2`
    Containers,
    /// What old releases of fuse-overlayfs wrote for `xattr_permissions=2`.
    Legacy,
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
    NoOpendir,
    Readdirplus,
    CacheSymlinks,
    ParallelDirops,
    KillprivV2,
    DirectCreate,
    Passthrough,
    XattrAt,
    Cachestat,
    Reflink,
    CopyFileRange,
    Tmpfile,
    RenameWhiteout,
    /// RENAME_EXCHANGE and RENAME_NOREPLACE on the upper filesystem.
    RenameFlags,
    WhiteoutDevices,
    UpperXattrs,
    /// Relying on the upper filesystem's journal to keep metadata changes in order.
    OrderedJournal,
}
