//! The power fails around a large rename, with all metadata on the disk and no unwritten data.
//! The crash explorer meets such moments only by chance.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::fs::{FallocateFlags, FlockOperation};

use super::execute::new_entry;
use crate::node::Node;
use crate::ops::{Location, RenameMode, SetAttr, Writer};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Extent, FileType, Handle, Result, fault, timespec};

const LARGE: usize = 3 << 20;

/// What a name leads to after recovery.
#[derive(Debug, PartialEq)]
enum Content {
    /// What the lower layer has, if anything.
    NotInUpper,
    Old,
    Whole(u8),
    Incomplete,
}

fn is_unwritten(path: &Path) -> bool {
    let dir = Handle::open_root(path.parent().unwrap()).unwrap();
    let extents = dir.entry(path.file_name().unwrap()).open(Access::Read).unwrap().extents();
    extents.is_ok_and(|all| all.iter().any(|it| it.1 == Extent::Delayed))
}

fn can_run() -> bool {
    let mut probe = tempfile::NamedTempFile::new().unwrap();
    probe.write_all(&vec![1; LARGE]).unwrap();
    if !is_unwritten(probe.path()) {
        assert!(std::env::var_os("CI").is_none_or(|it| it != "true"));
        let skipped = "SKIPPED tests::power_cut: it needs a TMPDIR with delayed allocation";
        writeln!(std::io::stderr(), "{skipped}").unwrap();
        return false;
    }
    true
}

struct Machine {
    core: Arc<Overlay>,
    options: Options,
    upper: PathBuf,
    _home: tempfile::TempDir,
}

impl Machine {
    /// The layer `old_layer` has a small `file`.
    fn new(old_layer: &str) -> Self {
        Self::with(old_layer, |options| options.overrides.journal = true)
    }

    fn with(old_layer: &str, configure: fn(&mut Options)) -> Self {
        let home = tempfile::tempdir().unwrap();
        let [lower, upper, work] = ["lower", "upper", "work"].map(|name| home.path().join(name));
        [&lower, &upper, &work].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        fs::write(home.path().join(old_layer).join("file"), "old").unwrap();
        let mut options = Options::new().lower(lower).upper(&upper).work(work);
        configure(&mut options);
        options.budget.flush_age = Duration::from_secs(3600);
        Self { core: Overlay::open(&options, None).unwrap(), options, upper, _home: home }
    }

    fn create(&self, name: &str, byte: u8) -> Arc<Node> {
        let new = new_entry(FileType::RegularFile, 0o644);
        let node = self.core.create(&self.core.tree.root, name.as_ref(), &new).unwrap().node;
        self.core.write(&node, 0, &vec![byte; LARGE], Writer::ROOT).unwrap();
        node
    }

    fn replace(&self, source: &str) -> Result<()> {
        let at = |name| Location { parent: &self.core.tree.root, name };
        self.core.rename(at(source.as_ref()), at("file".as_ref()), RenameMode::Replace)
    }

    /// Runs `before` at each system call of the rename, and returns how many there were.
    fn replace_with_hook(
        &self,
        source: &str,
        before: impl Fn(usize) -> Result<()> + 'static,
    ) -> usize {
        let calls = Rc::new(Cell::new(0));
        let counted = calls.clone();
        let hook = move |_| before(counted.replace(counted.get() + 1));
        fault::with_hook(hook, || self.replace(source)).ok();
        calls.get()
    }

    fn cut_power_and_recover(&self) {
        self.core.durability.wait_for_reaper();
        let session: &Handle = &self.core.tree.writable().unwrap().session.get().unwrap().dir;
        rustix::fs::flock(session, FlockOperation::Unlock).unwrap();
        self.core.stop_serving();
        for path in fs::read_dir(&self.upper).unwrap().map(|entry| entry.unwrap().path()) {
            let before = path.metadata().unwrap();
            if before.len() == LARGE as u64 && is_unwritten(&path) {
                let file = File::options().write(true).open(path).unwrap();
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&file, punch, 0, LARGE as u64).unwrap();
                file.set_modified(before.modified().unwrap()).unwrap();
            }
        }
        Overlay::open(&self.options, None).unwrap().drain(None).unwrap();
    }

    fn content(&self, name: &str) -> Content {
        match fs::read(self.upper.join(name)) {
            Err(_) => Content::NotInUpper,
            Ok(data) if data == b"old" => Content::Old,
            Ok(data) if data.len() == LARGE && !data.contains(&0) => Content::Whole(data[0]),
            Ok(_) => Content::Incomplete,
        }
    }
}

/// Cuts the power before each call of a rename of "new", which `prepare` has to make.
fn sweep(prepare: fn(&Machine)) {
    let cut_before = |call, old_layer| {
        let machine = Machine::new(old_layer);
        prepare(&machine);
        let dead = move |number| if number < call { Ok(()) } else { Err(Errno::IO) };
        let calls = machine.replace_with_hook("new", dead);
        machine.cut_power_and_recover();
        let (source, target) = (machine.content("new"), machine.content("file"));
        let old = if old_layer == "lower" { Content::NotInUpper } else { Content::Old };
        let is_right =
            source != Content::Old && (target == old || matches!(target, Content::Whole(_)));
        assert!(is_right, "over the {old_layer}, before call {call}: {source:?}, {target:?}");
        calls > call
    };
    for old_layer in ["lower", "upper"].into_iter().filter(|_| can_run()) {
        assert!((0..).take_while(|&call| cut_before(call, old_layer)).count() > 8);
    }
}

#[test]
fn a_replacement_leaves_the_old_file_or_a_whole_new_one() {
    sweep(|machine| drop(machine.create("new", 1)));
}

#[test]
fn a_source_that_inherits_a_record_never_gets_the_old_content() {
    sweep(|machine| {
        machine.create("first", 1);
        machine.replace("first").unwrap();
        machine.create("new", 2);
    });
}

#[test]
fn a_record_has_the_name_that_moves_and_not_one_that_another_program_removed() {
    sweep(|machine| {
        let node = machine.create("gone", 1);
        machine.core.link(&node, &machine.core.tree.root, "new".as_ref()).unwrap();
        fs::remove_file(machine.upper.join("gone")).unwrap();
    });
}

#[test]
fn a_page_that_arrives_during_the_rename_leaves_the_old_file_or_a_whole_new_one() {
    let write_before = |call| {
        let machine = Machine::new("upper");
        let (core, node) = (machine.core.clone(), machine.create("new", 1));
        let mtime = Some(timespec(SystemTime::now() - Duration::from_secs(60)));
        let change = SetAttr { mtime, ..SetAttr::default() };
        core.setattr(&node, &change, &super::execute::caller()).unwrap();
        let writer = Rc::new(Cell::new(None));
        let started = writer.clone();
        let calls = machine.replace_with_hook("new", move |number| {
            if number == call {
                let (core, node, (ending, ended)) =
                    (core.clone(), node.clone(), std::sync::mpsc::channel());
                started.set(Some(std::thread::spawn(move || {
                    core.write_accepted(&node, 0, &[1; 4096]).unwrap();
                    ending.send(()).ok();
                })));
                // The writer may have to wait for a lock that the rename holds.
                ended.recv_timeout(Duration::from_millis(50)).ok();
            }
            Ok(())
        });
        writer.take().into_iter().for_each(|it| it.join().unwrap());
        machine.cut_power_and_recover();
        let target = machine.content("file");
        assert!(
            matches!(target, Content::Old | Content::Whole(1)),
            "before call {call}: {target:?}"
        );
        calls > call
    };
    if can_run() {
        assert!((0..).take_while(|&call| write_before(call)).count() > 8);
    }
}

/// The record says which inode has failed, and a later file may get that inode's number.
#[test]
fn a_record_is_not_handed_on_after_a_write_error() {
    if !can_run() {
        return;
    }
    let machine = Machine::new("upper");
    let failed = machine.create("first", 1);
    machine.replace("first").unwrap();
    machine.core.durability.data_lost(&failed, Errno::IO);
    machine.core.durability.writeback().barrier().finish().unwrap_err();
    for (name, byte) in [("second", 2), ("third", 3)] {
        machine.create(name, byte);
        machine.replace(name).unwrap();
    }
    machine.cut_power_and_recover();
    assert_eq!(machine.content("file"), Content::Whole(2));
}

#[test]
fn an_empty_file_gives_way_if_btrfs_has_replayed_its_rename_as_a_link() {
    // Recovery meets the two names in the order of the directory.
    for source in ["a", "b", "c", "x", "y", "z"].into_iter().filter(|_| can_run()) {
        let machine = Machine::with("lower", |options| options.overrides.transactions = true);
        let (core, new) = (&machine.core, new_entry(FileType::RegularFile, 0o644));
        let node = core.create(&core.tree.root, source.as_ref(), &new).unwrap().node;
        core.write(&node, 0, b"new", Writer::ROOT).unwrap();
        machine.replace(source).unwrap();
        let path = machine.upper.join("file");
        let modified = path.metadata().unwrap().modified().unwrap();
        File::create(&path).unwrap().set_modified(modified).unwrap();
        fs::hard_link(path, machine.upper.join(source)).unwrap();
        machine.cut_power_and_recover();
        assert_eq!(
            [source, "file"].map(|it| machine.content(it)),
            [const { Content::NotInUpper }; 2]
        );
    }
}
