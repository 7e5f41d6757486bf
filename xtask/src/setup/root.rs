//! The toolchain root: a Debian system that makes every host alike, entered with bubblewrap.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{cmd, Cmd, Shell};

use super::apt::{self, Apt};
use super::cache::Cache;
use super::{host, package_list, SUITE};
use crate::step;

/// Where the checkout is in the root. Builds use fixed paths, so that their results can be moved.
pub const CHECKOUT: &str = "/checkout";

/// The top-level folders in which the root does not show the host's files.
const PRIVATE: [&str; 20] = [
    "bin",
    "boot",
    "cargo",
    "checkout",
    "dev",
    "etc",
    "lib",
    "lib32",
    "lib64",
    "libx32",
    "lost+found",
    "lua",
    "out",
    "proc",
    "run",
    "sbin",
    "stock",
    "sys",
    "usr",
    "var",
];

pub struct Root {
    dir: PathBuf,
    pub cache: Cache,
}

impl Root {
    pub fn rustc_version(&self) -> Result<String> {
        let sh = Shell::new()?;
        Ok(self.enter(&sh).command("rustc").arg("--version").read()?)
    }

    /// Returns the root, after making it if need be.
    pub fn get(assume_yes: bool) -> Result<Root> {
        let cache = Cache::open()?;
        let toolchain = package_list(include_str!("../../packages/toolchain.txt"));
        let tools = package_list(include_str!("../../packages/tools.txt"));
        let inputs = [SUITE, &toolchain.join(" "), &tools.join(" ")];

        if cache.path("debian", &inputs[..2]).exists() {
            host::require(&[host::BUBBLEWRAP], assume_yes)?;
        } else {
            host::require(&host::BOOTSTRAP, assume_yes)?;
        }
        check_namespaces()?;
        let dir = cache.entry("debian", &inputs[..2], |dir| bootstrap(&toolchain, dir))?;
        let base = Root { dir, cache };
        let dir = base
            .cache
            .entry("root", &inputs, |dir| base.extend(&tools, dir))?;
        Ok(Root { dir, ..base })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Fills `dir` with hard links to this root's files, and unpacks `packages` over them.
    fn extend(&self, packages: &[&str], dir: &Path) -> Result<()> {
        let sh = Shell::new()?;
        let base = &self.dir;
        step::run(
            "linking the toolchain root",
            cmd!(sh, "cp --archive --link {base}/. {dir}"),
        )?;
        // The mount point for the host's file, without which `localhost` does not resolve.
        File::options()
            .create(true)
            .append(true)
            .open(dir.join("etc/hosts"))?;
        let apt = Apt::new(self, dir)?;
        apt.download_for_root("downloading tools", packages)?;
        apt::unpack(self, "unpacking tools", &apt.downloads()?, dir)
    }

    /// Prepares to run a command in the root, in the current folder of `sh`.
    pub fn enter<'a>(&'a self, sh: &'a Shell) -> Entry<'a> {
        Entry {
            root: self,
            sh,
            options: Vec::new(),
            own_processes: true,
        }
    }
}

fn check_namespaces() -> Result<()> {
    let sh = Shell::new()?;
    let probe = cmd!(sh, "bwrap --ro-bind / / --unshare-pid --proc /proc true");
    step::run("bubblewrap", probe).map(drop).context(
        "cannot create namespaces; allow unprivileged user namespaces or run as root \
         (in a container, a privileged one)",
    )
}

fn bootstrap(packages: &[&str], dir: &Path) -> Result<()> {
    // An ordinary user's mmdebstrap makes files that belong to subordinate IDs. Passing them
    // through tar gives them to the user, and keeps mounts and devices out of the cache.
    const SCRIPT: &str = r#""$@" | tar -x --no-same-owner --exclude=./dev"#;
    let sh = Shell::new()?;
    sh.change_dir(dir);
    let mmdebstrap = host::mmdebstrap(&sh);
    let packages = packages.join(",");
    let mirror = host::debian_mirror(&sh);
    eprintln!("making the toolchain root; this is done once and takes a few minutes");
    let bootstrap = cmd!(
        sh,
        "bash -o pipefail -c {SCRIPT} bash {mmdebstrap...} --architectures={NATIVE_FIRST}
         --skip=check/qemu --include={packages} {SUITE} - {mirror...}"
    );
    step::run("making the toolchain root", bootstrap).map(drop)
}

const NATIVE_FIRST: &str = if cfg!(target_arch = "aarch64") {
    "arm64,amd64"
} else {
    "amd64,arm64"
};

/// One visit to the root. Its system folders are read-only; the user's files are where they are
/// on the host.
pub struct Entry<'a> {
    root: &'a Root,
    sh: &'a Shell,
    options: Vec<OsString>,
    own_processes: bool,
}

impl<'a> Entry<'a> {
    pub fn option(mut self, words: &[&dyn AsRef<OsStr>]) -> Self {
        self.options
            .extend(words.iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Shows the host's `source` at `target`.
    pub fn bind(self, source: impl AsRef<OsStr>, target: impl AsRef<OsStr>) -> Self {
        self.option(&[&"--bind", &source, &target])
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.option(&[&"--setenv", &name, &value])
    }

    /// Keeps the host's process IDs, at the price that grandchildren can outlive xtask.
    pub fn with_host_processes(mut self) -> Self {
        self.own_processes = false;
        self
    }

    pub fn command(self, program: impl AsRef<OsStr>) -> Cmd<'a> {
        self.sh.cmd("bwrap").args(self.args()).arg(program)
    }

    /// The arguments of `bwrap`, up to the command.
    pub fn args(self) -> Vec<OsString> {
        let current_dir = self.sh.current_dir();
        let mut entry = self
            .root
            .enter(self.sh)
            .system()
            .user_files(&current_dir)
            .environment();
        if self.own_processes {
            entry = entry.option(&[&"--unshare-pid"]);
        }
        entry = entry.option(&[&"--die-with-parent"]);
        if !self.options.iter().any(|word| word == "--chdir") {
            entry = entry.option(&[&"--chdir", &current_dir]);
        }
        [entry.options, self.options, vec!["--".into()]].concat()
    }

    fn system(mut self) -> Self {
        for name in ["usr", "etc", "var"] {
            let source = self.root.dir.join(name);
            self = self.option(&[&"--ro-bind", &source, &format!("/{name}")]);
        }
        for name in ["bin", "sbin", "lib", "lib64"] {
            self = self.option(&[&"--symlink", &format!("usr/{name}"), &format!("/{name}")]);
        }
        for path in ["/sys", "/etc/resolv.conf", "/etc/hosts"] {
            if path == "/sys" || self.root.dir.join(&path[1..]).is_file() {
                self = self.option(&[&"--ro-bind-try", &path, &path]);
            }
        }
        self.option(&[&"--dev", &"/dev", &"--proc", &"/proc"])
    }

    fn user_files(mut self, current_dir: &Path) -> Self {
        let is_private = |name: &OsStr| PRIVATE.iter().any(|private| name == *private);
        let top_level = fs::read_dir("/").into_iter().flatten().flatten();
        let mut shared: Vec<_> = top_level
            .filter(|entry| !is_private(&entry.file_name()) && entry.path().is_dir())
            .map(|entry| entry.path())
            .collect();
        shared.sort();
        shared.push("/var/tmp".into());
        for dir in &shared {
            self = self.bind(dir, dir);
        }
        for dir in [self.root.cache.dir(), crate::checkout(), current_dir] {
            if dir.parent().is_some() && !shared.iter().any(|outer| dir.starts_with(outer)) {
                self = self.share(dir);
                shared.push(dir.to_owned());
            }
        }
        self.bind(crate::checkout(), CHECKOUT)
    }

    /// Shows `dir` at its own path, even within a read-only folder such as `/usr/src`.
    pub fn share(mut self, dir: &Path) -> Self {
        let in_root = |path: &Path| self.root.dir.join(path.strip_prefix("/").unwrap_or(path));
        let existing = dir.ancestors().find(|path| in_root(path).exists());
        let read_only = |path: &&Path| {
            *path != dir
                && (path.starts_with("/usr")
                    || path.starts_with("/var") && !path.starts_with("/var/tmp"))
        };
        if let Some(parent) = existing.filter(read_only) {
            // The mount point needs a writable parent, with the root's own entries put back.
            let entries = fs::read_dir(in_root(parent))
                .into_iter()
                .flatten()
                .flatten();
            self = self.option(&[&"--tmpfs", &parent]);
            for entry in entries {
                let target = parent.join(entry.file_name());
                self = self.option(&[&"--ro-bind-try", &entry.path(), &target]);
            }
        }
        self.bind(dir, dir)
    }

    /// Drops the host's variables, which would steer compilers that they were not meant for.
    fn environment(mut self) -> Self {
        self = self.option(&[&"--clearenv"]);
        for name in ["HOME", "TERM", "http_proxy", "https_proxy", "no_proxy"] {
            if let Some(value) = env::var_os(name) {
                self = self.env(name, value);
            }
        }
        self.env("PATH", "/usr/bin:/usr/sbin")
            .env("LC_ALL", "C.UTF-8")
    }
}
