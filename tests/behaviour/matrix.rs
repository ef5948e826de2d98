//! Every behaviour case, on each kind of mount. A row ends with the abilities that it lacks.

use crate::harness::Ability::{
    self, Exchange, OtherIds, PartingLinks, RealRoot, UpperXattrs, WhiteoutDevices,
};
use crate::harness::Storage::*;
use crate::harness::User::*;
use crate::harness::{Sandbox, Storage, User};

fn run(user: User, storage: Storage, options: &[&str], lacks: &[Ability]) {
    let sandbox = Sandbox::new().user(user).storage(storage).timeout(400);
    options
        .iter()
        .fold(sandbox, |sandbox, option| sandbox.option(option))
        .run_all(&super::all_cases(), lacks);
}

macro_rules! matrix {
    ($($name:ident: $user:expr, $storage:expr, $options:expr $(, $lacks:expr)*;)*) => {
        $(#[test]
        fn $name() {
            run($user, $storage, &$options, &[$($lacks),*]);
        })*
    };
}

matrix! {
    on_ext4: Root, Ext4, [];
    on_xfs: Root, Xfs, [];
    on_btrfs: Root, Btrfs, [];
    on_kernel_overlay: AnyRoot, KernelOverlay, [], WhiteoutDevices;
    on_fuse: AnyRoot, Fuse, [], WhiteoutDevices;
    on_ramfs: AnyRoot, Ramfs, [], UpperXattrs;

    with_subordinate_ids: SubordinateIds, Ext4, [], RealRoot;
    with_a_single_id: SingleId, Xfs, [], RealRoot, OtherIds;
    as_an_ordinary_user: Ordinary, Ext4, [], RealRoot, OtherIds, Ability::AnyRoot;

    with_passthrough: Root, Ext4, ["io=passthrough"];
    with_writeback_cache: AnyRoot, Tmpfs, ["writeback=1"];
    with_owners_in_xattrs: SingleId, Tmpfs, ["xattr_permissions=2"], RealRoot, OtherIds;
    with_userxattr: AnyRoot, Tmpfs, ["userxattr"];
    with_metacopy: SubordinateIds, Ext4, ["metacopy=on"], RealRoot;
    // Every answer then comes from the daemon, not from the kernel's caches.
    with_no_caching: AnyRoot, Tmpfs, ["timeout=0", "volatile"];

    // Fallbacks that touch different code share a row, which keeps the suite quick.
    with_opens: AnyRoot, Tmpfs, ["disable=no_open:xattr_at:bind_root"];
    with_index: AnyRoot, Tmpfs, ["index=on", "disable=direct_create"], PartingLinks;
    with_a_cap: AnyRoot, Tmpfs, ["max_size=1T", "disable=rename_whiteout:killpriv_v2"];
    without_copy_offload: Root, Xfs, ["disable=reflink:copy_file_range:ordered_journal"];
    without_whiteout_devices: AnyRoot, Tmpfs, ["disable=whiteout_devices"], WhiteoutDevices;
    without_rename_flags: AnyRoot, Tmpfs, ["disable=rename_flags:cachestat"], Exchange;

    on_an_old_kernel: SubordinateIds, Ext4,
        ["io=passthrough", "disable=passthrough:killpriv_v2:direct_create:xattr_at:cachestat"], RealRoot;
    on_storage_like_nfs: Ordinary, Tmpfs,
        ["disable=upper_xattrs:rename_whiteout:rename_flags:whiteout_devices:reflink:ordered_journal"],
        RealRoot, OtherIds, Ability::AnyRoot, UpperXattrs, Exchange;
}
