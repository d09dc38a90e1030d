//! One scheduling pass: the waiting jobs in order, each started or found to be blocked.
//!
//! A pass allocates its decisions on trial as it goes, and rolls them back at its end. The real
//! allocations come back as changes, once the controller has accepted the decisions.

mod backfill_filter;
mod gang;
mod gang_reserve;
mod make_room;
mod offload;
mod order;
mod pack_gpus;
mod place;
mod preempt;
mod prefetch;
mod reserve;

use std::collections::BTreeMap;

use xce_model::cluster::Policy;
use xce_model::scheduler_interface::{Allocation, Decision, Demand, DemandId};
use xce_model::{AttemptId, Timestamp};

use crate::reservation::JobReservation;
use crate::shape_classes::{Class, WaitingDemand};
use crate::usage::FairShareUsage;
use crate::{PendingDiagnosis, PendingReason, Scheduler};
use order::{Turn, WaitingOrder};
use place::HostSearch;
use xce_model::allocations::{HostId, Trial};

/// The most elements that one pass starts, which bounds the log entry. The changes that those
/// starts cause bring on the next pass.
const STARTS_PER_PASS: usize = 10_000;

pub(crate) struct Pass<'a> {
    scheduler: &'a mut Scheduler,
    now: Timestamp,
    /// The host index's stamp at the last pass.
    since: u64,
    shares: FairShareUsage,
    decisions: Vec<Decision>,
    /// The allocations that this pass has decided on.
    trial: Trial,
    /// The reservations are made as blocked jobs are met, so each binds only the jobs that come
    /// after its own.
    reservations: Vec<JobReservation>,
    /// The turns that ended with elements still waiting for a host, in order.
    blocked: Vec<Turn>,
    /// Where each class's search for a host has got to.
    searches: BTreeMap<usize, HostSearch>,
    new_elastic_jobs: Vec<gang::NewElasticJob>,
    /// How many members each parallel job has been told to give up in this pass.
    evicted_members: BTreeMap<AttemptId, u32>,
}

impl<'a> Pass<'a> {
    pub fn new(scheduler: &'a mut Scheduler, now: Timestamp) -> Self {
        let fair = scheduler.allocations.conf.queues.iter().any(|queue| queue.fair_share);
        let shares = if fair { scheduler.users.shares(now) } else { FairShareUsage::default() };
        let (decisions, trial, reservations, blocked, searches, new_elastic_jobs, evicted_members) =
            Default::default();
        Self {
            since: scheduler.last_pass,
            scheduler,
            now,
            shares,
            decisions,
            trial,
            reservations,
            blocked,
            searches,
            new_elastic_jobs,
            evicted_members,
        }
    }

    pub fn run(mut self) -> Vec<Decision> {
        // The reservations are about to be made anew, and may have been all that kept some jobs
        // out.
        for reservation in &self.scheduler.reservations {
            self.scheduler.index.refresh(reservation.room.host);
        }
        self.since = std::mem::replace(&mut self.scheduler.last_pass, self.scheduler.index.stamp());
        self.replace_lost_members();
        let mut preempted = self.preempted_by_priority();
        let mut order = WaitingOrder::new(&self);
        while self.trial.allocations_made() < STARTS_PER_PASS
            && let Some(turn) = order.next(&self)
        {
            self.resume_down_to(
                &mut preempted,
                self.scheduler.allocations.conf.queues[turn.queue].priority,
            );
            self.take_turn(turn, &mut order);
        }
        self.resume_down_to(&mut preempted, i32::MIN);
        if self.trial.allocations_made() < STARTS_PER_PASS {
            self.grow_into_idle_hosts();
            self.update_prefetch_queues();
        }
        self.roll_back();
        self.scheduler.reservations = self.reservations;
        self.decisions
    }

    fn take_turn(&mut self, mut turn: Turn, order: &mut WaitingOrder) {
        let conf = self.scheduler.allocations.conf.clone();
        let queue = &conf.queues[turn.queue];
        let class = &self.scheduler.classes.all[turn.class];
        if self.scheduler.allocations.reached_limit(&class.shape).is_some() {
            return;
        }
        let mut search =
            self.searches.remove(&turn.class).unwrap_or_else(|| HostSearch::new(self, class));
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
            return order.put_back(self, turn);
        }

        let is_schedulable = self.note_failure(turn.class, &search);
        let first_blocked = is_schedulable && !order.is_backfilling(turn.queue);
        if first_blocked && !self.reserve(turn, &search) {
            return;
        }
        if is_schedulable {
            self.blocked.push(turn);
        }
        match queue.policy {
            _ if !first_blocked => {}
            Policy::Fifo => order.stop(turn.queue),
            Policy::Backfill | Policy::Responsive => {
                if let Some(gaps) = self.gaps(queue) {
                    order.retain(turn.queue, |class| gaps.may_take(self.scheduler, class));
                }
                order.start_backfilling(self, turn.queue);
            }
        }
    }

    pub fn probe(mut self, demand: &Demand) -> Result<Vec<(String, u32)>, PendingDiagnosis> {
        let scheduler = &mut *self.scheduler;
        let class = Class::new(demand, &scheduler.allocations, &mut scheduler.users);
        let (allocations, shape) = (&scheduler.allocations, &demand.shape);
        self.reservations = scheduler
            .reservations
            .iter()
            .filter(|reservation| reservation.precedes(allocations, shape))
            .cloned()
            .collect();
        let stopped = self
            .reservations
            .iter()
            .any(|reservation| reservation.stops_queue_of(allocations, shape));
        if shape.layout.is_some() {
            let is_open =
                !stopped && class.queue.is_some() && allocations.check_running_limit(shape).is_ok();
            return self.probe_gang(demand, is_open);
        }
        let mut search = HostSearch::new(&self, &class);
        let mut refusal = None;
        for fit in 0..demand.count {
            let open = !stopped && self.trial.allocations_made() < STARTS_PER_PASS;
            let found = if open { self.find_host(&class, &mut search) } else { None };
            let Some((host, grant)) = found else {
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

    /// Probes a parallel job. Only its first element is placed.
    fn probe_gang(
        mut self,
        demand: &Demand,
        is_open: bool,
    ) -> Result<Vec<(String, u32)>, PendingDiagnosis> {
        if is_open && self.try_gang(demand.id, &demand.shape) {
            self.grow_into_idle_hosts();
        }
        self.roll_back();
        match self.decisions.into_iter().next() {
            Some(Decision::StartParallel { placements, .. }) => Ok(placements),
            _ => Err(self.scheduler.explain(demand, self.now)),
        }
    }

    /// Makes an allocation that lasts until the end of the pass.
    fn allocate_on_trial(&mut self, host: HostId, allocation: Allocation) {
        self.trial.allocate(self.scheduler, host, allocation);
    }

    fn roll_back(&mut self) {
        self.trial.roll_back(self.scheduler);
    }
}

/// A demand, and how many of its elements are left in this pass.
type Head = (DemandId, WaitingDemand);
