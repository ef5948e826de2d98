//! The ways in which layers can be large. Each leaves its layers mounted.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::jobs::{self, Growth, Job, Work};
use crate::site::{Site, descend, path_of, sh};

pub struct Axis {
    pub name: &'static str,
    pub unit: &'static str,
    pub size: u64,
    /// On tmpfs in place of ext4, whose costs would hide those of listing a directory.
    pub is_in_memory: bool,
    pub build: fn(&mut Site),
    /// The growth of a job that reads all changes, and of one that also reads their data.
    pub changes: Growth,
    pub data: Growth,
    /// The growth of a job that goes through all files that the kernel knows.
    pub nodes: Growth,
    /// The growth of a job that looks for a name in each layer, or begins with all of them.
    pub layers: Growth,
    /// The growth of a job that goes through the directories above a file.
    pub path: Growth,
    /// The jobs that only this axis has. They come last but for the unmount.
    pub own: fn() -> Vec<Job>,
}

/// The limits that docs/dev/measurements.md states.
const SEARCHES_LAYERS: Growth = Growth::Limit("a new name is sought in each layer");
pub const KNOWN_FILES: Growth = Growth::Limit("goes through the known files");
pub const READS_UPPER: Growth = Growth::Limit("reads the whole upper");

const PLAIN: Axis = Axis {
    name: "",
    unit: "",
    size: 0,
    is_in_memory: false,
    build: |_| (),
    changes: Growth::None,
    data: Growth::None,
    nodes: Growth::None,
    layers: Growth::None,
    path: Growth::None,
    own: Vec::new,
};
const MANY_CHANGES: Axis =
    Axis { changes: Growth::Linear, data: Growth::Linear, nodes: KNOWN_FILES, ..PLAIN };

fn mount_with_subjects(site: &mut Site) {
    jobs::make_subjects(&path_of(&descend("l", &site.place)));
    site.mount();
}

fn make_files(count: u64, path: impl Fn(u64) -> String) {
    for path in (0..count).map(path) {
        fs::create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
        fs::write(path, "text\n").unwrap();
    }
}

fn program(name: &'static str, script: &str) -> Job {
    Job::new(name, Growth::Linear, Work::Program(script.into()))
}

fn command(name: &'static str, script: &str) -> Job {
    Job::new(name, Growth::Linear, Work::Command(script.into()))
}

fn text(count: u64, line: impl Fn(u64) -> String) -> String {
    (0..count).map(line).collect()
}

/// As `docker save` writes it. No layer has an entry for its directories.
const MAKE_IMAGE: &str = r#"mkdir saved; cd saved
    for n in $(seq $LAYERS); do
        mkdir -p usr/share/$n; echo $n >usr/share/$n/file; tar cf $n.tar usr/share/$n/file
        names="$names,\"$n.tar\""; ids="$ids,\"sha256:$(sha256sum <$n.tar | cut -c-64)\""
    done
    rm -r usr
    echo "[{\"Config\":\"config.json\",\"Layers\":[${names#,}]}]" >manifest.json
    echo "{\"os\":\"linux\",\"architecture\":\"amd64\",\"history\":[],
        \"rootfs\":{\"type\":\"layers\",\"diff_ids\":[${ids#,}]}}" >config.json
    tar cf ../saved.tar *; mkdir ../empty"#;
const READ_IMAGE: &str = "XDG_CACHE_HOME=$PWD/cache ./t diff --image saved.tar --upper empty";

pub const AXES: &[Axis] = &[
    Axis {
        name: "lower",
        unit: "entries that nothing touches",
        size: 5000,
        build: |site| {
            make_files(site.size, |n| format!("l/tree/{}/{n}", n / 100));
            mount_with_subjects(site);
            sh("mv m/tree m/renamed");
        },
        // A review lists what a renamed directory holds.
        changes: Growth::Linear,
        data: Growth::Linear,
        nodes: KNOWN_FILES,
        own: || vec![program("find", "find m -size +1")],
        ..PLAIN
    },
    Axis {
        name: "entries",
        unit: "changed, deleted and new entries",
        size: 3000,
        build: |site| {
            make_files(site.size / 3, |n| format!("l/changed/{}/{n}", n / 100));
            make_files(site.size / 3, |n| format!("l/deleted/{}/{n}", n / 100));
            make_files(site.size / 3, |n| format!("l/later/{}/{n}", n / 100));
            mount_with_subjects(site);
            sh("chmod -R g+w m/changed; rm -r m/deleted");
            make_files(site.size / 3, |n| format!("m/new/{}/{n}", n / 100));
        },
        own: || {
            vec![program("chmod -R", "chmod -R o+w m/later"), program("rm -r", "rm -r m/later")]
        },
        ..MANY_CHANGES
    },
    Axis {
        name: "width",
        unit: "names in the directory, in each of two layers",
        size: 2000,
        build: |site| {
            make_files(site.size, |n| format!("l/place/lower{n}"));
            mount_with_subjects(site);
            make_files(site.size, |n| format!("m/place/upper{n}"));
            // A listing pays for some searches through the directory, which read-ahead makes later.
            sh("ls -f m/place >/dev/null; cat m/place/lower?7 >/dev/null");
        },
        own: || {
            let script = "cd m; ls -d place/lower*1 | sed 's/$/.d/' | xargs mkdir
                rmdir -p --ignore-fail-on-non-empty place/*.d";
            vec![program("rmdir -p", script)]
        },
        ..MANY_CHANGES
    },
    Axis {
        name: "siblings",
        unit: "new directories side by side",
        is_in_memory: true,
        size: 3000,
        build: |site| {
            fs::create_dir("l/old").unwrap();
            mount_with_subjects(site);
            make_files(site.size, |n| format!("m/old/{n}/file"));
        },
        ..MANY_CHANGES
    },
    Axis {
        name: "depth",
        unit: "levels",
        size: 190,
        build: |site| {
            site.place = (0..site.size).map(|_| "d").collect();
            fs::create_dir("l/other").unwrap();
            descend("l/other", &site.place);
            mount_with_subjects(site);
            fs::write(path_of(&descend("m", &site.place)).join("first"), "").unwrap();
        },
        // Each change has a path as long as the tree is deep, and so has each directory above it.
        path: Growth::Linear,
        changes: Growth::Square,
        data: Growth::Square,
        nodes: KNOWN_FILES,
        own: || vec![program("rm -r", "rm -r m/other")],
        ..PLAIN
    },
    Axis {
        name: "links",
        unit: "names of one file",
        size: 3000,
        build: |site| {
            mount_with_subjects(site);
            for tree in ["kept", "deleted"] {
                sh(&format!("mkdir m/{tree}; echo text >m/{tree}/file"));
                for n in 0..site.size {
                    fs::hard_link(format!("m/{tree}/file"), format!("m/{tree}/{n}")).unwrap();
                }
            }
        },
        own: || vec![program("rm -r", "rm -r m/deleted")],
        ..MANY_CHANGES
    },
    Axis {
        name: "layers",
        unit: "lower layers",
        is_in_memory: false,
        size: 50,
        build: |site| {
            make_files(site.size - 1, |n| format!("{n}/place/only{n}"));
            let others = (0..site.size - 1).map(|n| n.to_string());
            site.set_lowers(&Vec::from_iter(["l".into()].into_iter().chain(others)));
            sh(&format!("LAYERS={}; {MAKE_IMAGE}", site.size));
            mount_with_subjects(site);
        },
        changes: SEARCHES_LAYERS,
        data: SEARCHES_LAYERS,
        nodes: SEARCHES_LAYERS,
        layers: SEARCHES_LAYERS,
        path: SEARCHES_LAYERS,
        own: || {
            let list = "XDG_CACHE_HOME=$PWD/cache ./t cache";
            let again = command("image, cached", READ_IMAGE);
            vec![command("image", READ_IMAGE), again, command("cache", list)]
        },
    },
    Axis {
        name: "paths",
        unit: "deleted directories, each named as a PATH",
        size: 1000,
        build: |site| {
            make_files(site.size, |n| format!("l/named/{n}/file"));
            make_files(site.size, |n| format!("l/others/{n}/file"));
            mount_with_subjects(site);
            sh("rm -r m/named/* m/others/*");
            fs::write("paths", text(site.size, |n| format!("/named/{n}\n"))).unwrap();
        },
        own: || {
            let apply = command("apply PATHs", "./t apply m $(cat paths)");
            vec![command("diff PATHs", "./t diff m $(cat paths)"), apply]
        },
        ..MANY_CHANGES
    },
    Axis {
        name: "size",
        unit: "MiB in one changed file",
        size: 8,
        build: |site| {
            sh(&format!("head -c {}M /dev/urandom >l/large", site.size));
            mount_with_subjects(site);
            sh("echo more >>m/large");
        },
        data: Growth::Linear,
        ..PLAIN
    },
    Axis {
        name: "holes",
        unit: "GiB of holes in each of three files",
        size: 1,
        build: |site| {
            for name in ["l/chmodded", "l/written", "l/later"] {
                File::create(name).unwrap().write_all_at(b"end", site.size << 30).unwrap();
            }
            mount_with_subjects(site);
            sh("chmod 600 m/chmodded; echo start 1<>m/written");
        },
        own: || {
            vec![Job::new(
                "chmod, sync",
                Growth::None,
                Work::Command("chmod 600 m/later; ./t sync m".into()),
            )]
        },
        ..PLAIN
    },
    Axis {
        name: "lines",
        unit: "lines in each of three changed files",
        size: 20_000,
        build: |site| {
            let count = site.size;
            let rows = text(count, |n| format!("row {n}\n"));
            ["l/edited", "l/shuffled"].into_iter().for_each(|it| fs::write(it, &rows).unwrap());
            fs::write("l/repetitive", text(count, |n| format!("{}\n", n * n % 7))).unwrap();
            mount_with_subjects(site);
            let edited = text(count, |n| format!("{} {n}\n", ["new", "row"][n as usize % 2]));
            fs::write("m/edited", edited).unwrap();
            fs::write("m/shuffled", text(count, |n| format!("row {}\n", n * 7919 % count)))
                .unwrap();
            fs::write("m/repetitive", text(count, |n| format!("{}\n", n * n / 5 % 7))).unwrap();
        },
        data: Growth::Linear,
        ..PLAIN
    },
    Axis {
        name: "open",
        unit: "open files, half of them deleted",
        size: 1500,
        build: |site| {
            mount_with_subjects(site);
            make_files(site.size, |n| format!("m/open/{}/{n}", n % 2));
            let open = |n| File::open(format!("m/open/{}/{n}", n % 2)).unwrap();
            site.held = (0..site.size).map(open).collect();
            sh("rm -r m/open/0");
        },
        ..MANY_CHANGES
    },
    Axis {
        name: "written",
        unit: "files that were written and synced before a restart",
        size: 3000,
        build: |site| {
            mount_with_subjects(site);
            make_files(site.size, |n| format!("m/old/{}/{n}", n / 100));
            sh("./t sync m");
        },
        ..MANY_CHANGES
    },
];
