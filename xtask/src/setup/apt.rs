//! Downloads Debian packages with the root's apt, and unpacks them without installing them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{cmd, Cmd, Shell};

use super::root::Root;
use super::SUITE;
use crate::arch::Arch;
use crate::step;

/// An apt whose state is in a folder of its own, which goes when it is dropped.
pub struct Apt<'a> {
    root: &'a Root,
    sh: Shell,
    state: PathBuf,
}

impl<'a> Apt<'a> {
    /// Fetches the current package lists, backports included, into a folder within `parent`.
    pub fn new(root: &'a Root, parent: &Path) -> Result<Apt<'a>> {
        let sh = Shell::new()?;
        let state = sh.create_dir(parent.join("apt-state"))?;
        sh.create_dir(state.join("lists/partial"))?;
        sh.create_dir(state.join("archives/partial"))?;
        sh.change_dir(state.join("archives"));

        let sources = sh.read_file(root.dir().join("etc/apt/sources.list"))?;
        let mirror = sources.split_whitespace().find(|word| word.contains("://"));
        let mirror = mirror.context("the toolchain root names no Debian mirror")?;
        let sources =
            format!(
            "{}\ndeb {mirror} {SUITE}-backports main\ndeb-src {mirror} {SUITE}-backports main\n",
            // Keyrings of the host are not in the root, which has Debian's own.
            sources.lines().map(without_options).collect::<Vec<_>>().join("\n"),
        );
        sh.write_file(state.join("sources.list"), sources)?;

        let apt = Apt { root, sh, state };
        step::run(
            "fetching package lists",
            apt.tool("apt-get").args(["update", "--error-on=any"]),
        )?;
        Ok(apt)
    }

    fn tool(&self, program: &str) -> Cmd<'_> {
        let state = self.state.display();
        self.root.enter(&self.sh).command(program).args([
            format!("-oDir::Etc::SourceList={state}/sources.list"),
            format!("-oDir::State::Lists={state}/lists"),
            format!("-oDir::Cache={state}"),
            "-oAcquire::Languages=none".into(),
            "-oAcquire::Retries=3".into(),
            "-oAPT::Install-Recommends=false".into(),
            "-oAPT::Sandbox::User=root".into(),
            "-oDebug::NoLocking=true".into(),
        ])
    }

    /// The names of all packages that begin with `prefix`, with `:ARCH` on the foreign ones.
    pub fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let names = self.tool("apt-cache").args(["pkgnames", prefix]).read()?;
        Ok(names.lines().map(str::to_owned).collect())
    }

    /// The versions that the archive has of `package`.
    pub fn versions(&self, package: &str) -> Result<Vec<String>> {
        let show = self.tool("apt-cache").args(["show", package]);
        let records = show.ignore_status().ignore_stderr().read()?;
        let versions = records
            .lines()
            .filter_map(|line| line.strip_prefix("Version: "));
        Ok(versions.map(str::to_owned).collect())
    }

    /// Downloads exactly `packages`.
    pub fn download(&self, label: &str, packages: &[String]) -> Result<()> {
        step::run(label, self.tool("apt-get").arg("download").args(packages)).map(drop)
    }

    /// Downloads the `debian/` folder of a source package, as an archive.
    pub fn download_packaging(&self, label: &str, source: &str) -> Result<()> {
        let flags = ["source", "--only-source", "--download-only", "--diff-only"];
        step::run(label, self.tool("apt-get").args(flags).arg(source)).map(drop)
    }

    /// Downloads what the root lacks of `packages` and their dependencies.
    pub fn download_for_root(&self, label: &str, packages: &[&str]) -> Result<()> {
        step::run(label, self.resolve(packages)).map(drop)
    }

    /// Downloads `packages` and all their dependencies for an empty system.
    pub fn download_for_guest(&self, label: &str, arch: Arch, packages: &[&str]) -> Result<()> {
        let arch = arch.debian();
        let empty_system = [
            "-oDir::State::Status=/dev/null".to_owned(),
            format!("-oAPT::Architecture={arch}"),
            format!("-oAPT::Architectures={arch}"),
        ];
        step::run(label, self.resolve(packages).args(empty_system)).map(drop)
    }

    fn resolve(&self, packages: &[&str]) -> Cmd<'_> {
        self.tool("apt-get")
            .args(["install", "--download-only", "--yes"])
            .args(packages)
    }

    /// The files that were downloaded so far.
    pub fn downloads(&self) -> Result<Vec<PathBuf>> {
        let mut files = self.sh.read_dir(".")?;
        files.retain(|path| path.is_file());
        Ok(files)
    }
}

impl Drop for Apt<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.state);
    }
}

fn without_options(source: &str) -> String {
    match (source.split_once('['), source.split_once("] ")) {
        (Some((kind, _)), Some((_, rest))) => format!("{kind}{rest}"),
        _ => source.to_owned(),
    }
}

/// Unpacks the files of the packages `debs` into `dir`.
pub fn unpack(root: &Root, label: &str, debs: &[PathBuf], dir: &Path) -> Result<()> {
    // `dpkg-deb --extract` would replace a link such as `/lib` with a folder.
    const SCRIPT: &str = r#"for deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink --no-same-owner
    done"#;
    let sh = Shell::new()?;
    sh.change_dir(dir);
    let enter = root.enter(&sh).args();
    let unpack = cmd!(
        sh,
        "bwrap {enter...} bash -e -o pipefail -c {SCRIPT} unpack {debs...}"
    );
    step::run(label, unpack).map(drop)
}
