//! Asks the module for the kernel's functions one by one. All of kallsyms costs as much as 50,000 of them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::capture::{Module, SharedCapture};
use super::kernel::MAX_FUNCTION_SIZE;
use super::module_stubs;

/// A function, named as kallsyms has it, or none.
pub(super) type Answer = Option<(Range<u64>, String)>;

#[derive(Default)]
pub(super) struct KernelNames {
    /// By their starts, the ends and the names of those that stay until the next boot.
    own: BTreeMap<u64, (u64, String)>,
}

impl KernelNames {
    /// Returns the function at an address, if the module can be asked.
    pub fn find(&mut self, capture: &SharedCapture, address: u64) -> Option<Answer> {
        let before = self.own.range(..=address).next_back();
        if let Some((&start, (end, name))) = before.filter(|(_, (end, _))| address < *end) {
            return Some(Some((start..*end, name.clone())));
        }
        let answer = ask(capture.lock().module.as_deref(), address)?;
        if let Some((code, name)) = answer.as_ref().filter(|(_, name)| !name.contains('\t')) {
            self.own.insert(code.start, (code.end, name.clone()));
        }
        Some(answer)
    }
}

pub(super) fn ask(module: Option<&dyn Module>, address: u64) -> Option<Answer> {
    let function = parse(&module?.kernel_symbol(address)?, address);
    Some(module_stubs::correct(function, address))
}

/// Reads `NAME+0xOFFSET/0xSIZE`, after which a module's name may stand in brackets.
fn parse(text: &str, address: u64) -> Answer {
    let (name, rest) = text.split_once("+0x")?;
    let (offset, rest) = rest.split_once("/0x")?;
    let (size, module) = rest.split_once(' ').unwrap_or((rest, ""));
    let [offset, size] = [offset, size].map(|digits| u64::from_str_radix(digits, 16).ok());
    let start = address.checked_sub(offset?)?;
    let code = start..start.checked_add(size?.min(MAX_FUNCTION_SIZE))?;
    let follows = |prefix, count, radix| {
        let digits = name
            .strip_prefix(prefix)
            .and_then(|it: &str| it.get(..count));
        digits.is_some_and(|it| it.chars().all(|it| it.is_digit(radix)))
    };
    let name = match module {
        "" if follows("bpf_prog_", 16, 16) || follows("bpf_trampoline_", 1, 10) => {
            format!("{name}\t[bpf]")
        }
        "" => name.into(),
        _ => format!("{name}\t{module}"),
    };
    let is_function = !["_etext", "_einittext"].contains(&&*name);
    (is_function && code.contains(&address)).then_some((code, name))
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_those_of_kallsyms() {
        for (text, expected) in [
            ("schedule+0x10/0x40", Some("schedule")),
            ("read+0x10/0x40 [ext4]", Some("read\t[ext4]")),
            ("bpf_prog_load+0x10/0x40", Some("bpf_prog_load")),
            (
                "bpf_prog_0123456789abcdef_f+0x10/0x40",
                Some("bpf_prog_0123456789abcdef_f\t[bpf]"),
            ),
            ("_etext+0x10/0x40", None),
            ("far+0x10/0x10", None),
            ("0x1010", None),
        ] {
            let expected = expected.map(|name| (0x1000..0x1040, name.into()));
            assert_eq!(super::parse(text, 0x1010), expected, "{text}");
        }
    }
}
