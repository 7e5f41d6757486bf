//! Hears of changes to files whose symbols were secured.
//!
//! A library that is rewritten in place changes under the processes that have it mapped, and the
//! kernel makes no record of that. inotify tells of a write. Of one through a shared mapping it tells
//! only when that ends, so the module tells when it begins. A user has few instances and watches, so a
//! file that gets none is held open, and its ctime is polled.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, StatxFlags};
use sframe_unwind_common::clock;
use sframe_unwind_common::file::{identity, path_of};

/// What has happened to a watched inode.
#[derive(Clone, Copy, Default)]
struct Changes {
    /// The number of the last news of it.
    latest: u64,
    /// That of the last which told of a write.
    written: u64,
    /// When it was last heard to be shared for writing.
    shared: u64,
}

/// An inode at one moment.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    inode: u64,
    latest: u64,
}

/// A file that has no watch.
struct Polled {
    file: File,
    ctime: (i64, u32),
}

/// Returns the ctime of a file that is not deleted. It asks no file server, which might never answer.
fn ctime(file: &File) -> Option<(i64, u32)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat = rustix::fs::statx(file, "", flags, StatxFlags::CTIME | StatxFlags::NLINK).ok()?;
    (stat.stx_nlink > 0).then_some((stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec))
}

#[derive(Default)]
pub struct Writes {
    pub inotify: Option<Arc<OwnedFd>>,
    /// By device and inode.
    polled: FxHashMap<(u64, u64), Polled>,
    /// By watch, the number of its inode.
    inodes: FxHashMap<i32, u64>,
    changes: FxHashMap<u64, Changes>,
    count: u64,
    written: Vec<u64>,
    /// Nothing from before this time is still to be heard.
    pub(super) heard: u64,
}

impl Writes {
    pub fn new() -> Writes {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        Writes {
            inotify: inotify.ok().map(Arc::new),
            ..Writes::default()
        }
    }

    /// A watch keeps neither the file nor its file system busy.
    pub(super) fn watch(&mut self, file: &File) -> Option<Mark> {
        let path = path_of(file);
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        // After these, its path may lead to another file.
        let events = writes | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let (device, inode) = identity(&file.metadata().ok()?);
        let add = |it: &Arc<OwnedFd>| inotify::add_watch(it, path, events).ok();
        if let Some(watch) = self.inotify.as_ref().and_then(add) {
            self.inodes.insert(watch, inode);
        } else if let Entry::Vacant(entry) = self.polled.entry((device, inode)) {
            let (ctime, file) = (ctime(file)?, file.try_clone().ok()?);
            entry.insert(Polled { file, ctime });
        }
        self.count += 1;
        let new = Changes {
            latest: self.count,
            ..Changes::default()
        };
        let latest = self.changes.entry(inode).or_insert(new).latest;
        Some(Mark { inode, latest })
    }

    /// Stops watching all files but these. News from `time` on is kept.
    pub(super) fn keep_only(&mut self, marks: impl Iterator<Item = Mark>, time: u64) {
        let kept: FxHashSet<_> = marks.map(|mark| mark.inode).collect();
        self.polled.retain(|(_, inode), _| kept.contains(inode));
        (self.changes).retain(|inode, changes| kept.contains(inode) || changes.shared >= time);
        self.inodes.retain(|&watch, inode| {
            if let (false, Some(inotify)) = (kept.contains(inode), &self.inotify) {
                // It fails if the file has just gone.
                let _ = inotify::remove_watch(inotify, watch);
            }
            kept.contains(inode)
        });
    }

    /// Tells whether nothing was heard of a file since it was marked.
    pub(super) fn is_untouched(&self, mark: Mark) -> bool {
        (self.changes.get(&mark.inode)).is_some_and(|it| it.latest == mark.latest)
    }

    /// Tells whether a file is known to have been written to since it was marked.
    pub(super) fn was_written(&self, mark: Mark) -> bool {
        (self.changes.get(&mark.inode)).is_some_and(|it| it.written > mark.latest)
    }

    /// Tells whether a file may have been shared for writing at some time after `time`.
    pub(super) fn was_shared_after(&self, mark: Mark, time: u64) -> bool {
        (self.changes.get(&mark.inode)).is_some_and(|it| it.shared > time)
    }

    /// Takes in the news. `shared` gives the inodes that the module has newly seen shared for writing.
    pub(super) fn listen(&mut self, shared: impl FnOnce() -> Vec<u64>) {
        self.heard = clock::now();
        self.count += 1;
        let known = self.written.len();
        for inode in shared() {
            self.changes.entry(inode).or_default().shared = clock::now();
            self.written.push(inode);
        }
        self.poll();
        self.read_events();
        for inode in &self.written[known..] {
            if let Some(changes) = self.changes.get_mut(inode) {
                (changes.latest, changes.written) = (self.count, self.count);
            }
        }
    }

    fn poll(&mut self) {
        self.polled.retain(|(_, inode), polled| {
            let Some(ctime) = ctime(&polled.file) else {
                self.changes.remove(inode);
                return false;
            };
            if std::mem::replace(&mut polled.ctime, ctime) != ctime {
                self.written.push(*inode);
            }
            true
        });
    }

    fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            match self.inodes.get(&event.wd()) {
                _ if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    self.written.extend(self.inodes.values());
                }
                Some(inode) if event.events().contains(ReadFlags::IGNORED) => {
                    self.changes.remove(inode);
                    self.inodes.remove(&event.wd());
                }
                Some(&inode)
                    if (event.events()).intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE) =>
                {
                    self.written.push(inode);
                }
                Some(&inode) => self.changes.entry(inode).or_default().latest = self.count,
                None => {}
            }
        }
    }

    /// Tells whether [`Writes::take`] has something to return.
    pub fn has_news(&self) -> bool {
        !self.written.is_empty()
    }

    /// Returns the numbers of the inodes that were written to, as far as was heard since the last call.
    pub fn take(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.written)
    }
}
