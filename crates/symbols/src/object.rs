//! What addresses lie in: files, the vDSO, generated code and the kernel.

use std::ffi::OsStr;
use std::ops::{Index, Range};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustc_hash::{FxHashMap, FxHashSet};
use sframe_unwind_common::{decode, hex};

use super::revision;
use crate::mapping::{FileId, Mapping};

/// Where the names of an object come from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Kernel,
    /// The vDSO of 64-bit processes.
    Vdso,
    /// Memory without a file, which the process may describe in `/tmp/perf-PID.map`.
    Anonymous {
        pid: u32,
        /// The number of address spaces with such code that had this `pid` before.
        turn: u32,
    },
    File {
        path: PathBuf,
        id: FileId,
    },
    /// Another mapping that the kernel provides, such as `[uprobes]`.
    Special(String),
}

fn is_anonymous(path: &[u8]) -> bool {
    const ANONYMOUS: [&[u8]; 7] = [
        b"//anon",
        b"[anon",
        b"[heap]",
        b"[stack",
        b"/dev/zero",
        b"/anon_hugepage",
        b"/SYSV",
    ];
    path.is_empty() || ANONYMOUS.iter().any(|prefix| path.starts_with(prefix))
}

/// Tells whether a path is that of memory which is a file only so that it can be mapped twice.
pub(super) fn is_shared_memory(path: &[u8]) -> bool {
    path.starts_with(b"/memfd:") || path.starts_with(b"/dev/shm/")
}

fn is_temporary(path: &[u8]) -> bool {
    is_shared_memory(path) || path.ends_with(b" (deleted)")
}

/// Tells whether the process may have written the code of a mapping itself.
pub fn may_be_generated(mapping: &Mapping) -> bool {
    let is_elf = match mapping.file {
        FileId::Inode { generation, .. } => revision::of(generation) != revision::UNSEEN,
        FileId::BuildId(_) => true,
    };
    is_anonymous(mapping.path) || (is_temporary(mapping.path) && !is_elf)
}

/// Tells whether a mapping is of a file by whose name Node goes, as a program or as a library.
pub fn is_node(mapping: &Mapping) -> bool {
    let path = (mapping.path.strip_suffix(b" (deleted)")).unwrap_or(mapping.path);
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let is_version = |rest: &[u8]| rest.iter().all(|it| b"-.0123456789".contains(it));
    [&b"node"[..], b"nodejs", b"libnode.so"]
        .iter()
        .any(|stem| name.strip_prefix(*stem).is_some_and(is_version))
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Origin {
    /// Returns `None` for anonymous memory, which is part of an address space.
    pub fn of(mapping: &Mapping) -> Option<Origin> {
        let path = mapping.path;
        Some(if is_anonymous(path) {
            return None;
        } else if path == b"[vdso]" && mapping.start > u32::MAX.into() {
            Origin::Vdso
        } else if path.starts_with(b"/") {
            let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
            Origin::File {
                path: OsStr::from_bytes(path).into(),
                id: mapping.file.clone(),
            }
        } else {
            Origin::Special(decode(path))
        })
    }

    /// Returns the name under which a recording stores the object's symbols.
    pub fn key(&self) -> String {
        match self {
            Origin::Kernel => "kernel".into(),
            Origin::Vdso => "vdso".into(),
            Origin::Anonymous { pid, turn: 0 } => format!("anon {pid}"),
            Origin::Anonymous { pid, turn } => format!("anon {pid} {turn}"),
            Origin::File {
                id: FileId::BuildId(id),
                ..
            } => {
                format!("build-id {} {}", hex(id), self.name())
            }
            Origin::File {
                id:
                    FileId::Inode {
                        major,
                        minor,
                        inode,
                        generation,
                    },
                ..
            } => {
                format!("inode {major}:{minor}:{inode}:{generation} {}", self.name())
            }
            Origin::Special(name) => format!("special {name}"),
        }
    }

    /// The same, but for an address space it is the key of the first with its number.
    pub fn first_key(&self) -> String {
        match *self {
            Origin::Anonymous { pid, .. } => Origin::Anonymous { pid, turn: 0 }.key(),
            _ => self.key(),
        }
    }

    fn generator(&self) -> Option<u32> {
        match *self {
            Origin::Anonymous { pid, .. } => Some(pid),
            _ => None,
        }
    }

    fn name(&self) -> String {
        match self {
            Origin::Kernel => "[kernel]".into(),
            Origin::Vdso => "[vdso]".into(),
            Origin::Anonymous { .. } => "[anon]".into(),
            Origin::File { path, .. } => decode(path.as_os_str().as_bytes()),
            Origin::Special(name) => name.clone(),
        }
    }
}

pub struct Object {
    pub origin: Origin,
    /// Its path, or a word in brackets.
    pub name: String,
    /// For an address space, the time from its fork or exec to that of the next with its number.
    pub life: Range<u64>,
    /// The address space that it was forked from.
    pub parent: Option<ObjectId>,
}

impl Object {
    /// Tells whether `mapping` may be of memory into which this file's code was copied.
    pub fn may_be_copied_to(&self, mapping: &Mapping) -> bool {
        // A copy that begins with the ELF header passes for a file of the same build.
        let is_same_build = match &self.origin {
            Origin::File { id, .. } => revision::is_same_build(id, &mapping.file),
            _ => false,
        };
        may_be_generated(mapping) || (is_temporary(mapping.path) && is_same_build)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u32);

impl ObjectId {
    pub fn number(self) -> u32 {
        self.0
    }
}

/// A byte of code, in terms that hold for all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub object: ObjectId,
    /// The offset in a file. In the kernel and in anonymous memory it is the address.
    pub offset: u64,
}

/// Where the names of an address are.
#[derive(Clone, Copy)]
pub struct Site {
    pub place: Place,
    /// Its place among names that change with time, if it may have such.
    pub listed: Option<Place>,
}

impl Site {
    pub fn kernel(address: u64) -> Site {
        let place = Place {
            object: Objects::KERNEL,
            offset: address,
        };
        let listed = Some(place);
        Site { place, listed }
    }
}

const IN_USE: &str = "an object stays while anything refers to it";

/// The objects of a recording.
pub struct Objects {
    list: Vec<Option<Object>>,
    /// The empty places of the list.
    free: Vec<ObjectId>,
    ids: FxHashMap<Origin, ObjectId>,
    /// By process number, its latest address space and that one's turn.
    latest: FxHashMap<u32, (ObjectId, u32)>,
}

impl Objects {
    pub const KERNEL: ObjectId = ObjectId(0);

    /// Returns the place at which a mapping begins, unless it is anonymous.
    pub fn place(&mut self, mapping: &Mapping) -> Option<Place> {
        let origin = Origin::of(mapping)?;
        let offset = match origin {
            Origin::File { .. } => mapping.offset,
            _ => 0,
        };
        Some(Place {
            object: self.intern(origin),
            offset,
        })
    }

    /// Adds the object for the generated code of an address space that began at `born`.
    pub fn address_space(&mut self, pid: u32, born: u64, parent: Option<ObjectId>) -> ObjectId {
        let turn = self.latest.get(&pid).copied().map_or(0, |(before, turn)| {
            self.get_mut(before).life.end = born;
            turn + 1
        });
        let id = self.intern(Origin::Anonymous { pid, turn });
        let object = self.get_mut(id);
        (object.life.start, object.parent) = (born, parent);
        self.latest.insert(pid, (id, turn));
        id
    }

    pub fn find(&self, origin: &Origin) -> Option<ObjectId> {
        self.ids.get(origin).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.list.iter().flatten()
    }

    /// Returns the processes whose generated code is among them.
    pub(super) fn generators(&self) -> FxHashSet<u32> {
        (self.iter().filter_map(|it| it.origin.generator())).collect()
    }

    /// Removes the objects that are neither `kept`, nor needed by those, nor accepted by `stays`.
    /// Returns their IDs, which later ones will get.
    pub fn keep_only(
        &mut self,
        mut kept: FxHashSet<ObjectId>,
        stays: impl Fn(&Origin) -> bool,
    ) -> Vec<ObjectId> {
        let mut pending = Vec::from_iter(kept.iter().copied());
        while let Some(id) = pending.pop() {
            // The latest address space of a number has the count of its turns.
            let latest = (self[id].origin.generator()).and_then(|pid| self.latest.get(&pid));
            let needed = self[id].parent.into_iter().chain(latest.map(|it| it.0));
            pending.extend(needed.filter(|&id| kept.insert(id)));
        }
        kept.insert(Objects::KERNEL);
        let mut gone = Vec::new();
        self.ids.retain(|origin, id| {
            let stays = kept.contains(id) || stays(origin);
            gone.extend((!stays).then_some(*id));
            stays
        });
        gone.iter().for_each(|id| self.list[id.0 as usize] = None);
        (self.latest).retain(|_, (id, _)| self.list[id.0 as usize].is_some());
        self.free.extend(&gone);
        gone
    }

    fn get_mut(&mut self, id: ObjectId) -> &mut Object {
        self.list[id.0 as usize].as_mut().expect(IN_USE)
    }

    fn intern(&mut self, origin: Origin) -> ObjectId {
        *self.ids.entry(origin).or_insert_with_key(|origin| {
            let id = self.free.pop().unwrap_or_else(|| {
                self.list.push(None);
                ObjectId(self.list.len() as u32 - 1)
            });
            self.list[id.0 as usize] = Some(Object {
                name: origin.name(),
                origin: origin.clone(),
                life: 0..u64::MAX,
                parent: None,
            });
            id
        })
    }
}

impl Default for Objects {
    fn default() -> Objects {
        let mut objects = Objects {
            list: Vec::new(),
            free: Vec::new(),
            ids: FxHashMap::default(),
            latest: FxHashMap::default(),
        };
        objects.intern(Origin::Kernel);
        objects
    }
}

impl Index<ObjectId> for Objects {
    type Output = Object;

    fn index(&self, id: ObjectId) -> &Object {
        self.list[id.0 as usize].as_ref().expect(IN_USE)
    }
}
