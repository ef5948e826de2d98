//! What `check` asks of the checkpoints: that each could be restored.

use std::path::Path;

use host::{ErrorKind, Result};

use super::present::Present;
use crate::checkpoints::{Changes, Event};
use crate::overlay::Overlay;
use crate::tools::{Context, Problem, ProblemKind};
use crate::upper::{CHECKPOINTS_DIR, STATE_DIR};

/// With `gives_up`, it removes checkpoints whose log cannot be read, and those that lack data.
pub fn verify(overlay: &Overlay, gives_up: bool) -> Result<Vec<Problem>> {
    let (Some(work), Ok(upper)) = (overlay.options.work.as_ref(), overlay.tree.upper_layer())
    else {
        return Ok(Vec::new());
    };
    let (home, root) = (work.join(STATE_DIR).join(CHECKPOINTS_DIR), Path::new("/"));
    let problem =
        |path, detail| Problem { kind: ProblemKind::Checkpoint, path, detail, repaired: gives_up };
    if overlay.preserver.has_plan().doing("read the checkpoints of", root)? {
        let detail =
            "a restore or a discard did not finish; --repair or the next mount does that".into();
        return Ok(vec![Problem {
            kind: ProblemKind::Unfinished,
            path: home,
            detail,
            repaired: false,
        }]);
    }
    let verified = overlay.preserver.open(&overlay.quota, |store| {
        let (mut problems, mut broken) = (Vec::new(), Vec::<String>::new());
        if store.history.points.is_empty() {
            return Ok(problems);
        }
        let (mut history, present) = (store.history.clone(), Present::look(overlay, store)?.state(store));
        history.apply(Event::Changed(Changes::clone(&present.changes)));
        // A file's state begins at the point after the one that has another.
        let mut lost = std::collections::BTreeSet::new();
        for point in history.points.iter().rev() {
            lost.retain(|key| !point.back.contains_key(key));
            let name = &point.label.name;
            for key in store.lost(&history.head, &point.back).doing("read the checkpoints of", root)? {
                let detail = format!("the checkpoint {name:?} has lost the data of this file; --repair --force deletes those that have");
                problems.push(problem(upper.path.iter().chain(key.path().iter().skip(1)).collect(), detail));
                lost.insert(key);
            }
            broken.extend((!lost.is_empty()).then(|| name.clone()));
        }
        if gives_up && !broken.is_empty() {
            store.delete(broken, None).map_err(super::cannot_write)?;
        }
        Ok(problems)
    });
    match verified {
        Err(error) if error.kind() == ErrorKind::InvalidInput && error.io_error().is_none() => {
            gives_up
                .then(|| overlay.preserver.remove_all())
                .transpose()
                .map_err(super::cannot_write)?;
            Ok(vec![problem(home, error.to_string())])
        }
        verified => verified,
    }
}
