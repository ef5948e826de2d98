//! A build executor's loop: one mount, and no remount between actions.
//!
//! The workspace is the lower layer, and its inputs are hard links into a cache. Each action runs
//! in the overlay, so it cannot harm the cache, and its outputs are then folded into the workspace.
//!
//! Run it with a new directory: `cargo run --example executor -- /tmp/executor`

use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use fuse_overlay::{Mount, Options, SharedLower};

fn main() -> Result<(), Box<dyn Error>> {
    let home = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: executor NEW_DIRECTORY")?);
    let [cache, workspace, upper, work, merged] =
        ["cache", "workspace", "upper", "work", "merged"].map(|name| home.join(name));
    [&home, &cache, &workspace, &upper, &work, &merged].into_iter().try_for_each(fs::create_dir)?;
    let mount = Mount::new(&Options::new().lower(&workspace).upper(upper).work(work), &merged)?;

    for action in 1..=3 {
        let input = PathBuf::from(format!("input{action}"));
        fs::write(cache.join(&input), format!("line {action}\n"))?;
        fs::hard_link(cache.join(&input), workspace.join(&input))?;
        mount.refresh(std::slice::from_ref(&input))?;

        // A careless action, which also writes to its input.
        let script = r#"cat "$0" >>output; echo scribble >>"$0""#;
        let status =
            Command::new("sh").args(["-ec", script]).arg(&input).current_dir(&merged).status()?;
        println!("action {action}: {status}");
        for change in mount.changes()? {
            println!("  {:?} {}", change.kind, change.path.display());
        }

        mount.apply(SharedLower::Refuse)?;
        assert_eq!(fs::read_to_string(cache.join(&input))?, format!("line {action}\n"));
    }

    mount.unmount()?;
    mount.drain(None)?;
    print!("{}", fs::read_to_string(workspace.join("output"))?);
    Ok(())
}
