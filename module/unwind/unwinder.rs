// SPDX-License-Identifier: GPL-2.0-only

//! The state that all walks share.

use super::mapping_cache::MappingCache;
use crate::{
    demand::Demand,
    sframe::{stack::Sources, walk::WalkCache},
    stats::Statistics,
    sys::{
        atomic::Relaxed,
        cpu,
        hotplug::{Hotplug, Scratch},
        mm::VmaCache,
    },
    tables::{
        builder::Builder, cache::Cache, file::CachedFile, jit::spaces::Spaces,
        request::BuildRequest,
    },
};
use kernel::{prelude::*, sync::Arc};

/// What the walks on one CPU leave for the next. Any of it is checked before it is used.
#[derive(zerocopy_derive::FromZeros)]
pub(crate) struct PerCpuCache {
    pub(super) vmas: VmaCache,
    pub(super) mappings: MappingCache,
    pub(super) cache: WalkCache,
}

/// A handle to the module's one set of tables and counters. Its clones share them.
#[derive(Clone)]
pub(crate) struct Unwinder {
    pub(crate) cache: Arc<Cache>,
    pub(crate) spaces: Arc<Spaces>,
    pub(super) per_cpu: Arc<Scratch<PerCpuCache>>,
    pub(crate) stats: Arc<Statistics>,
    pub(crate) demand: Arc<Demand>,
    pub(super) builder: Arc<Builder>,
    pub(crate) hotplug: Arc<Hotplug>,
}

impl Unwinder {
    /// Context: task, may sleep.
    pub(crate) fn new(cache: Arc<Cache>, hotplug: Arc<Hotplug>) -> Result<Self> {
        Ok(Self {
            spaces: Spaces::new()?,
            per_cpu: Arc::new(Scratch::new(&hotplug)?, GFP_KERNEL)?,
            stats: Statistics::new()?,
            demand: Arc::new(Demand::new(), GFP_KERNEL)?,
            builder: Builder::new(cache.clone())?,
            cache,
            hotplug,
        })
    }

    /// Says what to build of a file before any walk needs it, if anything. A recording can do with
    /// the pieces of a large file, but perf and BPF cannot wait for them. Context: any.
    pub(super) fn speculative_request(&self, entry: &CachedFile) -> Option<BuildRequest> {
        let is_wanted = match entry.is_divided(Sources::ALL) {
            true => self.demand.exists_for_drop_in(),
            false => self.demand.exists(),
        };
        let request = is_wanted.then(|| entry.request(Sources::ALL, None))?;
        request.filter(|_| cpu::now() > entry.retry_time.load(Relaxed))
    }
}
