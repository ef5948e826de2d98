//! The past states of the upper, kept beside it in the workdir. The upper itself stays whole.
//!
//! A checkpoint is a manifest of the upper's entries, and shares their data with the upper. Just before
//! an operation takes a content away, the [`Preserver`] makes an object of it: a link if the file is
//! being removed, and else a copy. That is on the disk before the change can be.
//!
//! | What | Where |
//! |---|---|
//! | States, and the differences between them | `entry`, `manifest`, `history`, `baseline` |
//! | The files in the workdir | `log`, `objects`, `absences`, all held by `store` |
//! | Finding what has changed | `store::scan` |
//! | Keeping old data | `store::preserve` |
//! | Going to another state | `store::converge` |
//! | Reading another state | `view` |

mod absences;
mod baseline;
mod entry;
mod history;
mod key;
mod log;
mod manifest;
mod objects;
mod places;
mod preserver;
mod store;
mod view;

pub use baseline::{changes as baseline_changes, write as write_baseline};
pub use entry::{Entry, WHITEOUT};
pub use history::{Cause, Event, History, Label};
pub use key::{Area, Key};
pub use manifest::{Changes, State};
pub use places::Places;
pub use preserver::{Preserver, Removal};
pub use store::{Found, Plan, Store, is_in_the_way};
pub use view::Contents;
