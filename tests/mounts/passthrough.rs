//! `io=passthrough` for lower files. Every unmount also checks that no lower has changed.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::OFlags;

use crate::harness::*;

const OLD: &str = "\x7fELF old";
const NEW: &str = "\x7fELF new";

fn passed_through(body: impl Fn(&mut Fixture)) {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("io=passthrough").run(|f| {
        f.lower(&[&format!("library={OLD}"), "data=text"]);
        f.mount();
        if f.status()["io"] != "passthrough" {
            skip("this kernel has no FUSE passthrough");
        }
        body(f);
    });
}

fn is_shared(f: &Fixture, path: &str) -> bool {
    !f.requests_during(|| drop(read_bytes(path))).contains_key("read")
}

fn content(file: &File) -> String {
    let mut buffer = [0; 64];
    let length = file.read_at(&mut buffer, 0).unwrap();
    String::from_utf8_lossy(&buffer[..length]).into_owned()
}

fn reopen(file: &File, flags: OFlags) -> std::io::Result<File> {
    try_open(format!("/proc/self/fd/{}", file.as_raw_fd()), flags)
}

#[test]
fn lower_programs_are_shared_and_keep_their_atime() {
    passed_through(|f| {
        f.unmount();
        let program = f.lowers[0].join("true");
        std::fs::copy(require_tool("true"), &program).unwrap();
        f.mount();
        f.allow_lower_changes();
        set_times(&program, (5, 0));
        assert!(!f.requests_during(|| drop(sh("./true"))).contains_key("read"));
        assert!(is_shared(f, "true") && is_shared(f, "library") && !is_shared(f, "data"));
        assert_eq!(stat(&program).atime(), 5);
    });
}

#[test]
fn a_read_only_mount_shares_every_file() {
    passed_through(|f| {
        write("upper", "text");
        f.option("ro");
        f.remount();
        assert!(is_shared(f, "data") && is_shared(f, "upper"));
        let reader = open("data", OFlags::RDONLY);
        sh("mount -i -o remount,rw .");
        assert!(try_open("data", OFlags::RDWR).is_err() && reopen(&reader, OFlags::RDWR).is_err());
        assert_eq!(content(&reader), "text");
    });
}

#[test]
fn an_earlier_reader_of_a_shared_program_keeps_the_old_content() {
    passed_through(|f| {
        let (reader, number) = (open("library", OFlags::RDONLY), stat("library").ino());
        let early = Mapping::read_only(&reader, 8);
        let writer = open("library", OFlags::RDWR);
        let (store, late) = (Mapping::shared(&writer, 8), open("library", OFlags::RDONLY));
        writer.write_all_at(b"n", 5).unwrap();
        store.store(6, "ew");
        store.sync();
        assert_eq!([content(&reader), early.load(0, 8)], [OLD; 2]);
        assert_eq!([content(&late), Mapping::read_only(&late, 8).load(0, 8)], [NEW; 2]);
        assert_eq!(stat("library").ino(), number);
        sh("tricklefs sync .");
        drop((reader, early, writer, store, late));
        f.expect_tree(&[&format!("library={NEW}"), "data=text"]);
    });
}

#[test]
fn a_descriptor_of_a_shared_program_cannot_be_reopened_for_writing() {
    passed_through(|f| {
        let reader = open("library", OFlags::RDONLY);
        let refuses_writers = || {
            for flags in [OFlags::RDWR, OFlags::WRONLY | OFlags::TRUNC, OFlags::TRUNC] {
                fails(Errno::STALE, reopen(&reader, flags));
            }
            assert_eq!(content(&reopen(&reader, OFlags::RDONLY).unwrap()), OLD);
        };
        refuses_writers();
        assert_eq!(read("library"), OLD);
        write("library", NEW);
        refuses_writers();
        assert_eq!(read("library"), NEW);
        remove("library");
        refuses_writers();
        drop(reader);
        f.expect_tree(&["data=text"]);
    });
}

#[test]
fn no_copy_up_lets_a_writer_reach_the_lower_file() {
    passed_through(|f| {
        f.unmount();
        let names = ["chmodded", "moved", "linked", "cut"];
        names.iter().for_each(|name| write(f.lowers[0].join(name), OLD));
        f.mount();
        let readers = names.map(|name| open(name, OFlags::RDONLY));
        sh("chmod 700 chmodded; mv moved arrived; ln linked second");
        nix::unistd::truncate("cut", 4).unwrap();
        assert_eq!(read("cut"), OLD[..4]);
        for name in ["chmodded", "arrived", "second", "cut"] {
            let writer = open(name, OFlags::RDWR);
            writer.set_len(8).unwrap();
            Mapping::shared(&writer, 8).store(0, NEW);
            assert_eq!(read(name), NEW);
        }
        assert_eq!((read("linked"), mode("chmodded")), (NEW.into(), "700".into()));
        assert_eq!(readers.each_ref().map(content), [OLD; 4]);
    });
}

#[test]
fn writers_race_readers_of_shared_programs() {
    passed_through(|f| {
        f.unmount();
        (0..40).for_each(|name| write(f.lowers[0].join(name.to_string()), OLD));
        f.mount();
        let start = std::sync::Barrier::new(4);
        let work = |thread: u64| {
            let attempt = |name: String| {
                start.wait();
                let _reader = try_open(&name, OFlags::RDONLY)?;
                let written = match thread {
                    0 => try_open(&name, OFlags::RDWR)?.write_all_at(b"n", 5),
                    1 => try_open(&name, OFlags::WRONLY)?.write_all_at(b"ew", 6),
                    _ => try_open(&name, OFlags::RDONLY).map(drop),
                };
                written.map_err(|error| std::io::Error::other(format!("{name}: {error}")))
            };
            // A thread that stopped early would leave the others at the barrier.
            let outcomes: Vec<_> = (0..40).map(|name| attempt(name.to_string())).collect();
            outcomes.into_iter().for_each(Result::unwrap);
        };
        std::thread::scope(|scope| (0..4).for_each(|it| drop(scope.spawn(move || work(it)))));
        (0..40).for_each(|name| assert_eq!(read(name.to_string()), NEW));
    });
}
