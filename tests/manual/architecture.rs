//! docs/dev/architecture.md names every crate, and modules import in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const PAGE: &str = include_str!("../../docs/dev/architecture.md");

/// From the crate's root.
type ModulePath = Vec<String>;
type Sources = BTreeMap<ModulePath, String>;

fn crates() -> Vec<PathBuf> {
    let all = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap();
    all.map(|entry| entry.unwrap().path()).collect()
}

/// The code of each module, without comments and tests.
fn read(path: &Path, module: ModulePath, sources: &mut Sources) {
    for file in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
        let (name, mut module) = (file.file_stem().unwrap().to_str().unwrap(), module.clone());
        module.extend((!["mod", "lib", "main"].contains(&name)).then(|| name.to_owned()));
        if name != "tests" && file.is_dir() {
            read(&file, module, sources);
        } else if name != "tests" {
            let text = fs::read_to_string(file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let code = code.filter(|line| !line.trim_start().starts_with("//"));
            sources.insert(module, code.collect::<Vec<_>>().join(" "));
        }
    }
}

/// Reads one path or tree of paths from the start of `text`, and returns the rest.
fn expand<'a>(mut text: &'a str, mut path: ModulePath, paths: &mut Vec<ModulePath>) -> &'a str {
    loop {
        text = text.trim_start();
        if text.starts_with('{') {
            while !text.starts_with('}') {
                text = expand(&text[1..], path.clone(), paths);
                text = &text[text.find([',', '}']).unwrap()..];
            }
            return &text[1..];
        }
        let end = text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len());
        match &text[..end] {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" | "" => {}
            name => path.push(name.into()),
        }
        let Some(rest) = text[end..].strip_prefix("::") else {
            paths.push(path);
            return &text[end..];
        };
        text = rest;
    }
}

/// Every path into the crate that the module's code spells out, in a `use` or anywhere else.
fn paths_in(module: &ModulePath, sources: &Sources) -> Vec<ModulePath> {
    let (code, mut paths) = (&sources[module], Vec::new());
    let children = sources.keys().filter_map(|it| it.split_last()).filter(|it| it.1 == module);
    for start in ["crate", "super", "self"].into_iter().chain(children.map(|it| &**it.0)) {
        for (at, _) in code.match_indices(&format!("{start}::")) {
            if !code[..at].ends_with(|it: char| it.is_alphanumeric() || "_:$".contains(it)) {
                expand(&code[at..], module.clone(), &mut paths);
            }
        }
    }
    // An exported macro has its name at the root, wherever it is defined.
    let is_macro =
        |name: &str| sources.values().any(|it| it.contains(&format!("macro_rules! {name} ")));
    paths.retain(|path| {
        !matches!(&path[..], [name] if is_macro(name)) && !path.contains(&"tests".into())
    });
    paths
}

/// The module that defines what `path` names, wherever that is exported again.
fn home(path: &[String], sources: &Sources) -> ModulePath {
    let length = (0..=path.len()).rfind(|&it| sources.contains_key(&path[..it])).unwrap();
    let module = path[..length].to_vec();
    let is_origin = |it: &ModulePath| it.last() == path.get(length) && it[..] != path[..=length];
    let origin =
        path.get(length).and_then(|_| paths_in(&module, sources).into_iter().find(is_origin));
    origin.map_or(module, |origin| home(&origin, sources))
}

/// Who imports from whom, among the modules of each folder. A part may use its folder's own items,
/// as the files of one type do, but not those of the crate's root.
fn imports(sources: &Sources) -> BTreeSet<(ModulePath, ModulePath)> {
    let mut imports = BTreeSet::new();
    for from in sources.keys() {
        for path in paths_in(from, sources) {
            let to = home(&path, sources);
            assert!(from.is_empty() || !to.is_empty(), "{from:?} has {path:?} from the root");
            if let Some(at) = from.iter().zip(&to).position(|(a, b)| a != b) {
                imports.insert((from[..=at].into(), to[..=at].into()));
            }
        }
    }
    imports
}

/// The imports that lie in a circle, or between two.
fn circles(sources: &Sources) -> BTreeSet<(ModulePath, ModulePath)> {
    let mut left = imports(sources);
    loop {
        let all = left.clone();
        left.retain(|(from, to)| {
            all.iter().any(|it| it.0 == *to) && all.iter().any(|it| it.1 == *from)
        });
        if left == all {
            return left;
        }
    }
}

fn sources_of(dir: &Path) -> Sources {
    let mut sources = Sources::new();
    read(&dir.join("src"), Vec::new(), &mut sources);
    sources
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    let found = crates().into_iter().flat_map(|dir| circles(&sources_of(&dir)));
    let found: Vec<_> = found.map(|(from, to)| [from.join("::"), to.join("::")]).collect();
    // A merged directory makes its files, and each of those keeps its directory.
    assert_eq!(found, [["lower::file", "lower::stack"], ["lower::stack", "lower::file"]]);
}

#[test]
fn no_spelling_hides_a_circle() {
    for code in [
        "use crate::{c, a::{self, B}};",
        "use super::super::a::B;",
        "fn f() { crate::a::g() }",
        "use crate::Exported;",
    ] {
        let modules = [("", "pub use a::Exported;"), ("a", "use crate::b;"), ("b", ""), ("c", "")];
        let modules = modules.into_iter().chain([("b inner", code)]);
        let split = |path: &str| path.split_whitespace().map(Into::into).collect();
        let sources = modules.map(|(path, code)| (split(path), code.into())).collect();
        assert_eq!(circles(&sources).len(), 2, "{code}");
    }
}

#[test]
fn the_page_has_every_crate_and_the_true_order_of_the_core() {
    for name in crates().iter().map(|dir| dir.file_name().unwrap().display()) {
        assert!(PAGE.contains(&format!("\n| `{name}` |")), "the page lacks the crate {name}");
    }
    let sources = sources_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuse-overlay"));
    let (_, list) = PAGE.split_once("\n## Inside `fuse-overlay`").unwrap();
    let rank = |name: &str| {
        let row = [format!("\n| `{name}/`"), format!("\n| `{name}.rs`")];
        row.iter().find_map(|row| list.find(row)).unwrap_or_else(|| panic!("the page lacks {name}"))
    };
    for (from, to) in imports(&sources).iter().filter(|(from, _)| from.len() == 1) {
        assert!(rank(&from[0]) < rank(&to[0]), "{from:?} imports from {to:?}, which is above it");
    }
}
