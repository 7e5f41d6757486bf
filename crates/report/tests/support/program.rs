//! Libraries that are compiled for a test.

use std::ffi::OsStr;
use std::fs::{self};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSegment};
use sframe_unwind_recording::side_band;
use sframe_unwind_symbols::{FileId, Mapping};

use super::{inode_of, run, BASE};

/// A shared library, and the addresses of its functions according to `nm`.
#[derive(Clone)]
pub struct Program {
    pub path: PathBuf,
    pub id: FileId,
    symbols: String,
    /// The offset, address and size of each segment.
    pub segments: Vec<[u64; 3]>,
}

impl Program {
    pub fn compile(path: PathBuf, source: &str, flags: &[&str]) -> Program {
        let source_path = path.with_extension("c");
        fs::write(&source_path, source).unwrap();
        run(Command::new("cc")
            .args(["-shared", "-fPIC", "-nostdlib", "-Wl,--build-id"])
            .args(flags)
            .args([OsStr::new("-o"), path.as_ref(), source_path.as_ref()]));
        Program::open(path)
    }

    /// Builds adjacent functions of 16 bytes each. Their names may be any bytes.
    pub fn with_functions(path: PathBuf, names: &[impl AsRef<[u8]>], flags: &[&str]) -> Program {
        // The assembler is given harmless names of the same length, which are then overwritten.
        let stand_in = |index, name: &[u8]| format!("{:Q<1$}", format!("Q{index}"), name.len() + 1);
        let stand_ins: Vec<_> = names
            .iter()
            .enumerate()
            .map(|(index, name)| stand_in(index, name.as_ref()) + "Q")
            .collect();
        let source: String = stand_ins
            .iter()
            .map(|name| {
                format!(
                    r#"asm(".text; .type {name}, %function; {name}: .zero 16; .size {name}, 16");"#
                )
            })
            .collect::<Vec<_>>()
            .join("\n");
        // The comment gives each set of names its own build ID.
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        let source = format!("{source}\nconst char names[] = \"{names:?}\";\n");
        let program = Program::compile(path, &source, flags);

        let mut image = fs::read(&program.path).unwrap();
        let mut symbols = program.symbols.clone();
        for (stand_in, name) in stand_ins.iter().zip(names) {
            let at = image
                .windows(stand_in.len())
                .position(|bytes| bytes == stand_in.as_bytes());
            image[at.unwrap()..][..=name.len()].copy_from_slice(&[name, &[0]].concat());
            symbols = symbols.replace(
                &format!(" {stand_in}\n"),
                &format!(" {}\n", name.escape_ascii()),
            );
        }
        fs::write(&program.path, image).unwrap();
        Program { symbols, ..program }
    }

    pub fn open(path: PathBuf) -> Program {
        let image = fs::read(&path).unwrap();
        let elf = object::File::parse(&*image).unwrap();
        Program {
            id: match elf.build_id().unwrap() {
                Some(id) => FileId::BuildId(id.into()),
                None => inode_of(&path),
            },
            symbols: run(Command::new("nm").arg("--synthetic").arg(&path)),
            segments: elf
                .segments()
                .map(|segment| [segment.file_range().0, segment.address(), segment.size()])
                .collect(),
            path,
        }
    }

    /// Returns the records with which a process maps it.
    pub fn mappings(&self, pid: u32, time: u64) -> Vec<u8> {
        let record = |&[offset, address, size]: &[u64; 3]| {
            let mapping = Mapping {
                pid,
                start: BASE + address,
                size,
                offset,
                file: self.id.clone(),
                path: self.path.as_os_str().as_bytes(),
            };
            side_band::mmap(&mapping, time)
        };
        self.segments.iter().flat_map(record).collect()
    }

    /// Has its mappings name it by its inode.
    pub fn forget_build_id(&mut self) {
        self.id = inode_of(&self.path);
    }

    pub fn build_id(&self) -> String {
        let FileId::BuildId(id) = &self.id else {
            panic!("there is no build ID")
        };
        id.iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<Vec<_>>()
            .concat()
    }

    /// Returns where a function begins once the program is mapped.
    pub fn start(&self, name: impl AsRef<[u8]>) -> u64 {
        let suffix = format!(" {}", name.as_ref().escape_ascii());
        let line = self
            .symbols
            .lines()
            .find(|line| line.get(18..) == Some(&suffix))
            .expect(&suffix);
        BASE + u64::from_str_radix(&line[..16], 16).unwrap()
    }

    /// Returns an address within each of the functions.
    pub fn stack(&self, names: &[&str]) -> Vec<u64> {
        names.iter().map(|name| self.start(name) + 4).collect()
    }

    /// Returns it as mapped from `offset` of the file at `path`, and `shift` bytes further on.
    pub fn inside(&self, path: PathBuf, offset: u64, shift: u64) -> Program {
        let moved = |&[at, address, size]: &[u64; 3]| [at + offset, address + shift, size];
        Program {
            id: inode_of(&path),
            path,
            symbols: self.symbols.clone(),
            segments: self.segments.iter().map(moved).collect(),
        }
    }

    /// Moves the symbols and debug information to `debug`, and links to that file.
    pub fn split(&self, debug: &Path) {
        fs::create_dir_all(debug.parent().unwrap()).unwrap();
        let flags = ["--only-keep-debug", "--compress-debug-sections=zlib"];
        run(Command::new("objcopy")
            .args(flags)
            .arg(&self.path)
            .arg(debug));
        let stripped = self.path.with_extension("stripped");
        run(Command::new("objcopy")
            .args(["--strip-all", "--add-gnu-debuglink"])
            .args([debug, &self.path, &stripped]));
        fs::write(&self.path, fs::read(stripped).unwrap()).unwrap();
    }
}
