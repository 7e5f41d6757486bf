//! One file for each verb. Each returns the exit code of xtask.

pub mod exec;
pub mod qemu_test;
pub mod run;

use anyhow::Result;

use crate::arch::Arch;
use crate::guest::image::{Image, Parts};
use crate::kernel::Kernel;
use crate::setup::root::Root;

/// The options that choose what boots.
#[derive(Default, clap::Args)]
pub struct Target {
    /// The guest's architecture
    #[arg(long)]
    arch: Option<Arch>,
}

impl Target {
    /// The architectures that the options name, or else `default`.
    fn arches(&self, default: &[Arch]) -> Result<Vec<Arch>> {
        Ok(self.arch.map_or(default.to_vec(), |arch| vec![arch]))
    }

    fn one_arch(&self) -> Result<Arch> {
        Ok(self.arches(&[Arch::HOST])?[0])
    }

    fn image(&self, root: &Root, arch: Arch, parts: Parts) -> Result<Image> {
        Image::build(root, arch, || Kernel::stock(root, arch), parts)
    }
}
