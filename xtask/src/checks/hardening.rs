//! That the stand-in's object can be loaded, and is as hardened as the kernel around it.

use std::path::Path;

use anyhow::{ensure, Result};

use crate::arch::Arch;
use crate::build;
use crate::kernel::Kernel;
use crate::setup::root::Root;

/// What Rust may import besides the module's own C. All else that it needs of the kernel goes
/// through that C, where a compiler checks the call.
const IMPORTS: [&str; 13] = [
    "__get_user_8",
    "bcmp",
    "call_rcu",
    "kfree",
    "kvfree",
    "memcmp",
    "memcpy",
    "memmove",
    "memset",
    "mmput",
    "mmput_async",
    "rcu_barrier",
    "synchronize_rcu",
];
const THUNKS: [&str; 2] = ["__x86_indirect_thunk_", "__x86_return_thunk"];

pub fn check(root: &Root, arch: Arch, kernel: &Kernel) -> Result<()> {
    let module = build::module(root, arch, kernel)?;
    let (sh, object) = (build::shell()?, module.with_file_name("rust.o"));
    let read = |tool: &str, flags: &[&str], file: &Path| {
        root.enter(&sh).command(tool).args(flags).arg(file).read()
    };

    let imports = read("llvm-nm-19", &["--undefined-only", "-j"], &object)?;
    ensure!(imports.contains("sf_mm_peek"), "no import was found");
    let is_expected = |name: &&str| {
        let has_prefix = |prefix: &&str| name.starts_with(prefix);
        name.starts_with("sf_") || IMPORTS.contains(name) || THUNKS.iter().any(has_prefix)
    };
    let strange: Vec<_> = imports.lines().filter(|it| !is_expected(it)).collect();
    ensure!(strange.is_empty(), "it imports {}", strange.join(", "));

    let code = read("llvm-objdump-19", &["-dr", "--no-show-raw-insn"], &object)?;
    judge(arch, &code)?;
    if arch == Arch::X86_64 {
        let sections = read("llvm-objdump-19", &["-h"], &module)?;
        for section in [
            ".orc_unwind",
            ".return_sites",
            ".retpoline_sites",
            ".ibt_endbr_seal",
        ] {
            ensure!(sections.contains(section), "objtool has made no {section}");
        }
    }
    Ok(())
}

/// Takes the output of `llvm-objdump -dr`. Debian's kernels have all that this asks for.
fn judge(arch: Arch, code: &str) -> Result<()> {
    let mut is_signed = false;
    for line in code.lines() {
        is_signed &= !line.ends_with(">:");
        let mut words = line.split_whitespace().skip(1);
        let (operation, operand) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        is_signed |= operation == "paciasp";
        let fault = match (arch, operation) {
            _ if operation.starts_with("R_") && operation.contains("GOT") => "a GOT relocation",
            (Arch::X86_64, "retq") => "a return without the thunk",
            (Arch::X86_64, "callq" | "jmpq") if operand.starts_with('*') => "no retpoline",
            (Arch::X86_64, _) if line.contains("%xmm") => "a vector register",
            (Arch::Aarch64, "stp") if line.contains("x29, x30, [sp") && !is_signed => {
                "a return address that is not signed"
            }
            (Arch::Aarch64, _) if ["x18,", "w18,"].contains(&operand) => {
                "the shadow stack's register"
            }
            _ => continue,
        };
        anyhow::bail!("{fault}: {}", line.trim());
    }
    let sign = match arch {
        Arch::X86_64 => "endbr64",
        Arch::Aarch64 => "paciasp",
    };
    ensure!(code.contains(sign), "it has no {sign}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lapse_is_seen() {
        let x86 = |line: &str| judge(Arch::X86_64, &format!("0: endbr64\n{line}\n"));
        assert!(x86("4: jmp 0x9 <f+0x9>").is_ok());
        for line in ["4: retq", "4: callq *%rax", "5: R_X86_64_GOTPCREL memcpy"] {
            assert!(x86(line).is_err(), "{line}");
        }
        assert!(judge(Arch::X86_64, "0: nop\n").is_err());

        let (signs, saves) = ("0: paciasp\n", "4: stp x29, x30, [sp, #-0x10]!\n");
        assert!(judge(Arch::Aarch64, &format!("{signs}{saves}")).is_ok());
        assert!(judge(Arch::Aarch64, &format!("{signs}8 <next>:\n{saves}")).is_err());
        assert!(judge(Arch::Aarch64, &format!("{signs}4: mov x18, x0\n")).is_err());
    }
}
