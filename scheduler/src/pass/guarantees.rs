//! Meeting guarantees. A job that is within its account's guarantee goes before all queues, and takes back
//! what others have borrowed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::account::{AccountId, Holding, Measure};
use xce_model::allocations::{Breach, Holder, HostId, Losses, PoolUse};
use xce_model::scheduler_interface::Allocation;
use xce_model::shape::Shape;

use super::make_room::Surpluses;
use super::order::{Turn, WaitingOrder};
use super::place::HostSearch;
use super::victims::Right;
use super::{Pass, STARTS_PER_PASS};
use crate::distribution::Distributor;
use crate::reservation::{JobReservation, ReservationKind};
use crate::shape_classes::{ClassId, LimitReservation};

/// A job can become a borrower without any change on its host. So a claim that has found no victims looks at all
/// hosts again, but only this often.
const FULL_SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// The kind under which the last pass's reservations stand in until this pass makes its own.
const STAND_IN: ReservationKind =
    ReservationKind::FirstBlocked { since: Timestamp(0), timeout: Duration::ZERO };

impl Pass<'_> {
    pub(super) fn meet_guarantees(&mut self, order: &mut WaitingOrder) {
        let claimants = self.find_claimants();
        if claimants.is_empty() {
            return;
        }
        let classes = &self.scheduler.classes;
        let shapes =
            BTreeSet::from_iter(claimants.iter().map(|&(class, _)| &classes.all[class].shape));
        let lasting = self
            .scheduler
            .reservations
            .iter()
            .filter(|it| it.kind != ReservationKind::Preemption || !shapes.contains(&it.shape));
        let mut earlier =
            Vec::from_iter(lasting.map(|it| JobReservation { kind: STAND_IN, ..it.clone() }));
        for (class, ahead) in claimants {
            let mut searches = [(); 2].map(|()| HostSearch::new(self, class));
            while self.trial.allocations_made() < STARTS_PER_PASS
                && let Some(mut turn) = order.turn_of(self, class)
                && ahead.is_none_or(|ahead| !self.would_crowd_out(class, ahead))
                && (self.pass_over_settled(&mut turn)
                    || self.claim(&mut turn, &mut searches, &mut earlier))
            {
                order.put_back(self, turn);
            }
        }
        if self.unmet_claims.is_empty() {
            return;
        }
        if self.may_search_fully() {
            self.scheduler.next_full_search = self.now + FULL_SEARCH_INTERVAL;
        } else {
            self.scheduler.wake_at(self.scheduler.next_full_search);
        }
    }

    /// Above that of every queue, and higher for a deeper account.
    fn urgency_of_claim(&self, account: AccountId) -> (i32, i32) {
        (i32::MAX, self.scheduler.allocations.accounts.path(Some(account)).count() as i32)
    }

    /// Whether the class needs a shared resource that is being kept for another job's guarantee.
    pub(super) fn is_withheld(&self, turn: Turn) -> bool {
        let least = &self.scheduler.classes.all[turn.class].least;
        self.withheld.iter().any(|it| it.job != turn.head.0.job && least.amount(&it.measure) > 0)
    }

    fn may_search_fully(&self) -> bool {
        // The second case is that of a clock which has been set back.
        self.scheduler.next_full_search <= self.now
            || self.scheduler.next_full_search > self.now + FULL_SEARCH_INTERVAL
    }

    /// The classes that a guarantee covers. Those of the deepest accounts come first, as they could displace the others,
    /// and then the most urgent and the oldest. Each comes with its account's first job that the guarantee does not cover, if that job is ahead of it.
    fn find_claimants(&mut self) -> Vec<(ClassId, Option<ClassId>)> {
        let (allocations, classes) = (&self.scheduler.allocations, &mut self.scheduler.classes);
        let place = |id: ClassId| {
            (Reverse(allocations.urgency(&classes.all[id].shape)), classes.all[id].head.0)
        };
        let mut claimants = BTreeMap::new();
        classes.unmet_guarantees.retain(|account| {
            let own = classes.by_guarantor[account]
                .iter()
                .copied()
                .filter(|&id| classes.all[id].queue.is_some());
            let (covered, mut others): (Vec<_>, Vec<_>) =
                own.partition(|&id| allocations.may_guarantee(*account, &classes.all[id].least));
            if covered.is_empty() {
                return false;
            }
            let can_run = |id: &ClassId| !classes.all[*id].is_unschedulable;
            others.sort_by_cached_key(|&id| place(id));
            let first = others
                .into_iter()
                .filter(can_run)
                .find(|&id| allocations.lasting_breach(&classes.all[id].shape, self.now).is_none());
            for id in covered.into_iter().filter(can_run) {
                let depth = Reverse(allocations.accounts.path(Some(*account)).count());
                claimants.insert(
                    (depth, place(id)),
                    (id, first.filter(|&first| place(first) < place(id))),
                );
            }
            true
        });
        let mut seen = BTreeSet::new();
        claimants.into_values().filter(|(class, _)| seen.insert(*class)).collect()
    }

    /// Whether one more element would take what the job ahead of it needs under a limit of the account's own. Small
    /// jobs would otherwise starve it.
    fn would_crowd_out(&self, class: ClassId, ahead: ClassId) -> bool {
        let allocations = &self.scheduler.allocations;
        let [class, ahead] = [class, ahead].map(|id| &self.scheduler.classes.all[id]);
        let mut both = class.least.clone();
        both += &ahead.least;
        let is_own = |holder: Holder| match holder {
            Holder::Account(id) => !allocations.conf.accounts[id].guaranteed.is_empty(),
            _ => holder.is_per_user() && class.user == ahead.user,
        };
        allocations.breaches(&ahead.shape, &both).any(|Breach { holder, measure, .. }| {
            let both_need_it = class.least.amount(&measure) > 0 && ahead.least.amount(&measure) > 0;
            both_need_it
                && is_own(holder)
                && allocations.holders_of(&class.shape).any(|own| own == holder)
        })
    }

    /// Returns whether one element has started, or has a reservation for room that is being freed.
    fn claim(
        &mut self,
        turn: &mut Turn,
        [polite, firm]: &mut [HostSearch; 2],
        earlier: &mut Vec<JobReservation>,
    ) -> bool {
        let (allocations, class) =
            (&self.scheduler.allocations, &self.scheduler.classes.all[turn.class]);
        let shape = class.shape.clone();
        let Some(account) =
            allocations.accounts_of(&shape).find(|&id| allocations.may_guarantee(id, &class.least))
        else {
            return false;
        };
        let urgency = self.urgency_of_claim(account);
        let kept = self.scheduler.classes.limit_reservation_against(
            allocations,
            (&shape, class.user, urgency),
            &class.least,
        );
        if kept.is_some_and(|(_, it)| it.job != turn.head.0.job) || self.is_withheld(*turn) {
            return false;
        }
        // A guarantee is no reason to delay the account's own earlier jobs, nor anyone's if there is other room.
        let place = |shape: &Shape, demand| (Reverse(allocations.urgency(shape)), demand);
        let is_own_and_ahead = |it: &JobReservation| {
            allocations.accounts_of(&it.shape).any(|own| own == account)
                && place(&it.shape, it.demand) < place(&shape, turn.head.0)
        };
        let binding = BTreeSet::from_iter(
            earlier.iter().filter(|it| is_own_and_ahead(it)).map(|it| it.demand),
        );
        let reserved = BTreeSet::from_iter(
            earlier.iter().filter(|it| binding.contains(&it.demand)).map(|it| it.room.host),
        );
        if let Some(breach) = allocations.breach(&shape, &class.least, self.now) {
            self.reclaim_under_limit(*turn, account, breach, &reserved);
            return false;
        }
        self.reservations.extend(earlier.extract_if(.., |it| it.shape != shape));
        (polite.guarantor, firm.guarantor) = (Some(account), Some(account));
        let mut is_met = self.try_start(*turn, polite);
        let count = earlier.len();
        earlier.extend(
            self.reservations.extract(|it| it.kind == STAND_IN && !binding.contains(&it.demand)),
        );
        is_met = is_met
            || (earlier.len() > count && self.try_start(*turn, firm))
            || self.reclaim_hosts(*turn, account);
        earlier.extend(self.reservations.extract(|it| it.kind == STAND_IN));
        match is_met {
            true => self.note_start(turn),
            false => {
                self.reclaim_shared(*turn, account, &reserved);
                self.unmet_claims.push(*turn);
            }
        }
        is_met
    }

    fn reclaim_hosts(&mut self, turn: Turn, account: AccountId) -> bool {
        let (mut search, right) = (HostSearch::new(self, turn.class), Right::Guarantee(account));
        if self.may_search_fully() {
            search.since = 0;
        }
        if self.scheduler.classes.all[turn.class].shape.layout.is_none() {
            return self.preempt_for(turn, right, &search);
        }
        let is_under_way = self
            .scheduler
            .reservations
            .iter()
            .any(|it| it.kind == ReservationKind::Preemption && it.demand == turn.head.0);
        (is_under_way || self.may_search_fully())
            && self.displace(turn, Surpluses::new(), Some(right), &search)
    }

    /// Whether the job would get hosts, other than these, if it had the limits and the pools that it lacks. Borrowers
    /// would otherwise be ended again and again for nothing.
    fn could_get_hosts(
        &self,
        (shape, account): (&Shape, AccountId),
        (reserved, pools): (&BTreeSet<HostId>, PoolUse),
    ) -> Option<Holding> {
        let allocations = &self.scheduler.allocations;
        let distributor = Distributor::new(allocations, shape);
        let mut rooms = Vec::new();
        for (id, host) in allocations.hosts.iter().enumerate() {
            if reserved.contains(&id) || allocations.could_take(shape, host, self.now).is_none() {
                continue;
            }
            let (mut used, all) =
                (host.used.clone(), || host.allocations.values().map(|it| (id, it)));
            let victims =
                self.possible_victims((shape, Right::Guarantee(account)), all(), &Losses::new());
            for (_, gone) in all().filter(|(_, it)| it.is_leaving()).chain(victims) {
                used.remove_allocation(gone);
            }
            rooms.push((id, distributor.room_with(id, &used)));
        }
        let distribution = distributor.distribute(distributor.layout.least_tasks(), rooms, pools);
        let holding = allocations.holding_on(
            shape,
            distribution.shares.iter().map(|&(id, tasks)| (&allocations.hosts[id], tasks)),
        );
        (distributor.is_enough(&distribution) && allocations.guarantees(account, &holding))
            .then_some(holding)
    }

    /// Borrowers may have filled a limit that the account shares with them.
    fn reclaim_under_limit(
        &mut self,
        turn: Turn,
        account: AccountId,
        breach: Breach,
        reserved: &BTreeSet<HostId>,
    ) {
        let (allocations, class) =
            (&self.scheduler.allocations, &self.scheduler.classes.all[turn.class]);
        let is_shared = |breach: Breach| match breach.holder {
            _ if breach.is_lasting() => false,
            Holder::Account(id) => allocations
                .accounts
                .path(allocations.accounts.parent(account))
                .any(|above| above == id),
            holder => matches!(holder, Holder::Queue(_)),
        };
        if !allocations.all_breaches(&class.shape, &class.least, self.now).all(is_shared) {
            return;
        }
        self.unmet_claims.push(turn);
        if self.may_search_fully() {
            let pools = PoolUse::from(allocations.shared_used.clone());
            let holding = self.could_get_hosts((&class.shape, account), (reserved, pools));
            // What a job needs only on certain hosts could not be kept for it.
            let needs = |holding: &Holding| {
                Vec::from_iter(allocations.all_breaches(&class.shape, holding, self.now))
            };
            if holding.is_none_or(|holding| needs(&holding) != needs(&class.least)) {
                return;
            }
            let of_breach = |breach: Breach| {
                let counts = |other: &Allocation| {
                    allocations.holders_of(&other.shape).any(|holder| holder == breach.holder)
                };
                self.victims_holding(turn, account, (&breach.measure, breach.excess()), counts)
            };
            // The other limits have their turn once this one has room, if borrowers fill those too.
            let Some(mut victims) =
                needs(&class.least).into_iter().map(of_breach).collect::<Option<Vec<_>>>()
            else {
                return;
            };
            self.reclaim_from(victims.swap_remove(0), account);
        }
        self.park(turn, breach, self.urgency_of_claim(account));
    }

    /// Takes back the shared resources that the account is guaranteed, and keeps others from them meanwhile.
    fn reclaim_shared(&mut self, turn: Turn, account: AccountId, reserved: &BTreeSet<HostId>) {
        let (conf, class) =
            (self.scheduler.allocations.conf.clone(), &self.scheduler.classes.all[turn.class]);
        if class.least.resources.named.is_empty() || class.limited.is_some() {
            return;
        }
        let (shape, least) = (class.shape.clone(), class.least.clone());
        for (measure, _, needs) in conf.accounts[account].guaranteed.concerning(&least) {
            let pools = conf.resources.iter().zip(&self.scheduler.allocations.shared_used);
            let own = pools
                .filter(|(pool, _)| matches!(measure, Measure::Named(name) if *name == pool.name));
            let Some(free) = own.map(|(pool, used)| pool.count.saturating_sub(*used)).max() else {
                continue;
            };
            if needs > free
                && self.may_search_fully()
                && self.could_get_hosts((&shape, account), (reserved, PoolUse::default())).is_some()
            {
                let victims =
                    self.victims_holding(turn, account, (measure, needs - free), |_| true);
                self.reclaim_from(victims.unwrap_or_default(), account);
            }
            self.withheld.push(LimitReservation {
                job: turn.head.0.job,
                measure: measure.clone(),
                urgency: self.urgency_of_claim(account),
            });
        }
    }

    /// The borrowers, on any host, whose end would free this much, if there are enough.
    fn victims_holding(
        &self,
        turn: Turn,
        account: AccountId,
        (measure, amount): (&Measure, u64),
        counts: impl Fn(&Allocation) -> bool,
    ) -> Option<Vec<(HostId, Allocation)>> {
        let (allocations, shape) =
            (&self.scheduler.allocations, &self.scheduler.classes.all[turn.class].shape);
        let held = |&(host, it): &(HostId, &Allocation)| {
            let once = || Holding::of_job(&it.shape).amount(measure);
            allocations.holding_of(host, it).amount(measure).max(once())
        };
        let holders = Vec::from_iter(allocations.all().filter(|it| counts(it.1) && held(it) > 0));
        let mut freed: u64 = holders.iter().filter(|(_, it)| it.is_leaving()).map(held).sum();
        let mut victims = Vec::new();
        for victim in self.possible_victims(
            (shape, Right::Guarantee(account)),
            holders.into_iter(),
            &Losses::new(),
        ) {
            if freed < amount {
                freed += held(&victim);
                victims.push((victim.0, victim.1.clone()));
            }
        }
        (freed >= amount).then_some(victims)
    }

    fn reclaim_from(&mut self, victims: Vec<(HostId, Allocation)>, account: AccountId) {
        for (host, victim) in victims {
            self.evict(host, victim, Some(Right::Guarantee(account)));
        }
    }
}
