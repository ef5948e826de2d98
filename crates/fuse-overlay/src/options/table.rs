//! Every mount option. The parser, `--help` and the manual all come from this table.

use nix::mount::MsFlags;

use self::Action::{Budget, Context, Flag, Hint, Kernel, Refuse, Switch, Value};
use super::values::{self, Parsed};
use super::{Access, IoMode, MountFlags, Options, OwnerOverride, RedirectDir, syntax};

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
    /// As help shows it: the names, with commas between them, and any `=VALUE`.
    pub form: &'static str,
    /// What the option does, in one line.
    pub text: &'static str,
    pub(super) action: Action,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// Takes no value, and is told which of its names was used.
    Flag(fn(&mut Options, &str)),
    /// On when it has no value.
    Switch(fn(&mut Options, bool)),
    Value(fn(&mut Options, syntax::Value) -> Parsed<()>),
    /// A flag of mount(2), which the first name sets and the second clears.
    Kernel(MsFlags),
    Budget,
    Context,
    /// Has no effect, but a value must be one of these.
    Hint(&'static [&'static str]),
    Ignore,
    Refuse(&'static str),
}

const fn option(form: &'static str) -> OptionSpec {
    OptionSpec { form, text: "", action: Action::Ignore }
}

impl OptionSpec {
    /// A final `*` stands for any ending.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.form.split_once('=').map_or(self.form, |(names, _)| names).split(", ")
    }

    /// The form of the value, such as `DIR`. Empty if none is needed.
    pub fn value(&self) -> &'static str {
        self.form.split_once('=').map_or("", |(_, value)| value)
    }

    const fn summary(self, text: &'static str) -> Self {
        Self { text, ..self }
    }

    const fn action(self, action: Action) -> Self {
        Self { action, ..self }
    }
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
    option("lowerdir=DIR[:DIR]...")
        .summary("Read-only directories or archives, topmost first; :: precedes a data-only layer")
        .action(Value(|options, value| {
            (options.lowers, options.data_lowers) = values::layers(value)?;
            Ok(())
        })),
    option("lowerdir+=DIR")
        .summary("One more lower layer, below the others; a colon needs no escape here")
        .action(Value(|options, value| values::path(value).map(|dir| options.lowers.push(dir)))),
    option("datadir+=DIR").summary("One more data-only layer").action(Value(|options, value| {
        values::path(value).map(|dir| options.data_lowers.push(dir))
    })),
    option("upperdir=DIR")
        .summary("The layer that takes the changes; without it the mount is read-only")
        .action(Value(|options, value| values::path(value).map(|dir| options.upper = Some(dir)))),
    option("workdir=DIR")
        .summary("A staging directory on the upper layer's filesystem, which upperdir needs")
        .action(Value(|options, value| values::path(value).map(|dir| options.work = Some(dir)))),
    option("redirect_dir=on|off|follow|nofollow")
        .summary("Rename lower directories (default on), or give EXDEV; nofollow also ignores earlier renames")
        .action(Value(|options, value| {
            use RedirectDir::{Follow, NoFollow, On};
            let choices = [("on", On), ("off", Follow), ("follow", Follow), ("nofollow", NoFollow)];
            values::choice(value, &choices).map(|choice| options.redirect_dir = choice)
        })),
    option("index=on|off")
        .summary("Keep lower hard links one file when they are changed (default off)")
        .action(Switch(|options, on| options.index = on)),
    option("metacopy=on|off")
        .summary("Copy no data for a change of owner, mode, times or xattrs (default off)")
        .action(Switch(|options, on| options.metacopy = on)),
    option("userxattr")
        .summary("Keep markers in user.overlay.* even where trusted.* can be written")
        .action(Flag(|options, _| options.userxattr = true)),
];

const WRITEBACK: &[OptionSpec] = &[
    option("flush_inflight=SIZE")
        .summary("The most bytes on their way to the disk (default 2M)")
        .action(Budget),
    option("flush_rate=SIZE")
        .summary("The most bytes flushed per second (default off)")
        .action(Budget),
    option("flush_iops=N")
        .summary("The most fsyncs and writes of 256 KiB per second (default off)")
        .action(Budget),
    option("flush_age=TIME")
        .summary("How long data may rest before it is flushed (default 3s)")
        .action(Budget),
    option("max_dirty=SIZE")
        .summary("The backlog at which writers are slowed (default 768M)")
        .action(Budget),
    option("volatile")
        .summary("Flush nothing and let fsync return at once; a power cut may lose data")
        .action(Flag(|options, _| options.volatile = true)),
    option("fsync=0|1").summary("0 is the same as volatile").action(Value(|options, value| {
        let choices = [("0", true), ("1", false), ("volatile", true), ("auto", false)];
        values::choice(value, &choices).map(|volatile| options.volatile = volatile)
    })),
];

const CAP: &[OptionSpec] = &[
    option("max_size=SIZE")
        .summary("The most disk space that the upper layer may take, from 64K up (default off)")
        .action(Value(|options, value| options.cap.set_size(&value.text()))),
    option("max_inodes=N")
        .summary("The most files and directories that it may hold (default off)")
        .action(Value(|options, value| options.cap.set_inodes(&value.text()))),
];

const OWNERS: &[OptionSpec] = &[
    option("uidmapping=DISK:SHOWN:COUNT[:...]")
        .summary("Show ranges of user ids as other ids, and the rest as the overflow id")
        .action(Value(|options, value| values::id_map(value).map(|map| options.uids.map = map))),
    option("gidmapping=DISK:SHOWN:COUNT[:...]")
        .summary("Show ranges of group ids as other ids")
        .action(Value(|options, value| values::id_map(value).map(|map| options.gids.map = map))),
    option("squash_to_root").summary("Show every file as root's").action(Flag(|options, _| {
        options.uids.squash.get_or_insert(0);
        options.gids.squash.get_or_insert(0);
    })),
    option("squash_to_uid=ID")
        .summary("Show this user as every file's owner; it wins over squash_to_root")
        .action(Value(|options, value| values::id(value).map(|id| options.uids.squash = Some(id)))),
    option("squash_to_gid=ID")
        .summary("Show this group as every file's group")
        .action(Value(|options, value| values::id(value).map(|id| options.gids.squash = Some(id)))),
    option("unmapped_to_root")
        .summary("Show owners that this user namespace cannot map as root")
        .action(Flag(|options, _| options.unmapped_to_root = true)),
    option("xattr_permissions=0|1|2")
        .summary("Keep owners and modes in a security.* (1) or user.* (2) xattr, and believe all such xattrs")
        .action(Value(|options, value| {
            use OwnerOverride::{Containers, Security};
            let choices = [("0", None), ("1", Some(Security)), ("2", Some(Containers))];
            values::choice(value, &choices).map(|choice| options.xattr_permissions = choice)
        })),
    option("noacl, acl")
        .summary("Switch POSIX ACLs off, or on (the default)")
        .action(Flag(|options, name| options.acl = name == "acl")),
    option("noxattrs=0|1")
        .summary("Offer no extended attributes")
        .action(Switch(|options, on| options.xattrs = !on)),
    option("static_nlink")
        .summary("Report one link for every directory")
        .action(Switch(|options, on| options.static_nlink = on)),
    option("ino32_t")
        .summary("Keep inode numbers within 32 bits")
        .action(Switch(|options, on| options.ino32 = on)),
];

const SPEED: &[OptionSpec] = &[
    option("io=cached|passthrough")
        .summary(
            "passthrough lets the kernel use upper files and lower programs directly; needs root",
        )
        .action(Value(|options, value| {
            let choices = [("cached", IoMode::Cached), ("passthrough", IoMode::Passthrough)];
            values::choice(value, &choices).map(|mode| options.io = mode)
        })),
    option("writeback=0|1")
        .summary("Let the kernel gather small writes (default 0)")
        .action(Switch(|options, on| options.writeback_cache = on)),
    option("no_open=auto|on|off")
        .summary("Open files without asking the daemon; auto, the default, avoids kernels that can deadlock")
        .action(Value(|options, value| {
            let choices = [("auto", None), ("on", Some(true)), ("off", Some(false))];
            values::choice(value, &choices).map(|choice| options.no_open = choice)
        })),
    option("timeout=SECONDS")
        .summary(
            "How long a change to a lower layer may stay hidden without a refresh (default a year)",
        )
        .action(Value(|options, value| values::seconds(value).map(|time| options.timeout = time))),
    option("threaded=0|1")
        .summary("0 serves requests on one thread (default 1)")
        .action(Switch(|options, on| options.threads = (!on).then_some(1))),
    option("busy_poll=MICROSECONDS")
        .summary("How long to poll for the next request while a processor is free (default 200)")
        .action(Value(|options, value| {
            let time = values::number(value, 0, 10_000)?;
            options.busy_poll = std::time::Duration::from_micros(time.into());
            Ok(())
        })),
    option("max_threads=N")
        .summary("A fixed number of threads to serve requests (default: as many as are needed)")
        .action(Value(|options, value| {
            values::number(value, 1, 256).map(|count| options.threads = Some(count as usize))
        })),
    option("max_read=BYTES").summary("The largest read request").action(Value(|options, value| {
        values::number(value, 4096, u32::MAX).map(|size| options.mount.max_read = Some(size))
    })),
];

const MOUNT_FLAGS: &[OptionSpec] = &[
    option("ro, rw")
        .summary("Mount read-only, or writable (the default with an upper layer)")
        .action(Flag(|options, name| options.read_only = name == "ro")),
    option("allow_other")
        .summary("Let every user in (the default for uid 0); others need user_allow_other in /etc/fuse.conf")
        .action(Flag(|options, _| options.mount.access = Some(Access::Everyone))),
    option("allow_root")
        .summary("Let only the mount's owner and root in")
        .action(Flag(|options, _| options.mount.access = Some(Access::OwnerAndRoot))),
    option("nosuid, suid")
        .summary("Ignore setuid bits, or honour them (the default for uid 0; never through fusermount3)")
        .action(Kernel(MsFlags::MS_NOSUID)),
    option("nodev, dev")
        .summary("Refuse to open device nodes (the default), or allow it (the default through mount(8))")
        .action(Kernel(MsFlags::MS_NODEV)),
    option("noexec, exec")
        .summary("Refuse to run programs, or allow it (the default)")
        .action(Kernel(MsFlags::MS_NOEXEC)),
    option("nosymfollow, symfollow")
        .summary("Refuse to follow symlinks, or allow it (the default)")
        .action(Kernel(MountFlags::NOSYMFOLLOW)),
    option("sync, async")
        .summary("Make every write wait for the disk, or not (the default)")
        .action(Kernel(MsFlags::MS_SYNCHRONOUS)),
    option("noatime, atime, relatime, strictatime")
        .summary("Only noatime, the default, is honoured; the others warn")
        .action(Flag(|options, name| {
            let policy = match name {
                "noatime" => MsFlags::MS_NOATIME,
                "strictatime" => MsFlags::MS_STRICTATIME,
                _ => MsFlags::MS_RELATIME,
            };
            options.mount.switch(MountFlags::ATIME, false);
            options.mount.switch(policy, true);
        })),
    option("nodiratime, diratime")
        .summary("The same for directories")
        .action(Kernel(MsFlags::MS_NODIRATIME)),
    option("context, fscontext, defcontext, rootcontext=LABEL")
        .summary("SELinux labels; dropped with a warning without SELinux, and in a user namespace")
        .action(Context),
    option("fsname=NAME").summary("The source that the mount table shows (default tricklefs)").action(Value(
        |options, value| match value.0 {
            [] => Err("the name is empty".into()),
            _ => {
                options.mount.source = Some(value.unescaped());
                Ok(())
            }
        },
    )),
];

const TROUBLESHOOTING: &[OptionSpec] = &[
    option("restart=on|off")
        .summary("Whether a supervisor replaces the server if that dies (default on)")
        .action(Switch(|options, on| options.restart = on)),
    option("log_file=FILE")
        .summary("Append the log to this file instead of sending it to syslog (default off)")
        .action(Value(|options, value| {
            let is_off = value.text() == "off";
            values::path(value).map(|log| options.log_file = Some(log).filter(|_| !is_off))
        })),
    option("debug").summary("Log every request").action(Switch(|options, on| options.debug = on)),
    option("disable=FEATURE[:FEATURE]...")
        .summary("Act as if the kernel or the filesystem lacked these features")
        .action(Value(|options, value| {
            values::features(value).map(|features| options.disabled.extend(features))
        })),
];

const COMPATIBILITY: &[OptionSpec] = &[
    option("xino, fast_ino=on|off|auto")
        .summary("No effect: inode numbers are always unique and stable")
        .action(Hint(&["on", "off", "auto", "1", "0"])),
    option("nfs_export, verity=off").summary("Only off is supported").action(Value(|_, value| {
        match values::switch(value) {
            Ok(false) => Ok(()),
            _ => Err("only off is supported; drop the option, or use kernel overlayfs".into()),
        }
    })),
    option("uuid=on|off|auto|null")
        .summary("No effect")
        .action(Hint(&["on", "off", "auto", "null"])),
    option("default_permissions").summary("Always on"),
    option("subtype, nonempty, big_writes, max_write, max_idle_threads, clone_fd")
        .summary("Ignored: these tune libfuse"),
    option("private, rprivate, shared, rshared, slave, rslave")
        .summary("Ignored: the caller sets the propagation"),
    option("defaults, auto, noauto, nofail, _netdev, comment, x-*, X-*")
        .summary("Ignored: these are for mount(8) and systemd"),
    option("user, users, nouser, owner, group, silent, loud, seclabel")
        .summary("Ignored: these are for mount(8)"),
    option("lazytime, nolazytime, norelatime, nostrictatime, iversion, noiversion")
        .summary("Ignored: FUSE has no use for them"),
    option("remount")
        .summary("Change ro, rw, suid, dev, exec or symfollow on a live mount")
        .action(Refuse("it is for a live mount: run `mount -o remount,ro MOUNTPOINT`")),
    option("plugins, dirsync")
        .summary("Refused: not supported")
        .action(Refuse("it is not supported; drop it")),
];
