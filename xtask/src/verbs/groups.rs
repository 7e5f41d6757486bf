//! The groups of checks, each of which is to fit into an hour on two cores.

use clap::ValueEnum;

use super::qemu_test::QemuTest;
use super::{Choice, Target};
use crate::arch::Arch;
use crate::setup::stock::Series;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Group {
    /// rustfmt, clippy, rustdoc, shellcheck, mypy, licences, and the order of the module's imports
    Lints,
    /// cargo test
    Native,
    /// clippy on the module, its imports, hardening, panics and use of the stack, and make's errors
    Module,
    /// The guest tests, on both architectures, and a few of them on Linux 6.12
    Guest,
    /// That each verdict occurs in a real guest
    Workbench,
    /// The guest tests, in their short form, on Linux 6.12
    #[value(name = "6.12")]
    Linux6_12,
    /// The same on Linux 7.2
    #[value(name = "7.2")]
    Linux7_2,
    /// Both of those
    Series,
    /// The guest tests, in their short form, with the module built on the stand-in
    StandIn,
    /// The guest tests, in their short form, on the aarch64 kernel with pages of 16 KiB
    #[value(name = "16k")]
    Pages16k,
    /// The tests of script frames, on other versions of Python and PHP; they need micromamba
    Interpreters,
    /// That the packages are clean, and install, work and go again in a fresh Debian system
    Packages,
    /// On the x86-64 debug kernel, the tests of the commands
    #[value(name = "debug-x86_64-commands")]
    DebugX86_64Commands,
    /// Those of stress, and that the kernel catches what it should
    #[value(name = "debug-x86_64-stress")]
    DebugX86_64Stress,
    /// All others
    #[value(name = "debug-x86_64-walks")]
    DebugX86_64Walks,
    /// Those three
    #[value(name = "debug-x86_64")]
    DebugX86_64,
    /// On the aarch64 debug kernel, the tests of the commands
    DebugAarch64Commands,
    /// Those of stress
    DebugAarch64Stress,
    /// All others
    DebugAarch64Walks,
    /// Those three
    DebugAarch64,
    /// All six
    Debug,
    /// The tests of stress on an x86-64 debug kernel of Linux 6.12
    #[value(name = "debug-6.12")]
    Debug6_12,
    /// cargo test, in its long form
    LongNative,
    /// The guest tests of the commands, in their long form
    LongCommands,
    /// Those of stock perf and bpftrace
    LongDropIn,
    /// Those of the oracle
    LongOracle,
    /// All others but those of stress
    LongWalks,
    /// Those four
    LongGuest,
    /// The tests of stress but the cycles and the soak, in their long form, on x86-64
    #[value(name = "long-stress-x86_64")]
    LongStressX86_64,
    /// The same on aarch64
    LongStressAarch64,
    /// Both of those
    LongStress,
    /// Loading and unloading the module 200 times during storms, on x86-64
    #[value(name = "cycles-x86_64")]
    CyclesX86_64,
    /// The same on aarch64
    CyclesAarch64,
    /// Half an hour of storms in one recording, on x86-64
    #[value(name = "soak-x86_64")]
    SoakX86_64,
    /// The same on aarch64
    SoakAarch64,
}

/// The groups that run unless others are named.
pub const USUAL: [Group; 5] = [
    Group::Lints,
    Group::Native,
    Group::Module,
    Group::Guest,
    Group::Workbench,
];

/// The guest tests that `guest` also runs on Linux 6.12: those of what differs there.
pub const ON_OLDEST: &str =
    "kernel.,sampling.exec_and_exit,busy.other_threads,same_size_and_mtime,\
                         jit.inherited,probe.func_1,drop_in.warms";

/// The guest tests that are mostly of the commands. They take about as long as all others.
const COMMANDS: &str = "agent.,compare.,probe.,questions.,record.,report.,top.";
/// The guest tests of stock tools, and those that step through programs. Their long forms take longest.
const DROP_IN: &str = "bpftrace.,busy.,drop_in.";
const ORACLE: &str = "oracle.";

impl Group {
    /// Returns the name that stands for this group and some others.
    pub fn family(self) -> Option<Group> {
        use Group::*;
        Some(match self {
            DebugX86_64Commands | DebugX86_64Stress | DebugX86_64Walks => DebugX86_64,
            DebugAarch64Commands | DebugAarch64Stress | DebugAarch64Walks => DebugAarch64,
            DebugX86_64 | DebugAarch64 => Debug,
            Linux6_12 | Linux7_2 => Series,
            LongCommands | LongDropIn | LongOracle | LongWalks => LongGuest,
            LongStressX86_64 | LongStressAarch64 => LongStress,
            _ => return None,
        })
    }

    /// Returns the runs of guest tests that a group beyond the usual ones consists of.
    pub fn guest_runs(self) -> Vec<QemuTest> {
        const CYCLES: Option<&str> = Some("stress.cycles");
        const SOAK: Option<&str> = Some("stress.soak");
        const STRESS: Option<&str> = Some("stress.");
        let short = |kernel, arch| {
            QemuTest::of(
                Target {
                    arch,
                    ..Target::of(kernel)
                },
                false,
            )
        };
        let long = |arch| {
            QemuTest::of(
                Target {
                    arch,
                    ..Target::default()
                },
                true,
            )
        };
        let debug = |arch| short(Choice::Debug(Series::newest()), Some(arch));
        let walks = |tests: QemuTest| tests.only(None, Some(&format!("{COMMANDS},stress.")));
        let long_stress = |arch| long(Some(arch)).only(STRESS, Some("stress.cycles,stress.soak"));
        match self {
            Group::Linux6_12 => vec![short(Choice::Stock(Series::OF_SUITE), None)],
            Group::Linux7_2 => (Series::all().filter(|it| it.name() == "7.2"))
                .map(|series| short(Choice::Stock(series), None))
                .collect(),
            Group::StandIn => {
                let stand_in = Target {
                    stand_in: true,
                    ..Target::default()
                };
                vec![QemuTest::of(stand_in, false)]
            }
            Group::Debug6_12 => {
                let debug = short(Choice::Debug(Series::OF_SUITE), Some(Arch::X86_64));
                vec![debug.only(STRESS, None)]
            }
            Group::Pages16k => vec![short(Choice::Stock16k, None)],
            Group::DebugX86_64Commands => vec![debug(Arch::X86_64).only(Some(COMMANDS), None)],
            Group::DebugX86_64Stress => vec![debug(Arch::X86_64).only(STRESS, None)],
            Group::DebugX86_64Walks => vec![walks(debug(Arch::X86_64))],
            Group::DebugAarch64Commands => vec![debug(Arch::Aarch64).only(Some(COMMANDS), None)],
            Group::DebugAarch64Stress => vec![debug(Arch::Aarch64).only(STRESS, None)],
            Group::DebugAarch64Walks => vec![walks(debug(Arch::Aarch64))],
            Group::LongCommands => vec![long(None).only(Some(COMMANDS), None)],
            Group::LongDropIn => vec![long(None).only(Some(DROP_IN), None)],
            Group::LongOracle => vec![long(None).only(Some(ORACLE), None)],
            Group::LongWalks => {
                let others = format!("{COMMANDS},{DROP_IN},{ORACLE},stress.");
                vec![long(None).only(None, Some(&others))]
            }
            Group::LongStressX86_64 => vec![long_stress(Arch::X86_64)],
            Group::LongStressAarch64 => vec![long_stress(Arch::Aarch64)],
            Group::CyclesX86_64 => vec![long(Some(Arch::X86_64)).only(CYCLES, None)],
            Group::CyclesAarch64 => vec![long(Some(Arch::Aarch64)).only(CYCLES, None)],
            Group::SoakX86_64 => vec![long(Some(Arch::X86_64)).only(SOAK, None)],
            Group::SoakAarch64 => vec![long(Some(Arch::Aarch64)).only(SOAK, None)],
            _ => Vec::new(),
        }
    }
}
