//! Fetching an image with skopeo, which knows the user's logins, mirrors and trust policy.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use host::{Context, Result, ensure};

const LAYOUT: &str = "layout";

/// skopeo refuses `NAME:TAG@DIGEST`, in which the digest alone counts.
fn without_needless_tag(reference: &str) -> String {
    let Some((name, digest)) = reference.split_once('@') else { return reference.into() };
    let untagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    format!("{}@{digest}", untagged.map_or(name, |(name, _)| name))
}

/// Returns the path of an OCI layout inside `scratch`.
pub fn pull(reference: &str, scratch: &Path) -> Result<PathBuf> {
    let layout = scratch.join(LAYOUT);
    let mut skopeo = Command::new(host::find_program("skopeo").context(
        "fetching from a registry needs skopeo, which is not installed; \
         install it, or give the output of `podman save` or `docker save`",
    )?);
    let mut destination = OsString::from("oci:");
    // skopeo ends the path at the first colon.
    if layout.as_os_str().as_encoded_bytes().contains(&b':') {
        skopeo.current_dir(scratch);
        destination.push(LAYOUT);
    } else {
        destination.push(&layout);
    }
    destination.push(":image");
    // A layout cannot hold signatures. The policy has checked them by then.
    skopeo.args(["copy", "--remove-signatures", &without_needless_tag(reference)]).arg(destination);
    let progress = if io::stderr().is_terminal() { io::stderr().into() } else { Stdio::null() };
    let output =
        skopeo.stdin(Stdio::null()).stdout(progress).output().context("cannot run skopeo")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        Other,
        "skopeo failed ({}): {}",
        output.status,
        complaint.trim()
    );
    Ok(layout)
}
