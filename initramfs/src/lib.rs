//! What a guest's programs share with each other and with the host.
//!
//! The host leaves a job in the initramfs, under the paths in [`job`]. Init runs it once, and
//! talks to the host in [`protocol`] messages over a virtio port. The console is the kernel's
//! alone, so nothing that a job prints can pass for a kernel report or for a result.

#![forbid(unsafe_code)]

pub mod protocol;
pub mod relay;

/// The files that describe a job.
pub mod job {
    /// The command and its arguments, each ended by a zero byte.
    pub const COMMAND: &str = "/job/command";
    /// If it exists, the command gets a terminal of this size: `ROWS COLUMNS`.
    pub const TERMINAL: &str = "/job/terminal";
    /// If it exists, [`OUT`] is sent to the host when the command has ended.
    pub const RETURN_OUT: &str = "/job/return-out";
    /// If it exists, it is loaded before the command starts.
    pub const MODULE: &str = "/sframe_unwind.ko";
    /// The command's working folder.
    pub const OUT: &str = "/out";
}
