//! One scheduling pass: the waiting jobs in order, each started or found to be blocked.
//!
//! A pass allocates its decisions on trial as it goes, and rolls them back at its end. The real
//! allocations come back as changes, once the controller has accepted the decisions.

mod backfill;
mod gang;
mod gang_reserve;
mod guarantees;
mod limits;
mod make_room;
mod offload;
mod order;
mod pack_gpus;
mod place;
mod preempt;
mod prefetch;
mod reserve;
mod restart;
mod victims;

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::account::Holding;
use xce_model::cluster::Policy;
use xce_model::scheduler_interface::{Allocation, Decision, Demand, DemandId};
use xce_model::shape::Shape;
use xce_model::{AttemptId, JobId, Timestamp};

use crate::reservation::Reservations;
use crate::shape_classes::{Class, LimitReservation, WaitingDemand};

use crate::{PendingDiagnosis, PendingReason, Scheduler};
use order::{Turn, WaitingOrder};
use place::HostSearch;
use xce_model::allocations::{Holder, HostId, Sign, Trial};

/// The most elements that one pass starts, which bounds the log entry. The changes that those
/// starts cause bring on the next pass.
const STARTS_PER_PASS: usize = 10_000;

pub(crate) struct Pass<'a> {
    scheduler: &'a mut Scheduler,
    now: Timestamp,
    /// The host index's stamp at the last pass.
    since: u64,

    decisions: Vec<Decision>,
    /// The allocations that this pass has decided on.
    trial: Trial,
    /// The reservations are made as blocked jobs are met, so each binds only the jobs that come
    /// after its own.
    reservations: Reservations,
    /// The turns that ended with elements still waiting for a host, in order.
    blocked: Vec<Turn>,
    /// Where each class's search for a host has got to.
    searches: BTreeMap<usize, HostSearch>,
    new_elastic_jobs: Vec<gang::NewElasticJob>,
    /// How many members each parallel job has been told to give up in this pass.
    evicted_members: BTreeMap<AttemptId, u32>,
    /// The turns that ended at a limit, and those that a guarantee covers and could not help.
    limited: Vec<(Turn, Holder)>,
    unmet_claims: Vec<Turn>,
    /// The shared resources that are kept for guarantees.
    withheld: Vec<LimitReservation>,
    /// What is counted against limits for the elements that will start once their victims have gone.
    promised: Vec<(Arc<Shape>, Holding)>,
    /// The queue in which each job has been given room, if any job names several.
    chosen_queues: BTreeMap<JobId, usize>,
    /// The urgency of the least urgent elastic job, which a more urgent job may shrink.
    least_elastic_urgency: Option<(i32, i32)>,
    /// The last place in line among the prefetched jobs of each queue.
    last_prefetched: BTreeMap<usize, prefetch::Place>,
}

impl<'a> Pass<'a> {
    pub fn new(scheduler: &'a mut Scheduler, now: Timestamp) -> Self {
        let (limited, unmet_claims, withheld, promised, chosen_queues) = Default::default();
        let (decisions, trial, reservations, blocked, searches, new_elastic_jobs, evicted_members) =
            Default::default();
        Self {
            since: scheduler.last_pass,
            scheduler,
            now,
            limited,
            unmet_claims,
            withheld,
            promised,
            chosen_queues,
            decisions,
            trial,
            reservations,
            blocked,
            searches,
            new_elastic_jobs,
            evicted_members,
            least_elastic_urgency: None,
            last_prefetched: BTreeMap::new(),
        }
    }

    pub fn run(mut self) -> Vec<Decision> {
        // The reservations are about to be made anew, and may have been all that kept some jobs
        // out.
        for reservation in self.scheduler.reservations.iter() {
            self.scheduler.index.refresh(reservation.room.host);
        }
        self.since = std::mem::replace(&mut self.scheduler.last_pass, self.scheduler.index.stamp());
        let Scheduler { allocations, elastic_jobs, .. } = &*self.scheduler;
        self.least_elastic_urgency =
            elastic_jobs.values().map(|it| allocations.urgency(&it.shape)).min();
        self.last_prefetched = self.last_prefetched_by_queue();
        self.enforce_budgets();
        self.replace_lost_members();
        let mut order = WaitingOrder::new(&self);
        self.restart_interrupted_jobs(&mut order);
        self.meet_guarantees(&mut order);
        let mut preempted = self.preempted_by_priority();
        while self.trial.allocations_made() < STARTS_PER_PASS
            && let Some(turn) = order.next(&self)
        {
            self.resume_down_to(
                &mut preempted,
                self.scheduler.allocations.conf.queues[turn.queue].priority,
            );
            self.take_turn(turn, &mut order);
        }
        self.note_checked(order);
        self.resume_down_to(&mut preempted, i32::MIN);
        if self.trial.allocations_made() < STARTS_PER_PASS {
            self.grow_into_idle_hosts();
            self.update_prefetch_queues();
        }
        self.roll_back();
        (self.scheduler.reservations, self.scheduler.withheld) = (self.reservations, self.withheld);
        self.decisions
    }

    /// A class that had no turn although its queue was gone through is now known not to fit. One that had
    /// a turn is known not to fit only if the turn found that.
    fn note_checked(&mut self, order: WaitingOrder) {
        let Scheduler { allocations, classes, index, .. } = &mut *self.scheduler;
        let (had_turns, stopped_queues) = order.into_outcome();
        for class in had_turns {
            classes.set_checked(class, classes.checked(class), Some(index.stamp()));
        }
        if self.trial.allocations_made() >= STARTS_PER_PASS {
            return;
        }
        for (_, family) in &mut classes.families {
            if family.is_listed
                && !stopped_queues[family.queue]
                && !allocations.is_used_up(&family.shape.request)
            {
                family.checked = index.stamp();
            }
        }
    }

    fn take_turn(&mut self, mut turn: Turn, order: &mut WaitingOrder) {
        if self.pass_over_settled(&mut turn) {
            return order.put_back(self, turn);
        }
        if self.wait_if_limited(turn, order) {
            return;
        }
        let queue = &self.scheduler.allocations.conf.queues[turn.queue];
        let (policy, preempt) = (queue.policy, queue.preempt);
        let mut search =
            self.searches.remove(&turn.class).unwrap_or_else(|| HostSearch::new(self, turn.class));
        let may_make_room = preempt.is_some() || !self.scheduler.elastic_jobs.is_empty();
        if self.try_start(turn, &mut search)
            || (may_make_room && self.make_room(turn, preempt, &search))
        {
            self.searches.insert(turn.class, search);
            self.note_start(&mut turn);
            return order.put_back(self, turn);
        }

        self.note_failure(turn.class, &search);
        // A class that a limit keeps off some hosts would not use them however long it had them reserved.
        let waits_for_hosts = self.scheduler.classes.all[turn.class].limited.is_none();
        let first_blocked = waits_for_hosts && !order.is_backfilling(turn.queue);
        if first_blocked && !self.reserve(turn, &search) {
            return;
        }
        if waits_for_hosts {
            self.blocked.push(turn);
        }
        if first_blocked && policy == Policy::Fifo {
            order.stop(turn.queue);
        } else if first_blocked {
            order.backfill(turn.queue);
        }
    }

    /// Starts one element if there is room for it, and returns whether it did.
    fn try_start(&mut self, turn: Turn, search: &mut HostSearch) -> bool {
        let class = &self.scheduler.classes.all[turn.class];
        let shape = class.shape.clone();
        if shape.layout.is_some() {
            return self.try_gang(turn.head.0, &shape, search);
        }
        let Some((host, grant)) = self.find_host(class, search) else { return false };
        self.start(turn.head.0, &shape, host, grant);
        true
    }

    /// One element has started, or has been given room that is being freed.
    fn note_start(&mut self, Turn { head: (demand, entry), .. }: &mut Turn) {
        entry.count -= 1;
        if self.scheduler.classes.further_choices > 0 {
            self.chosen_queues.insert(demand.job, demand.queue_choice());
        }
    }

    /// A job settles in the first queue that starts it, which ends its other demands. If that is not the job's
    /// first, its demand there gets a new id. Returns whether the turn's demand is one that goes so.
    fn pass_over_settled(&self, Turn { head: (demand, entry), .. }: &mut Turn) -> bool {
        let goes = self
            .chosen_queues
            .get(&demand.job)
            .is_some_and(|&chosen| chosen > 0 || demand.queue_choice() > 0);
        if goes {
            entry.count = 0;
        }
        goes
    }

    pub fn probe(mut self, demand: &Demand) -> Result<Vec<(String, u32)>, Box<PendingDiagnosis>> {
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
            let is_open = !stopped
                && class.queue.is_some()
                && allocations.breach(shape, &class.least, self.now).is_none();
            return self.probe_gang(demand, is_open);
        }
        let mut search = HostSearch::of_shape(&self, &class.shape, 0);
        let mut refusal = None;
        for fit in 0..demand.count {
            let open = !stopped && self.trial.allocations_made() < STARTS_PER_PASS;
            let found = if open { self.find_host(&class, &mut search) } else { None };
            let Some((host, grant)) = found else {
                refusal = Some(Box::new(match fit {
                    0 => self.scheduler.explain(demand, self.now),
                    _ => PendingReason::OnlySomeFit { fit, count: demand.count }.into(),
                }));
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
    ) -> Result<Vec<(String, u32)>, Box<PendingDiagnosis>> {
        if is_open && self.try_gang(demand.id, &demand.shape, &mut HostSearch::anywhere()) {
            self.grow_into_idle_hosts();
        }
        self.roll_back();
        match self.decisions.into_iter().next() {
            Some(Decision::StartParallel { placements, .. }) => Ok(placements),
            _ => Err(self.scheduler.explain(demand, self.now).into()),
        }
    }

    /// Makes an allocation that lasts until the end of the pass.
    fn allocate_on_trial(&mut self, host: HostId, allocation: Allocation) {
        self.trial.allocate(self.scheduler, host, allocation);
    }

    fn roll_back(&mut self) {
        for (shape, holding) in std::mem::take(&mut self.promised) {
            self.scheduler.allocations.count_against_limits(&shape, &holding, Sign::Minus);
        }
        self.trial.roll_back(self.scheduler);
    }
}

/// A demand, and how many of its elements are left in this pass.
type Head = (DemandId, WaitingDemand);
