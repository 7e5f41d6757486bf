// SPDX-License-Identifier: GPL-2.0-only

//! Building tables on the module's own threads, so that no program stands still for one.
//!
//! A job is *urgent* if a walk has missed its table or is about to. Any other is speculative, and
//! runs at the lowest priority. Each kind has a [`Lane`] of its own, so that neither a flood of
//! one kind nor one huge file holds up the rest.
//!
//! A job holds its file open. So that `umount` works right after the last user of a file has gone,
//! that user's exit waits for [`Builder::release_unmapped`]. The root file system needs no such care.

use super::{
    cache::Cache,
    lanes::{self, Lane, Queued},
    progress::{Meter, Progress, LONGEST_WAIT},
    reader::FileReader,
    request::{BuildRequest, HUGE},
};
use crate::{
    semaphore::TIMEOUT,
    sys::{
        atomic::{Atomic, Relaxed},
        cpu,
        memory::Payer,
        task::{self, User},
        workqueue::{LowPriority, Next, Steps, Workqueue},
    },
};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{Arc, SpinLock},
};

/// The most jobs. One user may have half of them, and speculation does not get the last eighth.
const MAX_JOBS: usize = 4096;

struct Job {
    reader: FileReader,
    request: BuildRequest,
    progress: Arc<Progress>,
    /// The process that made it urgent, if it is.
    urgent_for: Option<i32>,
    is_local: bool,
    /// An exit must wait for it, and none has done so in vain.
    pins_mount: bool,
    is_running: bool,
    /// Its thread, while that is at the lowest priority.
    low_priority: Option<LowPriority>,
}

/// Context: task, with the queue's lock.
impl Job {
    fn lane(&self) -> Lane {
        match (self.urgent_for.is_some(), self.request.cost > HUGE) {
            _ if !self.is_local => Lane::RemoteOrFuse,
            (true, false) => Lane::Urgent,
            (true, true) => Lane::UrgentAndHuge,
            (false, false) => Lane::Speculative,
            (false, true) => Lane::SpeculativeAndHuge,
        }
    }

    /// Tells whether `other` can join it. Behind another user's jobs it might wait for ever.
    fn is_same(&self, other: &Self) -> bool {
        ((self.is_running && self.request.cost != 0) || self.reader.mapper() == other.reader.mapper())
            && self.reader.key().looks_unwritten(other.reader.key())
            // A file that has not been read may be an archive.
            && (self.request.cost != 0 || self.reader.offset() == other.reader.offset())
            && (self.request.sources, self.request.piece) == (other.request.sources, other.request.piece)
            && !self.progress.is_cancelled()
    }

    fn make_urgent(&mut self) {
        (self.urgent_for, self.low_priority) = (Some(task::current_tgid()), None);
        self.update_lifetime();
    }

    /// Lets it outlive the file's mappings where that is cheap. Otherwise each run of a short program
    /// would begin the same job anew.
    fn update_lifetime(&self) {
        let most = match (self.pins_mount, self.urgent_for) {
            (false, _) => HUGE,
            (true, Some(_)) => LONGEST_WAIT,
            (true, None) => 0,
        };
        if (1..=most).contains(&self.request.cost) {
            self.progress.keep_if_unmapped();
        }
    }

    fn cancel(&mut self) {
        self.progress.cancel();
        self.low_priority = None;
    }
}

/// The jobs, oldest first. None is dropped under the lock, as that may sleep.
struct Jobs(KVVec<KBox<Job>>);

/// Context: task, with the queue's lock.
impl Jobs {
    fn position(&self, progress: &Arc<Progress>) -> Option<usize> {
        (self.0.iter()).position(|job| Arc::ptr_eq(&job.progress, progress))
    }

    fn find(&mut self, progress: &Arc<Progress>) -> Option<&mut Job> {
        let index = self.position(progress)?;
        self.0.get_mut(index).map(|job| &mut **job)
    }

    /// Adds `job`, or gives it back if it has a twin or there is no room. Returns the progress.
    fn add(&mut self, job: KBox<Job>) -> (Option<Arc<Progress>>, Option<KBox<Job>>) {
        if let Some(twin) = self.0.iter_mut().find(|twin| twin.is_same(&job)) {
            twin.request.cost = twin.request.cost.max(job.request.cost);
            twin.request.even_if_divided |= job.request.even_if_divided;
            match job.urgent_for {
                Some(_) => twin.make_urgent(),
                None => twin.update_lifetime(),
            }
            return (Some(twin.progress.clone()), Some(job));
        }
        let room = job.urgent_for.map_or(MAX_JOBS / 8 * 7, |_| MAX_JOBS);
        let own = (self.0.iter()).filter(|other| other.reader.mapper() == job.reader.mapper());
        if self.0.len() >= room || own.count() >= room / 2 {
            return (None, Some(job));
        }
        let progress = job.progress.clone();
        match self.0.push_within_capacity(job) {
            Ok(()) => (Some(progress), None),
            Err(refused) => (None, Some(refused.0)),
        }
    }

    /// Returns the oldest job that may start.
    fn next(&mut self) -> Option<&mut Job> {
        let jobs = self.0.iter().map(|job| Queued {
            lane: job.lane(),
            user: job.reader.mapper(),
            is_running: job.is_running,
        });
        let index = lanes::next_to_start(jobs, cpu::online())?;
        self.0.get_mut(index).map(|job| &mut **job)
    }
}

/// What the threads share with those who request tables.
#[pin_data]
struct Queue {
    cache: Arc<Cache>,
    /// The length of `jobs`, for those who cannot take the lock.
    length: Atomic<usize>,
    /// A spinlock, or a thread could be preempted with it just as it has lowered its priority.
    #[pin]
    jobs: SpinLock<Jobs>,
}

/// Gives a job's thread its priority back. Context: task.
struct Restore<'a>(&'a Queue, &'a Arc<Progress>);

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        if let Some(job) = self.0.jobs.lock().find(self.1) {
            job.low_priority = None;
        }
    }
}

/// Context: task, may sleep.
impl Queue {
    /// Gives a job's thread the lowest priority, unless the job is urgent. That is only for the
    /// build itself, which takes none of the module's locks.
    fn lower_priority<'a>(&'a self, progress: &'a Arc<Progress>) -> Restore<'a> {
        let mut jobs = self.jobs.lock();
        let job = jobs.find(progress).filter(|_| !progress.is_cancelled());
        if let Some(job) = job.filter(|job| job.urgent_for.is_none()) {
            job.low_priority = Some(LowPriority::new());
        }
        Restore(self, progress)
    }

    /// Reads the file of a job that has no cost yet, and puts the job back into its true lane.
    #[inline(never)]
    fn estimate_cost(
        &self,
        mut reader: FileReader,
        request: &BuildRequest,
        progress: &Arc<Progress>,
    ) {
        let entry = self
            .cache
            .register_with_permit(&mut reader, request.origin)
            .ok();
        let cost = entry.and_then(|entry| {
            let cost = entry.request(request.sources, None)?.cost;
            Some((cost, entry.is_divided(request.sources)))
        });
        let key = *reader.key();
        drop(reader);
        let mut jobs = self.jobs.lock();
        match (
            jobs.find(progress).filter(|_| !progress.is_cancelled()),
            cost,
        ) {
            (Some(job), Some((cost, is_divided))) if !is_divided || job.request.even_if_divided => {
                (job.request.cost, job.is_running) = (cost, false);
                job.reader.set_key(key);
                job.update_lifetime();
            }
            (job, _) => {
                job.into_iter().for_each(Job::cancel);
                drop(jobs);
                self.remove(progress, true);
            }
        }
    }

    #[inline(never)]
    fn start(&self) -> Option<(FileReader, BuildRequest, Arc<Progress>)> {
        let mut jobs = self.jobs.lock();
        let job = jobs.next()?;
        job.is_running = true;
        let reader = job.reader.with_meter(Meter::job(job.progress.clone()));
        Some((reader, job.request, job.progress.clone()))
    }

    /// Ends a job, if it is in that state. It stays in the queue until its file is closed.
    #[inline(never)]
    fn remove(&self, progress: &Arc<Progress>, is_running: bool) {
        let mut jobs = self.jobs.lock();
        let Some(job) = jobs
            .find(progress)
            .filter(|job| job.is_running == is_running)
        else {
            return;
        };
        job.cancel();
        job.is_running = true;
        let file = job.reader.take_file();
        drop(jobs);
        drop(file);

        let mut jobs = self.jobs.lock();
        let job = (jobs.position(progress)).and_then(|index| jobs.0.remove(index).ok());
        self.length.store(jobs.0.len(), Relaxed);
        drop(jobs);
        drop(job);
        progress.finish();
    }
}

impl Steps for Queue {
    /// Runs the next job that may start.
    fn step(&self) -> Next {
        let Some((mut reader, request, progress)) = self.start() else {
            return Next::Nothing;
        };
        // Jobs that are too short to give way would otherwise fill a whole slice together.
        if !progress.is_awaited() {
            let _ = cpu::give_way();
        }
        if request.cost == 0 && !reader.is_abandoned() {
            self.estimate_cost(reader, &request, &progress);
            // In another lane it may start, and so may the next job in the place that it has left.
            return Next::TwoSteps;
        }
        if !reader.is_abandoned() {
            // The cache counts a failure, and whoever needs the table will request it again.
            let _ = self
                .cache
                .build_with_permit(&mut reader, &request, || self.lower_priority(&progress));
        }
        drop(reader);
        self.remove(&progress, true);
        Next::Step
    }
}

pub(crate) struct Builder {
    /// It goes first, so that no thread of it has the last reference to the queue.
    workqueue: Workqueue,
    queue: Arc<Queue>,
}

/// Context: task, may sleep.
impl Builder {
    pub(crate) fn new(cache: Arc<Cache>) -> Result<Arc<Self>> {
        let queue = try_pin_init!(Queue {
            cache,
            length: Atomic::new(0),
            jobs <- new_spinlock!(Jobs(KVVec::with_capacity(MAX_JOBS, GFP_KERNEL)?)),
        });
        let builder = Self {
            workqueue: Workqueue::new()?,
            queue: Arc::pin_init(queue, GFP_KERNEL)?,
        };
        Ok(Arc::new(builder, GFP_KERNEL)?)
    }

    /// Returns the number of jobs that wait or run. Context: any.
    pub(crate) fn jobs(&self) -> usize {
        self.queue.length.load(Relaxed)
    }

    /// Queues a job, or joins the one that is there. The file must not be on FUSE, where
    /// only the task that has mapped it may read it.
    #[inline(never)]
    pub(crate) fn request(
        &self,
        reader: &FileReader,
        request: BuildRequest,
        urgent: bool,
    ) -> Option<Arc<Progress>> {
        let job = || {
            let mut job = Job {
                reader: reader.with_meter(Meter::unlimited()),
                request,
                progress: Arc::new(Progress::new(), Payer::Module.flags()).ok()?,
                urgent_for: None,
                is_local: reader.is_local(),
                pins_mount: reader.pins_mount(),
                is_running: false,
                low_priority: None,
            };
            match urgent {
                true => job.make_urgent(),
                false => job.update_lifetime(),
            }
            let job = KBox::new(job, Payer::Module.flags()).ok()?;
            let mut jobs = self.queue.jobs.lock();
            let (progress, spare) = jobs.add(job);
            self.queue.length.store(jobs.0.len(), Relaxed);
            drop(jobs);
            drop(spare);
            let progress = progress?;
            if !self.call_thread() {
                self.queue.remove(&progress, false);
                return None;
            }
            Some(progress)
        };
        job().or_else(|| {
            self.queue.cache.count_failure();
            None
        })
    }

    /// Starts a thread if a job may start, and tells whether all is well.
    fn call_thread(&self) -> bool {
        let is_needed = self.queue.jobs.lock().next().is_some();
        !is_needed || self.workqueue.spawn(self.queue.clone()).is_ok()
    }

    /// Ends this user's jobs for files that nobody maps any more, and waits until they have closed those.
    /// An urgent job of this process gets a while to finish.
    #[inline(never)]
    pub(crate) fn release_unmapped(&self) {
        let (process, deadline) = (task::current_tgid(), cpu::now().saturating_add(TIMEOUT));
        let user = User::current();
        let is_orphan = |job: &Job| {
            let is_ours = job.urgent_for == Some(process)
                || (job.reader.mapper() == user && !job.progress.is_kept_if_unmapped());
            is_ours && job.pins_mount && job.is_local && !job.reader.is_mapped()
        };
        let mut budget = LONGEST_WAIT;
        while let Some(progress) = self.first(is_orphan).filter(|_| cpu::now() < deadline) {
            if progress.is_kept_if_unmapped() && progress.wait(&mut budget) {
                continue;
            }
            self.cancel(&progress);
            if task::is_realtime() && !progress.wait_until(0) {
                break;
            }
            // Its disk does not answer, which is not to hold up the next exit too.
            if !progress.wait_until(deadline) {
                if let Some(job) = self.queue.jobs.lock().find(&progress) {
                    job.pins_mount = false;
                }
            }
        }
    }

    fn first(&self, wanted: impl Fn(&Job) -> bool) -> Option<Arc<Progress>> {
        let jobs = self.queue.jobs.lock();
        (jobs.0.iter().find(|job| wanted(job))).map(|job| job.progress.clone())
    }

    fn cancel(&self, progress: &Arc<Progress>) {
        if let Some(job) = self.queue.jobs.lock().find(progress) {
            job.cancel();
        }
        self.queue.remove(progress, false);
        // While it was being closed it took a place, which another job may be waiting for.
        self.call_thread();
    }
}

impl Drop for Builder {
    /// Context: task, may sleep.
    fn drop(&mut self) {
        while let Some(progress) = self.first(|job| !job.progress.is_cancelled()) {
            self.cancel(&progress);
        }
    }
}
