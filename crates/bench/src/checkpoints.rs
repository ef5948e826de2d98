//! A checkpoint and a restore of a large upper, beside the copy that other overlays need for that.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use host::{Result, ensure};

use crate::contender::{Contender, SAMPLE, await_daemons};
use crate::sample::Sample;
use crate::workload::{EMPTY, Scale, Tree, fill, timed};

const CHANGES: usize = 100;

fn time_of(command: &mut Command) -> Result<Duration> {
    timed(|| {
        let output = command.stdin(Stdio::null()).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), Other, "{}", complaint.trim_end());
        Ok(())
    })
}

/// Nine files in ten are empty, which saves room, and makes the copy quicker than it usually is.
fn fill_upper(upper: &Path, files: usize) -> Result<()> {
    for index in 0..files {
        let path = Tree::path_of(upper, index);
        path.parent().filter(|_| index % 20 == 0).map_or(Ok(()), fs::create_dir_all)?;
        fill(&path, if index % 10 == 0 { 3000 } else { 0 })?;
    }
    Ok(())
}

/// Files all over the tree are edited, added and replaced.
fn change(root: &Path, files: usize, round: &str) -> Result<()> {
    for step in 0..CHANGES {
        let path = Tree::path_of(root, step * files / CHANGES / 10 * 10);
        match step % 3 {
            0 => File::options().append(true).open(&path)?.write_all(round.as_bytes())?,
            1 => drop(fill(&path.with_extension(round), 3000)?),
            _ => fs::remove_file(&path).and_then(|()| fill(&path, 3000).map(drop))?,
        }
    }
    Ok(())
}

pub fn measure(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let (mounted, files) = (contender.mount(EMPTY)?, scale.of(100_000));
    let (upper, work) = (&mounted.upper, mounted.upper.with_file_name("work"));
    let program = std::env::current_exe()?;
    let live = |verb: &str, name: Option<&str>| {
        time_of(Command::new(&program).arg(verb).arg(&mounted.path).args(name))
    };
    let unmounted = |verb: &str, name: &str| {
        let mut command = Command::new(&program);
        command.args([verb, "--lower", EMPTY, "--upper"]).arg(upper).arg("--work").arg(&work);
        time_of(command.arg(name))
    };
    fill_upper(upper, files)?;
    live("refresh", None)?;
    live("checkpoint", Some("first"))?;
    change(&mounted.path, files, "live")?;
    live("sync", None)?;
    let on_mount = [live("checkpoint", Some("second"))?, live("restore", Some("first"))?];
    change(&mounted.path, files, "unmounted")?;
    mounted.unmount()?;
    await_daemons()?;
    let on_layers = [unmounted("checkpoint", "third")?, unmounted("restore", "first")?];
    let copy = time_of(Command::new("cp").arg("-a").arg(upper).arg(format!("{SAMPLE}/copy")))?;
    Ok(vec![
        Sample::millis("upper_copy", format!("cp -a an upper of {files} files"), copy),
        Sample::millis(
            "checkpoint_live",
            format!("checkpoint {CHANGES} changes to it"),
            on_mount[0],
        ),
        Sample::millis("restore_live", "take them back", on_mount[1]),
        Sample::millis("checkpoint_unmounted", "checkpoint, unmounted", on_layers[0]),
        Sample::millis("restore_unmounted", "take them back, unmounted", on_layers[1]),
    ])
}
