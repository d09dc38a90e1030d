//! The scheduler, as the threads share it.
//!
//! The commit thread only queues changes, and whichever thread next needs the scheduler feeds them to it.
//! So neither a long pass nor an explanation holds up a commit. No other thread may wait for the scheduler
//! while it has the live state locked.

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use xce_model::Timestamp;
use xce_model::scheduler_interface::{Change, Decision};
use xce_scheduler::Scheduler;

pub struct SharedScheduler {
    scheduler: RwLock<Scheduler>,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    /// The changes of each entry stay in their own list, which saves copying them.
    changes: Vec<Vec<Change>>,
    count: usize,
    must_reconsider: bool,
    /// Nothing has come since the last pass began.
    is_passed: bool,
}

/// What a pass has decided, and when time alone makes the next one due.
pub struct PassOutcome {
    pub decisions: Vec<Decision>,
    pub wakeup: Option<Timestamp>,
}

impl SharedScheduler {
    pub fn new(scheduler: Scheduler) -> Self {
        Self { scheduler: RwLock::new(scheduler), inbox: Mutex::default() }
    }

    pub fn queue(&self, changes: Vec<Change>) {
        if !changes.is_empty() {
            let mut inbox = self.inbox.lock();
            inbox.count += changes.len();
            inbox.changes.push(changes);
            inbox.is_passed = false;
        }
    }

    /// Queues a call of [`Scheduler::reconsider`].
    pub fn reconsider(&self) {
        let mut inbox = self.inbox.lock();
        (inbox.must_reconsider, inbox.is_passed) = (true, false);
    }

    pub fn wants_pass(&self) -> bool {
        !self.inbox.lock().is_passed
    }

    pub fn queued_changes(&self) -> usize {
        self.inbox.lock().count
    }

    /// How many hosts the scheduler knows of, unless another thread has it.
    pub fn hosts_if_free(&self) -> Option<usize> {
        Some(self.scheduler.try_write()?.allocations().hosts.len())
    }

    pub fn pass(&self, now: Timestamp) -> PassOutcome {
        self.inbox.lock().is_passed = true;
        let mut scheduler = self.write();
        PassOutcome { decisions: scheduler.pass(now), wakeup: scheduler.wakeup() }
    }

    /// The scheduler, once it has had every change so far.
    pub fn write(&self) -> RwLockWriteGuard<'_, Scheduler> {
        self.catch_up(self.scheduler.write())
    }

    /// Like [`Self::write`], unless another thread has the scheduler.
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, Scheduler>> {
        Some(self.catch_up(self.scheduler.try_write()?))
    }

    /// Gives the scheduler the queued changes, unless another thread has it and will do so.
    pub fn feed_if_free(&self) {
        drop(self.try_write());
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Scheduler> {
        match self.queued_changes() {
            0 => self.scheduler.read(),
            _ => RwLockWriteGuard::downgrade(self.write()),
        }
    }

    fn catch_up<'a>(
        &self,
        mut scheduler: RwLockWriteGuard<'a, Scheduler>,
    ) -> RwLockWriteGuard<'a, Scheduler> {
        let mut inbox = self.inbox.lock();
        let changes = std::mem::take(&mut inbox.changes);
        inbox.count = 0;
        let must_reconsider = std::mem::take(&mut inbox.must_reconsider);
        drop(inbox);
        for change in changes.iter().flatten() {
            scheduler.handle(change);
        }
        if must_reconsider {
            scheduler.reconsider();
        }
        scheduler
    }
}
