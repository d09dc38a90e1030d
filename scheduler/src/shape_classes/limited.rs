//! The classes that wait for a limit. They cost a pass nothing until the limit's holder gives something up.

use std::collections::BTreeSet;

use xce_model::JobId;
use xce_model::account::{Holding, Measure};
use xce_model::allocations::{Allocations, Breach, Holder};
use xce_model::shape::Shape;

use super::{ClassId, Classes};
use crate::fair_share::ShareTree;
use crate::usage::UserId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LimitKey(Holder, Option<UserId>);

impl LimitKey {
    pub fn new(holder: Holder, user: UserId) -> Self {
        Self(holder, holder.is_per_user().then_some(user))
    }
}

#[derive(Debug, Clone)]
pub enum LimitObstacle {
    Breach(Breach),
    Reserved(LimitReservation),
}

/// What is left under a limit, kept for a job that needs more. Smaller jobs would otherwise starve it.
#[derive(Debug, Clone)]
pub struct LimitReservation {
    pub job: JobId,
    pub measure: Measure,
    /// More urgent jobs than this may still pass.
    pub urgency: (i32, i32),
}

#[derive(Default)]
pub(super) struct Waiters {
    /// Some of these may have gone or been woken since, and waking a class needlessly does no harm.
    classes: BTreeSet<ClassId>,
    reservations: Vec<LimitReservation>,
}

impl Classes {
    /// Notes that a limit keeps the class off some hosts that have room.
    pub fn note_limit(&mut self, id: ClassId, breach: Breach) -> LimitKey {
        self.all[id].has_passed_over_room = true;
        self.add_waiter(id, breach.holder, LimitObstacle::Breach(breach))
    }

    fn add_waiter(&mut self, id: ClassId, holder: Holder, obstacle: LimitObstacle) -> LimitKey {
        let key = LimitKey::new(holder, self.all[id].user);
        self.limited.entry(key).or_default().classes.insert(id);
        self.all[id].limited = Some((key, obstacle));
        key
    }

    /// Takes the class out of its queue's order until the holder is woken.
    pub fn park(
        &mut self,
        id: ClassId,
        (holder, obstacle): (Holder, LimitObstacle),
        shares: &ShareTree,
    ) -> LimitKey {
        self.unlist(id, shares);
        self.add_waiter(id, holder, obstacle)
    }

    pub fn reserve_limit(&mut self, key: LimitKey, reservation: LimitReservation) {
        let reservations = &mut self.limited.entry(key).or_default().reservations;
        if reservations
            .iter()
            .all(|it| it.measure != reservation.measure || it.urgency < reservation.urgency)
        {
            reservations.push(reservation);
        }
    }

    /// A reservation of something that this job needs, under one of its limits.
    pub fn limit_reservation_against(
        &self,
        allocations: &Allocations,
        (shape, user, urgency): (&Shape, UserId, (i32, i32)),
        needs: &Holding,
    ) -> Option<(Holder, LimitReservation)> {
        if self.limited.is_empty() {
            return None;
        }
        let binds = |it: &&LimitReservation| needs.amount(&it.measure) > 0 && urgency <= it.urgency;
        allocations.holders_of(shape).find_map(|holder| {
            let waiters = self.limited.get(&LimitKey::new(holder, user))?;
            Some((holder, waiters.reservations.iter().find(binds)?.clone()))
        })
    }

    /// The limit at which the last pass left a waiting shape, or its whole family.
    pub fn limit_obstacle(
        &self,
        allocations: &Allocations,
        shape: &Shape,
    ) -> Option<LimitObstacle> {
        let class = &self.all[*self.by_shape.get(shape)?];
        if let Some((_, obstacle)) = &class.limited {
            return Some(obstacle.clone());
        }
        class.family.filter(|&family| class.is_listed && !self.families[family].is_listed)?;
        let job = (shape, class.user, allocations.urgency(shape));
        let (_, reservation) = self.limit_reservation_against(allocations, job, &class.least)?;
        Some(LimitObstacle::Reserved(reservation))
    }

    pub fn wake(&mut self, key: LimitKey, shares: &ShareTree) {
        for id in self.limited.remove(&key).unwrap_or_default().classes {
            let Some(class) = self.all.get_mut(id) else { continue };
            class.limited = None;
            if std::mem::take(&mut class.has_passed_over_room) {
                self.set_checked(id, 0, None);
            }
            self.list(id, shares);
        }
    }

    /// A job of this shape holds less than it did, which may let others in.
    pub fn handle_release(
        &mut self,
        allocations: &Allocations,
        (shape, user): (&Shape, UserId),
        shares: &ShareTree,
    ) {
        let guarantors = allocations
            .accounts_of(shape)
            .filter(|account| self.by_guarantor.contains_key(account));
        self.unmet_guarantees.extend(guarantors);
        if self.limited.is_empty() {
            return;
        }
        let budgets = allocations.accounts_of(shape).map(Holder::Budget);
        let borrowing = (!shape.may_be_ended()).then_some(Holder::Unguaranteed);
        for holder in allocations.holders_of(shape).chain(budgets).chain(borrowing) {
            self.wake(LimitKey::new(holder, user), shares);
        }
    }
}
