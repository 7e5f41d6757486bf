//! The kernel's modules, and the functions of each.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use super::kernel::{self, MAX_FUNCTION_SIZE};
use super::module_stubs;

/// A loaded module.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Module {
    /// Where its text begins.
    pub start: u64,
    /// That of its text and its data, which lie apart.
    size: u64,
    pub name: String,
    /// The inode of its folder in sysfs, which tells one loading from the next.
    inode: u64,
}

pub(super) type Functions = Vec<(Range<u64>, String)>;

/// Returns the modules that are loaded now.
pub(super) fn loaded() -> BTreeSet<Module> {
    let folder = |name: &str| fs::metadata(format!("/sys/module/{name}"));
    let list = fs::read_to_string("/proc/modules").unwrap_or_default();
    parse(&list, |name| folder(name).map_or(0, |folder| folder.ino()))
}

/// Reads the functions of all modules, which takes as long as reading all of the kernel's.
pub(super) fn copy() -> Vec<(Module, Functions)> {
    let before = loaded();
    let kallsyms = File::open("/proc/kallsyms").map(BufReader::new);
    let mut copies = kallsyms.map_or_else(|_| Vec::new(), |file| functions(&before, file));
    // When a module comes or goes meanwhile, the lines of all that follow it shift.
    if loaded() != before {
        copies.clear();
    }
    copies
}

/// Reads the text of `/proc/modules`.
pub(super) fn parse(list: &str, inode: impl Fn(&str) -> u64) -> BTreeSet<Module> {
    let module = |line: &str| {
        let [name, size, _, _, "Live", start, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let module = Module {
            start: u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?,
            size: size.parse().ok()?,
            name: name.into(),
            inode: inode(name),
        };
        // Addresses read as 0 for those who may not see them.
        (module.start != 0).then_some(module)
    };
    list.lines().filter_map(module).collect()
}

pub(super) fn functions(
    modules: &BTreeSet<Module>,
    kallsyms: impl BufRead,
) -> Vec<(Module, Functions)> {
    let mut symbols = kernel::loaded_symbols(kallsyms);
    symbols.extend(
        modules
            .iter()
            .filter_map(|it| module_stubs::symbol(&it.name)),
    );
    symbols.sort();
    let own = |module: &Module| (module.clone(), module.functions(&symbols));
    modules.iter().map(own).collect()
}

impl Module {
    /// Returns an address that its text does not go beyond.
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.size)
    }

    /// Picks its own from the sorted symbols of all loaded code.
    fn functions(&self, symbols: &[(u64, String)]) -> Functions {
        let suffix = format!("\t[{}]", self.name);
        let from = &symbols[symbols.partition_point(|symbol| symbol.0 < self.start)..];
        let mut groups = from.chunk_by(|a, b| a.0 == b.0).peekable();
        let mut functions = Vec::new();
        while let Some(aliases) = groups.next_if(|aliases| aliases[0].0 < self.end()) {
            let start = aliases[0].0;
            let next = groups.peek().map_or(u64::MAX, |next| next[0].0);
            let end = next
                .min(self.end())
                .min(start.saturating_add(MAX_FUNCTION_SIZE));
            let names = aliases.iter().map(|alias| &alias.1);
            let own = names.filter(|name| name.ends_with(&suffix));
            let best = own.min_by_key(|name| (name.starts_with('_'), name.len()));
            functions.extend(best.map(|name| (start..end, name.clone())));
        }
        functions
    }
}
