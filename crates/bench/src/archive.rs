//! The first use of a squashfs. tricklefs reads it itself, and the others through squashfuse.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use host::{Context, Result, ensure, find_program};
use rustix::mount::{UnmountFlags, unmount};

use crate::contender::{Contender, Family, SAMPLE};
use crate::sample::Sample;
use crate::workload::{self, MIB, NOISE, Scale, Tree, count_files, read_whole, timed};

const SOURCE: &str = "archived";
const IMAGE: &str = "image.sqsh";

fn run(names: &[&str], arguments: &[&str]) -> Result<()> {
    let program = names.iter().find_map(|name| find_program(name));
    let mut command =
        Command::new(program.with_context(|| format!("{} is not installed", names[0]))?);
    // A daemon would keep a pipe open.
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let status = command.status()?;
    ensure!(status.success(), Other, "{} has failed ({status})", names[0]);
    Ok(())
}

/// Packs a tree of files that compress to about half, with gzip, as Apptainer does.
pub fn make_image(scale: Scale) -> Result<()> {
    let text: Vec<u8> = NOISE.iter().map(|byte| b'a' + byte % 16).collect();
    let start = std::cell::Cell::new(0);
    fs::create_dir(SOURCE)?;
    Tree::lower(scale).create(SOURCE.as_ref(), |file| {
        let size = rustix::fs::fstat(file)?.st_size as usize;
        start.set((start.get() + size + 1) % (text.len() - size));
        file.write_all_at(&text[start.get()..][..size], 0)
    })?;
    let packed = run(&["mksquashfs"], &[SOURCE, IMAGE, "-comp", "gzip"]);
    workload::remove(SOURCE.as_ref())?;
    packed.and_then(|()| Ok(fs::File::open(IMAGE)?.sync_all()?))
}

/// Has `work` use a new mount of the image.
fn on_new_mount<T>(contender: &Contender, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    if contender.family == Family::Tricklefs {
        return work(&contender.mount(IMAGE)?.inputs);
    }
    let lower = format!("{SAMPLE}/squashfuse");
    fs::create_dir_all(&lower)?;
    run(&["squashfuse_ll", "squashfuse"], &[IMAGE, &lower])?;
    let outcome = contender.mount(&lower).and_then(|mounted| work(&mounted.inputs));
    unmount(&lower, UnmountFlags::DETACH)?;
    outcome
}

pub fn measure(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let (files, mut buffer) = (Tree::lower(scale).files, vec![0; MIB]);
    let walk = on_new_mount(contender, |root| Ok(timed(|| count_files(root).map(drop))?))?;
    let read = on_new_mount(contender, |root| {
        let read = |index| read_whole(&Tree::path_of(root, index), &mut buffer);
        Ok(timed(|| (0..files).try_for_each(read))?)
    })?;
    Ok(vec![
        Sample::millis("archive_walk", format!("stat {files} files in a squashfs"), walk),
        Sample::millis("archive_read", format!("read {files} files in a squashfs"), read),
    ])
}
