//! What a mount has done and chosen, for `status`.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Overlay;
use crate::options::RedirectDir;

/// Counters of an overlay, and the fallbacks that its upper filesystem made it choose.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Facts {
    /// Files and directories copied up since mounting.
    pub copy_ups: u64,
    /// Inodes that are held in memory.
    pub inodes: u64,
    /// How whiteouts are written: `device`, `file`, or `none` without a writable upper.
    pub whiteouts: String,
    /// The xattr namespace of the markers written: `trusted`, `user` or `none`.
    pub markers: String,
    /// Whether lower directories can be renamed.
    pub redirects: bool,
    /// Whether the upper filesystem has RENAME_WHITEOUT.
    pub rename_whiteout: bool,
    /// Whether the upper filesystem has RENAME_EXCHANGE.
    pub rename_exchange: bool,
    /// Whether owners and modes are kept in an xattr.
    pub owner_override: bool,
    /// What keeps a copy-up safe in a power cut: `journal`, `fsync` or `none`.
    pub ordering: String,
}

impl Overlay {
    pub fn facts(&self) -> Facts {
        let mut facts = Facts {
            copy_ups: self.copy_ups.load(Relaxed),
            inodes: self.tree.table.len() as u64,
            whiteouts: "none".into(),
            markers: "none".into(),
            ordering: "none".into(),
            ..Facts::default()
        };
        let Ok(upper) = self.tree.writable() else { return facts };
        let can = upper.abilities;
        facts.whiteouts = if can.whiteout_devices { "device" } else { "file" }.into();
        if let Some(space) = can.markers {
            facts.markers = space.prefix().trim_end_matches(".overlay.").into();
            facts.redirects = self.options.redirect_dir == RedirectDir::On;
        }
        facts.rename_whiteout = can.rename_whiteout;
        facts.rename_exchange = can.exchange;
        facts.owner_override = upper.layer.owner_override.is_some();
        facts.ordering = self.durability.guarantee().name().into();
        facts
    }
}
