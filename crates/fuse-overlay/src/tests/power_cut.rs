//! The power fails before each system call of a rename, with all metadata on the disk and no unwritten data.
//! The crash explorer meets such a moment only by chance.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{FallocateFlags, FlockOperation};

use super::execute::new_entry;
use crate::ops::{Location, RenameMode, Writer};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Extent, FileType, Handle, Result, fault};

const LARGE: usize = 3 << 20;

fn create(core: &Overlay, name: &str, byte: u8) {
    let new = new_entry(FileType::RegularFile, 0o644);
    let node = core.create(&core.tree.root, name.as_ref(), &new).unwrap().node;
    core.write(&node, 0, &vec![byte; LARGE], Writer::ROOT).unwrap();
}

fn replace(core: &Overlay, source: &str) -> Result<()> {
    let [from, to] =
        [source, "file"].map(|name| Location { parent: &core.tree.root, name: name.as_ref() });
    core.rename(from, to, RenameMode::Replace)
}

fn is_unwritten(path: &Path) -> bool {
    let dir = Handle::open_root(path.parent().unwrap()).unwrap();
    let extents = dir.entry(path.file_name().unwrap()).open(Access::Read).unwrap().extents();
    extents.is_ok_and(|all| all.iter().any(|it| it.1 == Extent::Delayed))
}

fn lose_data(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(&file, punch, 0, LARGE as u64).unwrap();
    file.set_modified(modified).unwrap();
}

/// Replaces `file` with each of `sources`, and cuts the last rename short. False if that made no call of the number `call`.
fn cut_before(call: usize, sources: &[&str], old_layer: &str) -> bool {
    let home = tempfile::tempdir().unwrap();
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| home.path().join(name));
    [&lower, &upper, &work].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    fs::write(home.path().join(old_layer).join("file"), "old").unwrap();
    let mut options = Options::new().lower(lower).upper(&upper).work(work);
    options.overrides.journal = true;
    options.budget.flush_age = std::time::Duration::from_secs(3600);
    let core = Overlay::open(&options, None).unwrap();
    let (last, earlier) = sources.split_last().unwrap();
    for source in earlier {
        create(&core, source, 1);
        replace(&core, source).unwrap();
    }
    create(&core, last, 2);
    let calls = Rc::new(Cell::new(0));
    let counted = calls.clone();
    let hook =
        move |_| if counted.replace(counted.get() + 1) < call { Ok(()) } else { Err(Errno::IO) };
    let renamed = fault::with_hook(hook, || replace(&core, last));
    let (reaped, wait) = std::sync::mpsc::channel::<()>();
    core.durability.writeback().reap(Box::new(reaped));
    wait.recv().unwrap_err();
    let session: &Handle = &core.tree.writable().unwrap().session.get().unwrap().dir;
    rustix::fs::flock(session, FlockOperation::Unlock).unwrap();
    core.stop_serving();

    let files = fs::read_dir(&upper).unwrap().map(|entry| entry.unwrap().path());
    files
        .filter(|it| it.is_file() && is_unwritten(it) && it.metadata().unwrap().len() > 3)
        .for_each(|it| lose_data(&it));
    let place = format!("{sources:?} over the {old_layer}, before call {call}, {renamed:?}");
    let recovered = Overlay::open(&options, None).unwrap_or_else(|it| panic!("{place}: {it}"));
    let content = |name: &str| fs::read(upper.join(name)).ok();
    assert!(content(last).is_none_or(|it| it != b"old"), "{place}: the source has the old content");
    let is_whole = |data: &[u8]| data == b"old" || data.len() == LARGE && !data.contains(&0);
    assert!(content("file").map_or(old_layer == "lower", |it| is_whole(&it)), "{place}");
    recovered.drain(None).unwrap();
    calls.get() > call
}

#[test]
fn a_large_replacement_leaves_the_old_file_or_a_whole_new_one() {
    let mut probe = tempfile::NamedTempFile::new().unwrap();
    probe.write_all(&vec![1; LARGE]).unwrap();
    if !is_unwritten(probe.path()) {
        assert!(std::env::var_os("CI").is_none_or(|it| it != "true"));
        let skipped = "SKIPPED tests::power_cut: it needs a TMPDIR with delayed allocation\n";
        return std::io::stderr().write_all(skipped.as_bytes()).unwrap();
    }
    for sources in [&["one"][..], &["one", "two"]] {
        for old_layer in ["lower", "upper"] {
            assert!((0..).take_while(|&call| cut_before(call, sources, old_layer)).count() > 8);
        }
    }
}
