// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Seeded random sections, looked up in the table and by scanning the description they came from.

use crate::support::elf::{Elf, EXECUTE, PT_LOAD, TEXT};
use crate::support::sframe::{encode, Function, Row, Version, VERSIONS};
use crate::support::{action, table, ARCHS};
use fastrand::Rng;
use sframe_unwind::arch::Arch;
use sframe_unwind::rule::{Rule, Value};
use sframe_unwind::stack::Sources;
use sframe_unwind::table::Action;

const TEXT_SIZE: u64 = 0x3_0000;

fn random_row(rng: &mut Rng, arch: Arch, version: Version, start: u32) -> Row {
    let most = if arch == Arch::X86_64 { 2 } else { 3 };
    let count = if version != Version::V1 && rng.u8(..20) == 0 {
        0
    } else {
        rng.usize(1..=most)
    };
    let limit = rng.choice([4, 128, 40_000, 1 << 30]).unwrap();
    let words = (0..count).map(|_| rng.i32(-limit..limit)).collect();
    Row {
        start,
        from_sp: rng.bool(),
        signed: rng.bool(),
        words,
    }
}

fn random_functions(rng: &mut Rng, arch: Arch, version: Version) -> Vec<Function> {
    let unit = if arch == Arch::X86_64 { 1 } else { 4 };
    let (mut functions, mut start) = (Vec::new(), TEXT);
    for _ in 0..rng.usize(..60) {
        start += rng.choice([0, 0, 0, 1, 20, 700]).unwrap() * u64::from(unit);
        let limit = if rng.u8(..100) == 0 {
            70_000
        } else {
            rng.choice([8, 60, 600]).unwrap()
        };
        let size = rng.u32(..limit / unit) * unit;
        if start + u64::from(size) > TEXT + TEXT_SIZE {
            break;
        }
        let repeat = (rng.u8(..10) == 0).then(|| {
            if version == Version::V1 {
                16
            } else {
                rng.u8(1..9) * 4
            }
        });
        // Some rows share a start, and some start at the size.
        let last = repeat.map_or(size, |repeat| size.min(repeat.into()));
        let count = rng.choice([0, 1, 2, 5, 40]).unwrap();
        let mut starts: Vec<u32> = (0..count).map(|_| rng.u32(..=last / unit) * unit).collect();
        starts.sort_unstable();
        let rows: Vec<Row> = starts
            .into_iter()
            .map(|start| random_row(rng, arch, version, start))
            .collect();
        functions.push(Function {
            repeat,
            ..Function::new(start, size, rows)
        });
        start += u64::from(size);
    }
    functions
}

/// The lookup as the specification words it.
fn scan(functions: &[Function], arch: Arch, version: Version, address: u64) -> Option<Action> {
    let function = functions
        .iter()
        .find(|f| address >= f.start && address < f.start + u64::from(f.size))?;
    if function.rows.is_empty() && version == Version::V3 {
        return Some(Action::Outermost);
    }
    let offset = (address - function.start) % function.repeat.map_or(u64::MAX, u64::from);
    let row = function
        .rows
        .iter()
        .rfind(|row| u64::from(row.start) <= offset)?;
    let Some(&cfa) = row.words.first() else {
        return Some(Action::Outermost);
    };
    let saved = |index: usize| {
        row.words
            .get(index)
            .map_or(Value::Same, |&offset| Value::AtCfa(offset))
    };
    let (ra, fp) = match arch {
        Arch::X86_64 => (Value::AtCfa(-8), saved(1)),
        Arch::Aarch64 => (saved(1), saved(2)),
    };
    Some(Action::Step(Rule::new(
        if row.from_sp { arch.sp() } else { arch.fp() },
        cfa,
        ra,
        fp,
    )))
}

#[test]
fn the_table_agrees_with_a_scan_at_every_address() {
    let text = vec![0; TEXT_SIZE as usize];
    let mut covered = 0;
    for seed in 0..96 {
        let mut rng = Rng::with_seed(seed);
        let (arch, version) = (ARCHS[seed as usize % 2], VERSIONS[seed as usize / 2 % 4]);
        let mut functions = random_functions(&mut rng, arch, version);
        let end = functions
            .last()
            .map_or(TEXT, |last| last.start + u64::from(last.size));
        // That the FDEs are sorted is only a claim.
        if rng.bool() {
            rng.shuffle(&mut functions);
        }
        let elf = Elf::empty(arch)
            .segment(PT_LOAD, EXECUTE, TEXT, &text)
            .sframe(version, &functions);
        let table = table(&elf.bytes(), Sources::SFRAME);
        assert_eq!(table.stats().first_fault, None, "seed {seed}");
        for address in (TEXT - 600..end + 600).chain([0, u64::MAX]) {
            let expected = scan(&functions, arch, version, address);
            assert_eq!(
                action(&table, address),
                expected,
                "seed {seed} at {address:#x}"
            );
            covered += usize::from(expected.is_some());
        }
    }
    assert!(covered > 100_000, "{covered}");
}

#[test]
fn rules_beyond_the_last_number_are_unsupported_and_never_wrong() {
    let rows: Vec<Row> = (0..70_000)
        .map(|index| Row::sp(index, &[index as i32 * 8]))
        .collect();
    let functions = [Function::new(TEXT, 70_000, rows)];
    let text = vec![0; TEXT_SIZE as usize];
    let elf = Elf::empty(Arch::X86_64)
        .segment(PT_LOAD, EXECUTE, TEXT, &text)
        .sframe(Version::V2, &functions);
    let table = table(&elf.bytes(), Sources::SFRAME);
    let right = |index: i32| {
        action(&table, TEXT + index as u64)
            == Some(Action::Step(crate::support::frame(Arch::X86_64, index * 8)))
    };
    let fitted = (0..70_000).take_while(|&index| right(index)).count() as u64;
    assert!(fitted > 65_000);
    assert!((fitted..70_000).all(|index| action(&table, TEXT + index) == Some(Action::Unsupported)));
}

/// A round trip could share a misreading, so the writer is held to bytes that gas and ld wrote.
#[test]
fn the_test_writer_reproduces_real_sections() {
    for (fixture, version) in crate::support::Fixture::all("spin")
        .iter()
        .step_by(2)
        .zip(VERSIONS)
    {
        let spin = fixture.symbol("spin");
        let (address, real) = crate::support::section(&fixture.bytes, ".sframe");
        let index = sframe_unwind::sframe::Section::parse(real, address)
            .unwrap()
            .functions()
            .position(|function| function.unwrap().start == spin.start)
            .unwrap();
        let function = Function::new(
            spin.start,
            (spin.end - spin.start) as u32,
            [Row::sp(0, &[8])],
        );
        let ours = encode(version, Arch::X86_64, address, &vec![function; index + 1]);
        assert_eq!(ours[..8], real[..8], "{}", fixture.name);
        // All but the offset of the rows, which depends on the other functions.
        let (at, size) = (
            28 + index * version.descriptor_size(),
            version.descriptor_size(),
        );
        let offset = if version == Version::V3 {
            12..16
        } else {
            8..12
        };
        assert!(
            (0..size).all(|byte| offset.contains(&byte) || ours[at + byte] == real[at + byte]),
            "{}",
            fixture.name
        );
    }
}
