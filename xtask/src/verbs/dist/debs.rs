//! The Debian packages, from the templates in `install/debian`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{cmd, Shell};

use super::notices::Notices;
use super::{OUT, VERSION};
use crate::arch::Arch;
use crate::build::{self, Workspace};
use crate::setup::root::Root;
use crate::step;

const TEMPLATES: &str = "install/debian";

/// What `make modules` reads.
const MODULE_SOURCE: [&str; 9] = [
    "Makefile",
    "include",
    "install",
    ":!install/debian",
    ":!install/systemd",
    "kconfig/module.config",
    "module",
    ":!module/tests",
    "sframe/src",
];

/// A package whose files are being gathered.
struct Package {
    sh: Shell,
    name: &'static str,
    arch: &'static str,
    stage: PathBuf,
}

/// The command, with its man pages, its completions and the agent's service.
pub fn command(root: &Root, arch: Arch) -> Result<PathBuf> {
    let package = Package::new("sframe-unwind", arch.debian())?;
    let sh = &package.sh;
    Workspace::load()?;
    let program = |arch| {
        let _lock = build::lock(arch)?;
        build::programs(root, arch, &["sframe"]).map(|dir| dir.join("sframe"))
    };
    let bin = sh.create_dir(package.stage.join("usr/bin"))?;
    let strip = root.enter(sh).command("llvm-strip-19").arg(program(arch)?);
    step::run("stripping", strip.arg("-o").arg(bin.join("sframe")))?;

    let share = package.stage.join("usr/share");
    let generate = root.enter(sh).command(program(Arch::HOST)?);
    step::run("writing man pages", generate.arg("generate").arg(&share))?;
    let pages = sh.read_dir(share.join("man/man1"))?;
    step::run("writing man pages", cmd!(sh, "gzip -9n {pages...}"))?;
    // Debian's zsh keeps `site-functions` for /usr/local.
    let zsh = share.join("zsh");
    std::fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    for (file, folder) in [
        ("sframe-agent.service", "usr/lib/systemd/system"),
        ("agent.conf", "etc/sframe"),
    ] {
        package.fill(
            &format!("../systemd/{file}"),
            &format!("{folder}/{file}"),
            &[],
        )?;
    }
    package.fill("conffiles", "DEBIAN/conffiles", &[])?;
    for script in ["postinst", "prerm"] {
        package.fill(
            &format!("sframe-unwind.{script}"),
            &format!("DEBIAN/{script}"),
            &[],
        )?;
    }
    let notices = Notices::of_command(sh, arch)?;
    package.add_document(Notices::TEXTS, &notices.texts)?;
    package.finish(root, &notices.list)
}

/// The module's source, for DKMS.
pub fn module(root: &Root) -> Result<PathBuf> {
    let package = Package::new("sframe-unwind-dkms", "all")?;
    let source = format!("usr/src/sframe-unwind-{VERSION}");
    super::copy_tracked(&package.sh, &MODULE_SOURCE, &package.stage.join(&source))?;
    package.fill("dkms.conf", &format!("{source}/dkms.conf"), &[])?;
    for script in ["postinst", "prerm"] {
        package.fill(script, &format!("DEBIAN/{script}"), &[])?;
    }
    package.finish(root, "")
}

impl Package {
    fn new(name: &'static str, arch: &'static str) -> Result<Package> {
        let sh = build::shell()?;
        let stage = super::stage(&sh, &format!("{name}_{arch}"))?;
        Ok(Package {
            sh,
            name,
            arch,
            stage,
        })
    }

    /// Copies a template with its mode, and puts a value for each `@KEY@`.
    fn fill(&self, template: &str, target: &str, values: &[(&str, &str)]) -> Result<()> {
        let common = [("VERSION", VERSION), ("ARCH", self.arch)];
        let (template, target) = (Path::new(TEMPLATES).join(template), self.stage.join(target));
        let mut text = self.sh.read_file(&template)?;
        for (key, value) in common.iter().chain(values) {
            text = text.replace(&format!("@{key}@"), value);
        }
        self.sh.write_file(&target, text)?;
        let mode = crate::checkout().join(template).metadata()?.permissions();
        Ok(std::fs::set_permissions(target, mode)?)
    }

    /// Adds a compressed file to the package's folder of documents.
    fn add_document(&self, name: &str, text: &str) -> Result<()> {
        let (sh, file) = (&self.sh, self.documents().join(name));
        sh.write_file(&file, text)?;
        step::run("compressing", cmd!(sh, "gzip -9n {file}")).map(drop)
    }

    fn documents(&self) -> PathBuf {
        self.stage.join("usr/share/doc").join(self.name)
    }

    fn finish(&self, root: &Root, more_copyright: &str) -> Result<PathBuf> {
        let (sh, stage, name) = (&self.sh, &self.stage, self.name);
        let mit = sh.read_file("LICENSES/MIT.txt")?;
        let copyright = sh.read_file(Path::new(TEMPLATES).join("copyright"))? + &mit;
        sh.write_file(
            self.documents().join("copyright"),
            copyright + more_copyright,
        )?;

        let (maintainer, date) = (maintainer(sh)?, cmd!(sh, "git log -1 --format=%cD").read()?);
        let changelog = format!(
            "sframe-unwind ({VERSION}) unstable; urgency=medium\n\n  \
             * NEWS.gz has the changes, and the steps to upgrade.\n\n -- {maintainer}  {date}\n"
        );
        self.add_document("changelog", &changelog)?;
        self.add_document("NEWS", &sh.read_file("CHANGELOG.md")?)?;

        let size = cmd!(sh, "du -sk --apparent-size {stage}").read()?;
        let size = size.split('\t').next().unwrap_or_default();
        let values = [("SIZE", size), ("MAINTAINER", &maintainer)];
        self.fill(&format!("{name}.control"), "DEBIAN/control", &values)?;

        let deb = crate::checkout().join(format!("{OUT}/{name}_{VERSION}_{}.deb", self.arch));
        let label = format!("packing {name}");
        step::run(&label, super::open_up(sh, stage))?;
        let dpkg = root.enter(sh).command("dpkg-deb");
        let dpkg = dpkg.args(["--root-owner-group", "--build"]);
        step::run(&label, dpkg.args([stage, &deb])).map(|_| deb)
    }
}

/// Whom Debian's usual variables name, or else the author of the last commit.
fn maintainer(sh: &Shell) -> Result<String> {
    match (sh.var("DEBFULLNAME"), sh.var("DEBEMAIL")) {
        (Ok(name), Ok(address)) => Ok(format!("{name} <{address}>")),
        _ => Ok(cmd!(sh, "git log -1 '--format=%an <%ae>'").read()?),
    }
}
