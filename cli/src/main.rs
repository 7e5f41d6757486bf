//! The `sframe` command.

fn main() {}
