//! Parses an ELF image's headers, notes and symbols.

use std::fs::{self, File};

use flate2::Crc;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{
    FileHeader, NoteIterator, ProgramHeader, SectionHeader, SectionTable, Sym,
};
use object::read::ReadCacheRange;
use object::{FileKind, LittleEndian, ReadCache, ReadRef};
use sframe_unwind_common::hex;
use zerocopy::IntoBytes;

use super::{DebugLink, Facts, Parts, Segment, LE};
use crate::table::{Entry, Table};
use crate::{dwz, go, mini_debug_info, plt};

const PT_GNU_SFRAME: u32 = 0x6474_e554;
const GLUE: [&[u8]; 3] = [b".init", b".fini", b".plt"];
/// More than a linked file has of tables of symbols, strings and the stubs' relocations.
const MAX_TABLES: usize = 8;

/// Reads an image that is in memory.
pub(crate) fn from_bytes(image: &[u8]) -> Option<(Facts, Table)> {
    parse(image, 0, true).map(|contents| (contents.facts, contents.table))
}

#[derive(Default)]
pub(super) struct Contents {
    pub facts: Facts,
    pub has_symtab: bool,
    pub has_dwarf: bool,
    pub is_whole: bool,
    pub symbol_bytes: u64,
    pub parts: Parts,
    pub table: Table,
}

/// The bytes of a file from an ELF header on, which are read as they are needed.
pub(crate) type Image<'a> = ReadCacheRange<'a, &'a File>;

pub(super) fn with_image<T>(
    file: &File,
    image: u64,
    read: impl FnOnce(Image) -> Option<T>,
) -> Option<T> {
    let cache = ReadCache::new(file);
    let size = cache.len().ok()?.checked_sub(image)?;
    read(cache.range(image, size))
}

pub(super) fn parse_file(file: &File, image: u64, with_symbols: bool) -> Option<Contents> {
    with_image(file, image, |data| parse(data, image, with_symbols))
}

/// Parses `data`, which lies at the offset `image` of its file.
fn parse<'a>(data: impl ReadRef<'a>, image: u64, with_symbols: bool) -> Option<Contents> {
    match FileKind::parse(data).ok()? {
        FileKind::Elf64 => parse_as::<FileHeader64<LittleEndian>>(data, image, with_symbols),
        FileKind::Elf32 => parse_as::<FileHeader32<LittleEndian>>(data, image, with_symbols),
        _ => None,
    }
}

fn parse_as<'a, H: FileHeader<Endian = LittleEndian>>(
    data: impl ReadRef<'a>,
    image: u64,
    with_symbols: bool,
) -> Option<Contents> {
    let header = H::parse(data).ok()?;
    let mut contents = Contents::default();
    contents.facts.image = image;
    contents.parts.entry = header.e_entry(LE).into();
    let part = |(offset, size): (u64, u64), address: H::Word| Segment {
        offset: offset.saturating_add(image),
        size,
        address: address.into(),
    };
    for segment in header.program_headers(header.endian().ok()?, data).ok()? {
        let part = part(segment.file_range(LE), segment.p_vaddr(LE));
        if segment.p_type(LE) == elf::PT_LOAD {
            contents.facts.segments.push(part);
        } else if segment.p_type(LE) == elf::PT_GNU_EH_FRAME {
            contents.parts.eh_frame_hdr = Some(part);
        } else if segment.p_type(LE) == PT_GNU_SFRAME {
            contents.parts.sframe = Some(part);
        } else if let Ok(Some(notes)) = segment.notes(LE, data) {
            contents.facts.build_id = contents.facts.build_id.or_else(|| build_id(notes).map(hex));
        }
    }

    // A file without usable section headers still runs, and its debug file may be found.
    let sections = header.sections(LE, data).unwrap_or_default();
    let names = header
        .shstrndx(LE, data)
        .ok()
        .and_then(|index| sections.iter().nth(index as usize));
    let names = names
        .and_then(|names| names.data(LE, data).ok())
        .unwrap_or_default();
    let length = data.len().ok()?;
    let mut ranges = sections.iter().filter_map(|it| it.file_range(LE));
    contents.is_whole =
        !sections.is_empty() && ranges.all(|(start, size)| start.saturating_add(size) <= length);
    let mut symbols = None;
    let (mut stubs, mut summed) = (Vec::new(), Vec::new());
    let mut mini_debug_info = None;
    let mut may_be_go = names.is_empty();
    for section in sections.iter() {
        let name = names
            .get(section.sh_name(LE) as usize..)
            .unwrap_or_default();
        let part = (section.file_range(LE)).map(|range| part(range, section.sh_addr(LE)));
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        if GLUE.contains(&name) && contents.parts.glue.len() < GLUE.len() {
            contents.parts.glue.extend(part);
        }
        match (section.sh_type(LE), name) {
            (elf::SHT_NOBITS, _) => {}
            (elf::SHT_SYMTAB, _) => symbols = Some(section),
            (elf::SHT_DYNSYM, _) => symbols = symbols.or(Some(section)),
            // In a debug file, the program headers may point at nothing.
            (elf::SHT_NOTE, _) if contents.facts.build_id.is_none() => {
                let notes = section.notes(LE, data).ok().flatten();
                contents.facts.build_id = notes.and_then(build_id).map(hex);
            }
            (_, b".debug_info" | b".zdebug_info") => contents.has_dwarf = true,
            (_, b".gnu_debuglink") => {
                contents.facts.debug_link = section.data(LE, data).ok().and_then(debug_link);
            }
            (_, b".eh_frame") => contents.parts.eh_frame = part,
            // Every Go program has this. The search for its table is too slow for every other file.
            (_, b".noptrdata") => may_be_go = true,
            (_, b".sframe") => contents.parts.sframe = part,
            (_, b".debug_sup") if contents.facts.build_id.is_none() => {
                contents.facts.build_id = section.data(LE, data).ok().and_then(dwz::own_id);
            }
            (_, b".gnu_debugdata") if section.sh_size(LE).into() <= mini_debug_info::MAX_BYTES => {
                mini_debug_info = Some(section);
            }
            (_, name) if plt::SECTIONS.contains(&name) => {
                stubs.push(section);
                // Recordings hold the checksum, so what it covers cannot grow.
                if matches!(name, b".plt" | b".plt.sec") && summed.len() < 2 {
                    summed.push(section);
                }
            }
            _ => {}
        }
    }

    contents.has_symtab = symbols.is_some_and(|it| it.sh_type(LE) == elf::SHT_SYMTAB);
    let mini_debug_info = mini_debug_info.filter(|_| !contents.has_symtab);
    let go = (may_be_go && !contents.has_symtab)
        .then(|| go::locate(data))
        .flatten();
    let go_table = || data.read_bytes_at(go?.offset, go?.size).ok();
    if contents.facts.build_id.is_none() {
        let summed = summed.into_iter().chain(mini_debug_info);
        let summed = summed.filter_map(|section| section.data(LE, data).ok());
        let others = summed.chain(go_table());
        contents.facts.names_crc = Some(names_crc(&contents.facts, &sections, others, data));
    }

    let strings = symbols.and_then(|symbols| sections.section(symbols.link(LE)).ok());
    contents.has_symtab &= strings.is_some();
    if contents.has_symtab {
        let whole =
            |section: &H::SectionHeader| Some(part(section.file_range(LE)?, section.sh_addr(LE)));
        contents.parts.symtab = [symbols, strings].map(|section| whole(section?));
    }
    contents.symbol_bytes = [symbols, strings, mini_debug_info]
        .iter()
        .flatten()
        .fold(go.map_or(0, |table| table.size), |sum, section| {
            sum.saturating_add(section.sh_size(LE).into())
        });
    if !with_symbols {
        return Some(contents);
    }

    let (symbols, strings): (&[H::Sym], _) = match symbols.zip(strings) {
        Some((symbols, strings)) => (
            symbols.data_as_array(LE, data).ok()?,
            strings.data(LE, data).ok()?,
        ),
        None => Default::default(),
    };
    let entries = functions(&sections, symbols, contents.has_symtab);
    contents.table = Table::new(entries, without_versions(strings));
    plt::name_stubs(
        header.e_machine(LE),
        &sections,
        &stubs,
        data,
        &plt::ifuncs::<H>(symbols, strings, &stubs),
        &mut contents.table,
    );
    if let Some((go, bytes)) = go.zip(go_table()) {
        go::name_functions(bytes, go.text, &mut contents.table);
    }
    if let Some(Ok(section)) = mini_debug_info.map(|section| section.data(LE, data)) {
        (contents.table).add_later(section.into(), mini_debug_info::symbols);
    }
    Some(contents)
}

/// Sums up what decides the name of each offset: segments, symbols, the debug link and `others`.
fn names_crc<'a, H: FileHeader<Endian = LittleEndian>, R: ReadRef<'a>>(
    facts: &Facts,
    sections: &SectionTable<'a, H, R>,
    others: impl Iterator<Item = &'a [u8]>,
    data: R,
) -> u32 {
    let mut crc = Crc::new();
    for segment in &facts.segments {
        crc.update([segment.offset, segment.size, segment.address].as_bytes());
    }
    if let Some(link) = &facts.debug_link {
        crc.update(link.crc.as_bytes());
    }
    let tables = sections.iter().filter(|section| {
        let is_loaded = section.sh_flags(LE).into() & u64::from(elf::SHF_ALLOC) != 0;
        match section.sh_type(LE) {
            elf::SHT_SYMTAB | elf::SHT_DYNSYM | elf::SHT_STRTAB => true,
            // The relocations of the stubs. The others, which may be many, apply to no one section.
            elf::SHT_RELA => is_loaded && section.sh_info(LE) != 0,
            _ => false,
        }
    });
    // A crafted file may have thousands of sections over the same bytes.
    for section in tables.take(MAX_TABLES) {
        crc.update(section.data(LE, data).unwrap_or_default());
    }
    others.for_each(|bytes| crc.update(bytes));
    crc.sum()
}

fn functions<'a, H: FileHeader<Endian = LittleEndian>>(
    sections: &SectionTable<'a, H, impl ReadRef<'a>>,
    symbols: &[H::Sym],
    all_are_listed: bool,
) -> Vec<Entry> {
    let entry = |symbol: &H::Sym| {
        let section = sections.iter().nth(symbol.st_shndx(LE).into())?;
        let (start, size): (u64, u64) = (symbol.st_value(LE).into(), symbol.st_size(LE).into());
        let global = symbol.st_bind() != elf::STB_LOCAL;
        let is_function = match symbol.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
            // Assembly often leaves out the type. Local labels without a size, aarch64's `$x`
            // among them, are not functions.
            elf::STT_NOTYPE => global || size > 0,
            _ => false,
        };
        if !is_function || section.sh_flags(LE).into() & u64::from(elf::SHF_EXECINSTR) == 0 {
            return None;
        }
        let end = match size {
            // Where local symbols were stripped, what follows may be some other function.
            0 if !all_are_listed => start.saturating_add(1),
            0 => section
                .sh_addr(LE)
                .into()
                .saturating_add(section.sh_size(LE).into()),
            _ => start.saturating_add(size),
        };
        Some(Entry {
            start,
            end,
            name: symbol.st_name(LE),
            open_ended: size == 0,
            global,
        })
    };
    symbols.iter().filter_map(entry).collect()
}

/// Copies a string table, and ends each name before a version such as `@@GLIBC_2.34`.
fn without_versions(strings: &[u8]) -> Vec<u8> {
    strings
        .iter()
        .map(|&byte| if byte == b'@' { 0 } else { byte })
        .collect()
}

/// Returns the build ID in a file that holds nothing but ELF notes, such as `/sys/kernel/notes`.
pub fn build_id_in_notes(path: &str) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let notes = NoteIterator::<FileHeader64<LittleEndian>>::new(LE, 4, &bytes).ok()?;
    build_id(notes).map(Vec::from)
}

fn build_id<H: FileHeader<Endian = LittleEndian>>(notes: NoteIterator<'_, H>) -> Option<&[u8]> {
    let mut notes = notes.map_while(Result::ok);
    let note = notes
        .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)?;
    Some(note.desc()).filter(|id| !id.is_empty())
}

fn debug_link(section: &[u8]) -> Option<DebugLink> {
    let (name, crc) = section.split_last_chunk()?;
    let name = std::str::from_utf8(name.split(|&byte| byte == 0).next()?).ok()?;
    Some(DebugLink {
        name: name.into(),
        crc: u32::from_le_bytes(*crc),
    })
}
