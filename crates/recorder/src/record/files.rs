//! What the module does for the capture of mapped files.

use std::ffi::OsString;
use std::fs::File;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use sframe_unwind_symbols::{Mapping, Module as _};

use super::foreseen;
use crate::device::Device;
use crate::interpreters::Interpreters;
use crate::probe::allocator::Allocators;

/// It does not keep the device open, which would hold up the recording's end.
pub struct Module {
    pub device: Weak<Device>,
    /// An open device of its own, which outlasts the recording. It is `None` if the kernel's addresses are hidden.
    pub symbols: Option<Device>,
    /// It is `None` if no script frames are wanted.
    pub interpreters: Option<Interpreters>,
    /// There are some if the heap is followed.
    pub allocators: Option<Arc<Mutex<Allocators>>>,
}

impl Module {
    /// Spares the interpreters that a command names the few milliseconds until their mappings are heard of.
    pub fn offer_command(&mut self, command: &[OsString]) {
        if self.interpreters.is_none() {
            return;
        }
        for path in foreseen::interpreters(command) {
            if let Ok(file) = File::open(&path) {
                self.offer(&file, &path.to_string_lossy());
            }
        }
    }
}

impl sframe_unwind_symbols::Module for Module {
    fn open(&self, mapping: &Mapping, time: u64) -> Option<File> {
        let device = self.device.upgrade()?;
        device.open_mapped(mapping.pid, mapping.start, time).ok()
    }

    fn newly_shared(&self) -> Vec<u64> {
        let shared = self.device.upgrade().and_then(|it| it.shared().ok());
        let inodes = shared.into_iter().flat_map(|it| it.inodes);
        inodes.filter(|&inode| inode != 0).collect()
    }

    fn is_shared(&self, file: &File) -> bool {
        (self.device.upgrade()).is_some_and(|it| it.is_shared(file).unwrap_or(false))
    }

    fn retimed(&self, file: &File) -> Option<u64> {
        self.device.upgrade()?.retimed(file).ok()
    }

    fn kernel_symbol(&self, address: u64) -> Option<String> {
        self.symbols.as_ref()?.symbol(address).ok()
    }

    fn offer(&mut self, file: &File, name: &str) -> bool {
        if let Some(allocators) = &self.allocators {
            (allocators.lock().unwrap_or_else(PoisonError::into_inner)).offer(file, name.as_ref());
        }
        let both = self.interpreters.as_mut().zip(self.device.upgrade());
        both.is_some_and(|(interpreters, device)| interpreters.offer(&device, file, name))
    }
}
