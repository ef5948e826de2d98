//! What the integration tests stand on.
//!
//! ```ignore
//! #[test]
//! fn example() {
//!     Sandbox::new().user(User::Ordinary).run(|f| {
//!         f.lower(&["etc/motd=hello", "empty/", "link->etc"]);
//!         f.mount(); // and enter: relative paths now lie in the overlay
//!         append("etc/motd", " again");
//!         f.expect_tree(&["etc/motd=hello again", "empty/", "link->etc"]);
//!     });
//! }
//! ```
//!
//! The closure runs in a process of its own, in new mount, PID and network namespaces with an empty
//! `/run` and `/tmp`, so it may mount, fork and change directory freely. `tricklefs` is on its `PATH`.
//! Behaviour that holds on every kind of mount is written as `fn(&mut Fixture)` and listed in `cases!`.
//!
//! | Variable | Effect |
//! |---|---|
//! | `CI=true` | a test that cannot run on this machine fails instead of being skipped |
//! | `TRICKLEFS_TEST_CASE=TEXT` | the matrix runs only the cases whose name contains TEXT |
//! | `TRICKLEFS_TEST_KERNEL=1` | fixtures mount kernel overlay, to check a test's expectations |
//! | `TRICKLEFS_TEST_PROGRAM=PATH` | sandboxes run the tricklefs at this absolute path, and upgrade to the one just built |
//! | `TRICKLEFS_TEST_SLOWDOWN=N` | limits on waiting are N times as long |

mod checks;
mod command;
mod files;
mod fixture;
mod fuseblk;
mod injection;
mod kernel;
mod layers;
mod sandbox;
mod security;
mod skip;
mod storage;
mod sys;
mod users;

pub use command::{
    BINARY, daemons, eventually, sh, succeed, time_limit, tricklefs, try_signal, wait_for_exit,
};
pub use files::*;
pub use fixture::{Ability, Fixture, Program};
pub use fuseblk::{fuseblk_gets_syncfs, mount_fuseblk};
pub use injection::{counting, injecting, leftovers};
pub use kernel::kernel_is_at_least;
pub use layers::{Format, Snapshot, populate, survey, tree};
pub use rustix::io::Errno;
pub use sandbox::{Case, Sandbox, configure_machine};
pub use security::*;
pub use skip::{require_tool, skip};
pub use storage::{Storage, bind, is_mounted, mount_tmpfs, unmount};
pub use sys::{FileHandle, Mapping, drop_device_cache, id_mapped_mount, xattr_size};
pub use users::{TESTER, User, as_user};

/// Makes each function a test on the default mount, and a member of the module's `CASES` for the matrix.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[crate::harness::Case] = &[$((stringify!($name), $name)),*];

        mod case {
            $(#[test]
            fn $name() {
                crate::harness::Sandbox::new().run(super::$name);
            })*
        }
    };
}
