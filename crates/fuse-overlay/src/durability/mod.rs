//! When data must be on the disk. Operations ask this module, and decide none of it themselves.
//!
//! | The contract says | Kept by |
//! |---|---|
//! | fsync covers the file, and the copy-ups and renames that gave it its name | `fsync` |
//! | After a power cut, a file from a lower layer has at least its old content | `copy`, `uncommitted`, `recovery` |
//! | After a power cut, a replace-by-rename shows the old or the new file | `replace`, `uncommitted`, `recovery` |
//! | Every other change becomes durable in the background | `tracking` |
//! | A barrier covers all changes before it, those of earlier daemons too | `barrier`, `adoption`, `watermark` |
//!
//! A filesystem may bring a new name to the disk before the data behind it. So a file gets a name
//! that hides older content only after its data is written, or while a record in the workdir
//! (`records`) lets recovery bring the older content back. `guarantee` says which of the two the
//! upper filesystem allows, and `state` says where each file stands.

mod adoption;
mod barrier;
mod copy;
mod fsync;
mod guarantee;
mod metacopy;
mod page_writes;
mod records;
mod recovery;
mod replace;
mod space;
mod state;
mod tracking;
mod uncommitted;
mod watermark;
mod write_errors;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

pub use copy::{CopyGuard, Purpose};
pub use guarantee::Guarantee;
use page_writes::{PageWrite, PageWrites};
pub use records::RecordKind;
pub use recovery::LeftRecords;
pub use replace::ReplaceGuard;
pub use state::Placement;
use watermark::{Changing, Watermark};
use writeback::Writeback;

use crate::node::Node;
use crate::options::{IoMode, Options};
use crate::sys::{Errno, Filesystem, Result};
use crate::tree::Tree;
use crate::upper::Predecessors;

pub struct Durability {
    tree: Arc<Tree>,
    options: Arc<Options>,
    writeback: Writeback,
    /// Found out when it is first needed, so that mounting does not pay for it.
    guarantee: OnceLock<Guarantee>,
    /// `None` if the tree is read-only.
    records: Option<Arc<records::Records>>,
    states: state::States,
    page_writes: PageWrites,
    inherited: adoption::InheritedBacklog,
    watermark: Arc<Watermark>,
    /// Bytes that copy-ups have left unwritten, and that no caller has been throttled for.
    unthrottled_bytes: AtomicU64,
}

impl Durability {
    pub fn new(
        tree: Arc<Tree>,
        options: Arc<Options>,
        writeback: Writeback,
        predecessors: Option<&Predecessors>,
    ) -> Self {
        write_errors::restore_and_save(&writeback, &tree.table.saved);
        let upper = tree.writable().ok();
        let session = upper.map(|upper| upper.session.clone());
        let sees_all = !options.volatile && options.io != IoMode::Passthrough;
        let has_our_clock = upper.is_some_and(|upper| upper.layer.filesystem != Filesystem::Remote);
        let (tracker, saved) = (writeback.clone(), tree.table.saved.clone());
        let watermark = Watermark::new(session.clone(), (sees_all, has_our_clock), tracker, saved);
        Self {
            records: session.map(records::Records::new),
            inherited: adoption::InheritedBacklog::new(predecessors, &watermark),
            watermark,
            tree,
            options,
            writeback,
            guarantee: OnceLock::new(),
            states: Default::default(),
            page_writes: PageWrites::default(),
            unthrottled_bytes: 0.into(),
        }
    }

    /// For the budget, the throttle and the figures. Changes are entered through this module.
    pub fn writeback(&self) -> &Writeback {
        &self.writeback
    }

    /// Whatever changes the upper holds this, from before its first call until it has been tracked.
    pub fn begin_change(&self) -> Changing {
        self.watermark.begin_change()
    }

    /// Whatever writes the kernel's dirty pages holds this, from before it looks at the file.
    pub fn begin_page_write(&self, node: &Node) -> PageWrite<'_> {
        self.page_writes.begin(node)
    }

    pub fn guarantee(&self) -> Guarantee {
        *self.guarantee.get_or_init(|| match self.tree.writable() {
            Ok(upper) => Guarantee::chosen(&self.options, &upper.layer),
            Err(_) => Guarantee::Volatile,
        })
    }

    fn records(&self) -> Result<&Arc<records::Records>> {
        self.records.as_ref().ok_or(Errno::ROFS)
    }
}
