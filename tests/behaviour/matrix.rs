//! Every behaviour case, on each kind of mount.

use crate::harness::Storage::*;
use crate::harness::User::*;
use crate::harness::{Sandbox, Storage, User};

fn run(user: User, storage: Storage, options: &[&str]) {
    let sandbox = Sandbox::new().user(user).storage(storage).timeout(400);
    options
        .iter()
        .fold(sandbox, |sandbox, option| sandbox.option(option))
        .run_all(&super::all_cases());
}

macro_rules! matrix {
    ($($name:ident: $user:expr, $storage:expr, $options:expr;)*) => {
        $(#[test]
        fn $name() {
            run($user, $storage, &$options);
        })*
    };
}

matrix! {
    on_ext4: Root, Ext4, [];
    on_xfs: Root, Xfs, [];
    on_btrfs: Root, Btrfs, [];
    on_kernel_overlay: AnyRoot, KernelOverlay, [];
    on_fuse: AnyRoot, Fuse, [];
    on_ramfs: AnyRoot, Ramfs, [];

    with_subordinate_ids: SubordinateIds, Ext4, [];
    with_a_single_id: SingleId, Xfs, [];
    as_an_ordinary_user: Ordinary, Ext4, [];

    with_passthrough: Root, Ext4, ["io=passthrough"];
    with_writeback_cache: AnyRoot, Tmpfs, ["writeback=1"];
    with_userxattr: AnyRoot, Tmpfs, ["userxattr"];
    with_metacopy: SubordinateIds, Ext4, ["metacopy=on"];
    // Every answer then comes from the daemon, not from the kernel's caches.
    with_no_caching: AnyRoot, Tmpfs, ["timeout=0", "volatile"];

    // Fallbacks that touch different code share a row, which keeps the suite quick.
    with_opens: AnyRoot, Tmpfs, ["disable=no_open:xattr_at:bind_root"];
    with_directory_opens: AnyRoot, Tmpfs, ["disable=no_opendir:direct_create"];
    without_readdirplus: AnyRoot, Tmpfs, ["disable=readdirplus:rename_whiteout:killpriv_v2"];
    without_copy_offload: Root, Xfs, ["disable=reflink:copy_file_range:cache_symlinks:ordered_journal"];
    without_whiteout_devices: AnyRoot, Tmpfs, ["disable=whiteout_devices:parallel_dirops"];
    without_rename_flags: AnyRoot, Tmpfs, ["disable=rename_flags:cachestat"];

    on_an_old_kernel: SubordinateIds, Ext4,
        ["io=passthrough", "disable=passthrough:killpriv_v2:direct_create:xattr_at:cachestat"];
    on_storage_like_nfs: Ordinary, Tmpfs,
        ["disable=upper_xattrs:rename_whiteout:rename_flags:whiteout_devices:reflink:ordered_journal"];
}
