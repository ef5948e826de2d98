//! Images that are served where they are, and need no cache: a squashfs, or a SIF.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use archive::sif::Sif;
use archive::{Archive, Kind};
use host::fs::Handle;
use host::{Context, Result, ensure};
use layer::View;
use serde_json::value::RawValue;

use crate::digest::Digest;
use crate::image::{Image, Process, Unpacked};
use crate::json;
use crate::source::{Blob, Source, cannot_use};

/// Where Apptainer and Singularity keep an image's settings.
const ENVIRONMENT: &str = ".singularity.d/env";
const RUNSCRIPT: &str = ".singularity.d/runscript";
/// In a SIF that was built from an OCI image: the `config` of that one.
const OCI_CONFIG: &str = "oci-config.json";

/// The image that `reference` names, or `None` if that is of a kind that needs a [`Cache`](crate::Cache).
pub fn load_in_place(reference: &OsStr) -> Result<Option<Unpacked>> {
    Source::parse(reference).and_then(|source| load(&source)).with_context(|| cannot_use(reference))
}

pub fn load(source: &Source) -> Result<Option<Unpacked>> {
    let Source::Path { path, name } = source else { return Ok(None) };
    if !path.is_file() {
        return Ok(None);
    }
    let file = Arc::new(Handle::open_root_or_file(path)?);
    let config = match Kind::of_file(&file)? {
        Kind::Squashfs => None,
        Kind::Sif => Sif::read(&file)?.document(OCI_CONFIG)?,
        Kind::Compressed(_) | Kind::Tar => return Ok(None),
    };
    ensure!(name.is_none(), InvalidInput, "it holds one image, which has no name";
        "give the path alone");
    let archive = Archive::open(&file, false, &Arc::default(), 0)?;
    let config = config.map(|content| {
        let label = format!("its {OCI_CONFIG}");
        Blob { label, content: Ok(content), digest: None }.read(|text: Box<RawValue>| {
            let process = Process::of(&json::parse(text.get().as_bytes())?)?;
            Ok((process, format!(r#"{{"config":{text}}}"#)))
        })
    });
    let (process, configuration) = config.transpose()?.unwrap_or_default();
    let mut view = View::default();
    view.put_on_top(path.clone(), archive.root)?;
    let process = with_apptainers_settings(process, &view)?;
    let image = Image::new(
        source.reference(),
        vec![Digest::of_squashfs(archive.id)],
        process,
        configuration,
    );
    Ok(Some(Unpacked { image, lowers: vec![path.clone()], locks: Vec::new() }))
}

/// Apptainer runs an image as its caller, and its runscript stands for the entrypoint and the command.
fn with_apptainers_settings(mut process: Process, tree: &View) -> Result<Process> {
    let find = |path| tree.find(Path::new(path)).map(|found| found.map(|it| it.stat));
    if find(ENVIRONMENT)?.is_some() {
        process.environment_scripts = format!("/{ENVIRONMENT}");
        process.user.clear();
    }
    if find(RUNSCRIPT)?.is_some_and(|script| script.perm & 0o111 != 0) {
        (process.entrypoint, process.command) = (Vec::new(), vec![format!("/{RUNSCRIPT}")]);
    }
    Ok(process)
}
