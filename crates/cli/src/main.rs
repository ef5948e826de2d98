//! The `tricklefs` command.

fn main() {}
