//! Choosing among the features that the kernel offers.

use fuser::{InitFlags, KernelConfig};

use super::kernel;
use crate::options::{Feature, IoMode};
use crate::overlay::Overlay;
use crate::saved::schema::Handshake;
use crate::sys::{Filesystem, process};

pub const CAP_ENDS_PASSTHROUGH: &str =
    "using io=cached, not io=passthrough, for upper files: the cap must see every write";
/// fuser has no name for this flag yet. It hides the offer, but passes the request on to a kernel that made one.
const HAS_SYNCFS: InitFlags = InitFlags::from_bits_retain(1 << 44);
const FIRST_MINOR_WITH_SYNCFS: u32 = 47;
const LARGEST_WRITE: u32 = 1 << 20;
/// Read-ahead from a hung lower stays in the background, and must leave room for all other reads.
const MOST_BACKGROUND: u16 = 512;

#[derive(Default)]
pub struct Terms {
    /// OPEN may be answered with ENOSYS, after which the kernel sends none.
    pub no_open: bool,
    /// Writes to a file that was just created may bypass the page cache.
    pub direct_create: bool,
    pub read_ahead: bool,
    pub passthrough: bool,
    /// The kernel sends SYNCFS.
    pub syncfs: bool,
    pub warnings: Vec<String>,
    pub handshake: Handshake,
}

fn why_no_passthrough(overlay: &Overlay, offered: InitFlags) -> Option<&'static str> {
    let filesystem = overlay.tree.upper_layer().map(|upper| upper.filesystem);
    let stacked = filesystem.is_ok_and(Filesystem::may_be_served);
    if !offered.contains(InitFlags::FUSE_PASSTHROUGH)
        || !overlay.options.allows(Feature::Passthrough)
    {
        Some("it needs Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH")
    } else if !process::is_real_admin() {
        Some("it needs root outside any user namespace")
    } else if overlay.durability.is_synchronous() {
        Some("the kernel would not make its writes synchronous, as the option sync asks")
    } else if stacked {
        Some("the upper directory is not on a local disk filesystem")
    } else {
        None
    }
}

pub fn negotiate(overlay: &Overlay, config: &mut KernelConfig) -> Terms {
    let (options, offered) = (&overlay.options, config.capabilities());
    let mut terms = Terms { handshake: super::workarounds::handshake(config), ..Terms::default() };
    if options.io == IoMode::Passthrough {
        match why_no_passthrough(overlay, offered) {
            Some(why) => terms.warnings.push(format!("using io=cached, not io=passthrough: {why}")),
            None => terms.passthrough = config.set_max_stack_depth(1).is_ok(),
        }
    }
    let mut ask = |flags: InitFlags, wanted: bool| {
        wanted && offered.contains(flags) && config.add_capabilities(flags).is_ok()
    };
    // Without OPEN the truncation would be lost. With it, a truncated file is not copied first.
    let with_truncation = InitFlags::FUSE_PASSTHROUGH | InitFlags::FUSE_ATOMIC_O_TRUNC;
    terms.passthrough = ask(with_truncation, terms.passthrough);
    let safe = options.no_open.unwrap_or_else(|| !kernel::no_open_can_deadlock());
    let wanted = options.allows(Feature::NoOpen) && safe && !terms.passthrough;
    if terms.passthrough && overlay.quota.is_enforced() {
        terms.warnings.push(CAP_ENDS_PASSTHROUGH.into());
    }
    terms.no_open = ask(InitFlags::FUSE_NO_OPEN_SUPPORT, wanted);
    let writeback_cache =
        ask(InitFlags::FUSE_WRITEBACK_CACHE, options.writeback_cache && !terms.passthrough);
    ask(InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK, options.acl && options.xattrs);
    ask(InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_CACHE_SYMLINKS, true);
    ask(InitFlags::FUSE_PARALLEL_DIROPS, true);
    let killpriv = ask(InitFlags::FUSE_HANDLE_KILLPRIV_V2, options.allows(Feature::KillprivV2));
    // From then on no request names its caller, who must be looked up in /proc. fuser refuses this
    // without ACLs, and where it has to keep other users out.
    let may_map = options.allows(Feature::Idmap) && process::Owner::current().uid == 0;
    ask(InitFlags::FUSE_ALLOW_IDMAP, may_map && killpriv && process::has_own_proc());
    terms.direct_create = options.allows(Feature::DirectCreate)
        && killpriv
        && !writeback_cache
        // A direct write leaves it to the upper filesystem to drop capabilities, under their own name.
        && overlay.tree.upper_layer().is_ok_and(|upper| upper.owner_override.is_none());
    // Read-ahead learns of writes by their GETXATTR, and a store that waits needs another thread to go on.
    terms.read_ahead = options.allows(Feature::ReadAhead)
        && options.xattrs
        && options.threads.is_none()
        && !writeback_cache
        && !terms.passthrough;

    terms.syncfs = overlay.durability.owes_syncfs()
        && terms.handshake.minor >= FIRST_MINOR_WITH_SYNCFS
        && config.add_capabilities(HAS_SYNCFS).is_ok()
        // The kernel ignores the flag unless the device was opened with this privilege.
        && process::is_real_admin();

    // The kernel's own limits stand where it refuses these.
    if let Err(nearest) = config.set_max_write(LARGEST_WRITE) {
        log::debug!("writes are limited to {nearest} bytes");
    }
    if let Err(nearest) = config.set_max_background(MOST_BACKGROUND) {
        log::debug!("background requests are limited to {nearest}");
    }
    terms
}

#[test]
fn syncfs_is_taken_where_it_is_offered_and_owed() {
    use std::os::fd::OwnedFd;

    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

    struct Negotiator(std::sync::Arc<Overlay>);
    impl fuser::Filesystem for Negotiator {
        fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> std::io::Result<()> {
            negotiate(&self.0, config);
            Ok(())
        }
    }
    let cases = [
        (HAS_SYNCFS, "", true),
        (HAS_SYNCFS, "volatile", false),
        (HAS_SYNCFS, "disable=syncfs", false),
    ];
    for (offered, list, is_taken) in
        cases.into_iter().chain([(InitFlags::FUSE_HAS_RESEND, "", false)])
    {
        let home = tempfile::tempdir().unwrap();
        let [lower, upper, work] = ["lower", "upper", "work"].map(|name| home.path().join(name));
        [&lower, &upper, &work].into_iter().try_for_each(std::fs::create_dir).unwrap();
        let mut options = crate::Options::new().lower(lower).upper(upper).work(work);
        options.parse(list).unwrap();
        let (kernel, device): (OwnedFd, _) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let handshake = Handshake { major: 7, minor: 47, offered: offered.bits() };
        rustix::io::write(&kernel, &super::workarounds::init_request(handshake)).unwrap();
        let negotiator = Negotiator(Overlay::open(&options, None).unwrap());
        super::workarounds::start(negotiator, device, fuser::SessionACL::All, 1).unwrap();
        // After the header come the `flags` of `fuse_init_out` in word 3, and its `flags2` in word 8.
        let mut reply = [0; 128];
        rustix::io::read(&kernel, &mut reply).unwrap();
        let word = |at: usize| u64::from(u32::from_ne_bytes(reply[16..].as_chunks().0[at]));
        let taken = InitFlags::from_bits_retain(word(8) << 32 | word(3));
        assert_eq!(taken.contains(HAS_SYNCFS | InitFlags::FUSE_INIT_EXT), is_taken, "{list}");
    }
}
