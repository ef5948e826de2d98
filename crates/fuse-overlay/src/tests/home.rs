//! The directory that holds one test's layers.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub struct Home(pub PathBuf);

impl Home {
    pub fn new(scratch: &Path) -> Self {
        let private = fs::Permissions::from_mode(0o700);
        Self(tempfile::Builder::new().permissions(private).tempdir_in(scratch).unwrap().keep())
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        fn unlock(dir: &Path) -> std::io::Result<()> {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
            let mut entries = fs::read_dir(dir)?.flatten();
            entries
                .try_for_each(|e| if e.file_type()?.is_dir() { unlock(&e.path()) } else { Ok(()) })
        }
        let remove = || fs::remove_dir_all(&self.0);
        remove().or_else(|_| unlock(&self.0).and_then(|()| remove())).unwrap();
    }
}

/// Any change to a file moves its ctime.
pub fn fingerprint(path: &Path) -> Vec<String> {
    let stat = path.symlink_metadata().unwrap();
    let times = [stat.ctime(), stat.ctime_nsec(), stat.mtime(), stat.mtime_nsec()];
    let mut lines = vec![format!("{path:?} {} {} {times:?}", stat.mode(), stat.size())];
    if stat.is_dir() {
        lines.extend(fs::read_dir(path).unwrap().flat_map(|e| fingerprint(&e.unwrap().path())));
    }
    lines
}
