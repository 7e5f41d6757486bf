//! Unwind tables and a stack walker.
