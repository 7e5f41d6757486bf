// SPDX-License-Identifier: GPL-2.0-only

//! The bytes behind a mapping, as the library reads them. Context of all: task, may sleep.
//!
//! They come from the file and never from the mapping, which its process can alter.

use crate::{
    gate::{self, Pass, PATIENCE},
    sframe::elf::{File, Interrupted},
    sys::{
        cpu,
        file::{FileKey, MappedFile, ModulePin, Storage},
        mm::Mapping,
        task::User,
    },
};

/// On whose time a file is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reader {
    /// That of a task which has the file mapped, and could block on it anyway.
    Mapper,
    /// That of a recorder or an inspector, whom no user's FUSE server may hold up.
    Observer,
}

/// Makes `rmmod` fail, and not wait, while a server may hold up a read.
#[must_use]
pub(crate) struct Reading {
    _pin: Option<ModulePin>,
}

enum Bytes {
    File(MappedFile),
    Vdso(&'static [u8]),
}

/// One version of an executable file, or the vDSO.
pub(crate) struct Image {
    key: FileKey,
    bytes: Bytes,
    reader: Reader,
}

impl Image {
    /// Returns the image of a mapping, if it has one that can be read.
    pub(crate) fn new(mapping: &Mapping, file: Option<MappedFile>, reader: Reader) -> Option<Self> {
        let bytes = match file {
            Some(file) => Bytes::File(file),
            None => Bytes::Vdso(mapping.vdso_image()?),
        };
        let key = *mapping.key()?;
        Some(Self { key, bytes, reader })
    }

    pub(crate) fn key(&self) -> &FileKey {
        &self.key
    }

    /// Takes over the file's ctime if nothing else has changed. With an old one, a task that has
    /// waited would displace the file's current entry.
    pub(crate) fn update_ctime(&mut self) {
        if let Bytes::File(file) = &self.bytes {
            let key = file.key();
            if key.looks_unwritten(&self.key) {
                self.key = key;
            }
        }
    }

    /// Returns whom its tables count against. A server can claim any owner.
    pub(crate) fn user(&self) -> User {
        match &self.bytes {
            Bytes::File(file) if !file.is_roots() || file.storage() != Storage::Local => {
                User::current()
            }
            _ => User::ROOT,
        }
    }

    /// Tells whether a server must answer its reads, and fails if this reader may not ask that one.
    fn is_served(&self) -> Result<bool, Interrupted> {
        let Bytes::File(file) = &self.bytes else {
            return Ok(false);
        };
        match file.storage() {
            Storage::Local | Storage::Unreadable => Ok(false),
            Storage::Fuse if self.reader == Reader::Observer => Err(Interrupted),
            Storage::Fuse | Storage::Remote => Ok(true),
        }
    }

    /// Fails if this reader may not read it at all.
    pub(crate) fn check_reach(&self) -> Result<(), Interrupted> {
        self.is_served().map(drop)
    }

    /// Waits for a turn to compile it, or with `brief` to read a little of it.
    pub(crate) fn turn(&self, brief: bool) -> Result<Option<Pass<'static>>, Interrupted> {
        let gate = match self.is_served()? {
            true => &gate::SERVED,
            false if brief => return Ok(None),
            false => &gate::LOCAL,
        };
        gate.enter(PATIENCE).map(Some).map_err(|_| Interrupted)
    }

    /// Prepares for reads, and fails if the bytes are out of reach.
    pub(crate) fn begin_reading(&self) -> Result<Reading, Interrupted> {
        let pin = || ModulePin::new().ok_or(Interrupted);
        let _pin = self.is_served()?.then(pin).transpose()?;
        if let Bytes::File(file) = &self.bytes {
            file.watch();
        }
        Ok(Reading { _pin })
    }

    /// Fails if the bytes changed while they were read.
    pub(crate) fn end_reading(&self, _: Reading) -> Result<(), Interrupted> {
        match &self.bytes {
            Bytes::File(file) if !file.key().looks_unwritten(&self.key) => Err(Interrupted),
            _ => Ok(()),
        }
    }
}

impl File for Image {
    fn size(&self) -> u64 {
        match &self.bytes {
            Bytes::File(file) if file.storage() == Storage::Unreadable => 0,
            _ => self.key.size,
        }
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Interrupted> {
        match &mut self.bytes {
            Bytes::File(file) => file.read_exact(offset, buffer).map_err(|_| Interrupted),
            Bytes::Vdso(bytes) => bytes.read_at(offset, buffer),
        }
    }

    fn checkpoint(&mut self) -> Result<(), Interrupted> {
        cpu::yield_killable().map_err(|_| Interrupted)
    }
}
