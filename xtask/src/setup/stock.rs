//! Debian's stock kernels, with the Rust metadata that their headers lack.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure, Context, Result};
use xshell::{cmd, Shell};

use super::apt::{self, Apt};
use super::root::{Entry, Root};
use super::SUITE;
use crate::arch::Arch;
use crate::step;

/// The kernel series. Its newest complete set of packages is taken once, and then kept.
const SERIES: &str = "7.3";

/// Where the kernel's source is in the toolchain root.
pub const SOURCE_MOUNT: &str = "/stock/source";

/// One version of the kernel's packages, for both architectures.
pub struct Release {
    dir: PathBuf,
    /// The version in the packages' names, such as `7.3.8+deb13`.
    abi: String,
}

/// A stock kernel that Rust modules can be built against.
pub struct Stock {
    arch: Arch,
    dir: PathBuf,
    source: PathBuf,
}

impl Release {
    pub fn get(root: &Root) -> Result<Release> {
        let name = format!("linux-{SERIES}");
        let dir = root
            .cache
            .entry(&name, &[SUITE], |dir| download(root, dir))?;
        let abi = Shell::new()?.read_file(dir.join("abi"))?;
        Ok(Release { dir, abi })
    }

    pub fn abi(&self) -> &str {
        &self.abi
    }

    pub fn source(&self) -> PathBuf {
        self.dir.join("source")
    }

    /// The patches that Debian applied to [`Release::source`].
    pub fn patches(&self) -> PathBuf {
        self.dir.join("debian/patches")
    }

    fn debs(&self, arch: Arch) -> Result<Vec<PathBuf>> {
        let files = Shell::new()?.read_dir(self.dir.join("debs"))?;
        let find = |package: &String| {
            let prefix = format!("{}_", package.split(':').next().unwrap_or(package));
            let is_match = |file: &&PathBuf| file_name(file).starts_with(&prefix);
            files
                .iter()
                .find(is_match)
                .cloned()
                .with_context(|| format!("{package} is not cached"))
        };
        packages(&self.abi, arch).iter().map(find).collect()
    }
}

fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn packages(abi: &str, arch: Arch) -> [String; 4] {
    let arch = arch.debian();
    [
        format!("linux-kbuild-{abi}"),
        format!("linux-headers-{abi}-common"),
        format!("linux-headers-{abi}-cloud-{arch}:{arch}"),
        format!("linux-binary-unsigned-{abi}-cloud-{arch}:{arch}"),
    ]
}

/// Finds the newest set of packages that all have one version: its ABI name and `NAME=VERSION`s.
fn newest_complete_set(apt: &Apt) -> Result<(String, String, Vec<String>)> {
    let kbuilds = apt.names(&format!("linux-kbuild-{SERIES}."))?;
    let mut abis: Vec<_> = kbuilds
        .iter()
        .filter_map(|name| name.strip_prefix("linux-kbuild-"))
        .collect();
    let numbers = |abi: &&str| -> Vec<u32> {
        abi.split(|c: char| !c.is_ascii_digit())
            .filter_map(|n| n.parse().ok())
            .collect()
    };
    abis.sort_by_key(numbers);
    for abi in abis.into_iter().rev() {
        let mut set: BTreeSet<_> = Arch::ALL
            .into_iter()
            .flat_map(|arch| packages(abi, arch))
            .collect();
        set.insert(format!("linux-source-{SERIES}"));
        let mut common = apt.versions(&format!("linux-kbuild-{abi}"))?;
        for package in &set {
            let versions = apt.versions(package)?;
            common.retain(|version| versions.contains(version));
        }
        if let Some(version) = common.into_iter().next() {
            let pinned = set
                .iter()
                .map(|package| format!("{package}={version}"))
                .collect();
            return Ok((abi.to_owned(), version, pinned));
        }
    }
    bail!(
        "{SUITE}-backports has no complete set of Linux {SERIES} packages; set SERIES in {} to a \
         series that it has, or pass --kernel PATH",
        file!()
    )
}

fn download(root: &Root, dir: &Path) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(dir);
    let apt = Apt::new(root, dir)?;
    let (abi, version, packages) = newest_complete_set(&apt)?;
    let label = format!("downloading Linux {abi}");
    apt.download(&label, &packages)?;
    apt.download_packaging(&label, &format!("linux={version}"))?;
    sh.write_file("abi", &abi)?;

    let label = "unpacking the kernel source";
    let tar = || {
        root.enter(&sh)
            .command("tar")
            .args(["--no-same-owner", "-xf"])
    };
    let debs = sh.create_dir("debs")?;
    for file in apt.downloads()? {
        let name = file_name(&file);
        if name.starts_with("linux-source-") {
            let package = sh.create_dir("package")?;
            apt::unpack(root, label, &[file], &package)?;
            let archive = package.join(format!("usr/src/linux-source-{SERIES}.tar.xz"));
            sh.create_dir("source")?;
            step::run(
                label,
                tar()
                    .arg(archive)
                    .args(["-C", "source", "--strip-components=1"]),
            )?;
            sh.remove_path(package)?;
        } else if name.contains(".debian.tar") {
            step::run(label, tar().arg(file).arg("debian/patches"))?;
        } else {
            std::fs::rename(&file, debs.join(name))?;
        }
    }
    Ok(())
}

impl Stock {
    /// Returns the kernel for `arch`, after preparing it if need be.
    pub fn get(root: &Root, arch: Arch) -> Result<Stock> {
        let release = Release::get(root)?;
        let rustc = root.rustc_version()?;
        let source = release.source();
        let dir = root
            .cache
            .entry(&format!("stock-{arch}"), &[&release.abi, &rustc], |dir| {
                let stock = Stock {
                    arch,
                    dir: dir.to_owned(),
                    source: source.clone(),
                };
                stock.unpack(root, &release)?;
                stock.add_rust_metadata(root)
            })?;
        Ok(Stock { arch, dir, source })
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join("vmlinuz")
    }

    pub fn name(&self) -> String {
        file_name(&self.dir)
    }

    /// The `KDIR` of this kernel, in a root where it is mounted.
    pub fn build_dir(&self) -> String {
        format!("{}/build", self.mount_point())
    }

    fn mount_point(&self) -> String {
        format!("/stock/{}", self.arch)
    }

    pub fn mount<'a>(&self, entry: Entry<'a>) -> Entry<'a> {
        entry
            .option(&[&"--ro-bind", &self.dir, &self.mount_point()])
            .option(&[&"--ro-bind", &self.source, &SOURCE_MOUNT])
    }

    fn unpack(&self, root: &Root, release: &Release) -> Result<()> {
        let label = format!("unpacking the {} kernel", self.arch);
        apt::unpack(root, &label, &release.debs(self.arch)?, &self.dir)?;
        let name = format!("{}-cloud-{}", release.abi, self.arch.debian());
        symlink(
            format!("usr/src/linux-headers-{name}"),
            self.dir.join("build"),
        )?;
        symlink(
            format!("usr/lib/modules/{name}/vmlinuz.unsigned"),
            self.image(),
        )?;

        let sh = Shell::new()?;
        let makefile = self.dir.join("build/Makefile");
        let moved = format!("{}/usr/src/", self.mount_point());
        Ok(sh.write_file(
            &makefile,
            sh.read_file(&makefile)?.replace("/usr/src/", &moved),
        )?)
    }

    /// Builds the `kernel` crate as Debian did, to get the metadata that modules compile against.
    fn add_rust_metadata(&self, root: &Root) -> Result<()> {
        let sh = Shell::new()?;
        sh.change_dir(&self.dir);
        let out = sh.create_dir("prepare")?;
        sh.copy_file("build/.config", &out)?;
        let enter = &self.mount(root.enter(&sh)).bind(&out, "/out").args();
        let (arch, cross) = (self.arch.kbuild(), self.arch.cross_prefix());
        let jobs = step::make_jobs();
        let make = |target: &str| {
            let make = cmd!(
                sh,
                "bwrap {enter...} make {jobs} -C {SOURCE_MOUNT} O=/out ARCH={arch}
                 CROSS_COMPILE={cross} CC={cross}gcc-14 {target}"
            );
            step::run(
                &format!("preparing Rust for the {} kernel", self.arch),
                make,
            )
        };

        make("olddefconfig")?;
        let changed = changed_options(
            &sh.read_file("build/.config")?,
            &sh.read_file("prepare/.config")?,
        );
        ensure!(
            changed.is_empty(),
            "the toolchain root cannot reproduce the stock kernel's {}; remove {} to get a \
             matching pair",
            changed.join(", "),
            root.cache.dir().display(),
        );
        make("prepare")?;

        std::fs::rename(out.join("rust"), self.dir.join("build/rust"))?;
        if sh.path_exists("prepare/scripts/target.json") {
            sh.copy_file("prepare/scripts/target.json", "build/scripts")?;
        }
        Ok(sh.remove_path(out)?)
    }
}

/// The switches that differ between two configurations, and the version of rustc if it does.
///
/// Other values, such as the versions of C tools, change with Debian's point releases.
fn changed_options(old: &str, new: &str) -> Vec<String> {
    // These need tools that the root lacks, and change no type that a module sees.
    const HARMLESS: [&str; 2] = ["COMPAT_VDSO", "CONFIG_OPENSSL_"];
    let switches = |config: &str| -> BTreeSet<String> {
        let matters = |line: &&str| {
            line.ends_with("=y")
                || line.ends_with("=m")
                || line.starts_with("CONFIG_RUSTC_VERSION=")
        };
        config
            .lines()
            .filter(matters)
            .filter(|line| !HARMLESS.iter().any(|name| line.contains(name)))
            .map(str::to_owned)
            .collect()
    };
    switches(old)
        .symmetric_difference(&switches(new))
        .cloned()
        .collect()
}
