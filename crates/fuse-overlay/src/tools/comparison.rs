//! Two uppers, or two states of one, each on top of its lower layers.
//!
//! The later one is a read-only tree of its own, and the earlier one takes the place of the lower
//! layers. So a review of the two reads as one of a mount does, and holds up no request.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;
use layer::{Inode, Layer, Role};

use super::changes::{Earlier, changes_since};
use super::{Change, Context, no_upper};
use crate::checkpoints::{Area, Contents, State};
use crate::ids::Ids;
use crate::ino::Numbering;
use crate::lower::{Caches, Lowers};
use crate::overlay::Overlay;
use crate::saved::Saved;
use crate::sys::process::Owner;
use crate::tree::{Beneath, LayerSet, Top, Tree, entry_hidden_by};

const DESCRIPTORS: usize = 24;

pub(crate) struct Comparison {
    pub tree: Arc<Tree>,
    pub earlier: Earlier,
}

/// The lower layers of `overlay`, with `root` on top in the place of its upper.
fn stack(overlay: &Overlay, root: Arc<dyn Inode>, caches: &Arc<Caches>) -> Result<Arc<Lowers>> {
    let upper = overlay.tree.upper_layer().map_err(|_| no_upper())?;
    let layer = Layer::new(upper.path.clone(), &*root, Role::FrozenUpper, upper.reading().clone());
    let layer = layer.doing("read", Path::new("/"))?.standing_in(upper.stand_in);
    Ok(overlay.tree.layers.lowers.below((layer.into(), root), caches))
}

fn placeholders(overlay: &Overlay) -> HashMap<PathBuf, Beneath> {
    overlay.tree.placeholders.get().cloned().unwrap_or_default()
}

impl Comparison {
    pub fn of_overlays(earlier: &Overlay, later: &Overlay) -> Result<Self> {
        let side = |it: &'_ Overlay| {
            it.tree.upper_layer().map(|it| it.root.clone()).map_err(|_| no_upper())
        };
        let mut sides = Self::new([(earlier, side(earlier)?), (later, side(later)?)], None)?;
        sides.earlier.absent = placeholders(earlier).into_keys().collect();
        Ok(sides)
    }

    pub fn of_states(
        overlay: &Overlay,
        contents: &Arc<Contents>,
        [earlier, later]: [&State; 2],
    ) -> Result<Self> {
        let mut differing: HashMap<_, std::collections::BTreeSet<_>> = HashMap::new();
        for key in earlier.differences(later).filter(|key| key.area() == Area::Upper) {
            let path = key.path();
            for (dir, name) in path.ancestors().filter_map(|it| it.parent().zip(it.file_name())) {
                let names = differing.entry(dir.to_owned()).or_default();
                names.extend(entry_hidden_by(name).map(Into::into));
                if !names.insert(name.to_owned()) && dir != path.parent().unwrap_or(dir) {
                    break;
                }
            }
        }
        let sides = [earlier, later].map(|state| (overlay, contents.layer(state.clone())));
        Self::new(sides, Some(differing))
    }

    fn new(
        [(old, earlier), (overlay, later)]: [(&Overlay, Arc<dyn Inode>); 2],
        differing: Option<super::changes::Names>,
    ) -> Result<Self> {
        let (saved, options) = (Saved::default(), &overlay.options);
        let caches = Arc::new(Caches::new(DESCRIPTORS, &saved));
        let root = stack(old, earlier, &caches)?.root();
        let earlier = Earlier { root, differing, absent: HashSet::new() };
        let lowers = stack(overlay, later, &caches)?;
        let roots = Vec::from_iter(lowers.roots().iter().map(|root| root.layer().root_stat));
        let reading = overlay.tree.layers.reading.clone();
        let tree = Tree::new(
            options.clone(),
            LayerSet { lowers, top: Top::None, index: None, reading },
            Numbering::new(None, &roots, false, &saved),
            Ids::new(&options.uids, &options.gids, Owner::overflow()),
            None,
            overlay.durability.writeback().clone(),
            &saved,
        );
        tree.placeholders.get_or_init(|| placeholders(overlay));
        Ok(Self { tree, earlier })
    }

    /// Without the directories whose entries or mtime alone have changed.
    pub fn direct_changes(&self) -> Result<Vec<Change>> {
        super::changes::only_direct(&self.tree, changes_since(&self.tree, &self.earlier)?)
    }
}
