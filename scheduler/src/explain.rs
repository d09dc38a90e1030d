//! Working out why a job waits. The reason is computed when someone asks, and never stored.

use std::borrow::Cow;

use xce_model::account::Holding;
use xce_model::host::HostState;
use xce_model::scheduler_interface::Demand;
use xce_model::shape::Shape;
use xce_model::{JobId, Timestamp};

use crate::fair_share::Precedence;
use crate::reservation::{JobReservation, ReservationKind, end_if_started};
use crate::shape_classes::LimitObstacle;
use crate::unschedulable::{Suitable, nearest_miss, suitable, unschedulable_reason};
use crate::{PendingDiagnosis, PendingReason, Scheduler};
use xce_model::allocations::{Host, HostId};

pub(crate) const HOLDERS_NAMED: usize = 8;

impl Scheduler {
    pub fn explain(&self, demand: &Demand, now: Timestamp) -> PendingDiagnosis {
        let shape = &*demand.shape;
        if let Some(reason) = unschedulable_reason(&self.allocations, shape) {
            return reason.into();
        }
        let own = self.reservations.iter().find(|reservation| {
            reservation.demand == demand.id
                && !matches!(
                    reservation.kind,
                    ReservationKind::Resumption | ReservationKind::Restart
                )
        });
        if let Some(reservation) =
            own.filter(|reservation| reservation.kind == ReservationKind::Preemption)
        {
            return PendingReason::Preempting {
                host: self.allocations.hosts[reservation.room.host].name.clone(),
            }
            .into();
        }
        if let Some(reason) = self.queue_rule(shape, now) {
            return reason.into();
        }
        let least = Holding::least_of(shape);
        if let Some(kept) =
            self.withheld.iter().find(|it| it.job != demand.id.job && least.amount(&it.measure) > 0)
        {
            return PendingReason::KeptFor { job: kept.job, measure: kept.measure.clone() }.into();
        }
        let reason = match self
            .reservations_of_others(demand)
            .find(|reservation| reservation.stops_queue_of(&self.allocations, shape))
        {
            Some(first) => {
                PendingReason::Behind { job: first.demand.job, queue: shape.queue.clone() }
            }
            None if shape.layout.is_some() => self.gang_obstacle(demand, now),
            None => self.obstacle(demand, now),
        };
        let expected_start = match &reason {
            PendingReason::Reserved { until, .. } => Some(*until),
            _ => own
                .map(|reservation| reservation.room.start.max(now))
                .filter(|&start| start != Timestamp::NEVER),
        };
        let has_gap = match &reason {
            PendingReason::Reserved { from, .. } => *from > now,
            PendingReason::WouldDelay { job, .. } => self.reservations.iter().any(|reservation| {
                reservation.demand.job == *job && reservation.room.start != Timestamp::NEVER
            }),
            _ => false,
        };
        PendingDiagnosis {
            reason,
            expected_start,
            limit_would_help: has_gap && shape.time_limit.is_none(),
            behind: self.precedence(demand, now),
        }
    }

    fn queue_rule(&self, shape: &Shape, now: Timestamp) -> Option<PendingReason> {
        let queue = shape.queue.clone();
        if !self.allocations.is_active(&queue) {
            return Some(PendingReason::QueueInactive { queue });
        }
        let (allocations, least) = (&self.allocations, Holding::least_of(shape));
        let present = allocations
            .lasting_breach(shape, now)
            .or_else(|| allocations.breach(shape, &least, now));
        let noted = || self.classes.limit_obstacle(allocations, shape);
        match present.map(LimitObstacle::Breach).or_else(noted)? {
            LimitObstacle::Breach(breach) => {
                Some(PendingReason::Limit(Box::new(allocations.explain_breach(shape, &breach))))
            }
            LimitObstacle::Reserved(it) => {
                Some(PendingReason::KeptFor { job: it.job, measure: it.measure })
            }
        }
    }

    /// The first blocked job of the demand's queue, if fair share has put it ahead.
    fn precedence(&self, demand: &Demand, now: Timestamp) -> Option<(JobId, Precedence)> {
        self.allocations.conf.queue(&demand.shape.queue).filter(|queue| queue.fair_share)?;
        let first = self.reservations_of_others(demand).find(|it| {
            it.shape.queue == demand.shape.queue
                && matches!(it.kind, ReservationKind::FirstBlocked { .. })
        })?;
        Some((
            first.demand.job,
            self.shares.precedence(&self.allocations, [&first.shape, &demand.shape], now)?,
        ))
    }

    /// What keeps the demand from starting, on the host where it comes closest to starting.
    fn obstacle(&self, demand: &Demand, now: Timestamp) -> PendingReason {
        let (allocations, shape) = (&self.allocations, &*demand.shape);
        let avoided = self.avoided_host(shape, now);
        let usable = || {
            suitable(&self.allocations, shape).filter(move |(id, host, request)| {
                host.state == HostState::Ok
                    && avoided != Some(*id)
                    && allocations.fits_when_idle(host, request)
            })
        };
        let unreserved =
            || usable().filter(|(_, host, _)| allocations.check_span(shape, host, now).is_ok());

        let mut delayed = None;
        for (id, host, _) in unreserved() {
            let Ok(grant) = allocations.admit_element(shape, id, now) else { continue };
            let end = end_if_started(shape, now);
            match self
                .reservations
                .concerning(id, &grant)
                .find(|it| it.demand != demand.id && it.is_delayed_by(allocations, id, &grant, end))
            {
                Some(reservation) => {
                    delayed = Some(PendingReason::WouldDelay {
                        job: reservation.demand.job,
                        host: host.name.clone(),
                    })
                }
                None => return PendingReason::Placing,
            }
        }
        let shared = || {
            let lacking = |(_, host, request): Suitable| {
                let (name, needs) =
                    allocations.shared_shortage(&allocations.shared_used, host, &request)?;
                Some((allocations.conf.shared_resource(&name, &host.name)?, name, needs))
            };
            let roomy = unreserved().filter(|(_, host, request)| {
                allocations.shortage(&host.used, host, request).is_none()
            });
            let anywhere = unreserved().filter(|_| allocations.is_used_up(&shape.request));
            let (position, name, needs) = roomy.chain(anywhere).find_map(lacking)?;
            let (count, holders) = (
                allocations.conf.resources[position].count,
                allocations.holders(position, HOLDERS_NAMED),
            );
            Some(PendingReason::SharedInUse { name, needs, count, holders })
        };
        let busy = || {
            let (needs, host, free) =
                nearest_miss(&self.allocations, unreserved(), |host| Cow::Borrowed(&host.used))?;
            Some(PendingReason::Busy { needs, host, free })
        };
        let reserved = || self.reserved(shape, usable().map(|(_, host, _)| host), now);
        let leaving = || {
            let ends = usable()
                .filter_map(|(_, host, _)| Some((host.leaves_before_end(shape, now)?, host)));
            let (at, host) = ends.max_by_key(|(at, _)| *at)?;
            Some(PendingReason::HostLeaves { host: host.name.clone(), at })
        };
        (delayed.or_else(shared).or_else(busy).or_else(reserved).or_else(leaving))
            .unwrap_or(PendingReason::Placing)
    }

    /// Of the reservations that keep the shape off these hosts, the first to end.
    pub(crate) fn reserved<'a>(
        &self,
        shape: &Shape,
        hosts: impl Iterator<Item = &'a Host>,
        now: Timestamp,
    ) -> Option<PendingReason> {
        let against = hosts.filter_map(|host| {
            Some((self.allocations.reservation_against(shape, host, now)?, host))
        });
        let (reserved, host) = against.min_by_key(|(reserved, _)| reserved.end)?;
        Some(PendingReason::Reserved {
            reservation: reserved.name.clone(),
            host: host.name.clone(),
            from: reserved.start,
            until: reserved.end,
        })
    }

    /// The reservations of other demands. A waiting job has had its turn, so any of these that is
    /// in its way belongs to a job ahead of it.
    pub(crate) fn reservations_of_others<'a>(
        &'a self,
        demand: &'a Demand,
    ) -> impl Iterator<Item = &'a JobReservation> {
        self.reservations.iter().filter(|reservation| reservation.demand != demand.id)
    }

    /// The host on which the shape has just failed, if another could take it.
    pub(crate) fn avoided_host(&self, shape: &Shape, now: Timestamp) -> Option<HostId> {
        let avoided = self.allocations.id(shape.avoid.as_ref()?)?;
        let mut others = self.allocations.hosts.iter().enumerate().filter(|(id, _)| *id != avoided);
        others
            .any(|(_, host)| self.allocations.could_take(shape, host, now).is_some())
            .then_some(avoided)
    }
}
