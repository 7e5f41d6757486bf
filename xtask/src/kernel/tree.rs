//! A developer's own kernel build tree.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure, Context, Result};
use xshell::{Cmd, Shell};

use super::compilers::Compilers;
use crate::arch::Arch;
use crate::setup::cache;
use crate::setup::root::Root;

const MODULE_OPTIONS: &str = include_str!("../../../kconfig/module.config");
const GUEST_OPTIONS: &str = include_str!("../../../kconfig/guest.config");

/// The contents of a `.config`.
pub struct Config(pub String);

impl Config {
    fn read(dir: &Path) -> Result<Config> {
        let text = fs::read_to_string(dir.join(".config")).with_context(|| {
            format!(
                "--kernel takes `stock` or a kernel build tree, but {} has no .config",
                dir.display()
            )
        })?;
        Ok(Config(text))
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        let value = |line| {
            str::strip_prefix(line, "CONFIG_")?
                .strip_prefix(name)?
                .strip_prefix('=')
        };
        self.0
            .lines()
            .find_map(value)
            .map(|value| value.trim_matches('"'))
    }

    fn arch(&self) -> Result<Arch> {
        match (self.value("X86_64"), self.value("ARM64")) {
            (Some(_), _) => Ok(Arch::X86_64),
            (_, Some(_)) => Ok(Arch::Aarch64),
            _ => bail!("the kernel is configured for neither x86-64 nor aarch64"),
        }
    }

    /// The lines of `kconfig/` that the module or the workbench needs, and that this lacks.
    fn missing(&self, arch: Arch) -> Vec<&'static str> {
        let machine = match arch {
            Arch::X86_64 => include_str!("../../../kconfig/x86_64.config"),
            Arch::Aarch64 => include_str!("../../../kconfig/aarch64.config"),
        };
        [MODULE_OPTIONS, GUEST_OPTIONS, machine]
            .into_iter()
            .flat_map(str::lines)
            .filter(|line| line.starts_with("CONFIG_") && !self.0.lines().any(|own| own == *line))
            .collect()
    }
}

/// A tree that is configured and built well enough to boot and to build the module against.
pub struct Tree {
    dir: PathBuf,
    arch: Arch,
    compilers: Compilers,
}

impl Tree {
    pub fn arch_of(dir: &Path) -> Result<Arch> {
        Config::read(dir)?.arch()
    }

    pub fn open(root: &Root, dir: &Path) -> Result<Tree> {
        let config = Config::read(dir)?;
        let (dir, arch) = (dir.canonicalize()?, config.arch()?);
        let missing = config.missing(arch);
        ensure!(
            missing.is_empty(),
            "the kernel in {} lacks {}; merge the fragments in kconfig/ and rebuild it",
            dir.display(),
            missing.join(", ")
        );
        for file in [image_file(arch), "Module.symvers", "rust/libkernel.rmeta"] {
            ensure!(
                dir.join(file).exists(),
                "{} has no {file}; run make in it first",
                dir.display()
            );
        }
        let compilers = Compilers::find(root, &dir, &config)?;
        Ok(Tree {
            dir,
            arch,
            compilers,
        })
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join(image_file(self.arch))
    }

    pub fn name(&self) -> String {
        format!(
            "tree-{}-{}",
            self.arch,
            cache::digest(&[&self.dir.to_string_lossy()])
        )
    }

    pub fn make<'a>(&self, root: &'a Root, sh: &'a Shell) -> Cmd<'a> {
        let make = if self.compilers.are_in_root {
            let source = self.dir.join("source").canonicalize().ok();
            let dirs = source
                .iter()
                .filter(|source| **source != self.dir)
                .chain([&self.dir]);
            dirs.fold(root.enter(sh), |entry, dir| entry.share(dir))
                .command("make")
        } else {
            sh.cmd("make")
        };
        make.arg(format!("KDIR={}", self.dir.display()))
            .arg(format!("ARCH={}", self.arch.kbuild()))
            .args(&self.compilers.variables)
    }
}

fn image_file(arch: Arch) -> &'static str {
    match arch {
        Arch::X86_64 => "arch/x86/boot/bzImage",
        Arch::Aarch64 => "arch/arm64/boot/Image",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_does_not_stand_in_for_a_built_in_option() {
        let all = [
            MODULE_OPTIONS,
            GUEST_OPTIONS,
            include_str!("../../../kconfig/x86_64.config"),
        ]
        .concat();
        assert_eq!(Config(all.clone()).missing(Arch::X86_64), [""; 0]);
        let config = Config(
            all.replace("VIRTIO_PCI=y", "VIRTIO_PCI=m")
                .replace("CONFIG_RUST=y", ""),
        );
        assert_eq!(
            config.missing(Arch::X86_64),
            ["CONFIG_RUST=y", "CONFIG_VIRTIO_PCI=y"]
        );
    }
}
