//! The outcome of one check.

use std::io::{self, Read};

use host::{Result, child, ensure};
use nix::sched::CloneFlags;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Limit,
    Problem,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub verdict: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn new(check: &str, if_failed: Verdict, outcome: Result<String>) -> Self {
        let (verdict, (detail, remedy)) = match outcome {
            Ok(detail) => (Verdict::Ok, (detail, None)),
            Err(error) => (if_failed, error.into_parts()),
        };
        Self { check: check.to_owned(), verdict, detail, remedy }
    }
}

/// Runs checks in a child, which may enter namespaces and start threads.
pub fn in_child(checks: impl FnOnce() -> Vec<Finding>) -> Result<Vec<Finding>> {
    let (mut reader, writer) = io::pipe()?;
    let report = move || u8::from(serde_json::to_writer(writer, &checks()).is_err());
    let examiner = child::spawn(CloneFlags::empty(), report)?;
    let mut json = Vec::new();
    reader.read_to_end(&mut json)?;
    let status = child::wait(examiner)?;
    ensure!(status == 0, Other, "a check ended with status {status}");
    Ok(serde_json::from_slice(&json)?)
}
