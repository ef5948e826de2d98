//! Descriptors, mappings and locks follow a file through copy-up, rename and unlink.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, XattrFlags};

use crate::harness::*;

cases![
    an_early_reader_sees_each_kind_of_later_change,
    a_descriptor_follows_its_file_through_renames,
    a_replaced_file_lives_on_for_its_holders,
    an_unlinked_file_can_still_be_changed,
    an_unlinked_lower_file_can_be_reopened_for_writing,
    a_removed_directory_is_empty_and_closed_to_new_entries,
    a_directory_descriptor_follows_copy_up_and_rename,
    stores_to_a_mapping_are_kept,
    an_early_mapping_sees_later_writes,
    a_store_into_a_hole_is_found_as_data,
    a_time_set_after_a_store_stays,
    a_store_moves_the_mtime,
    a_file_with_unsent_data_has_blocks,
    a_running_program_is_not_truncated,
    a_private_mapping_changes_nothing,
    a_new_file_can_be_mapped,
    a_mapping_outlives_the_name,
    a_temporary_file_appears_only_when_linked,
    locks_hold_across_copy_up_and_rename,
    a_file_made_unreadable_stays_usable_while_open,
    a_running_program_is_busy_but_can_be_replaced,
];

fn proc_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn an_early_reader_sees_each_kind_of_later_change(f: &mut Fixture) {
    f.lower(&["patched=abcdef", "grown=abc", "cut=abcdef", "rewritten=abcdef"]);
    f.mount();
    let readers = ["patched", "grown", "cut", "rewritten"].map(|name| open(name, OFlags::RDONLY));
    assert!(readers.iter().all(|reader| read_uncached(reader, 0, 3) == "abc"));
    open("patched", OFlags::WRONLY).write_all_at(b"XY", 2).unwrap();
    append("grown", "def-ghi");
    open("cut", OFlags::WRONLY).set_len(2).unwrap();
    write("rewritten", "z");
    assert_eq!(
        readers.each_ref().map(|reader| read_uncached(reader, 0, 99)),
        ["abXYef", "abcdef-ghi", "ab", "z"]
    );
    assert_eq!(readers.map(|reader| reader.metadata().unwrap().len()), [6, 10, 2, 1]);
}

fn a_descriptor_follows_its_file_through_renames(f: &mut Fixture) {
    f.lower(&["from/log=one", "to/"]);
    f.mount();
    let mut log = open("from/log", OFlags::RDWR | OFlags::APPEND);
    rename("from/log", "to/log.1");
    write("from/log", "fresh");
    log.write_all(b" two").unwrap();
    mkdir("new");
    rename("to/log.1", "new/log.2");
    rename("new", "newer");
    log.write_all(b" three").unwrap();
    assert_eq!(read_uncached(&log, 0, 99), "one two three");
    drop(log);
    f.expect_tree(&["from/log=fresh", "newer/log.2=one two three", "to/"]);
}

fn a_replaced_file_lives_on_for_its_holders(f: &mut Fixture) {
    f.lower(&["lower=old lower"]);
    f.mount();
    write("upper", "old upper");
    for name in ["lower", "upper"] {
        let holder = open(name, OFlags::RDWR);
        write("next", "new");
        rename("next", name);
        assert_eq!(read_uncached(&holder, 0, 99), format!("old {name}"));
        holder.write_all_at(b"OLD", 0).unwrap();
        assert_eq!(read_uncached(&holder, 0, 99), format!("OLD {name}"));
        assert_eq!(holder.metadata().unwrap().nlink(), 0);
    }
    f.expect_tree(&["lower=new", "upper=new"]);
}

fn an_unlinked_file_can_still_be_changed(f: &mut Fixture) {
    f.lower(&["d/lower=12345678"]);
    f.mount();
    write("d/upper", "12345678");
    for name in ["d/lower", "d/upper"] {
        let file = open(name, OFlags::RDWR);
        remove(name);
        write(name, "namesake");
        file.write_all_at(b"ab", 1).unwrap();
        file.set_len(5).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o640)).unwrap();
        file.sync_all().unwrap();
        if f.can(Ability::UpperXattrs) {
            rustix::fs::fsetxattr(&file, "user.k", b"v", XattrFlags::empty()).unwrap();
            assert_eq!(rustix::fs::fgetxattr(&file, "user.k", &mut [0u8; 8]), Ok(1));
        }
        let info = file.metadata().unwrap();
        assert_eq!((info.len(), info.nlink(), info.mode() & 0o777), (5, 0, 0o640));
        assert_eq!(read_uncached(&open(proc_path(&file), OFlags::RDONLY), 0, 99), "1ab45");
        assert_eq!((mode(name), xattr_names(name)), ("644".into(), vec![]));
    }
    f.expect_tree(&["d/lower=namesake", "d/upper=namesake"]);
}

fn an_unlinked_lower_file_can_be_reopened_for_writing(f: &mut Fixture) {
    f.lower(&["gone/file=before"]);
    f.mount();
    let reader = open("gone/file", OFlags::RDONLY);
    remove("gone");
    append(proc_path(&reader), " after");
    assert_eq!(read_uncached(&reader, 0, 99), "before after");
    drop(reader);
    f.expect_tree(&[""; 0]);
}

fn a_removed_directory_is_empty_and_closed_to_new_entries(f: &mut Fixture) {
    f.lower(&["lower/", "merged/x="]);
    f.mount();
    mkdir("upper");
    for name in ["lower", "merged", "upper"] {
        let directory = open(name, OFlags::DIRECTORY);
        remove(name);
        populate(name, &["successor="]);
        assert!(directory.metadata().unwrap().is_dir());
        assert_eq!(list(proc_path(&directory)), [""; 0]);
        fails(Errno::NOENT, rustix::fs::mkdirat(&directory, "child", Mode::RWXU));
    }
    f.expect_tree(&["lower/successor=", "merged/successor=", "upper/successor="]);
}

fn a_directory_descriptor_follows_copy_up_and_rename(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["a/b/old=1", "a/b/doomed=2", "elsewhere/"]);
    f.mount();
    let directory = open("a/b", OFlags::DIRECTORY);
    rename("a", "elsewhere/z");
    let inside = proc_path(&directory);
    write(format!("{inside}/new"), "3");
    append(format!("{inside}/old"), "+");
    remove(format!("{inside}/doomed"));
    directory.sync_all().unwrap();
    assert_eq!(stat(format!("{inside}/../..")).ino(), stat("elsewhere").ino());
    drop(directory);
    f.expect_tree(&["elsewhere/z/b/new=3", "elsewhere/z/b/old=1+"]);
}

fn stores_to_a_mapping_are_kept(f: &mut Fixture) {
    let mut content = pattern(3 * 4096 + 100);
    f.lower(&[&format!("synced={content}"), &format!("unsynced={content}")]);
    f.mount();
    let stores = [(0, "first"), (8190, "across pages"), (content.len() - 4, "last")];
    stores.iter().for_each(|(at, text)| content.replace_range(*at..at + text.len(), text));
    for name in ["synced", "unsynced"] {
        // The descriptor is closed before the first store.
        let mapping = Mapping::shared(&open(name, OFlags::RDWR), content.len());
        stores.iter().for_each(|(at, text)| mapping.store(*at, text));
        assert!(read(name) == content);
        if name == "synced" {
            mapping.sync();
            assert!(read(f.upper.join(name)) == content);
        }
    }
    f.expect_tree(&[format!("synced={content}"), format!("unsynced={content}")]);
}

fn an_early_mapping_sees_later_writes(f: &mut Fixture) {
    f.lower(&["table=aaaaaaaa"]);
    f.mount();
    let mapping = Mapping::read_only(&open("table", OFlags::RDONLY), 8);
    assert_eq!(mapping.load(0, 8), "aaaaaaaa");
    open("table", OFlags::WRONLY).write_all_at(b"bb", 3).unwrap();
    assert_eq!(mapping.load(0, 8), "aaabbaaa");
}

fn a_private_mapping_changes_nothing(f: &mut Fixture) {
    f.lower(&["library=original"]);
    f.mount();
    let mapping = Mapping::private(&open("library", OFlags::RDONLY), 8);
    mapping.store(0, "RELOC");
    assert_eq!(mapping.load(0, 8), "RELOCnal");
    drop(mapping);
    f.expect_tree(&["library=original"]);
    assert_missing(f.upper.join("library"));
}

fn a_new_file_can_be_mapped(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    let file = open("db", OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
    file.write_all_at(b"........", 0).unwrap();
    let mapping = Mapping::shared(&file, 8);
    mapping.store(0, "map");
    file.write_all_at(b"fd", 6).unwrap();
    assert_eq!(
        (mapping.load(0, 8), read_uncached(&file, 0, 8)),
        ("map...fd".into(), "map...fd".into())
    );
    assert_eq!(read("db"), "map...fd");
    file.write_all_at(b"-", 4).unwrap();
    assert_eq!(read("db"), "map.-.fd");
    drop((mapping, file));
    f.expect_tree(&["db=map.-.fd"]);
}

fn a_mapping_outlives_the_name(f: &mut Fixture) {
    f.lower(&["shm=00000000"]);
    f.mount();
    let file = open("shm", OFlags::RDWR);
    let mapping = Mapping::shared(&file, 8);
    remove("shm");
    mapping.store(2, "11");
    mapping.sync();
    drop(mapping);
    assert_eq!(read_uncached(&file, 0, 8), "00110000");
    drop(file);
    f.expect_tree(&[""; 0]);
}

fn a_temporary_file_appears_only_when_linked(f: &mut Fixture) {
    f.lower(&["d/taken=lower", "d/deleted=lower", "other/"]);
    f.mount();
    remove("d/deleted");
    let temporary = |flags| {
        let mut file = open("d", OFlags::TMPFILE | OFlags::RDWR | flags);
        file.write_all(b"draft").unwrap();
        file
    };
    let name = |file: &File, to| {
        rustix::fs::linkat(CWD, proc_path(file), CWD, to, AtFlags::SYMLINK_FOLLOW)
    };
    let (mut kept, exclusive) = (temporary(OFlags::empty()), temporary(OFlags::EXCL));
    assert_eq!((list("d"), kept.metadata().unwrap().nlink()), (vec!["taken".into()], 0));
    fails(Errno::NOENT, name(&exclusive, "d/never"));
    fails(Errno::EXIST, name(&kept, "d/taken"));
    name(&kept, "d/deleted").unwrap();
    name(&kept, "other/second").unwrap();
    kept.write_all(b" 2").unwrap();
    assert_eq!(
        (stat("d/deleted").nlink(), stat("d/deleted").ino()),
        (2, kept.metadata().unwrap().ino())
    );
    drop((kept, exclusive));
    f.expect_tree(&["d/deleted=draft 2", "d/taken=lower", "other/second=draft 2"]);
}

fn locks_hold_across_copy_up_and_rename(f: &mut Fixture) {
    f.lower(&["lock=pid"]);
    f.mount();
    let flock = |file: &File| rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive);
    let range_lock = |file: &File, kind: i32| {
        let lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 2, l_pid: 0 };
        fcntl(file, FcntlArg::F_OFD_SETLK(&lock))
    };
    let holder = open("lock", OFlags::RDONLY);
    flock(&holder).unwrap();
    range_lock(&holder, libc::F_RDLCK).unwrap();
    append("lock", " 1");
    rename("lock", "moved");
    let rival = open("moved", OFlags::RDWR);
    fails(Errno::AGAIN, flock(&rival));
    fails(Errno::AGAIN, range_lock(&rival, libc::F_WRLCK));
    drop(holder);
    flock(&rival).unwrap();
    range_lock(&rival, libc::F_WRLCK).unwrap();
}

fn a_file_made_unreadable_stays_usable_while_open(f: &mut Fixture) {
    let crowd: Vec<String> = (0..150).map(|n| format!("crowd/{n}/f=x")).collect();
    populate(f.lower(&["d/secret=lower"]), &crowd);
    f.wrapper = ["prlimit", "--nofile=128"].map(String::from).into();
    f.mount();
    let file = open("d/secret", OFlags::RDWR);
    set_mode("d/secret", 0);
    set_mode("d", 0);
    // Enough other files to push it out of the daemon's descriptor cache.
    assert_eq!(tree("crowd").len(), crowd.len());
    file.write_all_at(b"UP", 0).unwrap();
    assert_eq!(read_uncached(&file, 0, 9), "UPwer");
    drop(file);
    f.remount();
    assert_eq!(mode("d"), "0");
    set_mode("d", 0o700);
    assert_eq!(mode("d/secret"), "0");
}

fn a_running_program_is_busy_but_can_be_replaced(f: &mut Fixture) {
    fs::copy("/bin/sh", f.lower(&[]).join("sh")).unwrap();
    f.mount();
    let mut command = std::process::Command::new("./sh");
    let mut shell = command
        .args(["-c", "read word; exit $word"])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    fails(Errno::TXTBSY, try_open("sh", OFlags::WRONLY));
    write("next", "upgraded");
    rename("next", "sh");
    shell.stdin.take().unwrap().write_all(b"7\n").unwrap();
    assert_eq!(shell.wait().unwrap().code(), Some(7));
    f.expect_tree(&["sh=upgraded"]);
}

fn a_store_into_a_hole_is_found_as_data(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    let file = open("sparse", OFlags::CREATE | OFlags::RDWR);
    file.set_len(8 * MIB).unwrap();
    let mapping = Mapping::shared(&file, 8 * MIB as usize);
    mapping.store(4 * MIB as usize, "stored");
    assert!(rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(0)).unwrap() <= 4 * MIB);
}

fn a_time_set_after_a_store_stays(f: &mut Fixture) {
    f.lower(&["lower=from below"]);
    f.mount();
    let names = ["lower", "empty", "written"];
    for name in names {
        let file = open(name, OFlags::CREATE | OFlags::RDWR);
        match name {
            "empty" => file.set_len(4096).unwrap(),
            "written" => file.write_all_at(&[b'x'; 4096], 0).unwrap(),
            _ => {}
        }
        let mapping = Mapping::shared(&file, 6);
        mapping.store(0, "stored");
        set_times(name, (1000, 0));
    }
    f.remount();
    assert_eq!(names.map(mtime), [(1000, 0); 3]);
}

fn a_store_moves_the_mtime(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    write("file", "before");
    set_times("file", (1000, 0));
    let mapping = Mapping::shared(&open("file", OFlags::RDWR), 6);
    assert_eq!(mtime("file"), (1000, 0));
    mapping.store(0, "stored");
    mapping.sync();
    // A filesystem in memory takes no note of a store.
    if mtime(f.upper.join("file")) != (1000, 0) {
        eventually("the mount shows the new time", || mtime("file") != (1000, 0));
    }
}

/// Archivers skip the data of a file that has none.
fn a_file_with_unsent_data_has_blocks(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    let (mapped, log) =
        (open("mapped", OFlags::CREATE | OFlags::RDWR), File::create("log").unwrap());
    mapped.set_len(MIB).unwrap();
    let mapping = Mapping::shared(&mapped, 6);
    mapping.store(0, "stored");
    log.write_all_at(pattern(10_000).as_bytes(), 0).unwrap();
    eventually("both have blocks", || stat("mapped").blocks() > 0 && stat("log").blocks() > 0);
}

fn a_running_program_is_not_truncated(f: &mut Fixture) {
    let size = fs::copy(require_tool("sleep"), f.lower(&[]).join("sleep")).unwrap();
    f.mount();
    let mut program = std::process::Command::new("./sleep").arg("60").spawn().unwrap();
    let outcomes =
        [OFlags::RDONLY, OFlags::WRONLY].map(|how| try_open("sleep", how | OFlags::TRUNC));
    program.kill().unwrap();
    program.wait().unwrap();
    outcomes.into_iter().for_each(|outcome| fails(Errno::TXTBSY, outcome));
    f.remount();
    assert_eq!(stat("sleep").len(), size);
}
