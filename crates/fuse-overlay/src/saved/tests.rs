//! The bytes that two builds have to agree on for an upgrade.

use std::ffi::OsStr;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;

use layer::format::names::Namespace;

use super::schema::*;
use super::{Saved, SavedDescriptors, SavedNodes};
use crate::sys::{Errno, FileType, Handle, SharedMemory};

fn map_memory(memfd: OwnedFd) -> SharedMemory {
    SharedMemory::open(Handle::adopt(memfd).unwrap().into()).unwrap()
}

fn node(whereabouts: Whereabouts, pages: Pages, passthrough: Passthrough, flag: bool) -> SavedNode {
    let (kind, upper, unlinked, indexed) = (FileType::Symlink, Some(3), flag, !flag);
    let (number, generation, stamp) = (1, 2, 4);
    let summary =
        Summary { kind, number, generation, upper, unlinked, indexed, pages, passthrough, stamp };
    SavedNode { summary, whereabouts }
}

/// Every record and every variant, with values that tell their fields apart.
fn sample() -> Saved {
    let (saved, name) = (Saved::create().unwrap(), |name: &str| OsStr::new(name).into());
    saved.put(0, &Roots { lowers: vec![Fd(1), Fd(2)], upper: Some(Fd(3)), work: Some(Fd(4)) });
    for bit in 0..6 {
        let [whiteout_devices, rename_whiteout, exchange, noreplace, reflink, copy_file_range] =
            std::array::from_fn(|at| at == bit);
        let markers = Some([Namespace::Trusted, Namespace::User][bit % 2]);
        let can = Abilities {
            markers,
            whiteout_devices,
            rename_whiteout,
            exchange,
            noreplace,
            reflink,
            copy_file_range,
        };
        let covered = Some((Fd(3), (4, 5), "a".into()));
        saved.put(bit as u64, &Layers { hidden: vec![(1, 2)], covered, abilities: Some((can, 6)) });
    }
    saved.put(0, &UpperLock(Fd(1)));
    saved.put(0, &Session { dir: Fd(1), state_dir: Fd(2), since: 3, name: "a".into() });
    saved.put(
        0,
        &Attachment { device: Fd(1), mountpoint: Some(("a".into(), 2)), current_dir: "b".into() },
    );
    let handshake = Handshake { major: 1, minor: 2, offered: 3 };
    saved.put(0, &Connection { handshake, root_is_subdirectory: true });
    saved.put(0, &Tuning("a".into()));
    saved.put(0, &ControlSocket { listener: Fd(1), path: "a".into() });
    saved.put(0, &LastWriteError { file: 1, errno: 2, path: Some("a".into()) });
    saved.put(0, &Backlog { since: Some(1), lead: 2 });
    saved.put(0, &Refreshed { mounted: 1, since: 2 });
    let nameless = |upper| Whereabouts::Nameless { upper: Some(upper), lower: "b".into() };
    let nodes = [
        node(
            Whereabouts::Named { parent: 5, name: name("a") },
            Pages::None,
            Passthrough::Never,
            true,
        ),
        node(nameless(SavedLocator::Descriptor(Fd(5))), Pages::Expected, Passthrough::Open, false),
        node(
            nameless(SavedLocator::WorkdirLink("a".into())),
            Pages::Written,
            Passthrough::Closed,
            true,
        ),
        node(
            nameless(SavedLocator::IndexEntry(name("a"))),
            Pages::Read,
            Passthrough::HandedOver,
            true,
        ),
    ];
    let records = SavedNodes::new(saved.clone());
    for (id, node) in (2..).zip(&nodes) {
        records.put(id, node);
        records.set_lookups(id, 7);
    }
    let stamp = archive::Stamp { size: 4, mtime: 5, ctime: 6, standing: 7 };
    let known =
        archive::Known { id: 3, stamp, heeds_ctime: true, has_changed: false, is_cached: true };
    saved.put(1, &Archive { index: Some(Fd(2)), known });
    saved.put(1, &ExpectedForgets(2));
    let step = |node| NameStep {
        node,
        from: Some((3, name("a"))),
        to: Some((4, name("b"))),
        after: nodes[0].clone(),
    };
    saved.put(1, &NameChange { first: step(1), second: Some(step(2)) });
    saved.put(1, &Request { blame: 2, found: Some(3) });
    for (id, file) in
        (1..).zip([BackingFile::Upper, BackingFile::Lower, BackingFile::OutdatedLower])
    {
        saved.put(id, &Opens { count: 4, writers: 5, programs: 6, backing: Some((7, file)) });
    }
    saved.put(1, &Narrowed(2));
    saved.put(1, &Unstored(3));
    saved.put(1, &WriteError(Some(2)));
    for (key, witness) in
        (1..).zip([Witness::Lookup, Witness::Linked, Witness::Apply, Witness::Judgement])
    {
        saved.put(key, &Sighting { at: 5, witness, stamp: 6, detail: 7, content: 8 });
    }
    let times = [(1, 2), (3, 4)];
    saved.put(1, &Preserved::Times(times));
    saved.put(2, &Preserved::Attributes { times, perm: 5, capability: Some(vec![6]) });
    saved.put(3, &Preserved::Names(4));
    saved
}

#[test]
#[cfg(target_endian = "little")]
fn the_bytes_change_only_with_the_format() {
    let saved = sample();
    let store = saved.store().unwrap();
    assert!((1..=KINDS).all(|kind| store.all(kind).next().is_some()), "a record has no sample");
    let words = store.copy(0).map(map_memory);
    let words = words.iter().flat_map(|memory| memory.iter().take(store.bytes() as usize / 8));
    let bytes: Vec<_> = words.flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
    assert_eq!(
        (FORMAT, layer::hash(&bytes)),
        (7, 8_493_537_943_565_606_364),
        "raise FORMAT, and pin the new bytes"
    );
}

#[test]
fn the_state_of_another_format_is_refused() {
    for (format, refusal) in
        [(FORMAT, None), (FORMAT - 1, Some(Errno::PROTO)), (FORMAT + 1, Some(Errno::PROTO))]
    {
        let [root, records] = sample().store().unwrap().copy(RawFd::MAX);
        map_memory(root.try_clone().unwrap())[0].store(format, Relaxed);
        let mut descriptors = SavedDescriptors::from_iter([(0, root), (RawFd::MAX, records)]);
        assert_eq!(Saved::restore(&mut descriptors, Fd(0)).err(), refusal);
    }
}
