// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The readers and the table, on what real assemblers and linkers wrote.

use crate::support::process::Process;
use crate::support::{action, frame, root_file, section, table, Fixture};
use sframe_unwind::arch::Arch;
use sframe_unwind::rule::{Cfa, Rule, Value};
use sframe_unwind::sframe::Section;
use sframe_unwind::stack::{End, Source, Sources};
use sframe_unwind::table::Action;

/// Prints the CFA as readelf does.
fn cfa_text(arch: Arch, rule: &Rule) -> String {
    let name = |register| match register {
        _ if register == arch.sp() => "sp".to_string(),
        _ if register == arch.fp() => "fp".to_string(),
        _ => format!("r{register}"),
    };
    match rule.cfa {
        Cfa::Register { register, offset } => format!("{}{offset:+}", name(register)),
        Cfa::Stored {
            register, offset, ..
        } => format!("({}{offset:+})", name(register)),
        _ => "RAundefined".to_string(),
    }
}

#[test]
fn every_row_agrees_with_the_readelf_of_its_release() {
    for (fixture, listing) in Fixture::all("shapes.so")
        .iter()
        .zip(Fixture::all("shapes.txt"))
    {
        let listing = String::from_utf8(listing.bytes).unwrap().replace(' ', "");
        let mut lines = listing
            .lines()
            .filter(|line| line.starts_with("func") || line.starts_with("0000"));
        let (address, bytes) = section(&fixture.bytes, ".sframe");
        for function in Section::parse(bytes, address)
            .unwrap()
            .functions()
            .map(Result::unwrap)
        {
            let line = lines.next().unwrap();
            assert!(
                line.contains(&format!(
                    "pc={:#x},size={}bytes",
                    function.start, function.size
                )),
                "{line}"
            );
            assert_eq!(
                line.contains("Bkey"),
                function.key_b,
                "{}: {line}",
                fixture.name
            );
            let base = if function.repeat_size.is_some() {
                0
            } else {
                function.start
            };
            for row in function.rows().map(Result::unwrap) {
                let saved = |value| match value {
                    Value::AtCfa(offset) => format!("c{offset:+}"),
                    Value::AtRegister { offset, .. } => format!("(fp{offset:+})"),
                    _ => "u".to_string(),
                };
                let mut ours = format!(
                    "{:016x}{}",
                    base + u64::from(row.offset),
                    cfa_text(fixture.arch, &row.rule)
                );
                if !row.rule.is_outermost() {
                    ours += &saved(row.rule.fp);
                    // Releases differ in how they print the fixed RA of x86-64.
                    if fixture.arch == Arch::Aarch64 {
                        ours += &saved(row.rule.ra);
                    }
                }
                let line = lines.next().unwrap();
                assert!(
                    line.starts_with(&ours),
                    "{}: {ours} is not {line}",
                    fixture.name
                );
                assert_eq!(
                    line.ends_with("[s]"),
                    row.signed,
                    "{}: {line}",
                    fixture.name
                );
            }
        }
        assert_eq!(lines.next(), None, "{}", fixture.name);
    }
}

#[test]
fn concatenated_sections_are_read_one_by_one() {
    let objects = Fixture::all("shapes.o");
    let mut bytes = Vec::new();
    for object in &objects {
        bytes.extend(section(&object.bytes, ".sframe").1);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
    }
    let sections: Vec<_> = Section::parse_all(&bytes, 0x1000)
        .map(Result::unwrap)
        .collect();
    assert_eq!(sections.len(), objects.len());
    for (section, object) in sections.iter().zip(&objects) {
        assert_eq!(section.header().arch, object.arch);
        // Before relocation the field is zero, and it is always relative to itself.
        assert_eq!(
            section.function(1).unwrap().start,
            section.descriptor_address(1),
            "{}",
            object.name
        );
    }
}

#[test]
fn a_program_of_each_version_unwinds_by_either_source() {
    for fixture in Fixture::all("spin") {
        for (sources, source) in [
            (Sources::SFRAME, Source::SFrame),
            (Sources::EH_FRAME, Source::EhFrame),
            (Sources::ALL, Source::SFrame),
        ] {
            let at = |name, offset| fixture.symbol(name).start + offset;
            let main = fixture.symbol("main").end;
            let mut process = Process::load(fixture.arch, &fixture.bytes, sources);
            let expected = match fixture.arch {
                Arch::X86_64 => {
                    let [spin, middle, outer, start] = [
                        at("spin", 5),
                        at("middle", 11),
                        at("outer", 12),
                        at("_start", 7),
                    ];
                    process
                        .put(0, &[middle, 0, outer])
                        .put(0x10020, &[main, 0, start]);
                    [spin, middle, outer, main, start]
                }
                Arch::Aarch64 => {
                    let [spin, middle, outer, start] = [
                        at("spin", 8),
                        at("middle", 16),
                        at("outer", 12),
                        at("_start", 12),
                    ];
                    process
                        .set(30, middle)
                        .put(24, &[outer | 0x4b << 48])
                        .put(48, &[main])
                        .put(0x10030, &[start]);
                    [spin, middle, outer, main, start]
                }
            };
            let stack = process.walk(expected[0]);
            assert_eq!(
                stack.assert(&expected, End::Complete).sources[..4],
                [source; 4],
                "{}",
                fixture.name
            );
        }
    }
}

#[test]
fn eh_frame_overrules_what_assemblers_get_wrong() {
    for fixture in Fixture::all("shapes.so") {
        let [both, sframe, eh_frame] = [Sources::ALL, Sources::SFRAME, Sources::EH_FRAME]
            .map(|sources| table(&fixture.bytes, sources));
        let (start, text) = section(&fixture.bytes, ".text");
        for address in start..start + text.len() as u64 {
            assert_eq!(
                action(&both, address),
                action(&eh_frame, address),
                "{} at {address:#x}",
                fixture.name
            );
        }
        let source = |address| both.view().lookup(address).unwrap().source;
        assert_eq!(source(fixture.symbol("large").end - 1), Source::SFrame);

        let restored = fixture.symbol("remembers").end - 5;
        let wrong = action(&sframe, restored) != action(&eh_frame, restored);
        assert_eq!(wrong, fixture.version != "v3", "{}", fixture.name);
        assert_eq!(
            source(restored),
            if wrong {
                Source::EhFrame
            } else {
                Source::SFrame
            }
        );
        assert_eq!(
            both.stats().overruled_functions > sframe.stats().overruled_functions,
            wrong
        );
        assert_eq!(both.stats().first_fault, None);
    }
}

#[test]
fn plts_are_right_with_sframe_alone() {
    for fixture in Fixture::all("shapes.so")
        .into_iter()
        .chain(Fixture::all("ibt.so"))
    {
        if fixture.arch == Arch::Aarch64 {
            continue;
        }
        let ibt = fixture.name.contains("ibt");
        let step = |size| Some(Action::Step(frame(Arch::X86_64, size)));
        for sources in [Sources::SFRAME, Sources::EH_FRAME, Sources::ALL] {
            let table = table(&fixture.bytes, sources);
            let check = |name, size: &dyn Fn(u64) -> i32| {
                let (start, code) = section(&fixture.bytes, name);
                for offset in 0..code.len() as u64 {
                    // ld 2.40 writes no FDE for `.plt.got`.
                    let absent =
                        (name, fixture.version, sources) == (".plt.got", "v1", Sources::SFRAME);
                    let expected = step(size(offset)).filter(|_| !absent);
                    assert_eq!(
                        action(&table, start + offset),
                        expected,
                        "{} {name}+{offset}",
                        fixture.name
                    );
                }
            };
            check(".plt.got", &|_| 8);
            check(".plt", &|offset| match offset {
                0..6 => 16,
                6..16 => 24,
                _ if offset % 16 < if ibt { 9 } else { 11 } => 8,
                _ => 16,
            });
            if ibt {
                check(".plt.sec", &|_| 8);
            }
            assert_eq!(action(&table, fixture.symbol("gap").start), None);
        }
    }
}

#[test]
fn version_3_marks_outermost_and_signal_frames_and_has_flexible_rows() {
    for fixture in Fixture::all("shapes.so")
        .into_iter()
        .filter(|fixture| fixture.version == "v3")
    {
        let [sframe, eh_frame] =
            [Sources::SFRAME, Sources::EH_FRAME].map(|sources| table(&fixture.bytes, sources));
        assert_eq!(
            action(&sframe, fixture.symbol("outermost").start),
            Some(Action::Outermost)
        );
        if fixture.arch == Arch::X86_64 {
            assert_eq!(
                action(&sframe, fixture.symbol("trampoline").start),
                Some(Action::Signal)
            );
            for address in ["realigned", "cfa_in_rbx", "ra_in_register"]
                .iter()
                .flat_map(|name| fixture.symbol(name))
            {
                assert_eq!(
                    action(&sframe, address).unwrap(),
                    action(&eh_frame, address).unwrap()
                );
            }
        }
    }
}

#[test]
fn eh_frame_is_found_without_its_index_or_section_headers() {
    for fixture in Fixture::all("shapes.so") {
        let whole = table(&fixture.bytes, Sources::EH_FRAME);
        for (index, sections) in [(false, true), (true, false), (false, false)] {
            let mut bytes = fixture.bytes.clone();
            if !index {
                let header = (64..)
                    .step_by(56)
                    .find(|&at| bytes[at..].starts_with(b"P\xe5td"))
                    .unwrap();
                bytes[header..][..4].fill(0);
            }
            if !sections {
                bytes[58..64].fill(0);
            }
            let found = table(&bytes, Sources::EH_FRAME);
            assert!(
                found.stats().eh_frame_functions >= 8,
                "{} {index} {sections}",
                fixture.name
            );
            assert!((0..0x1000).all(|address| action(&found, address) == action(&whole, address)));
        }
    }
}

#[test]
#[ignore = "needs the toolchain root"]
fn the_table_of_libc_is_sound_and_small() {
    for path in [
        "usr/lib/x86_64-linux-gnu/libc.so.6",
        "usr/aarch64-linux-gnu/lib/libc.so.6",
    ] {
        let file = root_file(path);
        let stats = table(&file, Sources::ALL).stats();
        assert_eq!((stats.first_fault, stats.inexpressible_rows), (None, 0));
        let peer = section(&file, ".eh_frame").1.len() + section(&file, ".eh_frame_hdr").1.len();
        assert!(
            stats.bytes <= 5 * stats.rows as usize && stats.bytes * 10 <= peer * 7,
            "{stats:?} beside {peer}"
        );
    }
}
