//! A lower layer that changes under the mount.

use std::io::Read;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{Advice, OFlags, fadvise};
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};

use crate::harness::*;

const SIZES: [usize; 5] = [1, 700, 4096, 70_000, 600_000];

#[derive(Clone, Copy, Debug)]
enum Save {
    InPlace,
    ByRename,
    /// In place, and with the mtime put back.
    Disguised,
}

const SAVES: [Save; 3] = [Save::InPlace, Save::ByRename, Save::Disguised];

fn save(how: Save, path: &Path, content: &[u8]) {
    let (before, new) = (stat(path), path.with_extension("new"));
    // Within one tick of the clock, no program can tell that a file has changed.
    eventually("file times have moved on", || {
        write(&new, content);
        stat(&new).modified().unwrap() > before.modified().unwrap()
    });
    match how {
        Save::ByRename => return rename(new, path),
        Save::InPlace | Save::Disguised => write(path, content),
    }
    remove(new);
    if matches!(how, Save::Disguised) {
        open(path, OFlags::RDONLY).set_modified(before.modified().unwrap()).unwrap();
    }
}

/// Gives each pair of sizes and each way of saving a file that the mount has listed.
fn for_each_save(f: &mut Fixture, mut test: impl FnMut(&str, [&[u8]; 2], &dyn Fn())) {
    let lower = f.lower(&[]);
    let sizes = SIZES.into_iter().flat_map(|old| SIZES.map(|new| (old, new)));
    let cases: Vec<_> = sizes.flat_map(|(old, new)| SAVES.map(|how| (old, new, how))).collect();
    let name = |(old, new, how): (usize, usize, Save)| format!("{old}-{new}-{how:?}/file");
    cases
        .iter()
        .for_each(|&case| populate(&lower, &[format!("{}={}", name(case), "o".repeat(case.0))]));
    f.mount();
    f.allow_lower_changes();
    for case @ (old, new, how) in cases {
        let (name, versions) = (name(case), [vec![b'o'; old], vec![b'n'; new]]);
        stat(&name);
        test(&name, [&versions[0], &versions[1]], &|| save(how, &lower.join(&name), &versions[1]));
    }
}

fn is_stale(error: &std::io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESTALE)
}

const MODES: [&str; 3] = ["io=cached", "no_open=off", "timeout=0"];

#[test]
fn a_file_that_was_only_listed_is_read_as_it_was_saved() {
    for mode in MODES {
        Sandbox::new().option(mode).run(|f| {
            for_each_save(f, |name, [_, new], save| {
                save();
                assert!(read_bytes(name) == new, "{name}");
                assert_eq!(stat(name).len(), new.len() as u64, "{name}");
            });
        });
    }
}

/// The kernel cannot evict the file's pages while they are in the pipe.
fn pin_pages(name: &str) -> impl Sized + use<> {
    let (file, (reader, writer)) = (open(name, OFlags::RDONLY), std::io::pipe().unwrap());
    let room = fcntl_setpipe_size(&writer, 1 << 20).unwrap();
    while splice(&file, None, &writer, None, room, SpliceFlags::NONBLOCK).unwrap() > 0 {}
    reader
}

#[test]
fn a_file_that_was_read_is_read_again_as_one_version() {
    for mode in MODES {
        Sandbox::new().option(mode).run(|f| {
            for_each_save(f, |name, [old, new], save| {
                assert!(read(name).as_bytes() == old);
                let _pinned = pin_pages(name);
                save();
                let again = sh(&format!("cat {name}")).into_bytes();
                assert!(again == new || again == old && mode == MODES[0], "{name}");
            });
        });
    }
}

#[test]
fn a_file_whose_pages_were_evicted_gives_one_version_or_estale() {
    // All pages, the head and the tail.
    let ranges = [(0, None), (0, NonZeroU64::new(65_536)), (65_536, None)];
    for (mode, (start, length)) in MODES.into_iter().flat_map(|it| ranges.map(|range| (it, range)))
    {
        Sandbox::new().option(mode).run(|f| {
            for_each_save(f, |name, [old, new], save| {
                assert!(read(name).as_bytes() == old);
                fadvise(open(name, OFlags::RDONLY), start, length, Advice::DontNeed).unwrap();
                save();
                let cat = Command::new("cat").arg(name).env("LC_ALL", "C").output().unwrap();
                let (again, error) = (cat.stdout, String::from_utf8(cat.stderr).unwrap());
                if cat.status.success() {
                    assert!(
                        again == new || again == old && mode == MODES[0],
                        "{name} from {start}"
                    );
                } else {
                    assert!(error.contains("Stale") && mode == MODES[0], "{error}");
                    assert!(old.starts_with(&again), "{name} gave new bytes from {start}");
                    assert!(read(name).as_bytes() == new, "{name} stays old from {start}");
                }
            });
        });
    }
}

#[test]
fn a_descriptor_gives_its_own_version_or_estale() {
    for mode in MODES {
        Sandbox::new().option(mode).run(|f| {
            for_each_save(f, |name, [old, new], save| {
                let (mut file, mut content) = (open(name, OFlags::RDONLY), vec![0]);
                file.read_exact(&mut content).unwrap();
                save();
                stat(name);
                match file.read_to_end(&mut content) {
                    Ok(_) => assert!(content == old, "{name} gave {} bytes", content.len()),
                    Err(error) => {
                        assert!(is_stale(&error) && !name.contains("Rename"), "{name}: {error}");
                        assert!(old.starts_with(&content), "{name} gave new bytes with {mode}");
                        assert!(read(name).as_bytes() == new, "{name} stays old with {mode}");
                    }
                }
            });
        });
    }
}

#[test]
fn a_write_goes_into_one_version_or_fails() {
    for mode in MODES {
        for appends in [false, true] {
            Sandbox::new().option(mode).run(|f| {
                for_each_save(f, |name, [old, new], save| {
                    read(name);
                    save();
                    let flags = if appends { OFlags::APPEND } else { OFlags::empty() };
                    let file = open(name, OFlags::WRONLY | flags);
                    let mut expected = new.to_vec();
                    match (0..2).try_for_each(|_| file.write_all_at(b"x", 0)) {
                        Ok(()) if appends => expected.extend(b"xx"),
                        Ok(()) => expected[0] = b'x',
                        Err(error) => {
                            let may_fail = mode == MODES[0] && (!appends || new.len() < old.len());
                            assert!(is_stale(&error) && may_fail, "{name}: {error}");
                        }
                    }
                    assert!(read(name).as_bytes() == expected, "{name}");
                });
            });
        }
    }
}

#[test]
fn a_reader_does_not_notice_links_that_come_and_go() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&[&format!("file={}", "x".repeat(1 << 20))]);
        f.mount();
        f.allow_lower_changes();
        let file = open("file", OFlags::RDONLY);
        file.read_exact_at(&mut [0], 0).unwrap();
        link(lower.join("file"), f.root.join("cache"));
        file.read_exact_at(&mut [0], 900_000).unwrap();
    });
}

#[test]
fn with_no_timeout_every_change_shows() {
    Sandbox::new().option("timeout=0").run(|f| {
        let deep = f.lower(&["merged/deep=1", "covered=1"]);
        let lower = f.lower(&["dir/gone=1", "dir/file=1", "swapped/old=1", "link->a", "kind=1"]);
        f.mount();
        f.allow_lower_changes();
        sh("echo 1 > dir/upper; mkdir own; rm dir/upper");
        tree(".");
        assert_missing("dir/new");
        sh(&format!(
            "cd {}; rm dir/gone kind; printf 22 | tee dir/file dir/new covered; ln -sf longer link
            mv swapped ../aside; mkdir swapped own merged kind; touch swapped/new own/new merged/top",
            lower.display()
        ));
        write(deep.join("late"), "3");
        let expected = "covered=22 dir/file=22 dir/new=22 kind/ late=3 link->longer merged/deep=1 \
                        merged/top= own/new= swapped/new=";
        assert_eq!(tree(".").join(" "), expected);
    });
}

#[test]
fn under_run_a_new_open_has_the_size_of_its_version() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        write("file", "old\n");
        let script = "cat file; read go; stat -c %s - < file; cat file";
        let mut run = tricklefs();
        run.args(["run", "--", "sh", "-ec", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut run = run.spawn().unwrap();
        run.stdout.as_mut().unwrap().read_exact(&mut [0; 4]).unwrap();
        save(Save::ByRename, Path::new("file"), b"a longer line\n");
        std::io::Write::write_all(run.stdin.as_mut().unwrap(), b"\n").unwrap();
        assert_eq!(run.wait_with_output().unwrap().stdout, b"14\na longer line\n");
    });
}
