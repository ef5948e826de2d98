//! What the writeback tracker adds to each write.

use std::hint::black_box;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use criterion::Criterion;
use writeback::{Budget, Config, Source, Writeback};

struct Unopened;

impl Source for Unopened {
    fn open(&self) -> io::Result<Option<Arc<dyn AsFd + Send + Sync>>> {
        Ok(None)
    }
}

/// Times `action` on a tracker with 10,000 dirty files, whose flusher sleeps throughout.
fn measure(
    criterion: &mut Criterion,
    name: &str,
    action: impl Fn(&Writeback, u64, &dyn Fn() -> Arc<dyn Source>),
) {
    let budget =
        Budget { flush_age: Duration::from_secs(3600), max_dirty: None, ..Budget::default() };
    let writeback = Writeback::new(Config { budget, ..Config::default() });
    let source: Arc<dyn Source> = Arc::new(Unopened);
    (0..10_000).for_each(|id| writeback.wrote(id, 0..1, || source.clone()));
    let mut round = 0;
    criterion.bench_function(name, |bencher| {
        bencher.iter(|| {
            round += 1;
            action(&writeback, black_box(round), &|| source.clone());
        });
    });
}

fn main() {
    let criterion = &mut Criterion::default().configure_from_args();
    measure(criterion, "append", |writeback, round, source| {
        writeback.wrote(1, round * 200..(round + 1) * 200, source)
    });
    measure(criterion, "write to one of many files", |writeback, round, source| {
        writeback.wrote(round * 7919 % 10_000, 0..100, source);
    });
    measure(criterion, "write among 50,000 ranges", |writeback, round, source| {
        let offset = round * 7919 % 50_000 * 8192;
        writeback.wrote(1, offset..offset + 4096, source);
    });
    measure(criterion, "write and delete a new file", |writeback, round, source| {
        writeback.wrote(10_000 + round, 0..100, source);
        writeback.discard(10_000 + round);
    });
    measure(criterion, "throttle", |writeback, _, _| _ = black_box(writeback.throttle(200)));
    criterion.final_summary();
}
