//! The symbols of the running kernel and of its vDSO.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use super::elf::{self, Facts};
use super::live;
use super::table::Table;

/// kallsyms has no sizes. This keeps a module's last function from claiming all that follows it.
const MAX_FUNCTION_SIZE: u64 = 1 << 17;

/// Returns what tells this boot of this machine from all others.
pub(crate) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

/// Returns at least the kernel's symbols for `wanted`. A module's have `\t[MODULE]` appended.
pub(super) fn symbols(wanted: RangeInclusive<u64>) -> Table {
    File::open("/proc/kallsyms")
        .map(|file| parse(BufReader::new(file), wanted))
        .unwrap_or_default()
}

fn parse(mut kallsyms: impl BufRead, wanted: RangeInclusive<u64>) -> Table {
    let mut table = Table::default();
    let mut text_start = None;
    let mut line = String::new();
    loop {
        line.clear();
        if kallsyms.read_line(&mut line).unwrap_or(0) == 0 {
            return table;
        }
        let Some((address, rest)) = line.trim_end().split_once(' ') else {
            continue;
        };
        let Some((kind, name)) = rest.split_at_checked(2) else {
            continue;
        };
        let is_text = matches!(kind, "t " | "T " | "w " | "W ");
        // Addresses read as 0 for those who may not see them.
        let Ok(address @ 1..) = u64::from_str_radix(address, 16) else {
            continue;
        };
        if !is_text {
            continue;
        }
        // A nameless symbol ends the one before it.
        let name = if matches!(name, "_etext" | "_einittext") {
            ""
        } else {
            name
        };
        table.push(
            address..address.saturating_add(MAX_FUNCTION_SIZE),
            name.as_bytes(),
            true,
        );
        // Making these lines is slow. The kernel's own come first and in order, so if they span
        // all that is wanted, the rest can stay unread.
        let text_start = *text_start.get_or_insert(address);
        if address > *wanted.end() && text_start <= *wanted.start() && !name.ends_with(']') {
            return table;
        }
    }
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
    use super::parse;

    const KALLSYMS: &str = "\
ffff800080010000 T _stext
ffff800080010000 T first
ffff800080010100 t second
ffff800080010200 T _etext
ffff800080020000 D data
ffff80007a000100 t high\t[sample]
ffff80007a000000 t low\t[sample]
";

    #[test]
    fn each_address_is_named_even_if_reading_stops_early() {
        for (address, name) in [
            (0xffff_8000_8001_0000, Some("first")),
            (0xffff_8000_8001_01ff, Some("second")),
            (0xffff_8000_8001_0200, None),
            (0xffff_8000_7a00_00ff, Some("low\t[sample]")),
            (0xffff_8000_7b00_0000, None),
        ] {
            let mut table = parse(KALLSYMS.as_bytes(), address..=address);
            let found = table.find(address).map(|(_, name)| name);
            assert_eq!(found, name.map(str::as_bytes), "{address:#x}");
        }
    }
}
