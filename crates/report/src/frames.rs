//! Turns addresses into frames, looking each one up only once.

use std::ops::{Index, Range};

use rustc_hash::FxHashMap;
use sframe_unwind::stack::Source;
use sframe_unwind_recording::{Placed, Sample};
use sframe_unwind_symbols::{Function, Listing, Objects, Place, Scope, Site, Space, Symbols};

use super::frame::{Frame, Kind};
use super::options::Options;
use super::summed;

const CACHE_BITS: u32 = 16;
const EXTENT_BITS: u32 = 10;
/// The multiplier of Fibonacci hashing.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// The index of a frame in [`Frames`]. They count up from 0 in the order of first sight.
pub(super) type FrameId = u32;

#[derive(Clone, Copy, PartialEq)]
struct Key {
    /// The version of the address space, and the address. In a file whose names never change, they
    /// are the inverted number of that file and the offset, which hold for all processes.
    version: u64,
    address: u64,
    kind: Kind,
}

/// A part of an address space whose keys run on.
#[derive(Clone, Default)]
struct Extent {
    version: u64,
    addresses: Range<u64>,
    /// The first two fields of the key of its start.
    key: (u64, u64),
}

/// What tells a frame from others, in any process.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    place: Option<Place>,
    kind: Kind,
    /// For a name that changes with time, where it is listed and since when.
    listed: Option<(Place, u64)>,
}

pub(super) struct Frames<'a> {
    options: &'a Options,
    pub symbols: Symbols,
    pub list: Vec<Frame>,
    /// By frame, the times at which its address has that name.
    during: Vec<Range<u64>>,
    by_identity: FxHashMap<Identity, FrameId>,
    /// By a frame that a guess has found and its callee, what stands for the former.
    gaps: FxHashMap<(FrameId, FrameId), FrameId>,
    /// Direct-mapped, so that it does not grow with the number of processes.
    cache: Vec<Option<(Key, FrameId)>>,
    extents: Vec<Extent>,
    /// By the index of a spot that is named already, its frame.
    of_spots: Vec<FrameId>,
}

/// Tells whether the kernel's frame after this one was interrupted, and so has no return address.
fn is_exception_entry(frame: &Frame) -> bool {
    const ENTRIES: [&str; 4] = [
        "asm_sysvec_",
        "asm_exc_",
        "asm_common_interrupt",
        "el1h_64_",
    ];
    (frame.own.function.as_deref()).is_some_and(|name| {
        ENTRIES.iter().any(|it| name.starts_with(it)) && !name.ends_with("_handler")
    })
}

impl<'a> Frames<'a> {
    pub fn new(options: &'a Options, symbols: Symbols) -> Frames<'a> {
        Frames::with_cache(options, symbols, CACHE_BITS)
    }

    pub fn with_cache(options: &'a Options, symbols: Symbols, bits: u32) -> Frames<'a> {
        Frames {
            options,
            symbols,
            list: Vec::new(),
            during: Vec::new(),
            by_identity: FxHashMap::default(),
            gaps: FxHashMap::default(),
            cache: vec![None; 1 << bits],
            extents: vec![Extent::default(); 1 << EXTENT_BITS],
            of_spots: Vec::new(),
        }
    }

    /// Fills `stack` with a sample's frames, innermost first: the kernel's, then the user's.
    pub fn resolve(&mut self, sample: &Sample, stack: &mut Vec<FrameId>) {
        stack.clear();
        if let Some(spots) = sample.spots {
            self.add_spots(spots, sample.objects);
            let indices = sample.kernel.iter().chain(sample.user.addresses);
            return stack.extend(indices.map(|index| self.of_spots[index.get() as usize]));
        }
        for address in sample.kernel {
            let is_exact = stack.last().is_none_or(|&it| is_exception_entry(&self[it]));
            let address = address.get().wrapping_sub(u64::from(!is_exact));
            let key = Key {
                version: 0,
                address,
                kind: Kind::Kernel,
            };
            stack.push(self.frame(sample, address, key));
        }
        let mut extent = Extent::default();
        for index in 0..sample.user.len() {
            let guessed = sample.user.source(index) == Source::FramePointer;
            let address = sample.user.lookup_address(index);
            if !extent.addresses.contains(&address) {
                extent = self.extent(sample.space, address);
            }
            let key = Key {
                version: extent.key.0,
                address: extent.key.1.wrapping_add(address - extent.addresses.start),
                kind: if guessed { Kind::Guessed } else { Kind::User },
            };
            stack.push(self.frame(sample, address, key));
        }
        if sample.user.is_guessed() {
            let user = &mut stack[sample.kernel.len()..];
            for index in (1..user.len()).filter(|&index| sample.user.is_guessed_caller(index)) {
                let pair = (user[index], user[index - 1]);
                user[index] = self.gaps.get(&pair).copied().unwrap_or_else(|| {
                    let id = self.add_with_gap(sample.objects, pair).unwrap_or(pair.0);
                    self.gaps.insert(pair, id);
                    id
                });
            }
        }
    }

    fn add_spots(&mut self, spots: &[Placed], objects: &Objects) {
        for placed in &spots[self.of_spots.len()..] {
            if let Some(place) = placed.place {
                self.symbols.note(objects, place.object);
            }
            let id = self.push(summed::frame(placed, self.options));
            self.of_spots.push(id);
        }
    }

    /// Adds a frame that stands for no address.
    pub fn push(&mut self, frame: Frame) -> FrameId {
        self.during.push(0..u64::MAX);
        self.mark(frame)
    }

    /// Notes which filters name a frame, and lists it.
    fn mark(&mut self, frame: Frame) -> FrameId {
        let is_in = |names| (frame.functions()).any(|(name, ..)| frame.is_chosen(names, &name));
        let (wanted, unwanted) = (is_in(&self.options.symbol), is_in(&self.options.exclude));
        self.list.push(Frame {
            wanted,
            unwanted,
            ..frame
        });
        self.list.len() as FrameId - 1
    }

    /// Adds a copy of `caller` that tells of a function between the two, if there is one.
    #[cold]
    fn add_with_gap(
        &mut self,
        objects: &Objects,
        (caller, callee): (FrameId, FrameId),
    ) -> Option<FrameId> {
        let (call, callee) = (self[caller].place?, self[callee].place?);
        let place = self.symbols.skipped(objects, call, callee)?;
        let site = Site {
            place,
            listed: None,
        };
        let (Function::Named(name) | Function::Nameless(name)) =
            self.symbols.symbol(objects, site, None).function
        else {
            return None;
        };
        let skipped = Some(Scope {
            function: Some(name),
            ..Scope::default()
        });
        self.during.push(0..u64::MAX);
        self.list.push(Frame {
            skipped,
            ..self[caller].clone()
        });
        Some(self.list.len() as FrameId - 1)
    }

    fn extent(&mut self, space: &Space, address: u64) -> Extent {
        let version = space.version;
        let hash = (address >> 20 ^ version.wrapping_mul(SPREAD)).wrapping_mul(SPREAD);
        let cached = &mut self.extents[(hash >> (64 - EXTENT_BITS)) as usize];
        if cached.version != version || !cached.addresses.contains(&address) {
            let (addresses, place) = space.extent(address);
            let key = place.map(|it| (!u64::from(it.object.number()), it.offset));
            *cached = Extent {
                version,
                key: key.unwrap_or((version, addresses.start)),
                addresses,
            };
        }
        cached.clone()
    }

    #[inline(always)]
    fn frame(&mut self, sample: &Sample, address: u64, key: Key) -> FrameId {
        let hash = (key.address ^ key.version.wrapping_mul(SPREAD)).wrapping_mul(SPREAD);
        let slot = (hash >> (64 - CACHE_BITS)) as usize & (self.cache.len() - 1);
        let time = sample.head.time;
        let lasts = |id| (key.version as i64) < 0 || self.during[id as usize].contains(&time);
        match self.cache[slot] {
            Some((cached, id)) if cached == key && lasts(id) => id,
            _ => {
                let id = self.look_up(sample, address, key.kind);
                self.cache[slot] = Some((key, id));
                id
            }
        }
    }

    #[inline(never)]
    fn look_up(&mut self, sample: &Sample, address: u64, kind: Kind) -> FrameId {
        let time = sample.head.time;
        let site = match kind {
            Kind::Kernel => Some(Site::kernel(address)),
            _ => sample.space.locate(address),
        };
        let listing = site.and_then(|site| self.symbols.listing(sample.objects, site, time));
        let since = listing.as_ref().map(|listing| listing.during.start);
        let identity = Identity {
            place: site.map(|site| site.place),
            kind,
            listed: site.and_then(|site| site.listed).zip(since),
        };
        self.by_identity.get(&identity).copied().unwrap_or_else(|| {
            let id = self.add(sample.objects, site, listing, kind);
            self.by_identity.insert(identity, id);
            id
        })
    }

    #[cold]
    fn add(
        &mut self,
        objects: &Objects,
        site: Option<Site>,
        listing: Option<Listing>,
        kind: Kind,
    ) -> FrameId {
        let during = listing.as_ref().map(|listing| listing.during.clone());
        self.during.push(during.unwrap_or(0..u64::MAX));
        let mut frame = Frame {
            place: site.map(|site| site.place),
            kind,
            file: None,
            module: None,
            function: Function::Unknown,
            own: Scope::default(),
            inlined: Vec::new(),
            skipped: None,
            wanted: false,
            unwanted: false,
        };
        if let Some(site @ Site { place, .. }) = site {
            if self.options.inline || self.options.lines {
                frame.inlined = self.symbols.scopes(objects, place);
                frame.own = frame.inlined.pop().unwrap_or_default();
            }
            if !self.options.inline {
                frame.inlined.clear();
            }
            if !self.options.lines {
                for scope in frame.inlined.iter_mut().chain([&mut frame.own]) {
                    (scope.source_file, scope.line) = (None, None);
                }
            }
            let symbol = self.symbols.symbol(objects, site, listing);
            if let Some((file, line)) = symbol.source.filter(|_| self.options.lines) {
                (frame.own.source_file, frame.own.line) = (Some(file.to_string()), Some(line));
            }
            frame.module = symbol.module;
            frame.file =
                (frame.module.clone()).or_else(|| Some(objects[place.object].name.clone()));
            match symbol.function {
                Function::Named(name) => frame.own.function = Some(name),
                other if frame.own.function.is_none() => frame.function = other,
                _ => {}
            }
        }
        self.mark(frame)
    }
}

impl Index<FrameId> for Frames<'_> {
    type Output = Frame;

    fn index(&self, id: FrameId) -> &Frame {
        &self.list[id as usize]
    }
}
