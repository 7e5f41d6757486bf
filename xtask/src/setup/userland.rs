//! The Debian programs of a guest, as the first part of its initramfs.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::Shell;

use super::apt::{self, Apt};
use super::root::Root;
use super::{package_list, SUITE};
use crate::arch::Arch;
use crate::guest::archive::Archive;

/// Files that no test reads. Every megabyte makes every boot longer.
const LEFT_OUT: [&str; 13] = [
    "usr/share/doc",
    "usr/share/info",
    "usr/share/lintian",
    "usr/share/locale",
    "usr/share/man",
    "usr/share/perl",
    "usr/lib/python3/dist-packages",
    "usr/lib/aarch64-linux-gnu/gconv",
    "usr/lib/aarch64-linux-gnu/perl",
    "usr/lib/aarch64-linux-gnu/perl-base",
    "usr/lib/x86_64-linux-gnu/gconv",
    "usr/lib/x86_64-linux-gnu/perl",
    "usr/lib/x86_64-linux-gnu/perl-base",
];

/// Large packages that only some guests get. A test program whose name begins with the name of an
/// extra needs it.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Extra {
    Bpftrace,
}

impl Extra {
    pub const ALL: [Extra; 1] = [Extra::Bpftrace];

    pub fn name(self) -> &'static str {
        match self {
            Extra::Bpftrace => "bpftrace",
        }
    }

    fn packages(self) -> &'static str {
        match self {
            Extra::Bpftrace => include_str!("../../../initramfs/bpftrace.txt"),
        }
    }
}

/// Returns the cpio archive for `arch`, after making it if need be.
pub fn archive(root: &Root, arch: Arch, extra: Option<Extra>) -> Result<PathBuf> {
    let mut packages = package_list(include_str!("../../../initramfs/packages.txt"));
    packages.extend(package_list(extra.map_or("", Extra::packages)));
    let inputs = [SUITE, &packages.join(" "), &LEFT_OUT.join(" ")];
    let fill = |dir: &Path| make(root, arch, &packages, dir);
    Ok(root
        .cache
        .entry(&format!("userland-{arch}"), &inputs, fill)?
        .join("files.cpio"))
}

fn make(root: &Root, arch: Arch, packages: &[&str], dir: &Path) -> Result<()> {
    let sh = Shell::new()?;
    let files = sh.create_dir(dir.join("files"))?;
    for name in ["bin", "sbin", "lib", "lib64"] {
        sh.create_dir(files.join("usr").join(name))?;
        symlink(format!("usr/{name}"), files.join(name))?;
    }
    let label = format!("fetching programs for the {arch} guest");
    let apt = Apt::new(root, dir)?;
    apt.download_for_guest(&label, arch, packages)?;
    apt::unpack(root, &label, &apt.downloads()?, &files)?;
    for path in LEFT_OUT {
        sh.remove_path(files.join(path))?;
    }

    let mut archive = Archive::new(File::create(dir.join("files.cpio"))?);
    archive.add(&files, Path::new("/"))?;
    archive.finish()
}
