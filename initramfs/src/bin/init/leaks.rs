//! On a kernel with kmemleak, unloads the module and looks for memory that nothing points to.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use rustix::io::Errno;

const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
/// kmemleak lists no younger object.
const MIN_AGE: Duration = Duration::from_secs(5);

/// Puts any leak into the kernel's log, under a header that fails the run.
pub fn report() -> Result<()> {
    if !Path::new(KMEMLEAK).exists() {
        return Ok(());
    }
    match rustix::system::delete_module(c"sframe_unwind", 0) {
        // A command may leave a recorder running.
        Ok(()) | Err(Errno::NOENT | Errno::WOULDBLOCK) => {}
        Err(error) => return Err(error).context("cannot unload the module"),
    }
    // An object counts as leaked once two scans have found it unreferenced and unchanged.
    let scan = || fs::write(KMEMLEAK, "scan").context("kmemleak has switched itself off");
    scan()?;
    thread::sleep(MIN_AGE);
    scan()?;
    let leaks = fs::read_to_string(KMEMLEAK)?;
    let header = (!leaks.is_empty()).then_some("BUG: kmemleak found a leak");
    for line in header.into_iter().chain(leaks.lines().take(200)) {
        fs::write("/dev/kmsg", format!("<3>{line}\n"))?;
    }
    Ok(())
}
