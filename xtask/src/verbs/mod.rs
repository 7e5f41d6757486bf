//! One file for each verb. Each returns the exit code of xtask.

pub mod bench;
pub mod demo;
pub mod dist;
pub mod exec;
pub mod fuzz;
mod groups;
pub mod qemu_test;
pub mod run;
pub mod test;

use std::path::{Path, PathBuf};

use anyhow::{bail, ensure, Result};

use crate::arch::Arch;
use crate::guest::image::{Image, Parts};
use crate::guest::machine::Machine;
use crate::kernel::tree::Tree;
use crate::kernel::Kernel;
use crate::setup::debug::DebugKernel;
use crate::setup::root::Root;
use crate::setup::stock::{Series, Stock};

/// The options that choose what boots.
#[derive(Default, clap::Args)]
pub struct Target {
    /// The guest's architecture [default: both for qemu-test and bench, else the host's]
    #[arg(long)]
    arch: Option<Arch>,
    /// `stock`, a series of stock kernels such as `6.12`, `16k` (aarch64 with pages of 16 KiB),
    /// `debug` (KASAN, lockdep and more), `6.12-debug`, or the path of a kernel build tree [default: stock]
    #[arg(long, value_parser = Choice::parse)]
    kernel: Option<Choice>,
    /// Build the module on the stand-in for the `kernel` crate, even if the kernel has its own
    #[arg(long)]
    stand_in: bool,
    /// A machine other than the ordinary one
    #[arg(long)]
    machine: Option<Machine>,
}

#[derive(Clone)]
enum Choice {
    Stock(Series),
    Stock16k,
    Debug(Series),
    Tree(PathBuf),
}

impl Choice {
    fn parse(name: &str) -> Result<Choice> {
        for series in Series::all() {
            match name.strip_prefix(series.name()) {
                Some("") => return Ok(Choice::Stock(series)),
                Some("-debug") => return Ok(Choice::Debug(series)),
                _ => {}
            }
        }
        let known: Vec<_> = Series::all().map(Series::name).collect();
        ensure!(
            name.parse::<f32>().is_err() || Path::new(name).exists(),
            "the series are {}",
            known.join(", ")
        );
        Ok(match name {
            "stock" => Choice::Stock(Series::newest()),
            "16k" => Choice::Stock16k,
            "debug" => Choice::Debug(Series::newest()),
            path => Choice::Tree(path.into()),
        })
    }
}

impl Target {
    fn of(kernel: Choice) -> Target {
        Target {
            kernel: Some(kernel),
            ..Target::default()
        }
    }

    fn tree(&self) -> Option<&Path> {
        match &self.kernel {
            Some(Choice::Tree(dir)) => Some(dir),
            _ => None,
        }
    }

    fn is_debug(&self) -> bool {
        matches!(self.kernel, Some(Choice::Debug(_)))
    }

    /// The series of a kernel of the workbench's.
    fn series(&self) -> Series {
        match self.kernel {
            Some(Choice::Stock(series) | Choice::Debug(series)) => series,
            _ => Series::newest(),
        }
    }

    /// The architectures that the options name, or else `default`.
    fn arches(&self, default: &[Arch]) -> Result<Vec<Arch>> {
        let of_tree = self.tree().map(Tree::arch_of).transpose()?;
        let of_machine = self.machine.and_then(Machine::arch);
        let machine = self.machine.map_or("", Machine::name);
        let is_16k = matches!(self.kernel, Some(Choice::Stock16k));
        ensure!(
            !is_16k || self.machine != Some(Machine::Armv8),
            "--kernel 16k does not boot on --machine {machine}, which has no pages of 16 KiB"
        );
        let mut demands = [
            self.arch.map(|arch| (arch, format!("--arch is {arch}"))),
            of_tree.map(|arch| (arch, format!("the kernel tree is for {arch}"))),
            is_16k.then(|| (Arch::Aarch64, "--kernel 16k is for aarch64".into())),
            of_machine.map(|arch| (arch, format!("--machine {machine} is {arch}"))),
        ]
        .into_iter()
        .flatten();
        let Some((arch, first)) = demands.next() else {
            return Ok(default.to_vec());
        };
        if let Some((_, second)) = demands.find(|(other, _)| *other != arch) {
            bail!("{first}, but {second}");
        }
        Ok(vec![arch])
    }

    fn one_arch(&self) -> Result<Arch> {
        Ok(self.arches(&[Arch::HOST])?[0])
    }

    fn image(&self, root: &Root, arch: Arch, parts: Parts) -> Result<Image> {
        // What is wrong with a tree is said before anything is built.
        let tree = self.tree().map(|dir| Tree::open(root, dir)).transpose()?;
        if let Some((tree, machine)) = tree.as_ref().zip(self.machine) {
            machine.admit(&tree.config()?)?;
        }
        let series = self.series();
        let is_of_suite = series == Series::OF_SUITE;
        let kernel = || {
            let kernel = match (tree, &self.kernel) {
                (Some(tree), _) => Kernel::Tree(tree),
                (_, Some(Choice::Debug(_))) => Kernel::Debug(DebugKernel::get(root, arch, series)?),
                (_, Some(Choice::Stock16k)) => Kernel::Stock(Stock::get_16k(root)?),
                _ => Kernel::Stock(Stock::get(root, arch, series)?),
            };
            Ok(match self.stand_in && !is_of_suite {
                true => Kernel::StandIn(kernel.into()),
                false => kernel,
            })
        };
        let parts = Parts {
            is_of_suite,
            ..parts
        };
        Image::build(root, arch, kernel, parts)?.on(self.machine)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_of_one_architecture_implies_it() -> Result<()> {
        let arches = |arch, machine| {
            let target = Target {
                arch,
                machine: Some(machine),
                ..Target::default()
            };
            target.arches(&Arch::ALL)
        };
        assert_eq!(arches(None, Machine::Numa)?, Arch::ALL);
        assert_eq!(arches(None, Machine::Armv8)?, [Arch::Aarch64]);
        let refusal = arches(Some(Arch::X86_64), Machine::Armv8).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "--arch is x86_64, but --machine armv8.0 is aarch64"
        );
        Ok(())
    }

    #[test]
    fn pages_of_16_kib_need_a_cpu_that_has_them() -> Result<()> {
        let target = || Target::of(Choice::Stock16k);
        assert_eq!(target().arches(&Arch::ALL)?, [Arch::Aarch64]);
        let (mut x86_64, mut armv8) = (target(), target());
        x86_64.arch = Some(Arch::X86_64);
        armv8.machine = Some(Machine::Armv8);
        assert!(x86_64.one_arch().is_err() && armv8.one_arch().is_err());
        Ok(())
    }
}
