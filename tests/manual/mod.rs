//! The manual is true.

mod architecture;
mod guides;
mod links;
mod reference;
mod semantics;

use std::path::{Path, PathBuf};

use crate::harness::{list, read};

fn top() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Their paths from the top of the checkout.
fn pages() -> Vec<String> {
    let inside =
        |dir: String| list(top().join(&dir)).into_iter().map(move |it| format!("{dir}/{it}"));
    let docs = inside("docs".into()).flat_map(inside).filter(|page| page.ends_with(".md"));
    docs.chain(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(Into::into)).collect()
}

fn text_of(page: &str) -> String {
    read(top().join(page))
}
