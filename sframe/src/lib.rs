//! Unwind tables and a stack walker.

pub mod abi;
pub mod stack;
