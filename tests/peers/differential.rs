//! The same random operations on tricklefs and on kernel overlay give the same results, and each then
//! shows the same tree for the other's upper.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose a longer or a different run.

use std::cell::Cell;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{FileType, Mode, OFlags, RenameFlags};

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
enum Entry {
    File,
    Directory,
    Symlink,
    Whiteout,
    Opaque,
}

/// A path, chosen when the operation runs, so that most operations hit something.
#[derive(Clone, Debug)]
enum Target {
    Existing(Index),
    ChildOf(Index, &'static str),
}

#[derive(Clone, Debug)]
enum Operation {
    Create,
    Write(u64),
    Truncate(i64),
    Mkdir,
    Symlink,
    Fifo,
    Link(Target),
    Unlink,
    Rmdir,
    RemoveTree,
    Rename(Target, RenameFlags),
    Chmod(u32),
    Chown(u32),
    Touch(i64),
    SetXattr(u8),
    RemoveXattr,
    Remount,
}

type Layer = Vec<(Vec<&'static str>, Entry)>;

fn name() -> impl Strategy<Value = &'static str> {
    select(&["a", "b", "c"][..])
}

fn layer() -> impl Strategy<Value = Layer> {
    use Entry::*;
    vec(
        (vec(name(), 1..4), select(&[File, File, File, Directory, Symlink, Whiteout, Opaque][..])),
        2..10,
    )
}

fn target() -> impl Strategy<Value = Target> {
    prop_oneof![
        any::<Index>().prop_map(Target::Existing),
        (any::<Index>(), name()).prop_map(|(parent, name)| Target::ChildOf(parent, name)),
    ]
}

fn operation() -> impl Strategy<Value = Operation> {
    use Operation::*;
    let flags = select(vec![
        RenameFlags::empty(),
        RenameFlags::empty(),
        RenameFlags::NOREPLACE,
        RenameFlags::EXCHANGE,
    ]);
    prop_oneof![
        10 => select(vec![Create, Mkdir, Mkdir, Symlink, Fifo, Unlink, Rmdir, RemoveTree, RemoveXattr, Remount]),
        6 => (target(), flags).prop_map(|(to, flags)| Rename(to, flags)),
        2 => target().prop_map(Link),
        2 => (0..9000u64).prop_map(Write),
        1 => (0..9000i64).prop_map(Truncate),
        1 => select(&[0o700, 0o4755, 0o2775, 0o1777, 0][..]).prop_map(Chmod),
        1 => (0..3u32).prop_map(Chown),
        1 => (-5..5i64).prop_map(Touch),
        1 => any::<u8>().prop_map(SetXattr),
    ]
}

fn build(root: &Path, layer: &Layer, format: Format) {
    for (components, entry) in layer {
        let path = root.join(components.join("/"));
        // An entry that clashes with an earlier one is left out.
        if fs::create_dir_all(path.parent().unwrap()).is_err() || path.symlink_metadata().is_ok() {
            continue;
        }
        match entry {
            Entry::File => write(&path, path.as_os_str().as_encoded_bytes()),
            Entry::Directory => mkdir(&path),
            Entry::Symlink => std::os::unix::fs::symlink("nowhere", &path).unwrap(),
            Entry::Whiteout => format.whiteout(&path),
            Entry::Opaque => format.opaque(&path),
        }
    }
    paths(root).iter().for_each(|path| set_times(root.join(path), (1_000_000, path.len() as i64)));
}

fn paths(root: &Path) -> Vec<String> {
    let with_descendants = |name: String| {
        let below = if root.join(&name).is_dir() { paths(&root.join(&name)) } else { Vec::new() };
        below.iter().map(|path| format!("{name}/{path}")).chain([name.clone()]).collect::<Vec<_>>()
    };
    list(root).into_iter().flat_map(with_descendants).collect()
}

/// The kernel lists the whiteouts of a directory that merges with nothing. They hide nothing, so they can go.
fn drop_idle_whiteouts(kernel: &mut Fixture) {
    kernel.mount();
    let idle: Vec<String> = paths(Path::new("."))
        .into_iter()
        .filter(|path| fs::symlink_metadata(path).is_err())
        .collect();
    kernel.unmount();
    for path in idle {
        remove(
            kernel.lowers.iter().map(|lower| lower.join(&path)).find(|path| path.exists()).unwrap(),
        );
    }
}

impl Target {
    fn resolve(&self, root: &Path) -> String {
        let mut paths = paths(root);
        match self {
            Self::Existing(_) if paths.is_empty() => "a".to_owned(),
            Self::Existing(index) => index.get(&paths).clone(),
            Self::ChildOf(index, name) => {
                paths.retain(|path| stat(root.join(path)).is_dir());
                paths.push(".".to_owned());
                format!("{}/{name}", index.get(&paths))
            }
        }
    }
}

impl Operation {
    fn apply(&self, path: &Path, other: &Path) -> io::Result<()> {
        // Opening a FIFO must not wait for a reader.
        let for_writing = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW;
        match *self {
            Self::Create => try_open(path, for_writing | OFlags::CREATE | OFlags::TRUNC).map(drop),
            Self::Write(offset) => try_open(path, for_writing)?.write_all_at(b"written", offset),
            Self::Truncate(length) => Ok(nix::unistd::truncate(path, length)?),
            Self::Mkdir => fs::create_dir(path),
            Self::Symlink => std::os::unix::fs::symlink("nowhere", path),
            Self::Fifo => Ok(make_node(path, FileType::Fifo, 0)?),
            Self::Link(_) => fs::hard_link(path, other),
            Self::Unlink => fs::remove_file(path),
            Self::Rmdir => fs::remove_dir(path),
            Self::RemoveTree => fs::remove_dir_all(path),
            Self::Rename(_, flags) => Ok(rename_with(path, other, flags)?),
            Self::Chmod(mode) => Ok(rustix::fs::chmod(path, Mode::from_raw_mode(mode))?),
            Self::Chown(id) => std::os::unix::fs::lchown(path, Some(id), Some(id)),
            Self::Touch(seconds) => path.symlink_metadata().map(|_| set_times(path, (seconds, 7))),
            Self::SetXattr(value) => Ok(try_set_xattr(path, "user.k", [value])?),
            Self::RemoveXattr => Ok(rustix::fs::lremovexattr(path, "user.k")?),
            Self::Remount => unreachable!("it needs the fixture"),
        }
    }
}

fn compare(parent: &Fixture, case: u32, layers: &[Layer], steps: &[(Target, Operation)]) {
    let (mut ours, mut kernel) =
        (parent.sibling(&format!("{case}")), parent.sibling(&format!("{case}-kernel")));
    kernel.program = Program::Kernel;
    layers.iter().for_each(|layer| build(&ours.lower(&[]), layer, parent.format()));
    kernel.lowers = ours.lowers.clone();
    drop_idle_whiteouts(&mut kernel);
    ours.mount();
    kernel.mount();
    let mut history = String::new();
    for (target, operation) in steps {
        let (path, other) = match operation {
            Operation::Remount => {
                ours.remount();
                continue;
            }
            Operation::Link(to) | Operation::Rename(to, _) => (target, to),
            _ => (target, target),
        };
        let [path, other] = [path, other].map(|target| target.resolve(&kernel.mountpoint));
        let [found, expected] = [&ours.mountpoint, &kernel.mountpoint].map(|root| {
            operation
                .apply(&root.join(&path), &root.join(&other))
                .map_err(|error| error.to_string())
        });
        history += &format!("\n{operation:?} on {path} and {other}: {expected:?}");
        // Without privilege, the kernel fails to see that a copied-up symlink and its new link are one file.
        let kernel_is_confused = expected == Err(io::Error::from(Errno::STALE).to_string())
            && stat(ours.mountpoint.join(&path)).ino() == stat(ours.mountpoint.join(&other)).ino();
        assert_eq!(found, if kernel_is_confused { Ok(()) } else { expected.clone() }, "{history}");
        // On ext4, the kernel's refusal to rename over a full directory moves the mtime of the source's parent.
        if matches!(operation, Operation::Rename(..))
            && expected == Err(io::Error::from(Errno::NOTEMPTY).to_string())
        {
            for root in [&ours.mountpoint, &kernel.mountpoint] {
                set_times(root.join(&path).parent().unwrap(), (9, 9));
            }
        }
    }
    let expected = survey(&kernel.mountpoint);
    let assert_same = |f: &Fixture, what: &str| {
        let found = survey(&f.mountpoint);
        let odd = |these: &[String], those: &[String]| {
            these.iter().find(|line| !those.contains(line)).cloned()
        };
        let (unexpected, missing) = (odd(&found, &expected), odd(&expected, &found));
        assert!(
            found == expected,
            "{what} has {unexpected:?} and lacks {missing:?}, after{history}"
        );
    };
    assert_same(&ours, "tricklefs");
    (ours.program, kernel.program) = (Program::Kernel, Program::Tricklefs);
    for (mut f, what) in
        [(ours, "the kernel on our upper"), (kernel, "tricklefs on the kernel's upper")]
    {
        f.remount();
        assert_same(&f, what);
        f.finish();
    }
}

fn agrees_with_the_kernel(f: &mut Fixture) {
    let mut config =
        Config { failure_persistence: None, max_shrink_time: 10_000, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 60;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let cases = Cell::new(0);
    let outcome = TestRunner::new(config).run(
        &(vec(layer(), 1..4), vec((target(), operation()), 1..50)),
        |(layers, steps)| {
            compare(f, cases.replace(cases.get() + 1), &layers, &steps);
            Ok(())
        },
    );
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn as_root() {
    Sandbox::new()
        .user(User::Root)
        .storage(Storage::Ext4)
        .timeout(1200)
        .run(agrees_with_the_kernel);
}

/// Without privilege the kernel follows no redirect, so both refuse to rename lower directories.
#[test]
fn without_privilege() {
    Sandbox::new()
        .option("userxattr")
        .option("redirect_dir=nofollow")
        .timeout(1200)
        .run(agrees_with_the_kernel);
}
