//! A file that appears under its name only once it is complete.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

/// Made at the first write, when the changes are known, so that it is never among them. It has no
/// name where the filesystem allows that, so that not even a kill leaves it behind.
pub struct Partial {
    staging: PathBuf,
    is_named: bool,
    file: Option<File>,
}

impl Partial {
    pub fn beside(target: &Path) -> Self {
        let staging = target.with_file_name(format!(".tricklefs-export.{}", std::process::id()));
        Self { staging, is_named: false, file: None }
    }

    /// Takes the place and the mode of what is at `target`.
    pub fn replace(mut self, target: &Path) -> io::Result<()> {
        let file = self.open()?;
        if let Ok(old) = fs::metadata(target) {
            file.set_permissions(old.permissions())?;
        }
        file.sync_all()?;
        let descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
        if !self.is_named {
            rustix::fs::linkat(CWD, descriptor, CWD, &self.staging, AtFlags::SYMLINK_FOLLOW)?;
            self.is_named = true;
        }
        fs::rename(&self.staging, target)?;
        self.is_named = false;
        Ok(())
    }

    fn open(&mut self) -> io::Result<&mut File> {
        let file = self.file.take().map_or_else(|| self.create(), Ok)?;
        Ok(self.file.insert(file))
    }

    fn create(&mut self) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        match rustix::fs::open(self.staging.with_file_name("."), flags, Mode::from_raw_mode(0o666))
        {
            Ok(nameless) if Path::new("/proc/self/fd").exists() => Ok(nameless.into()),
            _ => File::create_new(&self.staging).inspect(|_| self.is_named = true),
        }
    }
}

impl Write for Partial {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.open()?.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.is_named.then(|| fs::remove_file(&self.staging)) {
            log::warn!("cannot remove {}: {error}", self.staging.display());
        }
    }
}
