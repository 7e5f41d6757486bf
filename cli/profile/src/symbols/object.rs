//! What addresses lie in: files, the vDSO, generated code and the kernel.

use std::ffi::OsStr;
use std::ops::Index;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use crate::escape::{decode, hex};
use crate::recording::side_band::{FileId, Mapping};

/// Where the names of an object come from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Kernel,
    /// The vDSO of 64-bit processes.
    Vdso,
    /// Memory without a file, which the process may describe in `/tmp/perf-PID.map`.
    Anonymous {
        pid: u32,
    },
    File {
        path: PathBuf,
        id: FileId,
    },
    /// Another mapping that the kernel provides, such as `[uprobes]`.
    Special(String),
}

impl Origin {
    pub fn of(mapping: &Mapping) -> Origin {
        const ANONYMOUS: [&[u8]; 7] = [
            b"//anon",
            b"[anon",
            b"[heap]",
            b"[stack",
            b"/dev/zero",
            b"/anon_hugepage",
            b"/SYSV",
        ];
        let path = mapping.path;
        if path.is_empty() || ANONYMOUS.iter().any(|prefix| path.starts_with(prefix)) {
            Origin::Anonymous { pid: mapping.pid }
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
        }
    }

    /// Returns the name under which a recording stores the object's symbols.
    pub fn key(&self) -> String {
        match self {
            Origin::Kernel => "kernel".into(),
            Origin::Vdso => "vdso".into(),
            Origin::Anonymous { pid } => format!("anon {pid}"),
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

pub(crate) struct Object {
    pub origin: Origin,
    /// Its path, or a word in brackets.
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ObjectId(u32);

/// A byte of code, in terms that hold for all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub object: ObjectId,
    /// The offset in a file. In the kernel and in anonymous memory it is the address.
    pub offset: u64,
}

impl Place {
    pub fn kernel(address: u64) -> Place {
        Place {
            object: Objects::KERNEL,
            offset: address,
        }
    }
}

/// The objects of a recording.
pub(crate) struct Objects {
    list: Vec<Object>,
    ids: FxHashMap<Origin, ObjectId>,
}

impl Objects {
    pub const KERNEL: ObjectId = ObjectId(0);

    /// Returns the place at which a mapping begins.
    pub fn place(&mut self, mapping: &Mapping) -> Place {
        let origin = Origin::of(mapping);
        let offset = match origin {
            Origin::Anonymous { .. } => mapping.start,
            Origin::File { .. } => mapping.offset,
            _ => 0,
        };
        Place {
            object: self.intern(origin),
            offset,
        }
    }

    fn intern(&mut self, origin: Origin) -> ObjectId {
        *self.ids.entry(origin).or_insert_with_key(|origin| {
            self.list.push(Object {
                name: origin.name(),
                origin: origin.clone(),
            });
            ObjectId(self.list.len() as u32 - 1)
        })
    }
}

impl Default for Objects {
    fn default() -> Objects {
        let mut objects = Objects {
            list: Vec::new(),
            ids: FxHashMap::default(),
        };
        objects.intern(Origin::Kernel);
        objects
    }
}

impl Index<ObjectId> for Objects {
    type Output = Object;

    fn index(&self, id: ObjectId) -> &Object {
        &self.list[id.0 as usize]
    }
}
