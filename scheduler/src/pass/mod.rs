//! One scheduling pass: the waiting jobs in order, each started or found to be blocked.
//!
//! A pass books its decisions as it goes, and takes them out again at its end. The real ones come
//! back as changes, once the controller has accepted them.

mod ahead;
mod displace;
mod gang;
mod gang_reserve;
mod gaps;
mod line;
mod place;
mod preempt;
mod reserve;

use std::collections::BTreeMap;

use xce_model::cluster::Policy;
use xce_model::schedule::{Allocation, Decision, Demand, DemandId};
use xce_model::{AttemptId, Timestamp};

use crate::classes::{Class, Entry};
use crate::hold::Hold;
use crate::usage::Shares;
use crate::{PendingReason, Scheduler, Waiting};
use line::{Line, Turn};
use place::Search;
use xce_model::allocations::HostId;

/// Elements that one pass starts, which bounds the log entry. Its own changes bring on the next.
const STARTS_PER_PASS: usize = 10_000;

pub(crate) struct Pass<'a> {
    scheduler: &'a mut Scheduler,
    now: Timestamp,
    /// The host index's stamp at the last pass.
    since: u64,
    shares: Shares,
    decisions: Vec<Decision>,
    /// What to put back: each attempt that was booked, with its earlier allocation.
    undo: Vec<(HostId, AttemptId, Option<Allocation>)>,
    /// Made as blocked jobs are met, so each binds only the jobs that come after its own.
    holds: Vec<Hold>,
    /// The turns that ended with elements still waiting for a host, in order.
    blocked: Vec<Turn>,
    /// Where each class's search for a host has got to.
    searches: BTreeMap<usize, Search>,
    seedlings: Vec<gang::Seedling>,
    /// The members that each parallel job has been asked for.
    spared: BTreeMap<AttemptId, u32>,
}

impl<'a> Pass<'a> {
    pub fn new(scheduler: &'a mut Scheduler, now: Timestamp) -> Self {
        let fair = scheduler.allocations.conf.queues.iter().any(|queue| queue.fair_share);
        let shares = if fair { scheduler.users.shares(now) } else { Shares::default() };
        let (decisions, undo, holds, blocked, searches, seedlings, spared) = Default::default();
        Self {
            since: scheduler.last_pass,
            scheduler,
            now,
            shares,
            decisions,
            undo,
            holds,
            blocked,
            searches,
            seedlings,
            spared,
        }
    }

    pub fn run(mut self) -> Vec<Decision> {
        // The holds are about to be made anew, and may have been all that kept some jobs out.
        for hold in &self.scheduler.holds {
            self.scheduler.index.refresh(hold.room.host);
        }
        self.since = std::mem::replace(&mut self.scheduler.last_pass, self.scheduler.index.stamp());
        self.make_up_losses();
        let mut lenders = self.lenders();
        let mut line = Line::new(&self);
        while self.undo.len() < STARTS_PER_PASS
            && let Some(turn) = line.next(&self)
        {
            self.resume_down_to(
                &mut lenders,
                self.scheduler.allocations.conf.queues[turn.queue].priority,
            );
            self.take_turn(turn, &mut line);
        }
        self.resume_down_to(&mut lenders, i32::MIN);
        if self.undo.len() < STARTS_PER_PASS {
            self.grow_into_idle_hosts();
            self.tend_backlogs();
        }
        self.roll_back();
        self.scheduler.holds = self.holds;
        self.decisions
    }

    fn take_turn(&mut self, mut turn: Turn, line: &mut Line) {
        let conf = self.scheduler.allocations.conf.clone();
        let queue = &conf.queues[turn.queue];
        let class = &self.scheduler.classes.all[turn.class];
        if self.scheduler.allocations.reached_limit(&class.shape).is_some() {
            return;
        }
        let mut search =
            self.searches.remove(&turn.class).unwrap_or_else(|| Search::new(self, class));
        let started = if class.shape.layout.is_some() {
            self.try_gang(turn.head.0, &class.shape.clone())
        } else if let Some((host, grant)) = self.find_host(class, &mut search) {
            self.start(turn.head.0, &class.shape.clone(), host, grant);
            true
        } else {
            false
        };
        let may_make_room = queue.preempt.is_some() || !self.scheduler.elastic_jobs.is_empty();
        let started = started || (may_make_room && self.make_room(turn, queue.preempt, &search));
        if started {
            self.searches.insert(turn.class, search);
            turn.head.1.count -= 1;
            return line.put_back(self, turn);
        }

        let hopeful = self.note_failure(turn.class, &search);
        let first_blocked = hopeful && !line.is_backfilling(turn.queue);
        if first_blocked && !self.reserve(turn, &search) {
            return;
        }
        if hopeful {
            self.blocked.push(turn);
        }
        match queue.policy {
            _ if !first_blocked => {}
            Policy::Fifo => line.stop(turn.queue),
            Policy::Backfill | Policy::Responsive => {
                if let Some(gaps) = self.gaps(queue) {
                    line.retain(turn.queue, |class| gaps.may_take(self.scheduler, class));
                }
                line.start_backfilling(self, turn.queue);
            }
        }
    }

    pub fn probe(mut self, demand: &Demand) -> Result<Vec<(String, u32)>, Waiting> {
        let scheduler = &mut *self.scheduler;
        let class = Class::new(demand, &scheduler.allocations, &mut scheduler.users);
        let (allocations, shape) = (&scheduler.allocations, &demand.shape);
        self.holds = scheduler
            .holds
            .iter()
            .filter(|hold| hold.precedes(allocations, shape))
            .cloned()
            .collect();
        let stopped = self.holds.iter().any(|hold| hold.stops_queue_of(allocations, shape));
        if shape.layout.is_some() {
            let is_open =
                !stopped && class.queue.is_some() && allocations.admit_gang(shape).is_ok();
            return self.probe_gang(demand, is_open);
        }
        let mut search = Search::new(&self, &class);
        let mut refusal = None;
        for fit in 0..demand.count {
            let open = !stopped && self.undo.len() < STARTS_PER_PASS;
            let Some((host, grant)) = open.then(|| self.find_host(&class, &mut search)).flatten()
            else {
                refusal = Some(match fit {
                    0 => self.scheduler.explain(demand, self.now),
                    _ => PendingReason::OnlySomeFit { fit, count: demand.count }.into(),
                });
                break;
            };
            self.start(demand.id, &demand.shape, host, grant);
        }
        self.roll_back();
        let starts = self.decisions.into_iter().filter_map(|decision| match decision {
            Decision::Start { host, count, .. } => Some((host, count)),
            _ => None,
        });
        refusal.map_or_else(|| Ok(starts.collect()), Err)
    }

    /// For the first element only.
    fn probe_gang(mut self, demand: &Demand, is_open: bool) -> Result<Vec<(String, u32)>, Waiting> {
        if is_open && self.try_gang(demand.id, &demand.shape) {
            self.grow_into_idle_hosts();
        }
        self.roll_back();
        match self.decisions.into_iter().next() {
            Some(Decision::StartParallel { placements, .. }) => Ok(placements),
            _ => Err(self.scheduler.explain(demand, self.now)),
        }
    }

    /// An id to book the next start under. No real attempt has the number 0.
    fn trial_attempt(&self, demand: DemandId) -> AttemptId {
        AttemptId { job: demand.job, index: self.undo.len() as u32, number: 0, member: 0 }
    }

    /// Books an allocation until the end of the pass.
    fn book(&mut self, host: HostId, allocation: Allocation) {
        let attempt = allocation.attempt;
        let old = self.scheduler.allocate(host, allocation);
        self.undo.push((host, attempt, old));
    }

    fn roll_back(&mut self) {
        while let Some((host, attempt, old)) = self.undo.pop() {
            match old {
                Some(old) => drop(self.scheduler.allocate(host, old)),
                None => self.scheduler.release(host, attempt),
            }
        }
    }
}

/// A demand, and how many of its elements are left in this pass.
type Head = (DemandId, Entry);
