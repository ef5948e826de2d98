//! Every link leads somewhere, and every page has one from the README.

use std::path::Path;

use super::{pages, text_of, top};
use crate::harness::read;

/// As GitHub and most other viewers make them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().chars();
        let kept = kept.filter(|&it| it.is_alphanumeric() || " -_".contains(it));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    read(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let (text, path) = (text_of(&page), top().join(&page));
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !anchors(&target).contains(&anchor.into())
            {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_lists_every_page() {
    let readme = text_of("README.md");
    for page in pages().into_iter().filter(|page| page != "README.md") {
        assert!(readme.contains(&format!("]({page})")), "the README lacks {page}");
    }
}
