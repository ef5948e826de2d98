//! When data must be on the disk. Operations ask this module, and decide none of it themselves.
//!
//! | The contract says | Kept by |
//! |---|---|
//! | fsync covers the file, and the copy-ups and renames that gave it its name | `fsync` |
//! | After a power cut, a file from a lower layer has at least its old content | `copy`, `recovery` |
//! | After a power cut, a replace-by-rename shows the old or the new file | `replace`, `recovery` |
//! | Every other change becomes durable in the background | `tracking` |
//! | A barrier covers all changes before it, those of earlier daemons too | `barrier` |
//!
//! A filesystem may bring a new name to the disk before the data behind it. So a file gets a name
//! that hides older content only after its data is written, or while a record in the workdir
//! (`records`) lets recovery bring the older content back. `guarantee` says which of the two the
//! upper filesystem allows, and `state` says where each file stands.

mod barrier;
mod copy;
mod fsync;
mod guarantee;
mod metacopy;
mod records;
mod recovery;
mod replace;
mod space;
mod state;
mod tracking;
mod write_errors;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

pub use copy::{CopyGuard, Purpose};
pub use guarantee::Guarantee;
pub use records::RecordKind;
pub use replace::ReplaceGuard;
pub use state::Placement;
use writeback::Writeback;

use crate::options::Options;
use crate::sys::{Errno, Result};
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
    inherited: barrier::InheritedBacklog,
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
        Self {
            records: tree.writable().ok().map(|upper| records::Records::new(upper.session.clone())),
            tree,
            options,
            writeback,
            guarantee: OnceLock::new(),
            states: Default::default(),
            inherited: predecessors.map(Into::into).unwrap_or_default(),
            unthrottled_bytes: 0.into(),
        }
    }

    /// For the budget, the throttle and the figures. Changes are entered through this module.
    pub fn writeback(&self) -> &Writeback {
        &self.writeback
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
