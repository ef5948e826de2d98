//! What the overlay core costs without FUSE, on layers in the temporary directory.

use std::fs;
use std::time::Instant;

use criterion::Criterion;
use fuse_overlay::Options;
use fuse_overlay::internals::Core;
use tempfile::TempDir;

const KIB: [u8; 1024] = [1; 1024];

/// Each of the layers has `dir`. In the bottom one it holds the 1 KiB files `0`, `1` and so on.
fn layers(count: usize, files: u64) -> (TempDir, Options) {
    let home = tempfile::tempdir().unwrap();
    let make = |name: &str| {
        let path = home.path().join(name);
        fs::create_dir_all(path.join("dir")).unwrap();
        path
    };
    let mut options = Options::new().upper(make("upper")).work(make("work"));
    for depth in (0..count).rev() {
        options = options.lower(make(&depth.to_string()));
    }
    for number in 0..files {
        fs::write(home.path().join(format!("0/dir/{number}")), KIB).unwrap();
    }
    options.parse("volatile").unwrap();
    (home, options)
}

fn reading(criterion: &mut Criterion, count: usize) {
    let (_home, options) = layers(count, 1000);
    let mut group = criterion.benchmark_group(format!("{count} layers"));
    group.bench_function("open", |bencher| bencher.iter(|| Core::open(&options)));
    let core = Core::open(&options);
    let open_dir = || core.lookup(&core.root(), "dir").unwrap();
    group.bench_function("list 1,000 files", |bencher| bencher.iter(|| core.list(&open_dir())));
    let dir = open_dir();
    group.bench_function("look up a file", |bencher| bencher.iter(|| core.lookup(&dir, "7")));
    group.bench_function("miss a name", |bencher| bencher.iter(|| core.lookup(&dir, "none")));
}

fn changing(criterion: &mut Criterion) {
    let (_home, options) = layers(1, 1);
    let core = Core::open(&options);
    let dir = core.lookup(&core.root(), "dir").unwrap();
    let (file, mut buffer) = (core.lookup(&dir, "0").unwrap(), KIB);
    criterion
        .bench_function("read 1 KiB", |bencher| bencher.iter(|| core.read(&file, &mut buffer)));
    criterion.bench_function("write 1 KiB", |bencher| bencher.iter(|| core.write(&file, &KIB)));
    criterion.bench_function("create, write and unlink", |bencher| {
        bencher.iter(|| {
            core.write(&core.create(&dir, "new"), &KIB);
            core.unlink(&dir, "new");
        });
    });
    criterion.bench_function("copy up 1 KiB", |bencher| {
        bencher.iter_custom(|files| {
            let (_home, options) = layers(1, files);
            let core = Core::open(&options);
            let (dir, start) = (core.lookup(&core.root(), "dir").unwrap(), Instant::now());
            for number in 0..files {
                core.write(&core.lookup(&dir, &number.to_string()).unwrap(), b"x");
            }
            start.elapsed()
        });
    });
}

fn main() {
    let criterion = &mut Criterion::default().configure_from_args();
    reading(criterion, 1);
    reading(criterion, 50);
    changing(criterion);
    criterion.final_summary();
}
