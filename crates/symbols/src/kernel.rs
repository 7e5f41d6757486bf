//! The symbols of the running kernel and of its vDSO.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use super::elf::{self, Facts};
use super::table::Table;
use super::timeline::Timeline;
use super::{live, module_stubs, modules, Listing};

/// kallsyms has no sizes. This keeps a module's last function from claiming all that follows it.
pub(super) const MAX_FUNCTION_SIZE: u64 = 1 << 17;

/// Returns what tells this boot of this machine from all others.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

/// Returns at least the kernel's symbols for `wanted`. A module's have `\t[MODULE]` appended.
pub(super) fn symbols(wanted: RangeInclusive<u64>) -> Table {
    let modules = modules::loaded().into_iter();
    let stubs = modules.filter_map(|module| module_stubs::symbol(&module.name));
    table(kallsyms().chain(stubs), wanted)
}

/// Returns those that have not changed since the boot.
pub(super) fn own_symbols() -> Table {
    let own = kallsyms().take_while(|(_, name)| !is_loaded(name));
    table(own, 0..=u64::MAX)
}

/// Returns the others: those of modules, BPF programs and trampolines.
pub(super) fn loaded_symbols(kallsyms: impl BufRead) -> Vec<(u64, String)> {
    let symbols = functions(kallsyms).filter(|(_, name)| is_loaded(name));
    symbols.collect()
}

/// Returns what is at `address` at `time`, if code was loaded there or unloaded.
pub(super) fn listing(changes: &Timeline, address: u64, time: u64) -> Option<Listing> {
    let moment = changes.at(address, time)?;
    let lines = moment.settled.into_iter().chain(moment.possible);
    // Nothing runs in memory that is free.
    let lines: Vec<_> = lines.filter(|line| !line.name.is_empty()).collect();
    Some(Listing::of(&lines, address, moment.during))
}

fn is_loaded(name: &str) -> bool {
    name.ends_with(']')
}

fn kallsyms() -> impl Iterator<Item = (u64, String)> {
    let file = File::open("/proc/kallsyms").map(BufReader::new);
    file.into_iter().flat_map(functions)
}

/// Returns the address and the name of each function in the text of kallsyms.
fn functions(mut kallsyms: impl BufRead) -> impl Iterator<Item = (u64, String)> {
    let mut line = Vec::new();
    std::iter::from_fn(move || loop {
        line.clear();
        kallsyms
            .read_until(b'\n', &mut line)
            .ok()
            .filter(|&read| read > 0)?;
        if let Some((address, name)) = std::str::from_utf8(&line).ok().and_then(function) {
            return Some((address, name.into()));
        }
    })
}

fn function(line: &str) -> Option<(u64, &str)> {
    let (address, rest) = line.trim_end().split_once(' ')?;
    let (kind, name) = rest.split_at_checked(2)?;
    // Addresses read as 0 for those who may not see them.
    let address = u64::from_str_radix(address, 16).ok().filter(|&it| it > 0)?;
    // A module lists the assembler's labels too, and on aarch64 `$x` wherever code begins.
    let bare = name.trim_start_matches("__kvm_nvhe_");
    let is_label = ["$", ".L", "L0\x01"].iter().any(|it| bare.starts_with(it));
    (matches!(kind, "t " | "T " | "w " | "W ") && !is_label).then_some((address, name))
}

fn table(functions: impl Iterator<Item = (u64, String)>, wanted: RangeInclusive<u64>) -> Table {
    let mut table = Table::default();
    let mut text_start = None;
    for (address, name) in functions {
        // A nameless symbol ends the one before it.
        let name = match &*name {
            "_etext" | "_einittext" => "",
            name => name,
        };
        table.push(
            address..address.saturating_add(MAX_FUNCTION_SIZE),
            name.as_bytes(),
            true,
        );
        // Making these lines is slow. The kernel's own come first and in order, so if they span
        // all that is wanted, the rest can stay unread.
        let text_start = *text_start.get_or_insert(address);
        if address > *wanted.end() && text_start <= *wanted.start() && !is_loaded(name) {
            break;
        }
    }
    table
}

/// Reads this process's vDSO, which is that of every 64-bit process.
pub(super) fn vdso() -> Option<(Facts, Table)> {
    let pid = std::process::id();
    let maps = fs::read("/proc/self/maps").ok()?;
    let mapping = live::mappings(pid, &maps).find(|mapping| mapping.path == b"[vdso]")?;
    let mut image = vec![0; mapping.size as usize];
    File::open("/proc/self/mem")
        .ok()?
        .read_exact_at(&mut image, mapping.start)
        .ok()?;
    elf::from_bytes(&image)
}

#[cfg(test)]
mod tests {
    use super::{functions, table};

    const KALLSYMS: &str = "\
ffff800080010000 T _stext
ffff800080010000 T first
ffff800080010100 t second
ffff800080010200 T _etext
ffff800080020000 D data
ffff80007a000100 t high\t[sample]
ffff80007a000000 t low\t[sample]
ffff80007a000000 t $x\t[sample]
ffff80007a000040 t $d.1\t[sample]
ffff80007a000080 t .Ltmp4\t[sample]
";

    #[test]
    fn each_address_is_named_even_if_reading_stops_early() {
        for (address, name) in [
            (0xffff_8000_8001_0000, Some("first")),
            (0xffff_8000_8001_01ff, Some("second")),
            (0xffff_8000_8001_0200, None),
            (0xffff_8000_7a00_0000, Some("low\t[sample]")),
            (0xffff_8000_7a00_00ff, Some("low\t[sample]")),
            (0xffff_8000_7b00_0000, None),
        ] {
            let mut table = table(functions(KALLSYMS.as_bytes()), address..=address);
            let found = table.find(address).map(|(_, name)| name);
            assert_eq!(found, name.map(str::as_bytes), "{address:#x}");
        }
    }
}
