//! File content: writes, truncation, holes and copies.

use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{FallocateFlags, OFlags, SeekFrom};

use crate::harness::*;

cases![
    a_large_file_is_copied_up_whole,
    truncation_works_in_each_form,
    holes_survive_copy_up,
    offsets_beyond_four_gib_work,
    fallocate_grows_and_punches,
    ranges_are_copied_between_layers,
    appenders_do_not_overwrite_each_other,
    direct_and_synchronous_writes_work,
    looking_copies_nothing_up,
    special_files_work_and_survive_copy_up,
];

fn a_large_file_is_copied_up_whole(f: &mut Fixture) {
    let mut content = pattern(3 * MIB + 17);
    write(f.lower(&[]).join("big"), &content);
    f.mount();
    open("big", OFlags::WRONLY).write_all_at(b"patch", MIB - 2).unwrap();
    content.replace_range(MIB as usize - 2..MIB as usize + 3, "patch");
    f.expect_tree(&[format!("big={content}")]);
}

fn truncation_works_in_each_form(f: &mut Fixture) {
    f.lower(&[
        "on_open=12345",
        "read_only_open=12345",
        "by_path=12345",
        "longer=12",
        "same=12",
        "regrown=12345",
    ]);
    f.mount();
    drop(open("on_open", OFlags::WRONLY | OFlags::TRUNC));
    drop(open("read_only_open", OFlags::RDONLY | OFlags::TRUNC));
    for (name, length) in
        [("by_path", 3), ("longer", 4), ("same", 2), ("regrown", 1), ("regrown", 3)]
    {
        nix::unistd::truncate(name, length).unwrap();
    }
    f.expect_tree(&[
        "on_open=",
        "read_only_open=",
        "by_path=123",
        "longer=12\0\0",
        "same=12",
        "regrown=1\0\0",
    ]);
}

fn holes_survive_copy_up(f: &mut Fixture) {
    let original = open(f.lower(&[]).join("sparse"), OFlags::WRONLY | OFlags::CREATE);
    original.write_all_at(b"early", 16 * MIB).unwrap();
    original.write_all_at(b"late", 48 * MIB).unwrap();
    original.set_len(64 * MIB).unwrap();
    f.mount();
    // ramfs stores holes, but cannot find them.
    let finds_holes = f.storage != Storage::Ramfs;
    let check = |finds_holes: bool| {
        let file = open("sparse", OFlags::RDONLY);
        assert_eq!(
            read_uncached(&file, 16 * MIB - 1, 7) + &read_uncached(&file, 48 * MIB, 4),
            "\0early\0late"
        );
        assert_eq!(stat("sparse").len(), 64 * MIB);
        assert!(stat("sparse").blocks() * 512 < 8 * MIB, "the holes were filled");
        if finds_holes {
            assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(0)), Ok(16 * MIB));
            assert!(rustix::fs::seek(&file, SeekFrom::Hole(16 * MIB)).unwrap() <= 20 * MIB);
            assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(24 * MIB)), Ok(48 * MIB));
            fails(Errno::NXIO, rustix::fs::seek(&file, SeekFrom::Data(56 * MIB)));
        }
    };
    check(true);
    open("sparse", OFlags::WRONLY).write_all_at(b"e", 16 * MIB).unwrap();
    f.remount();
    check(finds_holes);
}

fn offsets_beyond_four_gib_work(f: &mut Fixture) {
    f.lower(&["huge=start"]);
    f.mount();
    open("huge", OFlags::WRONLY).write_all_at(b"end", 5 << 30).unwrap();
    f.remount();
    let file = open("huge", OFlags::RDONLY);
    assert_eq!(read_uncached(&file, 0, 5) + &read_uncached(&file, 5 << 30, 9), "startend");
    assert_eq!(read_uncached(&file, 1 << 30, 3), "\0\0\0");
}

fn fallocate_grows_and_punches(f: &mut Fixture) {
    f.lower(&["grown=ab", "reserved=ab", "punched=abcdef"]);
    f.mount();
    let allocate = |name, flags, at, length| {
        rustix::fs::fallocate(open(name, OFlags::WRONLY), flags, at, length)
    };
    if f.storage == Storage::Ramfs {
        return fails(Errno::OPNOTSUPP, allocate("grown", FallocateFlags::empty(), 0, 4));
    }
    assert_eq!(read("punched"), "abcdef");
    allocate("grown", FallocateFlags::empty(), 0, 4).unwrap();
    allocate("reserved", FallocateFlags::KEEP_SIZE, 0, MIB).unwrap();
    allocate("punched", FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 1, 3).unwrap();
    f.expect_tree(&["grown=ab\0\0", "reserved=ab", "punched=a\0\0\0ef"]);
    assert!(stat("reserved").blocks() * 512 >= MIB);
}

fn ranges_are_copied_between_layers(f: &mut Fixture) {
    f.lower(&["source=0123456789", "target=----------", "itself=abcd...."]);
    f.mount();
    let copy = |from, mut from_at: u64, to, mut to_at: u64, length| {
        let (from, to) = (open(from, OFlags::RDONLY), open(to, OFlags::WRONLY | OFlags::CREATE));
        rustix::fs::copy_file_range(from, Some(&mut from_at), to, Some(&mut to_at), length).unwrap()
    };
    assert_eq!(read("target"), "----------");
    assert_eq!(copy("source", 2, "target", 1, 3), 3);
    assert_eq!(copy("target", 0, "new", 0, 99), 10);
    assert_eq!(copy("itself", 0, "itself", 4, 4), 4);
    assert_eq!(copy("source", 10, "new", 0, 5), 0);
    f.expect_tree(&["source=0123456789", "target=-234------", "new=-234------", "itself=abcdabcd"]);
    assert_missing(f.upper.join("source"));
}

fn appenders_do_not_overwrite_each_other(f: &mut Fixture) {
    f.lower(&["lower=0"]);
    f.mount();
    for name in ["lower", "upper"] {
        let mut first = open(name, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE);
        let mut second = open(name, OFlags::WRONLY | OFlags::APPEND);
        for _ in 0..2 {
            first.write_all(b"a").unwrap();
            second.write_all(b"b").unwrap();
        }
        // An appender's flag must not stick to the file.
        open(name, OFlags::WRONLY).write_all_at(b"X", 0).unwrap();
    }
    f.expect_tree(&["lower=Xabab", "upper=Xbab"]);
}

fn direct_and_synchronous_writes_work(f: &mut Fixture) {
    let content = pattern(8192);
    f.lower(&[&format!("source={content}"), "direct=old", "dsync=old"]);
    f.mount();
    sh(
        "dd if=source of=direct bs=4096 iflag=direct oflag=direct; dd if=source of=created bs=4096 oflag=direct",
    );
    open("dsync", OFlags::WRONLY | OFlags::DSYNC).write_all(content.as_bytes()).unwrap();
    f.expect_tree(
        &["source", "direct", "created", "dsync"].map(|name| format!("{name}={content}")),
    );
}

fn looking_copies_nothing_up(f: &mut Fixture) {
    f.lower(&["d/file=data", "d/link->file"]);
    f.mount();
    assert_eq!(tree("."), ["d/file=data", "d/link->file"]);
    assert_eq!(xattr_names("d/file"), [""; 0]);
    open("d/file", OFlags::RDONLY).sync_all().unwrap();
    open("d", OFlags::DIRECTORY).sync_all().unwrap();
    fails(Errno::EXIST, std::fs::create_dir("d/file"));
    fails(Errno::NOTEMPTY, std::fs::remove_dir("d"));
    rename("d/file", "d/file");
    f.unmount();
    assert_eq!(list(&f.upper), [""; 0]);
}

fn special_files_work_and_survive_copy_up(f: &mut Fixture) {
    use rustix::fs::FileType::{BlockDevice, CharacterDevice, Fifo, Socket};
    let mut nodes = vec![("Fifo", Fifo, 0), ("Socket", Socket, 0)];
    if f.can(Ability::RealRoot) {
        // Numbers that need the wide encoding, from the ranges kept for local use.
        nodes.push(("CharacterDevice", CharacterDevice, rustix::fs::makedev(60, 70_000)));
        nodes.push(("BlockDevice", BlockDevice, rustix::fs::makedev(61, 300)));
    }
    let lower = f.lower(&[]);
    nodes
        .iter()
        .for_each(|&(name, kind, device)| make_node(lower.join(name), kind, device).unwrap());
    f.mount();
    let pipe = open("Fifo", OFlags::RDWR);
    for &(name, kind, device) in &nodes {
        set_mode(name, 0o600);
        rename(name, format!("moved {name}"));
        make_node(name, kind, device).unwrap();
    }
    append("moved Fifo", "ping");
    assert_eq!(rustix::io::read(pipe, &mut [0u8; 9]), Ok(4));
    let listener = std::os::unix::net::UnixListener::bind("listening").unwrap();
    std::os::unix::net::UnixStream::connect("listening").unwrap();
    drop(listener);
    remove("listening");
    f.remount();
    for (name, kind, device) in nodes {
        for (path, permissions) in [(format!("moved {name}"), 0o600), (name.to_owned(), 0o644)] {
            assert_eq!(
                (stat(&path).mode(), stat(&path).rdev()),
                (kind.as_raw_mode() | permissions, device)
            );
        }
    }
}
