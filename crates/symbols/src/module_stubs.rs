//! The stubs through which an aarch64 module calls a kernel that is too far away for a branch.
//!
//! They have no symbols. So the kernel gives them the name of the module's last function, or none where
//! they lie before the first. Here they are named after their section.

use std::fs;

use super::kernel_names::Answer;
use super::modules;

const SECTION: &str = ".plt";
const HAS_STUBS: bool = cfg!(target_arch = "aarch64");

/// Returns the line that kallsyms lacks for a module's stubs.
pub(super) fn symbol(module: &str) -> Option<(u64, String)> {
    let start = HAS_STUBS.then(|| section_start(module, SECTION))??;
    Some((start, name(module)))
}

/// Returns what is at `address`, given the function that the kernel has found there.
pub(super) fn correct(function: Answer, address: u64) -> Answer {
    let module = match &function {
        _ if !HAS_STUBS => None,
        Some((_, name)) => (name.split_once('\t')).map(|it| it.1.trim_matches(['[', ']']).into()),
        None => (modules::loaded()
            .into_iter()
            .rfind(|it| it.start <= address))
        .map(|it| it.name),
    };
    match module {
        Some(module) => within(&module, function, address, |it| section_start(&module, it)),
        None => function,
    }
}

fn within(
    module: &str,
    function: Answer,
    address: u64,
    start_of: impl Fn(&str) -> Option<u64>,
) -> Answer {
    let Some(stubs) = start_of(SECTION) else {
        return function;
    };
    let end = match function {
        Some((ref code, _)) if stubs <= code.start || stubs >= code.end => return function,
        Some((code, name)) if address < stubs => return Some((code.start..stubs, name)),
        Some((code, _)) => code.end,
        None => start_of(".text")?,
    };
    (stubs..end)
        .contains(&address)
        .then(|| (stubs..end, name(module)))
}

fn name(module: &str) -> String {
    format!("{SECTION}\t[{module}]")
}

fn section_start(module: &str, section: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/sys/module/{module}/sections/{section}")).ok()?;
    u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn stubs_are_told_from_the_functions_before_and_after_them() {
        let function = |code| Some((code, "f\t[m]".to_owned()));
        let stubs = |code| Some((code, ".plt\t[m]".to_owned()));
        for (plt, kernels, address, expected) in [
            (0x100, None, 0x10c, stubs(0x100..0x200)),
            (0x100, None, 0x900, None),
            (0x100, function(0x200..0x300), 0x204, function(0x200..0x300)),
            (0x400, function(0x200..0x300), 0x204, function(0x200..0x300)),
            (0x400, function(0x300..0x500), 0x3fc, function(0x300..0x400)),
            (0x400, function(0x300..0x500), 0x400, stubs(0x400..0x500)),
            (0x400, None, 0x900, None),
        ] {
            let start_of = |section: &str| Some(if section == ".plt" { plt } else { 0x200 });
            assert_eq!(super::within("m", kernels, address, start_of), expected);
        }
    }
}
