//! The module must load on a mainline kernel, so it may import no symbol that only Debian exports.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{ensure, Result};

use crate::arch::Arch;
use crate::build;
use crate::kernel::Kernel;
use crate::setup::root::Root;
use crate::setup::stock::{Release, Series};

pub fn check(root: &Root, arch: Arch) -> Result<()> {
    let kernel = Kernel::stock(root, arch)?;
    let debian_only = debian_exports(&Release::get(root, Series::newest())?.patches())?;
    let offenders = |module: &Path| -> Result<Vec<String>> {
        let sh = build::shell()?;
        let nm = root
            .enter(&sh)
            .command("llvm-nm-19")
            .args(["--undefined-only", "--just-symbol-name"]);
        let imports = nm.arg(module).read()?;
        Ok(imports
            .lines()
            .filter(|name| debian_only.contains(*name))
            .map(str::to_owned)
            .collect())
    };

    let control = offenders(&super::faulty_module(root, &kernel)?)?;
    ensure!(
        control == ["task_work_add"],
        "the check misses the faulty module's task_work_add"
    );
    let found = offenders(&build::module(root, arch, &kernel)?)?;
    ensure!(found.is_empty(), "it imports {}", found.join(", "));
    Ok(())
}

/// The symbols that the patches in `dir` export, and that were not exported before.
fn debian_exports(dir: &Path) -> Result<BTreeSet<String>> {
    let sh = build::shell()?;
    let (mut added, mut removed) = (BTreeSet::new(), BTreeSet::new());
    for name in sh.read_file(dir.join("series"))?.lines().map(str::trim) {
        if name.is_empty() || name.starts_with('#') {
            continue;
        }
        let patch = sh.read_binary_file(dir.join(name))?;
        for line in String::from_utf8_lossy(&patch).lines() {
            added.extend(line.strip_prefix('+').and_then(exported));
            removed.extend(line.strip_prefix('-').and_then(exported));
        }
    }
    Ok(&added - &removed)
}

/// The symbol in a line such as `EXPORT_SYMBOL_NS_GPL(symbol, "NAMESPACE");`.
fn exported(line: &str) -> Option<String> {
    let (_, arguments) = line.trim().strip_prefix("EXPORT_")?.split_once('(')?;
    arguments.split([',', ')']).next().map(str::to_owned)
}
