//! The page cache against a socket in the place of the kernel.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socketpair};

use super::{Guard, Intent, PageCache, PageRange, Write, WritePath};
use crate::fuse::transport::Transport;
use crate::fuse::{Root, workarounds};
use crate::node::Node;
use crate::options::Options;
use crate::overlay::Overlay;
use crate::saved::schema::Handshake;
use crate::sys::Errno;

const EXPIRE: u32 = 2;
const STORE: u32 = 4;
const FILES: usize = 20;

struct NoFilesystem;

impl fuser::Filesystem for NoFilesystem {}

struct Bench {
    cache: Arc<PageCache>,
    kernel: OwnedFd,
    /// Lower files of four bytes, in the order of their names.
    files: Vec<Arc<Node>>,
    overlay: Arc<Overlay>,
    _home: tempfile::TempDir,
}

impl Bench {
    fn new(has_coherent_direct_writes: bool) -> Self {
        let home = tempfile::tempdir().unwrap();
        let [lower, upper, work] = ["lower", "upper", "work"].map(|name| home.path().join(name));
        [&lower, &upper, &work].into_iter().try_for_each(fs::create_dir).unwrap();
        let names: Vec<_> = (0..FILES).map(|number| format!("{number:02}")).collect();
        names.iter().try_for_each(|name| fs::write(lower.join(name), "data")).unwrap();
        let overlay =
            Overlay::open(&Options::new().lower(lower).upper(upper).work(work), None).unwrap();
        let tree = overlay.tree.clone();
        let files =
            names.iter().flat_map(|it| tree.child(&tree.root, OsStr::new(it)).unwrap()).collect();
        let (kernel, device) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let transport = Arc::new(Transport::new(&device, &overlay).unwrap());
        let cache = PageCache::new(tree, transport, &device, (Root::Top, None), false).unwrap();
        let handshake = Handshake { major: 7, minor: 38, offered: 0 };
        let session =
            workarounds::join(handshake, NoFilesystem, device.as_fd(), fuser::SessionACL::All, 1);
        cache.connect(session.unwrap().notifier());
        let cache = Arc::new(PageCache { has_coherent_direct_writes, ..cache });
        Self { cache, kernel, files, overlay, _home: home }
    }

    fn begin(&self, file: usize, intent: Intent) -> Guard {
        self.cache.begin(&mut self.overlay.tree.enter(), &self.files[file], intent)
    }

    fn read(&self, file: usize) {
        let entered = &mut self.overlay.tree.enter();
        assert_eq!(self.cache.read(entered, (&self.files[file], 0), true, || Ok(4)), Ok(4));
    }

    /// Returns at the reply.
    fn write(&self, file: usize, write: Write, outcome: Result<u64, Errno>) {
        let (reply, replied) = mpsc::channel();
        self.cache.write(
            &self.files[file],
            (write, b"xy"),
            |_| outcome,
            move |it| reply.send(it).unwrap(),
        );
        assert_eq!(replied.recv(), Ok(outcome));
        self.cache.finish();
    }

    /// The notifications since the last call: their code, their file and their offset.
    fn notified(&self) -> Vec<(u32, usize, u64)> {
        let next = || {
            let mut bytes = [0; 64];
            recv(&self.kernel, &mut bytes, RecvFlags::DONTWAIT).ok()?;
            let word = |at: usize| u64::from_ne_bytes(bytes.as_chunks().0[at]);
            let file = self.files.iter().position(|node| node.id == word(2)).unwrap();
            Some((u32::from_ne_bytes(bytes.as_chunks().0[1]), file, word(3)))
        };
        std::iter::from_fn(next).collect()
    }

    /// Reads the files in turn, as the kernel would, and returns those that needed no READ.
    fn stored_while_reading(&self) -> Vec<usize> {
        self.cache.listed(&self.overlay.tree.root, true, FILES as u32).unwrap();
        let mut stored = Vec::new();
        for file in 0..FILES {
            if !stored.contains(&file) {
                self.read(file);
                stored.extend(self.notified().iter().filter(|it| it.0 == STORE).map(|it| it.1));
            }
        }
        stored
    }
}

fn write(path: WritePath) -> Write {
    Write { path, offset: 1, length: 2 }
}

#[test]
fn no_store_goes_to_a_file_that_is_being_changed() {
    let stored = Bench::new(true).stored_while_reading();
    let changed = *stored.last().unwrap();
    for intent in [Intent::Truncate, Intent::ChangeData, Intent::Write(write(WritePath::Cached))] {
        let bench = Bench::new(true);
        drop(bench.begin(changed, intent));
        assert_eq!(bench.stored_while_reading(), stored[..stored.len() - 1]);
    }
    let bench = Bench::new(true);
    let _unanswered = bench.begin(0, Intent::Write(write(WritePath::Direct)));
    assert_eq!(bench.stored_while_reading(), [0; 0]);
}

#[test]
fn pages_are_flushed_before_what_they_would_undo_and_only_if_there_are_any() {
    let bench = Bench::new(true);
    bench.read(0);
    for intent in [Intent::SetMtime, Intent::Protect, Intent::Replace] {
        assert_eq!(bench.begin(0, intent).flush_first, Some(PageRange(bench.files[0].id, 0, 0)));
        assert_eq!(bench.begin(1, intent).flush_first, None);
    }
    assert_eq!(bench.begin(0, Intent::Seek).flush_first, None, "the file has no hole");
}

#[test]
fn a_failed_or_short_write_leaves_no_page_with_its_data() {
    let bench = Bench::new(true);
    for (outcome, dropped) in [(Ok(2), false), (Ok(1), true), (Err(Errno::NOSPC), true)] {
        bench.write(0, write(WritePath::Cached), outcome);
        assert_eq!(bench.notified(), Vec::from_iter(dropped.then_some((EXPIRE, 0, 1))));
    }
}

#[test]
fn a_direct_write_drops_the_pages_that_an_older_kernel_would_keep() {
    for (is_coherent, was_read) in [(true, true), (false, false), (false, true)] {
        let (bench, direct) = (Bench::new(is_coherent), write(WritePath::Direct));
        was_read.then(|| bench.read(0));
        let drops = was_read && !is_coherent;
        assert_eq!(bench.begin(0, Intent::Write(direct)).flush_first.is_some(), drops);
        bench.write(0, direct, Ok(2));
        assert_eq!(bench.notified(), Vec::from_iter(drops.then_some((EXPIRE, 0, 1))));
    }
}

#[test]
fn a_flush_reaches_every_file_that_has_pages() {
    let bench = Bench::new(true);
    bench.read(3);
    drop(bench.begin(5, Intent::Write(write(WritePath::DirtyPages))));
    drop(bench.begin(3, Intent::Truncate));
    drop(bench.begin(7, Intent::Truncate));
    bench.cache.flush().unwrap();
    let mut notified = bench.notified();
    notified.sort();
    assert_eq!(notified, [(EXPIRE, 3, 0), (EXPIRE, 5, 0)]);
    // In a large mount, only the suspects are looked at.
    assert_eq!(bench.cache.dirty.take_suspects(), Some([3, 5].map(|it| bench.files[it].id).into()));
}
