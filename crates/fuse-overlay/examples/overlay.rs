//! Changes a file through an overlay, unmounts, and then applies the change to the original.

use std::fs;

use fuse_overlay::{Layers, Mount, Options, SharedLower};

/// Works in the current directory.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    ["lower", "upper", "work", "merged"].into_iter().try_for_each(fs::create_dir)?;
    fs::write("lower/file", "old")?;
    let mut options = Options::new().lower("lower").upper("upper").work("work");
    options.parse("flush_rate=32M")?;

    let mount = Mount::new(&options, "merged")?;
    fs::write("merged/file", "new")?;
    mount.unmount()?; // This does not wait for the disk.
    mount.drain(None)?; // This does.
    drop(mount);
    assert_eq!(fs::read_to_string("lower/file")?, "old");

    Layers::new(&options)?.apply(SharedLower::Refuse)?;
    assert_eq!(fs::read_to_string("lower/file")?, "new");
    Ok(())
}
