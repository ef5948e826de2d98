//! The scenarios in which containers on a shared kernel stall.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use host::Result;
use rustix::fs::{Advice, fadvise};
use terminal::output;

use crate::contender::{Contender, Family, Mounted, SAMPLE, await_daemons, daemon_memory};
use crate::sample::{Sample, Unit, Value, median};
use crate::workload::{
    EMPTY, MIB, NOISE, Scale, TREE, fill, in_parallel, joined, timed, unwritten_below,
    unwritten_bytes,
};

pub fn storm(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    const MOUNTS: usize = 10;
    /// The neighbour is watched for at least this long, so that a quick unmount has samples too.
    const SHORTEST_WATCH: Duration = Duration::from_millis(200);
    let mounts = (0..MOUNTS).map(|_| contender.mount(EMPTY)).collect::<Result<Vec<_>>>()?;
    let journal = fill(&Path::new(SAMPLE).join("journal"), 4096)?;
    journal.sync_all()?;
    let neighbour_size = scale.of(64 * MIB);
    let neighbour = fill(&Path::new(SAMPLE).join("neighbour"), neighbour_size)?;
    for mounted in &mounts {
        fill(&mounted.path.join("data"), scale.of(16 * MIB))?;
    }
    let neighbour_before = unwritten_bytes(&neighbour);

    let (stop, stopped) = mpsc::channel::<()>();
    let (unmounts, finished, commits) = std::thread::scope(|scope| {
        let watcher = scope.spawn(move || commit_until(&stopped, journal));
        let _stop = stop;
        let start = Instant::now();
        let unmounts = in_parallel(&mounts, Mounted::unmount)?;
        await_daemons()?;
        let finished = start.elapsed();
        std::thread::sleep(SHORTEST_WATCH.saturating_sub(finished));
        drop(_stop);
        io::Result::Ok((unmounts, finished, joined(watcher)?))
    })?;

    let left: io::Result<u64> = mounts.iter().map(|mounted| unwritten_below(&mounted.upper)).sum();
    let forced =
        neighbour_before.and_then(|before| Ok(before.saturating_sub(unwritten_bytes(&neighbour)?)));
    let mebibytes = |bytes: io::Result<u64>| {
        bytes.map_or(Value::UNCOUNTED, |bytes| Value::Measured(bytes as f64 / MIB as f64))
    };
    let slowest = |times: Vec<Duration>| times.into_iter().max().unwrap_or_default();
    let durable = Value::until_durable(&left, finished);
    let (unwritten, forced) = (mebibytes(left), mebibytes(forced));
    Ok(vec![
        Sample::millis("unmount", format!("slowest of {MOUNTS} unmounts"), slowest(unmounts)),
        Sample::new("durable", "until their data is on disk", Unit::Millis, durable),
        Sample::new("unwritten", "data left unwritten", Unit::Mebibytes, unwritten),
        Sample::millis("neighbour_fsync", "neighbour's slowest fsync", slowest(commits)),
        Sample::new("neighbour_forced", "neighbour's data forced out", Unit::Mebibytes, forced),
    ])
}

/// A database beside the mounts: it appends 4 KiB and waits for the disk, every 5 ms.
fn commit_until(stopped: &Receiver<()>, mut journal: File) -> io::Result<Vec<Duration>> {
    let mut waits = Vec::new();
    while stopped.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
        journal.write_all(&NOISE[..4096])?;
        waits.push(timed(|| journal.sync_data())?);
    }
    Ok(waits)
}

pub fn replace(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let mounted = contender.mount(EMPTY)?;
    let (old, new, size) =
        (mounted.path.join("old"), mounted.path.join("new"), scale.of(128 * MIB));
    fill(&old, 4096)?.sync_all()?;
    let written = timed(|| fill(&new, size).map(drop))?;
    let renamed = timed(|| fs::rename(&new, &old))?;
    // Spares the contenders that flush from writing what nobody needs.
    fs::remove_file(&old)?;
    Ok(vec![
        Sample::millis("stream", format!("write {}", output::size(size as u64)), written),
        Sample::millis("rename", "rename it over an old file", renamed),
    ])
}

pub fn loggers(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    const LOGGERS: usize = 4;
    let mounted = contender.mount(EMPTY)?;
    let lines = scale.of(1000);
    let log = |name: String, drop_cache: bool| {
        let mut file = File::options().append(true).create(true).open(mounted.path.join(name))?;
        let took = timed(|| {
            for _ in 0..lines {
                file.write_all(&NOISE[..200])?;
                if drop_cache {
                    fadvise(&file, 0, None, Advice::DontNeed)?;
                }
            }
            io::Result::Ok(())
        })?;
        Ok(took.div_f64(lines as f64))
    };
    let appended = log("plain".to_owned(), false)?;
    let dropping = in_parallel(0..LOGGERS, |index| log(format!("log{index}"), true))?;
    let slowest = dropping.into_iter().max().unwrap_or_default();
    Ok(vec![
        Sample::micros("append", "append a 200-byte line", appended),
        Sample::micros("logger", format!("with fadvise, {LOGGERS} at once"), slowest),
    ])
}

pub fn mounts(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let count = scale.of(1000);
    let mut mounts = Vec::new();
    for _ in 0..count {
        let mounted = contender.mount(TREE)?;
        fill(&mounted.path.join("hostname"), 16)?;
        mounts.push(mounted);
    }
    let tenth = count.div_ceil(10);
    let typical = |mounts: &[Mounted]| {
        let times: Vec<f64> = mounts.iter().map(|mounted| mounted.took.as_secs_f64()).collect();
        Duration::from_secs_f64(median(&times))
    };
    let (first, last) = (typical(&mounts[..tenth]), typical(&mounts[count - tenth..]));
    let mut samples = vec![
        Sample::millis("mount_first", format!("mount, first {tenth} of {count}"), first),
        Sample::millis("mount_last", format!("mount, last {tenth} of {count}"), last),
    ];
    let memory = match contender.family {
        Family::Tricklefs | Family::FuseOverlayfs => Some(daemon_memory()? as f64 / count as f64),
        _ => None,
    };
    let unmounted = timed(|| mounts.iter().try_for_each(|mounted| mounted.unmount().map(drop)))?;
    samples.push(Sample::millis("teardown", format!("unmount all {count}"), unmounted));
    samples.extend(memory.map(|kib| {
        Sample::new("memory", "daemon memory per mount", Unit::Kibibytes, Value::Measured(kib))
    }));
    Ok(samples)
}
