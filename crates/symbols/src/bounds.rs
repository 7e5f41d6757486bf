//! Where a file's functions begin and end, according to its unwind tables.
//!
//! A stripped file keeps those tables, so they tell its nameless functions apart. The code that starts
//! a process often has none, and its headers tell of that.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};
use sframe_unwind::arch::Arch;
use sframe_unwind::limits::SECTION_BYTES;
use sframe_unwind::{eh_frame, sframe};

use super::elf::{Elf, Segment};

/// The code at an entry point is taken to reach the next function, if that is so near.
const MAX_ENTRY_BYTES: u64 = 128;

/// The extents of functions, in the addresses that symbols use.
#[derive(Default)]
pub(super) struct Bounds {
    base: u64,
    /// The distance of each function from `base`, and its size, in ascending order.
    functions: Box<[(u32, u32)]>,
}

impl Bounds {
    /// Takes starts and sizes in any order, and keeps those in the 4 GiB from `base`.
    pub fn new(base: u64, functions: impl Iterator<Item = (u64, u64)>) -> Bounds {
        let narrow = |(start, size): (u64, u64)| {
            start.checked_add(size).filter(|_| size > 0)?;
            let distance = start.checked_sub(base)?;
            Some((distance.try_into().ok()?, size.try_into().ok()?))
        };
        let mut functions: Vec<(u32, u32)> = functions.filter_map(narrow).collect();
        // This sort is the fast one for a few runs that are in order already.
        functions.sort();
        functions.dedup_by_key(|function| function.0);
        Bounds {
            base,
            functions: functions.into(),
        }
    }

    /// Returns the extent of the function that holds `address`.
    pub fn find(&self, address: u64) -> Option<Range<u64>> {
        let distance = address.checked_sub(self.base)?;
        let count = (self.functions).partition_point(|&(start, _)| u64::from(start) <= distance);
        let &(start, size) = self.functions[..count].last()?;
        let start = self.base + u64::from(start);
        Some(start..start + u64::from(size)).filter(|range| range.contains(&address))
    }

    /// Returns the memory that it holds: eight bytes for each function.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.functions)
    }
}

fn overlaps(functions: &[(u64, u64)], (start, size): (u64, u64)) -> bool {
    let has = |(start, size): (u64, u64), address: u64| address.wrapping_sub(start) < size;
    (functions.iter()).any(|&other| has(other, start) || has((start, size), other.0))
}

/// Returns the start and the size of the code at `entry`, unless that is in one of `functions`.
fn entry_code(functions: &[(u64, u64)], entry: u64) -> Option<(u64, u64)> {
    let distances = functions.iter().filter_map(|it| it.0.checked_sub(entry));
    let code = (entry, distances.min().filter(|&it| it <= MAX_ENTRY_BYTES)?);
    Some(code).filter(|_| entry != 0 && !overlaps(functions, code))
}

impl Elf {
    /// Returns about how much [`Elf::function_bounds`] reads, which its time is proportional to.
    pub fn unwind_bytes(&self) -> u64 {
        let tables = [self.eh_frame(), self.parts.sframe];
        let sizes = tables.iter().flatten().map(|table| table.size);
        sizes.filter(|&size| size <= SECTION_BYTES).sum()
    }

    /// Reads the bounds of its functions. There are none if it has become another build.
    pub fn function_bounds(&self) -> Bounds {
        let load = |part: Option<Segment>| {
            let bytes = part.and_then(|part| self.load(part, SECTION_BYTES));
            (
                bytes.unwrap_or_default(),
                part.map_or(0, |part| part.address),
            )
        };
        let (bytes, address) = load(self.eh_frame());
        // The architecture matters only to the rows.
        let section = eh_frame::Section::new(Arch::X86_64, &bytes, address);
        let by_eh_frame = (section.functions().flatten()).map(|it| (it.start, it.size));

        let (bytes, address) = load(self.parts.sframe);
        let by_sframe = sframe::Section::parse_all(&bytes, address)
            .flatten()
            .flat_map(|section| section.functions().flatten())
            .map(|it| (it.start, it.size.into()));

        let mut functions: Vec<_> = by_eh_frame.chain(by_sframe).collect();
        let glue = self.parts.glue.iter().map(|it| (it.address, it.size));
        let glue: Vec<_> = glue.filter(|&it| !overlaps(&functions, it)).collect();
        functions.extend(glue);
        functions.extend(entry_code(&functions, self.parts.entry));

        let base = self.facts.segments.iter().map(|it| it.address).min();
        let bounds = Bounds::new(base.unwrap_or(0), functions.into_iter());
        Some(bounds)
            .filter(|_| self.is_unchanged())
            .unwrap_or_default()
    }

    /// Without section headers, `.eh_frame` is taken to reach the end of its segment.
    fn eh_frame(&self) -> Option<Segment> {
        self.parts.eh_frame.or_else(|| {
            let index = self.parts.eh_frame_hdr?;
            let size = index.size.min(32);
            let head = self.load(Segment { size, ..index }, size)?;
            let bases = BaseAddresses::default().set_eh_frame_hdr(index.address);
            let head = EhFrameHdr::new(&head, LittleEndian).parse(&bases, 8).ok()?;
            self.facts
                .rest_of_segment(head.eh_frame_ptr().direct().ok()?)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::Elf;

    #[test]
    fn bounds_are_those_of_the_symbols() {
        let folder = tempfile::tempdir().unwrap();
        let run = |script: &str| {
            let mut shell = Command::new("sh");
            let output = shell.args(["-ec", script]).current_dir(&folder).output();
            let output = output.unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        let symbols = run(
            "echo 'int a(int x) { return x; } int b(int x) { return a(x) * x; }' >a.c
            cc -O2 -shared -fPIC -nostdlib -o a.so a.c; nm -S a.so | grep ' T '; strip a.so",
        );
        assert_eq!(symbols.lines().count(), 2);

        let path = folder.path().join("a.so");
        let mut image = fs::read(&path).unwrap();
        for has_section_headers in [true, false] {
            if !has_section_headers {
                image[0x28..0x30].fill(0);
                fs::write(&path, &image).unwrap();
            }
            let bounds = Elf::open(&path).unwrap().function_bounds();
            for line in symbols.lines() {
                let number = |digits| u64::from_str_radix(digits, 16).unwrap();
                let range = number(&line[..16])..number(&line[..16]) + number(&line[17..33]);
                assert_eq!(bounds.find(range.start), Some(range.clone()));
                assert_eq!(bounds.find(range.end - 1), Some(range.clone()));
                assert_ne!(bounds.find(range.end), Some(range));
            }
            assert_eq!(bounds.find(0), None);
            assert_eq!(bounds.find(u64::MAX), None);
        }
    }
}
