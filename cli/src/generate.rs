//! `sframe generate`: man pages and shell completions, made from the command line's definition.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "sframe"),
    (Shell::Zsh, "zsh/site-functions", "_sframe"),
    (Shell::Fish, "fish/vendor_completions.d", "sframe.fish"),
];

#[derive(clap::Args)]
pub struct Args {
    /// A folder that is laid out like /usr/share, such as ~/.local/share
    dir: PathBuf,
}

pub fn run(args: &Args, command: clap::Command) -> Result<()> {
    write_all(&args.dir, command).with_context(|| format!("cannot write to {:?}", args.dir))
}

fn write_all(dir: &Path, mut command: clap::Command) -> Result<()> {
    let folder = |name| {
        let path = dir.join(name);
        fs::create_dir_all(&path).map(|()| path)
    };
    clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
    for (shell, place, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "sframe", &mut script);
        fs::write(folder(place)?.join(name), script)?;
    }
    Ok(())
}
