//! Every mount option. The parser, `--help` and the test of the manual all read this table.

use nix::mount::MsFlags;

use super::syntax::Value;
use super::values::{self, Parsed};
use super::{Access, IoMode, MountFlags, Options, OwnerOverride, RedirectDir};

/// Mount options that belong under one heading.
#[derive(Debug)]
pub struct OptionGroup {
    /// The heading.
    pub title: &'static str,
    /// The options under it.
    pub options: &'static [OptionSpec],
}

/// One mount option, or a few that are described together.
#[derive(Debug)]
pub struct OptionSpec {
    /// A final `*` stands for any ending.
    pub names: &'static [&'static str],
    /// The form of the value, such as `DIR`. Empty if none is needed.
    pub value: &'static str,
    /// What the option does, in one line.
    pub summary: &'static str,
    pub(super) action: Action,
}

#[derive(Debug)]
pub(super) enum Action {
    /// Takes no value, and is told which of its names was used.
    Flag(fn(&mut Options, &str)),
    /// On when it has no value.
    Switch(fn(&mut Options, bool)),
    Value(fn(&mut Options, Value) -> Parsed<()>),
    /// A flag of mount(2), which the first name sets and the second clears.
    Kernel(MsFlags),
    Budget,
    Context,
    /// Has no effect, but a value must be one of these.
    Hint(&'static [&'static str]),
    Ignore,
    Refuse(&'static str),
}

const fn option(
    names: &'static [&'static str],
    value: &'static str,
    summary: &'static str,
    action: Action,
) -> OptionSpec {
    OptionSpec { names, value, summary, action }
}

impl Options {
    /// Every option that [`parse`](Self::parse) knows.
    pub const REFERENCE: &[OptionGroup] = &[
        OptionGroup { title: "Layers", options: LAYERS },
        OptionGroup { title: "Writeback", options: WRITEBACK },
        OptionGroup { title: "Disk cap", options: CAP },
        OptionGroup { title: "Owners and attributes", options: OWNERS },
        OptionGroup { title: "Speed", options: SPEED },
        OptionGroup { title: "Mount flags", options: MOUNT_FLAGS },
        OptionGroup { title: "Troubleshooting", options: TROUBLESHOOTING },
        OptionGroup { title: "Compatibility", options: COMPATIBILITY },
    ];
}

const LAYERS: &[OptionSpec] = &[
    option(
        &["lowerdir"],
        "DIR[:DIR]...",
        "Read-only layers, topmost first; :: precedes a data-only layer",
        Action::Value(|options, value| {
            (options.lowers, options.data_lowers) = values::layers(value)?;
            Ok(())
        }),
    ),
    option(
        &["lowerdir+"],
        "DIR",
        "One more lower layer, below the others",
        Action::Value(|options, value| values::path(value).map(|dir| options.lowers.push(dir))),
    ),
    option(
        &["datadir+"],
        "DIR",
        "One more data-only layer",
        Action::Value(|options, value| {
            values::path(value).map(|dir| options.data_lowers.push(dir))
        }),
    ),
    option(
        &["upperdir"],
        "DIR",
        "The layer that takes the changes; without it the mount is read-only",
        Action::Value(|options, value| values::path(value).map(|dir| options.upper = Some(dir))),
    ),
    option(
        &["workdir"],
        "DIR",
        "A staging directory on the upper layer's filesystem",
        Action::Value(|options, value| values::path(value).map(|dir| options.work = Some(dir))),
    ),
    option(
        &["redirect_dir"],
        "on|off|follow|nofollow",
        "Rename lower directories (on, the default), or fail with EXDEV",
        Action::Value(|options, value| {
            use RedirectDir::{Follow, NoFollow, On};
            let choices = [("on", On), ("off", Follow), ("follow", Follow), ("nofollow", NoFollow)];
            values::choice(value, &choices).map(|choice| options.redirect_dir = choice)
        }),
    ),
    option(
        &["index"],
        "on|off",
        "Keep lower hard links one file when they are changed (default off)",
        Action::Switch(|options, on| options.index = on),
    ),
    option(
        &["metacopy"],
        "on|off",
        "Copy no data for a change of owner, mode, times or xattrs (default off)",
        Action::Switch(|options, on| options.metacopy = on),
    ),
    option(
        &["userxattr"],
        "",
        "Keep markers in user.overlay.* even where trusted.* can be written",
        Action::Flag(|options, _| options.userxattr = true),
    ),
];

const WRITEBACK: &[OptionSpec] = &[
    option(&["flush_inflight"], "SIZE", "The most bytes on their way to the disk", Action::Budget),
    option(&["flush_rate"], "SIZE", "The most bytes flushed per second", Action::Budget),
    option(&["flush_iops"], "N", "The most flush operations per second", Action::Budget),
    option(&["flush_age"], "TIME", "How long data may rest before it is flushed", Action::Budget),
    option(&["max_dirty"], "SIZE", "The backlog at which writers are slowed", Action::Budget),
    option(
        &["volatile"],
        "",
        "Flush nothing and let fsync return at once; a power cut may lose data",
        Action::Flag(|options, _| options.volatile = true),
    ),
    option(
        &["fsync"],
        "0|1",
        "0 is the same as volatile",
        Action::Value(|options, value| {
            let choices = [("0", true), ("1", false), ("volatile", true), ("auto", false)];
            values::choice(value, &choices).map(|volatile| options.volatile = volatile)
        }),
    ),
];

const CAP: &[OptionSpec] = &[
    option(
        &["max_size"],
        "SIZE",
        "The most disk space that the upper layer may take (default off)",
        Action::Value(|options, value| options.cap.set_size(&value.text())),
    ),
    option(
        &["max_inodes"],
        "N",
        "The most files and directories that it may hold (default off)",
        Action::Value(|options, value| options.cap.set_inodes(&value.text())),
    ),
];

const OWNERS: &[OptionSpec] = &[
    option(
        &["uidmapping"],
        "DISK:SHOWN:COUNT[:...]",
        "Show ranges of user ids as other ids",
        Action::Value(|options, value| values::id_map(value).map(|map| options.uids.map = map)),
    ),
    option(
        &["gidmapping"],
        "DISK:SHOWN:COUNT[:...]",
        "Show ranges of group ids as other ids",
        Action::Value(|options, value| values::id_map(value).map(|map| options.gids.map = map)),
    ),
    option(
        &["squash_to_root"],
        "",
        "Show every file as root's",
        Action::Flag(|options, _| {
            options.uids.squash.get_or_insert(0);
            options.gids.squash.get_or_insert(0);
        }),
    ),
    option(
        &["squash_to_uid"],
        "ID",
        "Show this user as every file's owner",
        Action::Value(|options, value| values::id(value).map(|id| options.uids.squash = Some(id))),
    ),
    option(
        &["squash_to_gid"],
        "ID",
        "Show this group as every file's group",
        Action::Value(|options, value| values::id(value).map(|id| options.gids.squash = Some(id))),
    ),
    option(
        &["unmapped_to_root"],
        "",
        "Show owners that this user namespace cannot map as root",
        Action::Flag(|options, _| options.unmapped_to_root = true),
    ),
    option(
        &["xattr_permissions"],
        "0|1|2",
        "Keep owners and modes in a security.* (1) or user.* (2) xattr",
        Action::Value(|options, value| {
            use OwnerOverride::{Containers, Security};
            let choices = [("0", None), ("1", Some(Security)), ("2", Some(Containers))];
            values::choice(value, &choices).map(|choice| options.xattr_permissions = choice)
        }),
    ),
    option(
        &["noacl", "acl"],
        "",
        "Switch POSIX ACLs off, or on (the default)",
        Action::Flag(|options, name| options.acl = name == "acl"),
    ),
    option(
        &["noxattrs"],
        "0|1",
        "Offer no extended attributes",
        Action::Switch(|options, on| options.xattrs = !on),
    ),
    option(
        &["static_nlink"],
        "",
        "Report one link for every directory",
        Action::Switch(|options, on| options.static_nlink = on),
    ),
    option(
        &["ino32_t"],
        "",
        "Keep inode numbers within 32 bits",
        Action::Switch(|options, on| options.ino32 = on),
    ),
];

const SPEED: &[OptionSpec] = &[
    option(
        &["io"],
        "cached|passthrough",
        "passthrough lets the kernel use upper files and lower programs directly; needs root",
        Action::Value(|options, value| {
            let choices = [("cached", IoMode::Cached), ("passthrough", IoMode::Passthrough)];
            values::choice(value, &choices).map(|mode| options.io = mode)
        }),
    ),
    option(
        &["writeback"],
        "0|1",
        "Let the kernel gather small writes (default 0)",
        Action::Switch(|options, on| options.writeback_cache = on),
    ),
    option(
        &["no_open"],
        "auto|on|off",
        "Open files without asking the daemon; auto avoids kernels that can deadlock",
        Action::Value(|options, value| {
            let choices = [("auto", None), ("on", Some(true)), ("off", Some(false))];
            values::choice(value, &choices).map(|choice| options.no_open = choice)
        }),
    ),
    option(
        &["timeout"],
        "SECONDS",
        "How long a change to a lower layer may stay hidden without a refresh (default a year)",
        Action::Value(|options, value| values::seconds(value).map(|time| options.timeout = time)),
    ),
    option(
        &["threaded"],
        "0|1",
        "0 serves requests on one thread (default 1)",
        Action::Switch(|options, on| options.threads = (!on).then_some(1)),
    ),
    option(
        &["busy_poll"],
        "MICROSECONDS",
        "How long to poll for the next request while a processor is free (default 200)",
        Action::Value(|options, value| {
            let time = values::number(value, 0, 10_000)?;
            options.busy_poll = std::time::Duration::from_micros(time.into());
            Ok(())
        }),
    ),
    option(
        &["max_threads"],
        "N",
        "A fixed number of threads to serve requests (default: as many as are needed)",
        Action::Value(|options, value| {
            values::number(value, 1, 256).map(|count| options.threads = Some(count as usize))
        }),
    ),
    option(
        &["max_read"],
        "BYTES",
        "The largest read request",
        Action::Value(|options, value| {
            values::number(value, 4096, u32::MAX).map(|size| options.mount.max_read = Some(size))
        }),
    ),
];

const MOUNT_FLAGS: &[OptionSpec] = &[
    option(
        &["ro", "rw"],
        "",
        "Mount read-only, or writable (the default with an upper layer)",
        Action::Flag(|options, name| options.read_only = name == "ro"),
    ),
    option(
        &["allow_other"],
        "",
        "Let every user in (the default for uid 0)",
        Action::Flag(|options, _| options.mount.access = Some(Access::Everyone)),
    ),
    option(
        &["allow_root"],
        "",
        "Let only the mount's owner and root in",
        Action::Flag(|options, _| options.mount.access = Some(Access::OwnerAndRoot)),
    ),
    option(
        &["nosuid", "suid"],
        "",
        "Ignore setuid bits, or honour them (the default for uid 0)",
        Action::Kernel(MsFlags::MS_NOSUID),
    ),
    option(
        &["nodev", "dev"],
        "",
        "Refuse to open device nodes (the default), or allow it",
        Action::Kernel(MsFlags::MS_NODEV),
    ),
    option(
        &["noexec", "exec"],
        "",
        "Refuse to run programs, or allow it (the default)",
        Action::Kernel(MsFlags::MS_NOEXEC),
    ),
    option(
        &["nosymfollow", "symfollow"],
        "",
        "Refuse to follow symlinks, or allow it (the default)",
        Action::Kernel(MountFlags::NOSYMFOLLOW),
    ),
    option(
        &["sync", "async"],
        "",
        "Make every write wait for the disk, or not (the default)",
        Action::Kernel(MsFlags::MS_SYNCHRONOUS),
    ),
    option(
        &["noatime", "atime", "relatime", "strictatime"],
        "",
        "Only noatime, the default, is honoured; the others warn",
        Action::Flag(|options, name| {
            let policy = match name {
                "noatime" => MsFlags::MS_NOATIME,
                "strictatime" => MsFlags::MS_STRICTATIME,
                _ => MsFlags::MS_RELATIME,
            };
            options.mount.switch(MountFlags::ATIME, false);
            options.mount.switch(policy, true);
        }),
    ),
    option(
        &["nodiratime", "diratime"],
        "",
        "The same for directories",
        Action::Kernel(MsFlags::MS_NODIRATIME),
    ),
    option(
        &["context", "fscontext", "defcontext", "rootcontext"],
        "LABEL",
        "SELinux labels; quote one that holds a comma",
        Action::Context,
    ),
    option(
        &["fsname"],
        "NAME",
        "The source that the mount table shows",
        Action::Value(|options, value| match value.0 {
            [] => Err("the name is empty".into()),
            _ => {
                options.mount.source = Some(value.unescaped());
                Ok(())
            }
        }),
    ),
];

const TROUBLESHOOTING: &[OptionSpec] = &[
    option(
        &["restart"],
        "on|off",
        "Whether another process takes over if the daemon dies (default on)",
        Action::Switch(|options, on| options.restart = on),
    ),
    option(
        &["log_file"],
        "FILE",
        "Append the log to this file instead of sending it to syslog",
        Action::Value(|options, value| values::path(value).map(|log| options.log_file = Some(log))),
    ),
    option(&["debug"], "", "Log every request", Action::Switch(|options, on| options.debug = on)),
    option(
        &["disable"],
        "FEATURE[:FEATURE]...",
        "Act as if the kernel or the filesystem lacked these features",
        Action::Value(|options, value| {
            values::features(value).map(|features| options.disabled.extend(features))
        }),
    ),
];

const COMPATIBILITY: &[OptionSpec] = &[
    option(
        &["xino", "fast_ino"],
        "on|off|auto",
        "No effect: inode numbers are always unique and stable",
        Action::Hint(&["on", "off", "auto", "1", "0"]),
    ),
    option(
        &["nfs_export", "verity"],
        "off",
        "Only off is supported",
        Action::Value(|_, value| match values::switch(value) {
            Ok(false) => Ok(()),
            _ => Err("only off is supported; drop the option, or use kernel overlayfs".into()),
        }),
    ),
    option(
        &["uuid"],
        "on|off|auto|null",
        "No effect",
        Action::Hint(&["on", "off", "auto", "null"]),
    ),
    option(&["default_permissions"], "", "Always on", Action::Ignore),
    option(
        &["subtype", "nonempty", "big_writes", "max_write", "max_idle_threads", "clone_fd"],
        "",
        "Ignored: these tune libfuse",
        Action::Ignore,
    ),
    option(
        &["private", "rprivate", "shared", "rshared", "slave", "rslave"],
        "",
        "Ignored: the caller sets the propagation",
        Action::Ignore,
    ),
    option(
        &["defaults", "auto", "noauto", "nofail", "_netdev", "comment", "x-*", "X-*"],
        "",
        "Ignored: these are for mount(8) and systemd",
        Action::Ignore,
    ),
    option(
        &["user", "users", "nouser", "owner", "group", "silent", "loud", "seclabel"],
        "",
        "Ignored: these are for mount(8)",
        Action::Ignore,
    ),
    option(
        &["lazytime", "nolazytime", "norelatime", "nostrictatime", "iversion", "noiversion"],
        "",
        "Ignored: FUSE has no use for them",
        Action::Ignore,
    ),
    option(
        &["remount"],
        "",
        "Change ro, rw, suid, dev, exec or symfollow on a live mount",
        Action::Refuse("it is for a live mount: run `mount -o remount,ro MOUNTPOINT`"),
    ),
    option(
        &["plugins", "dirsync"],
        "",
        "Refused: not supported",
        Action::Refuse("it is not supported; drop it"),
    ),
];
