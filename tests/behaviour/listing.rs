//! Reading directories, also while they change.

use std::collections::BTreeSet;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FileType, OFlags, RawDir, SeekFrom};

use crate::harness::*;

cases![
    a_rewind_shows_every_change,
    one_pass_can_delete_everything,
    one_pass_sees_each_unchanged_name_once,
    a_saved_position_outlasts_changes,
    entries_agree_with_stat,
    a_parted_link_is_listed_with_its_new_number,
    dot_and_dotdot_are_listed,
    positions_fit_a_32_bit_program,
    the_order_is_the_same_in_every_mount,
    names_that_collide_are_neither_skipped_nor_repeated,
];

#[derive(Debug)]
struct Entry {
    name: String,
    ino: u64,
    kind: FileType,
    next: u64,
}

/// One small getdents call, so that a listing takes many.
fn next_batch(directory: &File) -> Vec<Entry> {
    let mut buffer = [MaybeUninit::uninit(); 700];
    let (mut reader, mut batch) = (RawDir::new(directory, &mut buffer), Vec::new());
    while let Some(entry) = reader.next() {
        let entry = entry.unwrap();
        let name = entry.file_name().to_str().unwrap().to_owned();
        batch.push(Entry {
            name,
            ino: entry.ino(),
            kind: entry.file_type(),
            next: entry.next_entry_cookie(),
        });
        if reader.is_buffer_empty() {
            break;
        }
    }
    batch
}

/// The rest of a listing, without `.` and `..`.
fn entries(directory: &File) -> impl Iterator<Item = Entry> {
    let batches =
        std::iter::repeat_with(|| next_batch(directory)).take_while(|batch| !batch.is_empty());
    batches.flatten().filter(|entry| entry.name != "." && entry.name != "..")
}

fn sorted_names(entries: impl Iterator<Item = Entry>) -> Vec<String> {
    let mut names: Vec<String> = entries.map(|entry| entry.name).collect();
    names.sort();
    names
}

/// Mounts a directory `d` of 300 names, spread over two lowers that overlap.
fn mount_crowd(f: &mut Fixture) -> Vec<String> {
    for range in [0..200, 100..300] {
        populate(f.lower(&[]), &range.map(|n| format!("d/entry{n:03}=")).collect::<Vec<_>>());
    }
    f.mount();
    (0..300).map(|n| format!("entry{n:03}")).collect()
}

fn a_rewind_shows_every_change(f: &mut Fixture) {
    f.lower(&["d/a=", "d/b=", "outside="]);
    f.mount();
    let directory = open("d", OFlags::DIRECTORY);
    let steps: [(fn(), &str); 7] = [
        (|| (), "a b"),
        (|| remove("d/a"), "b"),
        (|| mkdir("d/c"), "b c"),
        (|| rename("outside", "d/a"), "a b c"),
        (|| rename("d/b", "outside"), "a c"),
        (|| link("outside", "d/e"), "a c e"),
        (|| remove("d/c"), "a e"),
    ];
    for (step, expected) in steps {
        step();
        rustix::fs::seek(&directory, SeekFrom::Start(0)).unwrap();
        assert_eq!(sorted_names(entries(&directory)).join(" "), expected);
    }
}

fn one_pass_can_delete_everything(f: &mut Fixture) {
    mount_crowd(f);
    (0..40).for_each(|n| write(format!("d/upper{n}"), ""));
    entries(&open("d", OFlags::DIRECTORY)).for_each(|entry| remove(format!("d/{}", entry.name)));
    f.expect_tree(&["d/"]);
}

fn one_pass_sees_each_unchanged_name_once(f: &mut Fixture) {
    let names = mount_crowd(f);
    let mut seen = Vec::new();
    for (position, entry) in
        entries(&open("d", OFlags::DIRECTORY)).filter(|e| e.name.starts_with("entry")).enumerate()
    {
        seen.push(entry);
        match position % 30 {
            0 => write(format!("d/added{position}"), ""),
            // A copy-up moves a name to another layer, ahead of or behind the reader.
            10 | 11 => set_mode(format!("d/{}", names[position * 7 % names.len()]), 0o600),
            // Another reader starts from the top.
            20 => assert!(list("d").len() > names.len()),
            _ => {}
        }
    }
    assert_eq!(sorted_names(seen.into_iter()), names);
}

fn a_saved_position_outlasts_changes(f: &mut Fixture) {
    mount_crowd(f);
    let directory = open("d", OFlags::DIRECTORY);
    let all: Vec<Entry> = entries(&directory).collect();
    let (before, after) = all.split_at(120);
    before[100..].iter().for_each(|entry| remove(format!("d/{}", entry.name)));
    rustix::fs::seek(&directory, SeekFrom::Start(before[119].next)).unwrap();
    let resumed: Vec<String> = entries(&directory).map(|entry| entry.name).collect();
    assert_eq!(resumed, after.iter().map(|entry| entry.name.as_str()).collect::<Vec<_>>());
}

fn entries_agree_with_stat(f: &mut Fixture) {
    let layer = |shift: usize| {
        (0..150).map(|n| format!("d/{n}{}", ["=", "/", "->x"][(n + shift) % 3])).collect()
    };
    for entries in [1, 0].map(layer) as [Vec<String>; 2] {
        populate(f.lower(&["d/merged/", "from=moved"]), &entries);
    }
    link(f.lowers[0].join("d/6"), f.lowers[0].join("alias"));
    f.mount();
    append("d/0", "copied up");
    populate("d", &["1/new=", "merged/new=", "new="]);
    rename("from", "d/3");
    for _ in 0..2 {
        let listed: Vec<Entry> = entries(&open("d", OFlags::DIRECTORY)).collect();
        assert_eq!(listed.iter().map(|entry| entry.ino).collect::<BTreeSet<_>>().len(), 152);
        for entry in listed {
            let info = stat(format!("d/{}", entry.name));
            assert_eq!(
                (entry.ino, entry.kind),
                (info.ino(), FileType::from_raw_mode(info.mode())),
                "{entry:?}"
            );
        }
        f.remount();
    }
}

fn a_parted_link_is_listed_with_its_new_number(f: &mut Fixture) {
    f.require(Ability::PartingLinks);
    let lower = f.lower(&["d/changed=old"]);
    link(lower.join("d/changed"), lower.join("alias"));
    f.mount();
    let listed =
        || entries(&open("d", OFlags::DIRECTORY)).map(|entry| entry.ino).collect::<Vec<_>>();
    assert_eq!(listed(), [stat("alias").ino()]);
    append("d/changed", " and new");
    eventually("the listing follows", || listed() == [stat("d/changed").ino()]);
    assert_ne!(listed(), [stat("alias").ino()]);
}

fn dot_and_dotdot_are_listed(f: &mut Fixture) {
    f.lower(&["a/lower/", "b/"]);
    f.mount();
    let check = |path: &str, parent: &str| {
        let dots: Vec<_> = next_batch(&open(path, OFlags::DIRECTORY))
            .into_iter()
            .map(|e| (e.name, e.ino))
            .collect();
        assert_eq!(dots, [(".".into(), stat(path).ino()), ("..".into(), stat(parent).ino())]);
    };
    check("a/lower", "a");
    mkdir("a/new");
    assert_eq!(list("a/new"), [""; 0]);
    rename("a/new", "b/new");
    check("b/new", "b");
}

fn positions_fit_a_32_bit_program(f: &mut Fixture) {
    f.lower(&["a=", "b=", "c=", "d="]);
    f.mount();
    let (directory, mut buffer) = (open(".", OFlags::RDONLY), [MaybeUninit::uninit(); 4096]);
    let mut reader = RawDir::new(&directory, &mut buffer);
    let positions = std::iter::from_fn(|| Some(reader.next()?.unwrap().next_entry_cookie()));
    assert_eq!(positions.filter(|&position| position < 1 << 31).count(), 6);
}

fn in_order(path: &str) -> Vec<String> {
    entries(&open(path, OFlags::DIRECTORY)).map(|entry| entry.name).collect()
}

/// Two pairs of names, each with one hash, in the order in which they are listed.
const COLLIDING: [[&str; 2]; 2] = [["n16622", "n73913"], ["n14500", "n66160"]];

fn the_order_is_the_same_in_every_mount(f: &mut Fixture) {
    mount_crowd(f);
    // Neither the layer nor the history of a name matters.
    for name in COLLIDING.concat().into_iter().rev() {
        in_order("d");
        write(format!("d/{name}"), "");
    }
    let first = in_order("d");
    f.remount();
    assert_eq!(in_order("d"), first);
}

fn names_that_collide_are_neither_skipped_nor_repeated(f: &mut Fixture) {
    let [[a, b], [c, d]] = COLLIDING;
    populate(f.lower(&[]), &[a, b, d].map(|name| format!("d/{name}=")));
    f.mount();
    let directory = open("d", OFlags::DIRECTORY);
    let all: Vec<Entry> = entries(&directory).collect();
    assert_eq!(all[0].next + 1, all[1].next, "the names no longer collide");
    let rest_after = |entry: &Entry| {
        // Another reader makes the kernel and the daemon list the directory afresh.
        list("d");
        rustix::fs::seek(&directory, SeekFrom::Start(entry.next)).unwrap();
        let rest = entries(&directory).map(|entry| entry.name);
        rest.filter(|name| name != c).collect::<Vec<_>>()
    };
    write(format!("d/{c}"), "");
    assert_eq!(rest_after(&all[2]), [""; 0]);
    remove(format!("d/{a}"));
    assert_eq!(rest_after(&all[0]), [b, d]);
    succeed(tricklefs().arg("refresh").arg(&f.mountpoint));
    assert_eq!(rest_after(&all[0]), [b, d]);
    assert_eq!(rest_after(&all[2]), [""; 0]);
}
