//! The executable mappings of a process.

use std::ops::Range;

use rpds::RedBlackTreeMap;

use crate::mapping::Mapping;
use crate::{is_node, may_be_generated, ObjectId, Objects, Place, Site};

#[derive(Clone, Copy)]
struct Region {
    start: u64,
    end: u64,
    /// Where it begins, unless it is anonymous.
    place: Option<Place>,
    /// The process may have listed this code in its perf map.
    is_listed: bool,
}

/// The executable mappings of a process at one time.
#[derive(Clone, Default)]
pub struct Space {
    /// The same for two spaces only if their mappings are.
    pub version: u64,
    /// By their ends, and disjoint. A copy shares what has not changed since.
    regions: RedBlackTreeMap<u64, Region>,
    /// The first file that was mapped.
    pub program: Option<ObjectId>,
    /// The object of its generated code, once it may have some.
    pub generated: Option<ObjectId>,
}

impl Space {
    /// Returns what is mapped at `address`.
    pub fn locate(&self, address: u64) -> Option<Site> {
        let region = self.overlap(address, address.checked_add(1)?).next()?;
        let listed = self.generated.filter(|_| region.is_listed);
        let listed = listed.map(|object| Place {
            object,
            offset: address,
        });
        Some(Site {
            place: region.from(address).place.or(listed)?,
            listed,
        })
    }

    /// Returns the mapping around `address`, which may be empty, and its place if its names never change.
    pub fn extent(&self, address: u64) -> (Range<u64>, Option<Place>) {
        match self.overlap(address, address.saturating_add(1)).next() {
            Some(region) => (
                region.start..region.end,
                region.place.filter(|_| !region.is_listed),
            ),
            None => (address..address, None),
        }
    }

    /// Returns the object of each mapping that has one.
    pub fn objects(&self) -> impl Iterator<Item = ObjectId> + '_ {
        (self.regions.values()).filter_map(|region| Some(region.place?.object))
    }

    /// Adds a mapping in place of whatever it overlaps. Its process began at `born`.
    pub fn map(&mut self, mapping: &Mapping, born: u64, objects: &mut Objects) {
        let new = Region {
            start: mapping.start,
            end: mapping.start.saturating_add(mapping.size),
            place: objects.place(mapping),
            // Node's map has V8's built-in functions, whose symbols a distribution strips.
            is_listed: may_be_generated(mapping) || is_node(mapping),
        };
        if new.is_listed && self.generated.is_none() {
            self.generated = Some(objects.address_space(mapping.pid, born, None));
        }
        if mapping.path.starts_with(b"/") {
            self.program = self.program.or(new.place.map(|place| place.object));
        }

        // A program that puts memory of its own over its text has copied that text there, mostly
        // to have it on huge pages. A library may just have been unmapped, which leaves no record.
        let is_moved = |old: &&Region| {
            (old.place.zip(self.program)).is_some_and(|(place, program)| {
                let file = &objects[place.object];
                file.name == objects[program].name && file.may_be_copied_to(mapping)
            })
        };
        let moved = self.overlap(new.start, new.end).filter(is_moved);
        let moved = moved.map(|old| Region {
            end: old.end.min(new.end),
            is_listed: new.is_listed,
            ..old.from(old.start.max(new.start))
        });
        for region in [new].into_iter().chain(moved).collect::<Vec<_>>() {
            self.insert(region);
        }
    }

    /// Returns the regions that have any address from `start` up to `end`.
    fn overlap(&self, start: u64, end: u64) -> impl Iterator<Item = &Region> {
        let later = self.regions.range(start.saturating_add(1)..);
        later
            .map(|(_, old)| old)
            .take_while(move |old| old.start < end)
    }

    fn insert(&mut self, new: Region) {
        let covered: Vec<_> = self.overlap(new.start, new.end).copied().collect();
        let before = covered.first().filter(|old| old.start < new.start);
        let after = covered.last().filter(|old| old.end > new.end);
        let pieces = [
            before.map(|&old| Region {
                end: new.start,
                ..old
            }),
            Some(new),
            after.map(|old| old.from(new.end)),
        ];
        for old in &covered {
            self.regions.remove_mut(&old.end);
        }
        for piece in pieces.into_iter().flatten() {
            self.regions.insert_mut(piece.end, piece);
        }
    }
}

impl Region {
    /// Returns the part of the region from `start` on.
    fn from(&self, start: u64) -> Region {
        let place = self.place.map(|place| Place {
            offset: place.offset.wrapping_add(start - self.start),
            ..place
        });
        Region {
            start,
            place,
            ..*self
        }
    }
}
