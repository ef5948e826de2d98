//! Keeping fuser's buffers from taking memory, and from exhausting the address space.

use std::io;

use crate::sys;

/// The address space that a thread for requests takes: fuser's buffer, and two stacks.
const SPACE_PER_THREAD: u64 = 21 << 20;
/// What is left for the heap and the other threads.
const SPARE_SPACE: u64 = 32 << 20;

/// An allocation that fails would end the process, with the mount in place.
pub fn threads_that_fit(wanted: usize) -> io::Result<usize> {
    sys::fix_allocator_thresholds();
    let Some(left) = sys::process::address_space_left() else { return Ok(wanted) };
    sys::process::use_one_heap();
    match left.saturating_sub(SPARE_SPACE) / SPACE_PER_THREAD {
        0 => Err(io::Error::other("the limit on address space is too low; raise `ulimit -v`")),
        fit => Ok(wanted.min(fit as usize)),
    }
}
