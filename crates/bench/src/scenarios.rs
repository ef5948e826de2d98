//! The list of scenarios, and those that measure everyday work on files.

use std::fs::{self, FileTimes, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use host::{Result, ensure};

use crate::command::OwnCommand;
use crate::contender::{Contender, Family};
use crate::sample::Sample;
use crate::workload::{
    self, EMPTY, FILE_SIZES, MIB, SIZED, Scale, TREE, Tree, count_files, fill, read_whole, timed,
};
use crate::{archive, checkpoints, fleet, stalls};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Scenario {
    /// Ten mounts with new data unmount at once, beside a busy neighbour
    Storm,
    /// A large new file is renamed over an old one
    Replace,
    /// Loggers call fadvise(DONTNEED) after each line
    Loggers,
    /// Whole files of 1 byte to 100 KiB are read and written
    Files,
    /// A thousand mounts are live at once
    Mounts,
    /// A lower tree is listed and read
    Walk,
    /// A tree is written as tar would, and removed
    Unpack,
    /// Lower files are copied up by chmod
    CopyUp,
    /// Three jobs for each processor read and write at once, each on its own mount
    Crowd,
    /// Mounts of one image read its libraries, and their memory is counted
    Density,
    /// A squashfs is listed and read: by tricklefs itself, and by the others through squashfuse
    Archive,
    /// tricklefs takes and restores a checkpoint of a large upper, which `cp -a` also copies
    Checkpoint,
    /// The user's own command
    #[value(skip)]
    Command,
}

impl Scenario {
    pub fn name(self) -> String {
        self.to_possible_value().as_ref().map_or("command", |value| value.get_name()).to_owned()
    }

    pub fn needs_tree(self) -> bool {
        matches!(self, Self::Mounts | Self::Walk | Self::CopyUp | Self::Crowd)
    }

    /// These are by far the longest, and each of their figures covers much work already.
    pub fn is_long(self) -> bool {
        matches!(self, Self::Mounts | Self::Checkpoint)
    }

    /// A plain directory has no mounts, no copy-ups and no archives.
    pub fn applies_to(self, contender: &Contender) -> bool {
        if self == Self::Checkpoint {
            return contender.family == Family::Tricklefs;
        }
        contender.family != Family::Plain
            || !matches!(
                self,
                Self::Storm | Self::Mounts | Self::CopyUp | Self::Density | Self::Archive
            )
    }

    pub fn measure(
        self,
        contender: &Contender,
        scale: Scale,
        command: Option<&OwnCommand>,
    ) -> Result<Vec<Sample>> {
        let measure = match self {
            Self::Storm => stalls::storm,
            Self::Replace => stalls::replace,
            Self::Loggers => stalls::loggers,
            Self::Mounts => stalls::mounts,
            Self::Files => files,
            Self::Walk => walk,
            Self::Unpack => unpack,
            Self::CopyUp => copy_up,
            Self::Crowd => fleet::crowd,
            Self::Density => fleet::density,
            Self::Archive => archive::measure,
            Self::Checkpoint => checkpoints::measure,
            Self::Command => return command.map_or(Ok(Vec::new()), |it| it.measure(contender)),
        };
        measure(contender, scale)
    }
}

fn mean(count: usize, work: impl FnMut(usize) -> std::io::Result<()>) -> Result<Duration> {
    Ok(timed(|| (0..count).try_for_each(work))?.div_f64(count as f64))
}

fn files(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let mounted = contender.mount(SIZED)?;
    let mut buffer = vec![0; MIB];
    let mut samples = Vec::new();
    for (_, name, size) in FILE_SIZES {
        let path = mounted.inputs.join(name);
        // The first read fills the cache, and makes the second fetch a new atime.
        mean(2, |_| read_whole(&path, &mut buffer))?;
        let each = mean(scale.of(1000), |_| read_whole(&path, &mut buffer))?;
        let title = format!("read a warm {size} file");
        samples.push(Sample::micros(format!("read_{name}"), title, each));
    }
    for (bytes, name, size) in FILE_SIZES {
        let write = |index| fill(&mounted.path.join(format!("{name}-{index}")), bytes).map(drop);
        let each = mean(scale.of(200), write)?;
        let title = format!("write a new {size} file");
        samples.push(Sample::micros(format!("write_{name}"), title, each));
    }
    Ok(samples)
}

fn walk(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let mounted = contender.mount(TREE)?;
    let files = Tree::lower(scale).files;
    let list = || {
        let found = count_files(&mounted.inputs)?;
        ensure!(found == files, Other, "the mount shows {found} of {files} files");
        Ok(())
    };
    let mut buffer = vec![0; MIB];
    let mut read = || {
        (0..files)
            .try_for_each(|index| read_whole(&Tree::path_of(&mounted.inputs, index), &mut buffer))
    };
    Ok(vec![
        Sample::millis("walk_first", format!("stat {files} files, first time"), timed(list)?),
        Sample::millis("walk_again", format!("stat {files} files again"), timed(list)?),
        Sample::millis("read_first", format!("read {files} files, first time"), timed(&mut read)?),
        Sample::millis("read_again", format!("read {files} files again"), timed(&mut read)?),
    ])
}

fn unpack(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let mounted = contender.mount(EMPTY)?;
    let (tree, root) = (Tree { files: scale.of(1000) }, mounted.path.join("unpacked"));
    fs::create_dir(&root)?;
    let unpacked = timed(|| {
        tree.create(&root, |file| {
            file.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH))?;
            file.set_permissions(Permissions::from_mode(0o644))
        })
    })?;
    let removed = timed(|| workload::remove(&root))?;
    Ok(vec![
        Sample::millis("unpack", format!("unpack {} files", tree.files), unpacked),
        Sample::millis("remove", format!("remove {} files", tree.files), removed),
    ])
}

fn copy_up(contender: &Contender, scale: Scale) -> Result<Vec<Sample>> {
    let mounted = contender.mount(TREE)?;
    let chmod = |index| {
        fs::set_permissions(Tree::path_of(&mounted.path, index), Permissions::from_mode(0o755))
    };
    Ok(vec![Sample::micros("copy_up", "chmod a lower file", mean(scale.of(200), chmod)?)])
}
