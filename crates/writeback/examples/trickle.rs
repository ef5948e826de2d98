//! Writes files at memory speed, and watches them become durable on a budget.
//!
//! `cargo run -p writeback --example trickle -- DIRECTORY FILES KIB_EACH [OPTION=VALUE]...`

use std::error::Error;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use writeback::{Budget, Config, Source, Writeback};

/// Good enough where nothing is renamed.
struct ByPath(PathBuf);

impl Source for ByPath {
    fn open(&self) -> io::Result<Option<Arc<dyn AsFd + Send + Sync>>> {
        Ok(Some(Arc::new(File::open(&self.0)?)))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [directory, files, kib_each, options @ ..] = arguments.as_slice() else {
        return Err("usage: trickle DIRECTORY FILES KIB_EACH [OPTION=VALUE]...".into());
    };
    let (directory, files, size) =
        (PathBuf::from(directory), files.parse::<u32>()?, kib_each.parse::<u64>()? << 10);
    let mut budget = Budget::default();
    for option in options {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        budget.set(name, value).map_err(|error| error.to_string())?;
    }
    println!("{budget}");

    let parent = directory.metadata()?;
    let writeback =
        Writeback::new(Config { budget, share_device: Some(parent.dev()), ..Config::default() });
    let (started, block) = (Instant::now(), vec![b'x'; 1 << 20]);
    for number in 0..files {
        let path = directory.join(format!("trickle-{number}"));
        let mut file = File::create_new(&path)?;
        let id = file.metadata()?.ino();
        writeback.changed(parent.ino(), || Arc::new(ByPath(directory.clone())));
        writeback.changed(id, || Arc::new(ByPath(path.clone())));
        for offset in (0..size).step_by(block.len()) {
            let length = (size - offset).min(block.len() as u64);
            file.write_all(&block[..length as usize])?;
            writeback.wrote(id, offset..offset + length, || Arc::new(ByPath(path.clone())));
            std::thread::sleep(writeback.throttle(length));
        }
    }
    println!("written after {:.2?}", started.elapsed());

    let barrier = writeback.barrier();
    loop {
        let progress = barrier.wait(Duration::from_millis(500))?;
        if progress.done {
            println!("durable after {:.2?}", started.elapsed());
            return Ok(());
        }
        println!("{} KiB in {} inodes to go", progress.bytes_left >> 10, progress.inodes_left);
    }
}
