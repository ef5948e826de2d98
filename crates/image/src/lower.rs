//! From a file that is named as a lower layer to the archive that can be served.

use std::path::Path;
use std::sync::Arc;

use archive::Kind;
use host::fs::Handle;
use host::{Context, Result};
use layer::View;

use crate::cache::{self, Cache, Progress};

/// The archive for `file`, and whether that is a cache's. For a compressed tar it is in the user's
/// cache, from which it is not pruned while it is open.
pub fn locate_archive(file: Arc<Handle>, progress: Progress) -> Result<(Arc<Handle>, bool)> {
    let path = file.place().describe();
    if cache::hold_if_cached(&file, &path)? {
        return Ok((file, true));
    }
    if !matches!(Kind::of_file(&file)?, Kind::Compressed(_)) {
        return Ok((file, false));
    }
    let cached = Cache::of_user()?.load_lower(&path, progress)?;
    locate_archive(Handle::open_root_or_file(&cached.lowers[0])?.into(), progress)
}

/// `lowers` are topmost first. One that cannot be opened is left out, for the mount to report.
pub fn view<'a>(
    lowers: impl DoubleEndedIterator<Item = &'a Path>,
    progress: Progress,
) -> Result<View> {
    let (mut view, blocks) = (View::default(), Arc::default());
    for path in lowers.rev() {
        let Ok(opened) = Handle::open_root_or_file(path) else { continue };
        if opened.stat()?.is_dir() {
            view.put_on_top(path.into(), Arc::new(opened)).ok();
            continue;
        }
        let add = || -> Result<()> {
            let (file, is_cached) = locate_archive(opened.into(), progress)?;
            Ok(view.put_on_top(
                path.into(),
                archive::Archive::open(&file, is_cached, &blocks, 0)?.root,
            )?)
        };
        add().with_context(|| format!("cannot use the lower {path:?}"))?;
    }
    Ok(view)
}
