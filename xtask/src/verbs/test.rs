//! `cargo xtask test`: every check.

use anyhow::Result;
use clap::ValueEnum;

use super::groups::{Group, ON_OLDEST, USUAL};
use super::qemu_test::QemuTest;
use super::{Choice, Target};
use crate::arch::Arch;
use crate::checks::{
    exports, hardening, imports, install, interpreters, lints, machine_code, native, verdicts,
    Results,
};
use crate::guest::image::Parts;
use crate::kernel::Kernel;
use crate::setup::host;
use crate::setup::root::Root;
use crate::setup::stock::Series;
use crate::step;

#[derive(clap::Args)]
pub struct Test {
    /// Run the long form of each test, and by default every group
    #[arg(long)]
    full: bool,
    /// Run only these groups of checks
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<Group>,
}

impl Test {
    pub fn run(self, root: &Root, assume_yes: bool) -> Result<u8> {
        if self.has(Group::Native) || self.has(Group::LongNative) {
            host::require(&host::TEST_TOOLS, assume_yes)?;
        }
        if self.has(Group::Lints) {
            host::require(&[host::MYPY], assume_yes)?;
        }
        if self.has(Group::Packages) {
            host::require(&host::BOOTSTRAP, assume_yes)?;
            host::require(&[host::LINTIAN], assume_yes)?;
        }
        let results = Results::default();
        // All that compiles comes first and together; then the guests have the machine.
        let guest_builds =
            || step::in_parallel(&Arch::ALL, |&arch| Ok(self.build(root, arch, &results)));
        let (built, ()) = step::join(guest_builds, || {
            self.check_on_host(root, &results);
            Ok(())
        })?;

        if self.has(Group::Guest) && built.iter().all(|&built| built) {
            run_guests(root, QemuTest::of(Target::default(), self.full), &results);
            let oldest = QemuTest::of(Target::of(Choice::Stock(Series::OF_SUITE)), self.full);
            run_guests(root, oldest.only(Some(ON_OLDEST), None), &results);
        }
        if self.has(Group::Workbench) {
            verdicts::check(root, &results);
        }
        if self.has(Group::Interpreters) {
            step::in_parallel(&Arch::ALL, |&arch| {
                let image = Target::default().image(root, arch, Parts::ALL)?;
                interpreters::check(root, &image, self.full, &results)
            })?;
        }
        if self.has(Group::Packages) {
            results.check(
                "the packages are clean under lintian",
                install::lintian(root),
            );
            results.check("the packages install, work and go", install::packages(root));
        }
        if self.has(Group::DebugX86_64Stress) {
            verdicts::check_debug(root, &results);
        }
        let chosen = Group::value_variants().iter().filter(|&&it| self.has(it));
        for tests in chosen.flat_map(|group| group.guest_runs()) {
            run_guests(root, tests, &results);
        }
        Ok(results.finish())
    }

    fn has(&self, group: Group) -> bool {
        let mut names = std::iter::successors(Some(group), |it| it.family());
        match &self.only[..] {
            // The long groups stand in for these two.
            [] if self.full => !matches!(group, Group::Native | Group::Guest),
            [] => USUAL.contains(&group),
            only => names.any(|name| only.contains(&name)),
        }
    }

    fn check_on_host(&self, root: &Root, results: &Results) {
        if self.has(Group::Lints) {
            results.check("rustfmt", lints::rustfmt());
            results.check("shellcheck", lints::shellcheck(root));
            results.check("mypy", lints::mypy());
            results.check("clippy", lints::clippy());
            results.check("rustdoc", lints::rustdoc());
            results.check("licences", lints::licences(root));
            results.check("the module's imports lead down", imports::check());
        }
        if self.has(Group::Native) {
            native::check(root, self.full, results);
        }
        if self.has(Group::LongNative) {
            native::check(root, true, results);
        }
        if self.has(Group::Module) {
            results.check(
                "make names each cause and its cure",
                install::refusals(root),
            );
        }
    }

    /// Checks the module for `arch`, and returns whether the guest tests can run.
    fn build(&self, root: &Root, arch: Arch, results: &Results) -> bool {
        let built = self.has(Group::Guest) && {
            let image = Target::default().image(root, arch, Parts::ALL);
            results.check(&format!("the {arch} guest builds"), image.map(drop))
        };
        if self.has(Group::Module) {
            if let Err(error) = check_module(root, arch, results) {
                results.fail(&format!("the {arch} kernels are set up"), error);
            }
        }
        built
    }
}

/// Checks the module on the newest kernel's own crate, and on the stand-in for the oldest.
fn check_module(root: &Root, arch: Arch, results: &Results) -> Result<()> {
    let (newest, oldest) = (Kernel::stock(root, arch)?, Kernel::oldest(root, arch)?);
    results.check(
        &format!("the {arch} module needs no export of Debian's"),
        exports::check(root, arch),
    );
    results.check(
        &format!("the {arch} stand-in is hardened, and imports what it should"),
        hardening::check(root, arch, &oldest),
    );
    for (name, kernel) in [("module", &newest), ("stand-in", &oldest)] {
        // The stand-in's source is all but the same for both, and clippy would compile `core` anew.
        if name == "module" || arch == Arch::HOST {
            results.check(
                &format!("clippy on the {arch} {name}"),
                lints::module_clippy(root, arch, kernel),
            );
        }
        let bounds = machine_code::check(root, arch, kernel);
        results.check(
            &format!("the {arch} {name}'s walks cannot panic or overrun the stack"),
            bounds.map(|bounds| println!("# {arch} {name}: {bounds}")),
        );
    }
    Ok(())
}

fn run_guests(root: &Root, tests: QemuTest, results: &Results) {
    if let Err(error) = tests.run_suites(root, results) {
        results.fail("guest tests", error);
    }
}
