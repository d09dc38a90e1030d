//! Keeping to limits and budgets.

use std::sync::Arc;

use xce_model::account::{Holding, Measure};
use xce_model::allocations::{Breach, Holder, HostId, Sign};
use xce_model::scheduler_interface::{Allocation, Claim};
use xce_model::shape::Shape;

use super::Pass;
use super::order::{Turn, WaitingOrder};
use crate::Scheduler;
use crate::distribution::HostTasks;
use crate::shape_classes::{ClassId, LimitObstacle, LimitReservation};

impl Pass<'_> {
    /// Returns whether a limit keeps the class from starting on any host, and then has it wait for that limit.
    pub(super) fn wait_if_limited(&mut self, turn: Turn, order: &mut WaitingOrder) -> bool {
        let (allocations, classes) = (&self.scheduler.allocations, &self.scheduler.classes);
        let class = &classes.all[turn.class];
        let urgency = allocations.urgency(&class.shape);
        if let Some(breach) = allocations.breach(&class.shape, &class.least, self.now) {
            self.limited.push((turn, breach.holder));
            let is_needed_by_all = matches!(breach.measure, Measure::Jobs | Measure::Cpus);
            match breach.holder {
                Holder::Queue(queue)
                    if is_needed_by_all
                        && breach.held >= breach.limit
                        && self.promised.is_empty() =>
                {
                    order.stop(queue)
                }
                _ => {
                    let measure = breach.measure.clone();
                    if self.park(turn, breach, urgency) {
                        self.park_family(turn.class, &measure);
                    }
                }
            }
            return true;
        }
        let reserved = classes.limit_reservation_against(
            allocations,
            (&class.shape, class.user, urgency),
            &class.least,
        );
        // A job that has a host reserved was ahead of the one that has reserved the limit.
        let is_ahead = || self.scheduler.reservations.iter().any(|it| it.shape == class.shape);
        if let Some((holder, reservation)) = reserved.filter(|_| !is_ahead()) {
            let measure = reservation.measure.clone();
            self.scheduler.classes.park(
                turn.class,
                (holder, LimitObstacle::Reserved(reservation)),
                &self.scheduler.shares,
            );
            self.park_family(turn.class, &measure);
            return true;
        }
        self.is_withheld(turn)
    }

    /// A limit has nothing of this measure left for the jobs behind a class that has just been parked. If
    /// all the rest of its family need some, they wait with it, and are listed again when it is.
    fn park_family(&mut self, class: ClassId, measure: &Measure) {
        let Scheduler { classes, reservations, shares, .. } = &mut *self.scheduler;
        let Some(id) = classes.all[class].family else { return };
        let family = &classes.families[id];
        let Some(root) = family.tree.root() else { return };
        let least = Holding::least_of(&root.bounds.least.put_into(&family.shape));
        let may_be_ahead = || reservations.iter().any(|it| it.shape.user == family.shape.user);
        if least.amount(measure) > 0 && self.promised.is_empty() && !may_be_ahead() {
            classes.unlist_family(id, shares);
        }
    }

    /// Has the class wait for the limit. Returns whether the limit leaves nothing to less urgent jobs.
    pub(super) fn park(&mut self, turn: Turn, breach: Breach, urgency: (i32, i32)) -> bool {
        let scheduler = &mut *self.scheduler;
        let shape = &scheduler.classes.all[turn.class].shape;
        // A budget grows only with a new period, and what jobs may not borrow can go to others.
        let can_save_up = !matches!(breach.holder, Holder::Budget(_) | Holder::Unguaranteed)
            && !breach.is_lasting();
        let is_used_up = can_save_up && breach.held >= breach.limit;
        let reserves = can_save_up
            && breach.held < breach.limit
            && crate::unschedulable_reason(&scheduler.allocations, shape).is_none();

        let reservation =
            LimitReservation { job: turn.head.0.job, measure: breach.measure.clone(), urgency };
        let key = scheduler.classes.park(
            turn.class,
            (breach.holder, LimitObstacle::Breach(breach)),
            &scheduler.shares,
        );
        if reserves {
            scheduler.classes.reserve_limit(key, reservation);
        }
        if !self.promised.is_empty() {
            scheduler.limits_to_recheck.push(key);
        }
        is_used_up || reserves
    }

    /// Records the limits that have kept a class off hosts with room.
    pub(super) fn note_limits(&mut self, class: ClassId, breaches: &[Breach]) {
        for breach in breaches {
            let key = self.scheduler.classes.note_limit(class, breach.clone());
            if !self.promised.is_empty() {
                self.scheduler.limits_to_recheck.push(key);
            }
        }
    }

    /// What a new element would count for on these hosts, or the limit that it would exceed.
    pub(super) fn holding_within_limits(
        &self,
        shape: &Shape,
        shares: &[(HostId, u32)],
    ) -> Result<Holding, Breach> {
        let allocations = &self.scheduler.allocations;
        if !allocations.has_limits() {
            return Ok(Holding::default());
        }
        let holding = allocations
            .holding_on(shape, shares.iter().map(|&(id, tasks)| (&allocations.hosts[id], tasks)));
        allocations.breach(shape, &holding, self.now).map_or(Ok(holding), Err)
    }

    /// Counts an element that will start once its victims have gone, so that no more room is made than may be used.
    pub(super) fn promise(&mut self, shape: Arc<Shape>, holding: Holding) {
        if self.scheduler.allocations.has_limits() {
            self.scheduler.allocations.count_against_limits(&shape, &holding, Sign::Plus);
            self.promised.push((shape, holding));
        }
    }

    /// As many of an elastic job's new members, of `each` tasks, as its limits allow.
    pub(super) fn growth_within_limits(
        &self,
        (shape, has_members): (&Shape, bool),
        shares: HostTasks,
        each: u32,
    ) -> HostTasks {
        let (allocations, job) = (&self.scheduler.allocations, Holding::of_job(shape));
        if !allocations.has_limits() {
            return shares;
        }
        let user = self.scheduler.users.find(&shape.user).unwrap_or(usize::MAX);
        let (mut more, mut allowed) =
            (if has_members { Holding::default() } else { job.clone() }, HostTasks::new());
        for (id, tasks) in shares {
            let mut member = allocations.holding_on(shape, [(&allocations.hosts[id], each)]);
            member -= &job;
            let is_reserved = self
                .scheduler
                .classes
                .limit_reservation_against(
                    allocations,
                    (shape, user, allocations.urgency(shape)),
                    &member,
                )
                .is_some();
            let mut taken = 0;
            while taken < tasks && !is_reserved {
                more += &member;
                if allocations.breach(shape, &more, self.now).is_some() {
                    more -= &member;
                    break;
                }
                taken += each;
            }
            allowed.extend((taken > 0).then_some((id, taken)));
        }
        allowed
    }

    /// Ends the jobs without a time limit whose account has no hours left.
    pub(super) fn enforce_budgets(&mut self) {
        for account in 0..self.scheduler.allocations.conf.accounts.len() {
            for (measure, end) in
                Vec::from_iter(self.scheduler.allocations.budget_ends(account, self.now))
            {
                if end > self.now {
                    self.scheduler.wake_at(end);
                    continue;
                }
                let allocations = &self.scheduler.allocations;
                let spends = |&(host, it): &(HostId, &Allocation)| {
                    it.shape.time_limit.is_none()
                        && !it.has_deadline
                        && allocations.accounts_of(&it.shape).any(|own| own == account)
                        && allocations.holding_of(host, it).amount(&measure) > 0
                };
                let victims = Vec::from_iter(
                    allocations.all().filter(spends).map(|(host, it)| (host, it.clone())),
                );
                let claim = Claim::Budget(allocations.conf.accounts[account].name.clone());
                for (host, victim) in victims {
                    self.reclaim(host, victim, claim.clone());
                }
            }
        }
    }
}
