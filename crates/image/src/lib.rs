//! Container images as files that an overlay can take for its lower layers.
//!
//! ```no_run
//! use image_layers::{Cache, Owners, Pull};
//!
//! let cache = Cache::open("/var/cache/images".as_ref(), Owners::Recorded)?;
//! let unpacked = cache.load("debian.tar".as_ref(), Pull::IfMissing, &|_done, _total| ())?;
//! println!("{:?}, topmost first", unpacked.lowers);
//! # Ok::<(), image_layers::Error>(())
//! ```
//!
//! An [`Error`] names its cause, and the blob or file that has it.

mod cache;
mod digest;
mod image;
mod in_place;
mod json;
mod limits;
mod lower;
mod name;
mod save;
mod source;
mod spool;
mod stream;

pub use cache::{Cache, CachedLayer, Owners, Progress, Prune, Pull, Use, is_cached_layer};
pub use host::{Error, ErrorKind};
pub use image::{Image, Process, Unpacked};
pub use in_place::load_in_place;
#[doc(hidden)]
pub use lower::{locate_archive, view};
pub use name::Name;
pub use save::NewImage;
