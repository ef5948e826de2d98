//! The scenarios of a machine that runs many containers of one image.

use std::fs::{self, File};
use std::io;

use host::Result;

use crate::contender::{Contender, Family, Mounted, daemon_memory};
use crate::sample::{Sample, Unit, Value};
use crate::workload::{
    LIBRARIES, LIBRARY_COUNT, MIB, Scale, TREE, Tree, count_files, in_parallel, read_whole, remove,
    timed,
};

/// With more jobs than processors, none is spare for a daemon to poll on.
pub fn crowd(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let count = 3 * std::thread::available_parallelism().map_or(1, usize::from);
    let mounts = (0..count).map(|_| contender.mount(TREE)).collect::<Result<Vec<_>>>()?;
    let job = |mounted: &Mounted| {
        count_files(&mounted.inputs)?;
        let mut buffer = vec![0; MIB];
        for index in 0..scale.of(1000) {
            read_whole(&Tree::path_of(&mounted.inputs, index), &mut buffer)?;
        }
        let outputs = mounted.path.join("outputs");
        fs::create_dir(&outputs)?;
        Tree { files: scale.of(200) }.create(&outputs, |_| Ok(()))?;
        remove(&outputs)
    };
    let took = timed(|| in_parallel(&mounts, job).map(drop))?;
    Ok(vec![Sample::millis("crowd", format!("{count} jobs at once"), took)])
}

/// The lower's own pages are left out, since the machine has them once whoever serves them.
pub fn density(contender: &Contender, _: Scale) -> Result<Vec<Sample>> {
    const MOUNTS: usize = 8;
    let mounts = (0..MOUNTS).map(|_| contender.mount(LIBRARIES)).collect::<Result<Vec<_>>>()?;
    let mut cached = Vec::new();
    for mounted in &mounts {
        for index in 0..LIBRARY_COUNT {
            let mut library = File::open(mounted.inputs.join(format!("lib{index}.so")))?;
            let mut buffer = vec![0; MIB];
            while io::Read::read(&mut library, &mut buffer)? > 0 {}
            cached.push(host::cached_bytes(&library));
        }
    }
    let daemons = match contender.family {
        Family::Tricklefs | Family::FuseOverlayfs => daemon_memory()? << 10,
        _ => 0,
    };
    let value = match cached.into_iter().sum::<io::Result<u64>>() {
        Ok(bytes) => Value::Measured((bytes + daemons) as f64 / (MOUNTS * MIB) as f64),
        Err(_) => Value::Unknown("counting cached pages needs cachestat, of Linux 6.5"),
    };
    Ok(vec![Sample::new("container_memory", "memory per container", Unit::Mebibytes, value)])
}
