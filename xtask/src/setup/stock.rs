//! Debian's stock kernels, with the Rust metadata that their headers lack.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{bail, Context, Result};
use xshell::Shell;

use super::apt::{self, Apt};
use super::root::{Entry, Root, CHECKOUT};
use super::{drivers, SUITE};
use crate::arch::Arch;
use crate::kernel::config::Config;
use crate::step;

/// A series of kernels that the module supports, such as 7.3. Its newest complete set of packages
/// is taken once, and then kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Series(&'static str);

impl Series {
    /// That of Debian 13 itself, which has no Rust. The others are from its backports.
    pub const OF_SUITE: Series = Series("6.12");

    /// From the oldest to the newest.
    pub fn all() -> impl Iterator<Item = Series> {
        let names = include_str!("../../../install/series");
        names.split_whitespace().map(Series)
    }

    pub fn newest() -> Series {
        Series::all().last().expect("install/series names one")
    }

    pub fn name(self) -> &'static str {
        self.0
    }
}

/// Where the kernel's source is in the toolchain root.
pub const SOURCE_MOUNT: &str = "/stock/source";

/// In the folder of a [`Stock`], the link to Debian's own headers.
const HEADERS: &str = "headers";

/// Debian's name for its aarch64 kernel with pages of 16 KiB.
const FLAVOUR_16K: &str = "arm64-16k";

/// One version of the kernel's packages, for both architectures.
pub struct Release {
    series: Series,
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
    pub fn get(root: &Root, series: Series) -> Result<Release> {
        let name = format!("linux-{}", series.0);
        let dir = root
            .cache
            .entry(&name, &[SUITE], |dir| download(root, series, dir))?;
        let abi = Shell::new()?.read_file(dir.join("abi"))?;
        Ok(Release { series, dir, abi })
    }

    pub fn abi(&self) -> &str {
        &self.abi
    }

    /// Where the source is, if the series has Rust.
    pub fn source(&self) -> PathBuf {
        self.dir.join("source")
    }

    /// The same for any series. Few runs need the source of one without Rust.
    pub fn fetch_source(&self, root: &Root) -> Result<PathBuf> {
        if self.series != Series::OF_SUITE {
            return Ok(self.source());
        }
        let package = format!("linux-source-{}={}", self.series.0, self.version()?);
        let dir = root.cache.entry("source", &[&package], |dir| {
            let apt = Apt::new(root, dir)?;
            apt.download(
                "downloading the kernel source",
                std::slice::from_ref(&package),
            )?;
            unpack_source(root, self.series, &apt.downloads()?, dir)
        })?;
        Ok(dir.join("source"))
    }

    /// The version of its packages.
    fn version(&self) -> Result<String> {
        let cached = file_name(&self.debs(&common_packages(&self.abi))?[0]);
        let version = cached.split('_').nth(1).context("no version is cached")?;
        Ok(version.to_owned())
    }

    /// The patches that Debian applied to [`Release::source`].
    pub fn patches(&self) -> PathBuf {
        self.dir.join("debian/patches")
    }

    /// The cached packages that a module for `arch` is built against.
    pub fn headers(&self, arch: Arch) -> Result<Vec<PathBuf>> {
        let [headers @ .., _image] = packages(self.series, &self.abi, arch);
        self.debs(&headers)
    }

    /// The cached files of `packages`.
    fn debs(&self, packages: &[String]) -> Result<Vec<PathBuf>> {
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
        packages.iter().map(find).collect()
    }

    /// Unpacks this version's kernel with pages of 16 KiB into `dir`. Few runs need it, so its
    /// packages are not among the cached ones.
    fn unpack_16k(&self, root: &Root, dir: &Path) -> Result<()> {
        let abi = &self.abi;
        let mut debs = self.debs(&common_packages(abi))?;
        let version = self.version()?;
        let packages = ["headers", "binary-unsigned", "modules"]
            .map(|part| format!("linux-{part}-{abi}-{FLAVOUR_16K}:arm64={version}"));
        let apt = Apt::new(root, dir)?;
        apt.download("downloading the 16k kernel", &packages)
            .with_context(|| {
                let cached = self.dir.display();
                format!("if Debian no longer has Linux {abi}, remove {cached} to get a newer one")
            })?;
        debs.extend(apt.downloads()?);
        apt::unpack(root, "unpacking the 16k kernel", &debs, dir)?;
        drivers::pick(root, dir, &format!("{abi}-{FLAVOUR_16K}"))
    }
}

fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn common_packages(abi: &str) -> [String; 2] {
    [
        format!("linux-kbuild-{abi}"),
        format!("linux-headers-{abi}-common"),
    ]
}

fn packages(series: Series, abi: &str, arch: Arch) -> [String; 4] {
    let ([kbuild, headers], arch) = (common_packages(abi), arch.debian());
    [
        kbuild,
        headers,
        format!("linux-headers-{abi}-cloud-{arch}:{arch}"),
        match series {
            Series::OF_SUITE => format!("linux-image-{abi}-cloud-{arch}-unsigned:{arch}"),
            _ => format!("linux-binary-unsigned-{abi}-cloud-{arch}:{arch}"),
        },
    ]
}

/// Finds the newest set of packages that all have one version: its ABI name and `NAME=VERSION`s.
fn newest_complete_set(apt: &Apt, wanted: Series) -> Result<(String, String, Vec<String>)> {
    let series = wanted.0;
    let kbuilds = apt.names(&format!("linux-kbuild-{series}."))?;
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
            .flat_map(|arch| packages(wanted, abi, arch))
            .collect();
        set.extend((wanted != Series::OF_SUITE).then(|| format!("linux-source-{series}")));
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
        "Debian {SUITE} has no complete set of Linux {series} packages; pass --kernel another \
         series or a path, or add a series that it has to install/series"
    )
}

fn download(root: &Root, series: Series, dir: &Path) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(dir);
    let apt = Apt::new(root, dir)?;
    let (abi, version, packages) = newest_complete_set(&apt, series)?;
    let label = format!("downloading Linux {abi}");
    apt.download(&label, &packages)?;
    if series != Series::OF_SUITE {
        apt.download_packaging(&label, &format!("linux={version}"))?;
    }
    sh.write_file("abi", &abi)?;

    let debs = sh.create_dir("debs")?;
    for file in apt.downloads()? {
        let name = file_name(&file);
        if name.starts_with("linux-source-") {
            unpack_source(root, series, &[file], dir)?;
        } else if name.contains(".debian.tar") {
            let tar = root.enter(&sh).command("tar").args(EXTRACT).arg(file);
            step::run("unpacking Debian's patches", tar.arg("debian/patches"))?;
        } else {
            std::fs::rename(&file, debs.join(name))?;
        }
    }
    Ok(())
}

const EXTRACT: [&str; 2] = ["--no-same-owner", "-xf"];

/// Unpacks the package of the source into the folder `source` of `dir`.
fn unpack_source(root: &Root, Series(series): Series, debs: &[PathBuf], dir: &Path) -> Result<()> {
    let (sh, label) = (Shell::new()?, "unpacking the kernel source");
    sh.change_dir(dir);
    let package = sh.create_dir("package")?;
    apt::unpack(root, label, debs, &package)?;
    let archive = package.join(format!("usr/src/linux-source-{series}.tar.xz"));
    sh.create_dir("source")?;
    let tar = root.enter(&sh).command("tar").args(EXTRACT).arg(archive);
    step::run(label, tar.args(["-C", "source", "--strip-components=1"]))?;
    Ok(sh.remove_path(package)?)
}

impl Stock {
    /// Returns the kernel for `arch`, after preparing it if need be.
    pub fn get(root: &Root, arch: Arch, series: Series) -> Result<Stock> {
        let release = Release::get(root, series)?;
        let flavour = format!("cloud-{}", arch.debian());
        let unpack = |dir: &Path| {
            let debs = release.debs(&packages(series, &release.abi, arch))?;
            apt::unpack(root, &format!("unpacking the {arch} kernel"), &debs, dir)?;
            // No guest loads these.
            let modules = format!("usr/lib/modules/{}-{flavour}/kernel", release.abi);
            Ok(Shell::new()?.remove_path(dir.join(modules))?)
        };
        let name = format!("stock-{arch}");
        Stock::prepare(root, &release, arch, &flavour, (&name, &[]), unpack)
    }

    /// The same for the newest aarch64 kernel with pages of 16 KiB.
    pub fn get_16k(root: &Root) -> Result<Stock> {
        let release = Release::get(root, Series::newest())?;
        let unpack = |dir: &Path| release.unpack_16k(root, dir);
        let key = ("stock-16k", drivers::NEEDED.as_flattened());
        Stock::prepare(root, &release, Arch::Aarch64, FLAVOUR_16K, key, unpack)
    }

    /// Returns the cache's entry of this name and these further inputs, which `unpack` begins.
    fn prepare(
        root: &Root,
        release: &Release,
        arch: Arch,
        flavour: &str,
        (name, inputs): (&str, &[&str]),
        unpack: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Stock> {
        let rustc = root.rustc_version()?;
        let at = |dir: PathBuf| Stock {
            arch,
            dir,
            source: release.source(),
        };
        let inputs = [&[&release.abi, &rustc, HEADERS], inputs].concat();
        let dir = root.cache.entry(name, &inputs, |dir| {
            unpack(dir)?;
            let stock = at(dir.to_owned());
            stock.settle(release.series, &format!("{}-{flavour}", release.abi))?;
            match release.series {
                Series::OF_SUITE => Ok(symlink(HEADERS, dir.join("build"))?),
                _ => stock.add_rust_metadata(root),
            }
        })?;
        Ok(at(dir))
    }

    pub fn config(&self) -> Result<Config> {
        Config::read(&self.dir.join(HEADERS))
    }

    /// The folder of the modules that a guest must load, if it needs any.
    pub fn drivers(&self) -> Option<PathBuf> {
        Some(self.dir.join(drivers::FOLDER)).filter(|folder| folder.exists())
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

    /// Debian's headers as they come, without Rust metadata.
    pub fn headers_dir(&self) -> String {
        format!("{}/{HEADERS}", self.mount_point())
    }

    fn mount_point(&self) -> String {
        format!("/stock/{}", self.arch)
    }

    pub fn mount<'a>(&self, entry: Entry<'a>) -> Entry<'a> {
        entry
            .option(&[&"--ro-bind", &self.dir, &self.mount_point()])
            .option(&[&"--ro-bind-try", &self.source, &SOURCE_MOUNT])
    }

    /// Fits the unpacked kernel of this name to its place in the root.
    fn settle(&self, series: Series, name: &str) -> Result<()> {
        symlink(
            format!("usr/src/linux-headers-{name}"),
            self.dir.join(HEADERS),
        )?;
        let image = match series {
            Series::OF_SUITE => format!("boot/vmlinuz-{name}"),
            _ => format!("usr/lib/modules/{name}/vmlinuz.unsigned"),
        };
        symlink(image, self.image())?;

        let sh = Shell::new()?;
        let makefile = self.dir.join(HEADERS).join("Makefile");
        let moved = format!("{}/usr/src/", self.mount_point());
        Ok(sh.write_file(
            &makefile,
            sh.read_file(&makefile)?.replace("/usr/src/", &moved),
        )?)
    }

    /// Lets the module be built on the kernel's own crate.
    fn add_rust_metadata(&self, root: &Root) -> Result<()> {
        let sh = Shell::new()?;
        let entry = self.mount(root.enter(&sh));
        let script = entry
            .bind(&self.dir, self.mount_point())
            .command(format!("{CHECKOUT}/xtask/src/setup/rust-headers.sh"))
            .args([self.headers_dir(), SOURCE_MOUNT.into(), self.build_dir()]);
        let label = format!("preparing Rust for the {} kernel", self.arch);
        step::run(&label, script).map(drop).with_context(|| {
            // The entry is about to be removed, and its log with it.
            let log = sh.read_file(self.dir.join("build.log")).unwrap_or_default();
            eprint!("{log}");
            format!(
                "the toolchain root cannot reproduce the stock kernel; remove {} to get a \
                 matching pair",
                root.cache.dir().display()
            )
        })
    }
}
