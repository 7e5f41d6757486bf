//! The profiles that wait on disk for one server, and the thread that sends them.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sframe_unwind_common::say;
use sframe_unwind_pprof::{FileName, Profile};

use crate::metrics::Account;
use crate::server::{Outcome, Server};
use crate::store::{Bound, Store};

/// The pause after a failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// The longest that a server may ask for.
const LONGEST_WISH: Duration = Duration::from_secs(3600);

struct State {
    store: Store,
    sending: Option<FileName>,
    /// The agent is ending, so the next failure is the last.
    is_hurried: bool,
    has_given_up: bool,
}

pub struct Spool {
    server: Server,
    pub account: Arc<Account>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Spool {
    pub fn open(server: Server, folder: &Path, size: u64) -> Result<Arc<Spool>> {
        let store = Store::open(&folder.join(server.name()), &[Bound::Bytes(size)])?;
        let account = Account::new(server.name());
        account.bytes.set(store.bytes());
        Ok(Arc::new(Spool {
            server,
            account,
            state: Mutex::new(State {
                store,
                sending: None,
                is_hurried: false,
                has_given_up: false,
            }),
            changed: Condvar::new(),
        }))
    }

    pub fn start(self: &Arc<Self>) -> Result<()> {
        let spool = self.clone();
        let thread = thread::Builder::new().spawn(move || spool.send_all());
        thread.map(drop).context("cannot start a thread")
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(
        &self,
        most: Duration,
        goes_on: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.lock(), most, goes_on);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn add(&self, name: FileName, bytes: &[u8], samples: u64) {
        let state = &mut *self.lock();
        if let Err(error) = state.store.add(name, bytes) {
            (self.account)
                .drop_samples(samples, format_args!("cannot write to the spool: {error}"));
        }
        while let Some(old) = state.store.excess(name.time, state.sending) {
            let samples = Profile::read(&state.store.path(old)).map_or(0, |it| it.samples());
            self.account.drop_samples(samples, "the spool is full");
            state.store.remove(old);
        }
        self.account.bytes.set(state.store.bytes());
        self.changed.notify_all();
    }

    /// Cuts a pause short, unless the server has asked for it.
    pub fn hurry(&self) {
        self.lock().is_hurried = true;
        self.changed.notify_all();
    }

    /// Waits until all is sent or the server has failed, and returns how many files are left.
    pub fn close(&self, deadline: Instant) -> usize {
        let is_busy = |it: &mut State| !it.has_given_up && it.store.names().next().is_some();
        let mut state =
            self.wait_while(deadline.saturating_duration_since(Instant::now()), is_busy);
        state.has_given_up = true;
        state.store.names().count()
    }

    fn send_all(&self) {
        let (mut failures, mut failed, mut said) = (0, None, String::new());
        while let Some((name, outcome)) = self.send_next(failed) {
            let Outcome::Later {
                why,
                wish,
                may_be_its_fault,
            } = outcome
            else {
                if failures > 0 {
                    say(format_args!(
                        "{}: the server answers again",
                        self.account.name
                    ));
                }
                (failures, failed, said) = (0, None, String::new());
                continue;
            };
            self.account.failures.add(1);
            if why != said {
                say(format_args!(
                    "{}: {why}; profiles wait in the spool",
                    self.account.name
                ));
            }
            (failures, failed, said) = (failures + 1, may_be_its_fault.then_some(name), why);
            // The machines of a fleet must not all come back at once.
            let pause = FIRST_PAUSE.saturating_mul(1 << (failures - 1).min(16));
            let pause = pause
                .min(LONGEST_PAUSE)
                .mul_f64(0.5 + fastrand::f64() / 2.0);
            let pause = wish.map_or(pause, |wish| wish.min(LONGEST_WISH).max(pause));
            let was_hurried = self.lock().is_hurried;
            let mut state = self.wait_while(pause, |it| !it.is_hurried);
            state.has_given_up |= was_hurried || (state.is_hurried && wish.is_some());
            self.changed.notify_all();
        }
    }

    /// Sends the oldest profile after the one that has `failed`, so that none can block the others.
    fn send_next(&self, failed: Option<FileName>) -> Option<(FileName, Outcome)> {
        let is_idle = |it: &mut State| !it.has_given_up && it.store.names().next().is_none();
        let mut state = (self.changed.wait_while(self.lock(), is_idle)).ok()?;
        let names = state.store.names();
        let mut later = names
            .clone()
            .filter(|&name| Some(name) > failed)
            .chain(names);
        let name = later.next().filter(|_| !state.has_given_up)?;
        drop(later);
        let path = state.store.path(name);
        state.sending = Some(name);
        drop(state);

        let (samples, outcome) = match Profile::read(&path) {
            Ok(profile) => (profile.samples(), self.server.send(&profile, name.measure)),
            Err(error) => (0, Outcome::Refused(format!("{name} {error}"))),
        };
        let state = &mut *self.lock();
        state.sending = None;
        match &outcome {
            Outcome::Taken => self.account.delivered.add(samples),
            Outcome::Refused(why) => self.account.drop_samples(samples, why),
            Outcome::Later { .. } => return Some((name, outcome)),
        }
        state.store.remove(name);
        self.account.bytes.set(state.store.bytes());
        self.changed.notify_all();
        Some((name, outcome))
    }
}
