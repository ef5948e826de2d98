//! Cost follows the job, and one odd file spoils nothing else. `benches/growth` measures the rest.

mod clients;
mod holes;
mod odd_files;

use std::fs::{self, File};
use std::process::Command;

use rustix::fs::OFlags;

use crate::harness::*;

/// Its stdout and its stderr.
#[track_caller]
fn says(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert_eq!(output.status.code(), Some(status), "{out}{err}");
    (out, err)
}

/// A limit of 200 leaves the cache of descriptors about 70.
fn mount_with_few_descriptors(f: &mut Fixture) {
    let limit = require_tool("prlimit").display().to_string();
    f.wrapper = vec![limit, "--nofile=200:200".into()];
    f.mount();
}

#[test]
fn removing_a_tree_deeper_than_the_cache_takes_a_few_opens_for_each_level() {
    const DEPTH: usize = 500;
    Sandbox::new().run(|f| {
        mkdir(f.lower(&[]).join("d/".repeat(DEPTH)));
        mount_with_few_descriptors(f);
        let opens = counting(f.daemon(), "openat,openat2", || drop(sh("rm -r d")));
        assert!((DEPTH..30 * DEPTH).contains(&opens), "{opens}");
    });
}

#[test]
fn a_directory_is_listed_once_however_often_its_removal_is_tried() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        populate(&f.upper, &Vec::from_iter((0..100).map(|n| format!("dir/{n}="))));
        f.mount();
        let reads = counting(f.daemon(), "getdents64", || {
            for n in 0..100 {
                fails(Errno::NOTEMPTY, fs::remove_dir("dir"));
                fs::remove_file(format!("dir/{n}")).unwrap();
            }
            fs::remove_dir("dir").unwrap();
        });
        assert!((1..10).contains(&reads), "{reads}");
    });
}

#[test]
fn open_files_that_are_deleted_on_a_full_disk_leave_descriptors_for_a_restart() {
    Sandbox::new().user(User::Root).run(|f| {
        if !kernel_is_at_least(6, 9) {
            skip("it needs Linux 6.9");
        }
        let disk = f.root.join("disk");
        mount_tmpfs(&disk, "nr_inodes=400");
        f.move_upper_to(&disk);
        f.lower(&["kept=data"]);
        mount_with_few_descriptors(f);
        let names = Vec::from_iter((0..300).map(|n| n.to_string()));
        let held = Vec::from_iter(names.iter().map(|it| open(it, OFlags::CREATE | OFlags::RDWR)));
        assert!((0..400).any(|n| File::create(disk.join(n.to_string())).is_err()));
        let deleted = Vec::from_iter(names.iter().map_while(|it| fs::remove_file(it).ok()));
        assert!(deleted.len() > 40, "{}", deleted.len());
        fails(Errno::NOSPC, fs::remove_file(&names[deleted.len()]));
        f.kill_server();
        assert_eq!(read("kept"), "data");
        held.iter().for_each(|file| file.set_len(0).unwrap());
        drop(held);
        // The kernel tells the daemon of a closed file only after `close` has returned.
        for name in &names[deleted.len()..] {
            eventually("the closed files have made room", || fs::remove_file(name).is_ok());
        }
    });
}
