//! All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use libc::{c_char, c_int, c_uint, c_void};

/// Takes the place of the C library's function, and never asks for the time of birth.
///
/// The standard library asks for that even to read a file or to see whether one exists. Some FUSE
/// servers never answer, and their caller cannot be killed. Nothing in this program uses the answer.
#[unsafe(no_mangle)]
unsafe extern "C" fn statx(
    dir: c_int,
    path: *const c_char,
    flags: c_int,
    mask: c_uint,
    out: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are the caller's, and go to the kernel as they would have.
    unsafe {
        libc::syscall(libc::SYS_statx, dir, path, flags, mask & !libc::STATX_BTIME, out) as c_int
    }
}
