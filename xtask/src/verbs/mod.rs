//! One file for each verb. Each returns the exit code of xtask.

pub mod bench;
pub mod demo;
pub mod exec;
pub mod fuzz;
pub mod qemu_test;
pub mod run;
pub mod test;

use std::path::{Path, PathBuf};

use anyhow::{ensure, Result};

use crate::arch::Arch;
use crate::guest::image::{Image, Parts};
use crate::kernel::tree::Tree;
use crate::kernel::Kernel;
use crate::setup::root::Root;

/// The options that choose what boots.
#[derive(Default, clap::Args)]
pub struct Target {
    /// The guest's architecture [default: both for qemu-test and bench, else the host's]
    #[arg(long)]
    arch: Option<Arch>,
    /// `stock`, `debug` (KASAN, lockdep and more), or the path of a kernel build tree [default: stock]
    #[arg(long)]
    kernel: Option<PathBuf>,
}

impl Target {
    fn debug() -> Target {
        Target {
            arch: None,
            kernel: Some("debug".into()),
        }
    }

    fn tree(&self) -> Option<&Path> {
        let is_tree = |path: &&Path| !self.is_debug() && path.as_os_str() != "stock";
        self.kernel.as_deref().filter(is_tree)
    }

    fn is_debug(&self) -> bool {
        (self.kernel.as_ref()).is_some_and(|name| name.as_os_str() == "debug")
    }

    /// The architectures that the options name, or else `default`.
    fn arches(&self, default: &[Arch]) -> Result<Vec<Arch>> {
        let of_tree = self.tree().map(Tree::arch_of).transpose()?;
        if let (Some(asked), Some(built)) = (self.arch, of_tree) {
            ensure!(
                asked == built,
                "--arch is {asked}, but the kernel tree is for {built}"
            );
        }
        Ok(self
            .arch
            .or(of_tree)
            .map_or(default.to_vec(), |arch| vec![arch]))
    }

    fn one_arch(&self) -> Result<Arch> {
        Ok(self.arches(&[Arch::HOST])?[0])
    }

    fn image(&self, root: &Root, arch: Arch, parts: Parts) -> Result<Image> {
        // What is wrong with a tree is said before anything is built.
        match self.tree().map(|dir| Tree::open(root, dir)).transpose()? {
            Some(tree) => Image::build(root, arch, || Ok(Kernel::Tree(tree)), parts),
            None if self.is_debug() => {
                Image::build(root, arch, || Kernel::debug(root, arch), parts)
            }
            None => Image::build(root, arch, || Kernel::stock(root, arch), parts),
        }
    }
}
