//! The two ways to install: `make`, and the packages.

use std::io;

use anyhow::{ensure, Result};
use xshell::cmd;

use crate::arch::Arch;
use crate::guest::image::{Image, Parts};
use crate::guest::{session, Disk, Job};
use crate::kernel::Kernel;
use crate::setup::root::{Root, CHECKOUT};
use crate::setup::stock::{Release, Series, Stock};
use crate::setup::{host, SUITE};
use crate::verbs::dist::{debs, selftests};
use crate::{build, step};

/// A shell command that spoils a copy of Debian's headers, and the cause and cure that `make` must
/// then name.
const FAULTS: [(&str, [&str; 2]); 9] = [
    ("rm .config", ["no kernel headers", "linux-headers-"]),
    (
        "sed -i /^CONFIG_PER_VMA_LOCK=/d .config",
        ["lacks CONFIG_PER_VMA_LOCK=y;", "use a kernel"],
    ),
    (
        "echo 6.8.0 >include/config/kernel.release",
        ["Linux 6.8.0 is too old", "6.12 or later"],
    ),
    (
        "echo 7.10.0 >include/config/kernel.release",
        ["Linux 7.10.0 is newer", "SERIES=7.10"],
    ),
    (
        "echo CONFIG_CFI=y >>.config",
        ["has CONFIG_CFI,", "no Rust metadata"],
    ),
    // A series between the tested ones gets as far as this.
    (
        "echo 6.18.0 >include/config/kernel.release; export RUSTC=false",
        ["rustc 1.85 or later", "RUSTC="],
    ),
    (
        "export RUST_LIB_SRC=/nowhere",
        ["and its source", "rust-src"],
    ),
    (
        "mkdir rust; touch rust/libkernel.rmeta rust/libzerocopy.rmeta; export RUST=kernel
         sed -i '/^CONFIG_RUSTC_VERSION_TEXT=/s/rustc 1/rustc 0/' .config",
        ["built with rustc 0", "RUSTC="],
    ),
    ("export RUST=yes", ["RUST is 'yes'", "kernel or stand-in"]),
];

/// Checks that `make` refuses each of [`FAULTS`] in one line.
pub fn refusals(root: &Root) -> Result<()> {
    const COPY: &str = "mkdir -p include/config; cp $1/.config $1/Makefile $1/Module.symvers .
        cp $1/include/config/kernel.release include/config";
    let stock = Stock::get(root, Arch::HOST, Series::newest())?;
    for (fault, expected) in FAULTS {
        let sh = build::shell()?;
        let dir = sh.create_temp_dir()?;
        sh.change_dir(dir.path());
        let script = format!("{COPY}; {fault}; make -s -C {CHECKOUT} KDIR=$PWD MO=$PWD/out");
        let shell = stock.mount(root.enter(&sh)).command("sh");
        let shell = shell.args(["-ec", &script, "sh", &stock.headers_dir()]);
        let (succeeded, mut lines) = step::capture("make", shell.into())?;
        lines.retain(|line| !line.starts_with("make: ***"));
        let is_clear = |line: &str| expected.iter().all(|words| line.contains(words));
        ensure!(
            !succeeded && matches!(&lines[..], [line] if is_clear(line)),
            "after `{fault}` it said {lines:?}"
        );
    }
    Ok(())
}

/// Fails on any error or warning that lintian has for the packages.
pub fn lintian(root: &Root) -> Result<()> {
    let (sh, files) = (
        build::shell()?,
        [debs::module(root)?, debs::command(root, Arch::HOST)?],
    );
    let lintian = cmd!(
        sh,
        "lintian --allow-root --fail-on error,warning {files...}"
    );
    step::run("lintian", lintian).map(drop)
}

/// Runs the first half of `packages.sh` in a fresh system on the host, and the second in a guest
/// that has that system as its disk.
pub fn packages(root: &Root) -> Result<()> {
    const ENTER: &str = "mkdir /disk; mount -t ext4 /dev/nvme0n1 /disk
        for dir in dev proc sys; do mount --rbind /$dir /disk/$dir; done
        cd /disk; mount --move . /; exec chroot . sh /opt/packages.sh use";
    let (sh, arch) = (build::shell()?, Arch::HOST);
    let work = sh.create_dir("target/packages")?;
    let (archive, disk) = (work.join("root.tar"), work.join("root.img"));
    let (oldest, newest) = (
        Release::get(root, Series::OF_SUITE)?,
        Release::get(root, Series::newest())?,
    );
    let mut files = newest.headers(arch)?;
    files.extend([
        debs::module(root)?,
        debs::command(root, arch)?,
        selftests::archive(root, arch)?,
        crate::checkout().join("xtask/src/checks/packages.sh"),
    ]);
    let quoted = Vec::from_iter(files.iter().map(|it| step::quote(&it.to_string_lossy())));
    let kernels = [oldest, newest].map(|it| format!("{}-cloud-{}", it.abi(), arch.debian()));
    let kernels = kernels.join(" ");
    let hooks = [
        format!("--customize-hook=copy-in {} /opt", quoted.join(" ")),
        format!("--customize-hook=chroot \"$1\" sh /opt/packages.sh build {kernels}"),
    ];
    let (mmdebstrap, mirror) = (host::mmdebstrap(&sh), host::debian_mirror(&sh));
    let bootstrap = cmd!(
        sh,
        "env {mmdebstrap...} {hooks...} {SUITE} {archive} {mirror...}"
    );
    step::run("installing in a fresh system", bootstrap)?;
    sh.remove_path(&disk)?;
    let mke2fs = root.enter(&sh).command("mke2fs").args(["-t", "ext4", "-d"]);
    step::run("making a disk", mke2fs.args([&archive, &disk]).arg("6G"))?;
    sh.remove_path(archive)?;

    let image = Image::build(root, arch, || Kernel::oldest(root, arch), Parts::NONE)?;
    let job = Job {
        disk: Some(Disk::Image(disk)),
        ..Job::new(["sh", "-ec", ENTER]).with_timeout(1800)
    };
    let finished = session::run(root, &image, &job, &mut io::stderr())?;
    match finished.status {
        0 => Ok(sh.remove_path(work)?),
        status => Err(finished.failure(format!("packages.sh exited with {status}"))),
    }
}
