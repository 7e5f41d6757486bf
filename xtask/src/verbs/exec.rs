//! `cargo xtask exec`: a command in the toolchain root.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::Shell;

use crate::arch::Arch;
use crate::setup::root::Root;
use crate::setup::stock::{Series, Stock};
use crate::step;

#[derive(clap::Args)]
pub struct Exec {
    /// Also provide the stock kernel of ARCH, and name its build folder in $KDIR
    #[arg(long, value_name = "ARCH")]
    kdir: Option<Arch>,
    /// The command; `env NAME=VALUE ...` sets variables, as the host's are not passed on
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Exec {
    pub fn run(self, root: &Root) -> Result<u8> {
        let sh = Shell::new()?;
        let mut entry = root.enter(&sh).with_host_processes();
        if let Some(arch) = self.kdir {
            let stock = Stock::get(root, arch, Series::newest())?;
            entry = stock.mount(entry).env("KDIR", stock.build_dir());
        }
        // Unlike bubblewrap, `env` exits with a shell's codes for a command that cannot run.
        let mut command = Command::from(entry.command("env").arg("--").args(self.command));
        step::trace(&command);
        Err(command.exec()).context("cannot start bubblewrap")
    }
}
