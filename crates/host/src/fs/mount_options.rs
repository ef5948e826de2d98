//! The options that a layer's own filesystem is mounted with.

use std::fs;

use rustix::fs::{major, minor};

/// The kernel's name for a block device, as /proc/fs has it.
fn device_name(device: u64) -> Option<String> {
    let partitions = fs::read_to_string("/proc/partitions").ok()?;
    let wanted = [major(device).to_string(), minor(device).to_string()];
    partitions.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [major, minor, _, name] if [major, minor] == wanted => Some(name.replace('/', "!")),
        _ => None,
    })
}

/// All options in force, defaults too, if the ext4 filesystem has a journal on that same device.
pub fn of_journalled_ext4(device: u64) -> Option<Vec<String>> {
    let name = device_name(device)?;
    // The journal is inode 8.
    fs::metadata(format!("/proc/fs/jbd2/{name}-8")).ok()?;
    let options = fs::read_to_string(format!("/proc/fs/ext4/{name}/options")).ok()?;
    Some(options.lines().map(Into::into).collect())
}

/// The options that the mount table shows for a filesystem, if it is mounted in this namespace.
pub fn in_mount_table(device: u64) -> Option<Vec<String>> {
    let mut table = crate::mount_table::read().ok()?.into_iter();
    table.find(|entry| entry.device == device).map(|entry| entry.options)
}
