//! Tracks dirty files and makes them durable on a budget.

/// How fast dirty data may go to the disk.
#[derive(Clone, Debug, Default)]
pub struct Budget {}
