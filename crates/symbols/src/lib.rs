//! Gives names to addresses.
//!
//! Names come first from what the recorder secured, then from a file of the same build, then from
//! its debug file. An address that none of them covers has no name: none is taken from a
//! neighbouring symbol, or from another build.

#![forbid(unsafe_code)]
// `eprintln!` panics if it cannot write.
#![deny(clippy::print_stderr)]

mod archive;
mod bounds;
mod calls;
mod capture;
mod code;
mod collector;
mod debug_info;
mod debuginfod;
mod demangle;
mod dwarf;
mod dwarf_sections;
mod dwz;
mod elf;
mod go;
mod jitdump;
mod kernel;
mod kernel_changes;
mod kernel_names;
mod live;
mod mapping;
mod mini_debug_info;
mod module_stubs;
mod modules;
mod moved_text;
mod names;
mod object;
mod open;
mod perf_map;
mod plt;
mod revision;
mod saved;
mod search;
mod space;
mod split_dwarf;
mod table;
mod timeline;
mod writes;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::capture::Unread;
pub use self::capture::{Capture, Module, SharedCapture};
pub use self::code::Code;
pub use self::collector::{Collector, Wanted};
pub use self::debug_info::DebugInfo;
pub use self::debuginfod::Debuginfod;
pub use self::demangle::demangle;
pub use self::dwarf::Dwarf;
pub use self::dwarf::Scope;
pub use self::dwarf_sections::Reader;
pub use self::elf::build_id_in_notes;
pub use self::jitdump::is_jitdump;
pub use self::kernel::boot_id;
pub use self::live::{mappings, Name, Process};
pub use self::mapping::{FileId, Mapping};
pub use self::moved_text::Program;
use self::names::Names;
pub use self::object::{
    base_name, is_node, may_be_generated, ObjectId, Objects, Origin, Place, Site,
};
use self::perf_map::PerfMaps;
pub use self::saved::Saved;
pub use self::search::Search;
pub use self::space::Space;
use self::timeline::{Line, Timeline};

/// What is known of the function at an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Function {
    /// Its demangled symbol.
    Named(String),
    /// It has no symbol, and goes by its file and its start, as in `redis-server+0x1a2b0`.
    Nameless(String),
    /// The address had several names in turn, and it is not known which applies.
    OneOf(Vec<String>),
    #[default]
    Unknown,
}

/// A function, and where in it an address lies.
#[derive(Default)]
pub struct Symbol {
    pub function: Function,
    /// The distance from its start to the address that was looked up.
    pub offset: u64,
    /// The kernel module that it is part of, in brackets.
    pub module: Option<String>,
    /// The file and the line that a JIT compiler has given for the address.
    pub source: Option<(Arc<str>, u32)>,
}

/// The names that an address may have within some time.
pub struct Listing {
    /// The start and the mangled name of each function, oldest first.
    names: Vec<(u64, Arc<str>)>,
    /// The source line on which they all agree.
    source: Option<(Arc<str>, u32)>,
    pub during: Range<u64>,
}

impl Listing {
    const MAX_NAMES: usize = 8;

    fn of(lines: &[&Line], address: u64, during: Range<u64>) -> Listing {
        let mut names = Vec::<(u64, Arc<str>)>::new();
        for line in lines {
            if names.len() < Listing::MAX_NAMES && names.iter().all(|(_, name)| *name != line.name)
            {
                names.push((line.code.start, line.name.clone()));
            }
        }
        let mut sources = lines.iter().map(|line| line.source(address));
        let first = sources.next().flatten();
        let source = first.filter(|first| sources.all(|it| it.as_ref() == Some(first)));
        Listing {
            names,
            source,
            during,
        }
    }
}

/// The symbols of all objects, each read when it is first needed.
pub struct Symbols {
    search: Search,
    capture: Capture,
    saved: FxHashMap<String, Saved>,
    loaded: FxHashMap<ObjectId, Names>,
    perf_maps: PerfMaps,
    /// What the kernel loaded and unloaded during the recording.
    kernel: Timeline,
    /// A JIT compiler has given a source line.
    has_sources: bool,
}

impl Symbols {
    pub fn new(search: Search, saved: Vec<Saved>) -> Symbols {
        let saved: FxHashMap<_, _> = saved
            .into_iter()
            .map(|saved| (saved.key.clone(), saved))
            .collect();
        let kernel = saved.get(&Origin::Kernel.key());
        Symbols {
            perf_maps: PerfMaps::new(search.same_boot),
            kernel: Timeline::new(kernel.into_iter().flat_map(Saved::lines).collect()),
            has_sources: false,
            search,
            capture: Capture::default(),
            saved,
            loaded: FxHashMap::default(),
        }
    }

    /// Returns what is at `site` at `time`, if that may be other code at other times.
    pub fn listing(&mut self, objects: &Objects, site: Site, time: u64) -> Option<Listing> {
        match site.listed? {
            place if place.object == Objects::KERNEL => {
                kernel::listing(&self.kernel, place.offset, time)
            }
            place => self.perf_maps.listing(objects, &self.saved, place, time),
        }
    }

    /// Returns the function at `site`, given its [`Symbols::listing`].
    pub fn symbol(&mut self, objects: &Objects, site: Site, listing: Option<Listing>) -> Symbol {
        let Place { object, offset } = site.place;
        let (origin, is_kernel) = (&objects[object].origin, object == Objects::KERNEL);
        let named = |name: &str, offset| {
            let (name, module) = match name.split_once('\t') {
                Some((name, module)) if is_kernel => (name, Some(module.into())),
                _ => (name, None),
            };
            Symbol {
                function: Function::Named(demangle(name)),
                offset,
                module,
                source: None,
            }
        };
        self.has_sources |= listing.as_ref().is_some_and(|it| it.source.is_some());
        let (names, search) = self.names(objects, object);
        // The kernel's other symbols are those of the recording's end.
        let lasts = !(is_kernel && listing.is_some());
        let symbol = lasts.then(|| names.symbol(origin, search, offset));
        let address = names.address(origin, offset).unwrap_or_default();
        if let Some((code, name)) = symbol.flatten() {
            return named(&name, address - code.start);
        }
        match (listing.as_ref().map(|it| &it.names[..]), site.listed) {
            (Some([(start, name)]), Some(listed)) => Symbol {
                source: listing.as_ref().and_then(|it| it.source.clone()),
                ..named(name, listed.offset - start)
            },
            (Some(rivals @ [_, _, ..]), _) => {
                let rivals = rivals.iter().map(|(_, name)| match is_kernel {
                    true => name.split('\t').map(demangle).collect::<Vec<_>>().join(" "),
                    false => demangle(name),
                });
                Symbol {
                    function: Function::OneOf(rivals.collect()),
                    ..Symbol::default()
                }
            }
            _ => (names.bounds(origin, search, offset)).map_or_else(Symbol::default, |code| {
                let within = address - code.start;
                // The libraries of one archive have the same addresses.
                let start = match names.facts.image {
                    0 => code.start,
                    _ => offset.wrapping_sub(within),
                };
                let name = format!("{}+{start:#x}", base_name(&objects[object].name));
                Symbol {
                    function: Function::Nameless(name),
                    offset: within,
                    ..Symbol::default()
                }
            }),
        }
    }

    /// Returns the function that `call` goes to, if that is certainly not the one of `callee` and
    /// cannot have jumped there.
    pub fn skipped(&self, objects: &Objects, call: Place, callee: Place) -> Option<Place> {
        let calls = &self.saved.get(&objects[call.object].origin.key())?.calls;
        let index = calls.binary_search_by_key(&call.offset, |call| call.0);
        let reach = &calls[index.ok()?].1;
        let holds = |&(start, size): &(u64, u64)| callee.offset.wrapping_sub(start) < size;
        // One file is several objects if its mappings identify it in different ways.
        let is_same_file = objects[call.object].name == objects[callee.object].name;
        let offset = reach.first()?.0;
        (!(is_same_file && reach.iter().any(holds))).then_some(Place { offset, ..call })
    }

    /// Returns the functions and lines at `place`, innermost first, if there is debug information.
    pub fn scopes(&mut self, objects: &Objects, place: Place) -> Vec<Scope> {
        let (names, search) = self.names(objects, place.object);
        names.scopes(&objects[place.object].origin, search, place.offset)
    }

    /// Tells whether any lookup has found debug information.
    pub fn has_dwarf(&self) -> bool {
        self.has_sources || self.loaded.values().any(Names::has_dwarf)
    }

    /// Has [`Symbols::build_id`] know an object in which nothing is looked up.
    pub fn note(&mut self, objects: &Objects, object: ObjectId) {
        self.names(objects, object);
    }

    /// Returns the build ID of an object in which something was looked up.
    pub fn build_id(&self, object: ObjectId) -> Option<&str> {
        self.loaded.get(&object)?.facts.build_id.as_deref()
    }

    fn names(&mut self, objects: &Objects, id: ObjectId) -> (&mut Names, &Search) {
        let origin = &objects[id].origin;
        let names = self.loaded.entry(id).or_insert_with(|| {
            match (origin, self.saved.get(&origin.key())) {
                (Origin::Anonymous { .. }, _) => Names::default(),
                (_, Some(saved)) => Names::from_saved(origin, saved),
                _ => Names::from_captured(origin, self.capture.take(origin)),
            }
        });
        (names, &self.search)
    }
}
