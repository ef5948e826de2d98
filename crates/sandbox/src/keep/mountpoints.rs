//! The file `mountpoints` of a keep directory: the entries that a run has made for its own use.
//!
//! They are removed when the run ends. If it is killed, the next command on the directory does that.

use std::path::PathBuf;

use fuse_overlay::{Layers, Options};
use host::{Context, Result};

use super::{Keep, MOUNTPOINTS, list_of, paths_in};

impl Keep {
    pub fn add_mountpoints(&self, paths: &[PathBuf]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let list = [self.read(MOUNTPOINTS)?.unwrap_or_default(), list_of(paths)].concat();
        self.write(MOUNTPOINTS, Some(&list))
            .with_context(|| format!("cannot write to {}", self.name.display()))
    }

    /// Those of a run that is still going.
    pub fn mountpoints(&self) -> Result<Vec<PathBuf>> {
        Ok(paths_in(&self.read(MOUNTPOINTS)?.unwrap_or_default()))
    }

    /// One that has got entries stays. Call it after `namespace::enter`, with all layers in `options`.
    pub fn remove_mountpoints(&self, options: &Options) -> Result<()> {
        let Some(list) = self.read(MOUNTPOINTS)? else { return Ok(()) };
        self.lock()?;
        let remove = || {
            Layers::new(options)?.remove_if_empty(&paths_in(&list))?;
            Result::<_>::Ok(self.write(MOUNTPOINTS, None)?)
        };
        remove()
            .with_context(|| format!("cannot remove the mountpoints in {}", self.name.display()))
    }
}
