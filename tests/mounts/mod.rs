//! What holds only for some mounts, or concerns their cost. The rest is in `behaviour`.

mod calls;
mod knowledge;
mod owners;
mod passthrough;
mod requests;
