//! The kinds of daemon and of upper filesystem that a test can ask for.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use layer::format::OwnerOverride;
use layer::format::names::Namespace;
use proptest::prelude::*;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::options::{Feature, Options, RedirectDir};
use crate::sys::{XattrFlags, process};

#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// Drops all capabilities. An ordinary user has none either way.
    pub unprivileged: bool,
    pub userxattr: bool,
    pub index: bool,
    pub metacopy: bool,
    /// Has a cap that is never reached, so that the upper is counted.
    pub capped: bool,
    pub volatile: bool,
    pub no_redirects: bool,
    pub owner_override: bool,
    pub descriptors: Option<usize>,
    /// Treats the upper as journalled, so that copy-ups and replacements keep records.
    pub journal: bool,
    /// Treats it as btrfs, so that more of them do.
    pub transactions: bool,
    pub disabled: Vec<Feature>,
    pub lowers_in_tars: bool,
}

impl Setup {
    pub fn without(disabled: &[Feature]) -> Self {
        Self { disabled: disabled.into(), ..Self::default() }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        use Feature::*;
        let sometimes = || prop::bool::weighted(0.25);
        let features = [
            RenameWhiteout,
            RenameFlags,
            WhiteoutDevices,
            UpperXattrs,
            XattrAt,
            CopyFileRange,
            OrderedJournal,
        ];
        let disabled = prop::collection::vec(prop::sample::select(features.to_vec()), 0..3);
        let descriptors = prop::option::weighted(0.4, 1..8_usize);
        (prop::array::uniform9(sometimes()), any::<bool>(), descriptors, disabled).prop_map(
            |(flags, capped, descriptors, disabled)| {
                let [
                    unprivileged,
                    userxattr,
                    index,
                    volatile,
                    no_redirects,
                    owners,
                    journal,
                    transactions,
                    metacopy,
                ] = flags;
                let xattrs = !disabled.contains(&UpperXattrs);
                Self {
                    unprivileged,
                    userxattr,
                    index: index && xattrs,
                    metacopy,
                    capped,
                    volatile,
                    no_redirects,
                    owner_override: owners && xattrs,
                    descriptors,
                    journal,
                    transactions,
                    disabled,
                    lowers_in_tars: false,
                }
            },
        )
    }

    pub fn has(&self, feature: Feature) -> bool {
        !self.disabled.contains(&feature)
    }

    pub fn is_privileged(&self) -> bool {
        static IS_ROOT: LazyLock<bool> = LazyLock::new(process::is_real_admin);
        // Read first, so that no thread is asked after it has dropped its capabilities.
        *IS_ROOT && !self.unprivileged
    }

    pub fn namespace(&self) -> Namespace {
        if self.is_privileged() && !self.userxattr { Namespace::Trusted } else { Namespace::User }
    }

    pub fn options(&self) -> Options {
        let mut options = Options::new();
        options.userxattr = self.userxattr;
        options.index = self.index;
        options.metacopy = self.metacopy;
        options.cap.max_size = self.capped.then_some(1 << 40);
        options.volatile = self.volatile;
        options.disabled = self.disabled.clone();
        if self.no_redirects {
            options.redirect_dir = RedirectDir::Follow;
        }
        options.xattr_permissions = self.owner_override.then_some(OwnerOverride::Containers);
        options.overrides.descriptors = self.descriptors;
        options.overrides.journal = self.journal;
        options.overrides.transactions = self.transactions;
        // The flusher then runs only when a test asks for it.
        options.budget.flush_age = Duration::from_secs(3600);
        options
    }

    /// Gives this thread the capabilities that the setup asks for, until the result is dropped.
    pub fn assume(&self) -> Capabilities {
        let held = capabilities(None).unwrap();
        if !self.is_privileged() {
            let none = CapabilitySets { effective: CapabilitySet::empty(), ..held };
            set_capabilities(None, none).unwrap();
        }
        Capabilities(held)
    }
}

pub struct Capabilities(CapabilitySets);

impl Drop for Capabilities {
    fn drop(&mut self) {
        set_capabilities(None, self.0).unwrap();
    }
}

/// A directory with user xattrs, in memory if possible.
pub fn scratch() -> &'static Path {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        let has_xattrs = |dir: &PathBuf| {
            tempfile::tempdir_in(dir).is_ok_and(|probe| {
                rustix::fs::setxattr(probe.path(), "user.probe", b"", XattrFlags::empty()).is_ok()
            })
        };
        let candidates = ["/dev/shm".into(), std::env::temp_dir(), "/var/tmp".into()];
        candidates.into_iter().find(has_xattrs).expect("TMPDIR must have user xattrs")
    });
    &DIR
}
