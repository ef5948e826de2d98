//! The modules import in one direction only, in the order of docs/architecture.md.

use std::path::{Path, PathBuf};

/// Each may import only from those after it.
const ORDER: &str = "internals restart mount tools fuse ops overlay quota durability tree node lower upper \
                     listing base ids ino options saved fds cache sync sys";

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        _ if path.ends_with("tests") || path.ends_with("tests.rs") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn no_module_imports_from_one_above_it() {
    let order: Vec<_> = ORDER.split_whitespace().collect();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in sources(&root).iter().filter(|file| !file.ends_with("lib.rs")) {
        let top = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap());
        let module = top.file_stem().unwrap().to_str().unwrap();
        let rank = order.iter().position(|name| *name == module);
        let rank = rank.unwrap_or_else(|| panic!("{module} has no place in the order"));
        let text = std::fs::read_to_string(file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for path in code.flat_map(|line| line.split("crate::").skip(1)) {
            let imported = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(!order[..rank].contains(&imported), "{file:?} imports from {imported}");
        }
    }
}
