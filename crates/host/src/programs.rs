//! Finding other programs.

use std::env;
use std::path::PathBuf;

use rustix::fs::{Access, access};

/// Looks for a program on PATH. Unlike `execvp`, it takes a closed directory for one without it.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    env::split_paths(&path)
        .filter_map(|dir| std::path::absolute(dir.join(name)).ok())
        .find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
}
