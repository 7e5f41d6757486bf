//! `cargo xtask test`: every check.

use anyhow::Result;

use super::qemu_test::QemuTest;
use super::Target;
use crate::arch::Arch;
use crate::checks::{exports, lints, machine_code, native, verdicts, Results};
use crate::guest::image::Parts;
use crate::setup::host;
use crate::setup::root::Root;
use crate::step;

#[derive(clap::Args)]
pub struct Test {
    /// Run the long form of each test, and by default the `debug` group too
    #[arg(long)]
    full: bool,
    /// Run only these groups of checks
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<Group>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Group {
    /// rustfmt, clippy and shellcheck
    Lints,
    /// cargo test
    Native,
    /// clippy on the module, its imports, its panics and its use of the stack
    Module,
    /// The guest tests, on both architectures
    Guest,
    /// That each verdict occurs in a real guest
    Workbench,
    /// The guest tests, in their short form, on both debug kernels
    Debug,
}

impl Test {
    pub fn run(self, root: &Root, assume_yes: bool) -> Result<u8> {
        if self.has(Group::Native) {
            host::require(&host::TEST_TOOLS, assume_yes)?;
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
        }
        if self.has(Group::Workbench) {
            verdicts::check(root, &results);
        }
        if self.has(Group::Debug) {
            run_guests(root, QemuTest::of(Target::debug(), false), &results);
            verdicts::check_debug(root, &results);
        }
        Ok(results.finish())
    }

    fn has(&self, group: Group) -> bool {
        match self.only.is_empty() {
            true => self.full || group != Group::Debug,
            false => self.only.contains(&group),
        }
    }

    fn check_on_host(&self, root: &Root, results: &Results) {
        if self.has(Group::Lints) {
            results.check("rustfmt", lints::rustfmt());
            results.check("shellcheck", lints::shellcheck(root));
            results.check("clippy", lints::clippy());
        }
        if self.has(Group::Native) {
            native::check(root, self.full, results);
        }
    }

    /// Checks the module for `arch`, and returns whether the guest tests can run.
    fn build(&self, root: &Root, arch: Arch, results: &Results) -> bool {
        let built = self.has(Group::Guest) && {
            let image = Target::default().image(root, arch, Parts::ALL);
            results.check(&format!("the {arch} guest builds"), image.map(drop))
        };
        if self.has(Group::Module) {
            results.check(
                &format!("clippy on the {arch} module"),
                lints::module_clippy(root, arch),
            );
            results.check(
                &format!("the {arch} module needs no export of Debian's"),
                exports::check(root, arch),
            );
            let bounds = machine_code::check(root, arch);
            results.check(
                &format!("the {arch} module's walks cannot panic or overrun the stack"),
                bounds.map(|bounds| println!("# {arch}: {bounds}")),
            );
        }
        built
    }
}

fn run_guests(root: &Root, tests: QemuTest, results: &Results) {
    match tests.run_suites(root) {
        Ok((tally, code)) => results.add("guest tests", tally, code),
        Err(error) => results.fail("guest tests", error),
    }
}
