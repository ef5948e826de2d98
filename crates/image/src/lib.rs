//! Container images as directories that an overlay can take for its lower layers.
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
mod layer;
mod limits;
mod source;
mod stream;

pub use cache::{Cache, CachedLayer, Progress, Prune, Pull, Unpacked, Use, is_cached_layer};
pub use host::{Error, ErrorKind};
pub use image::{Image, Process};
pub use layer::{Owners, recorded_owner};
