//! Prefetching: queueing short elements on workers before a slot is free, so that no slot waits for
//! a round trip or a sync, and revoking the queues that are in the wrong place.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use xce_model::JobId;
use xce_model::cluster::Placement;
use xce_model::scheduler_interface::{Activity, Decision, PrefetchQueue};
use xce_model::shape::Shape;

use super::order::Turn;
use super::place::HostSearch;
use super::{Pass, STARTS_PER_PASS};
use crate::rank::is_by_age;
use crate::shape_classes::{Bounds, Family};
use xce_model::allocations::{Holder, Host, HostId};

/// A prefetch queue holds about this much work for each slot. Longer elements are not prefetched.
const HORIZON: Duration = Duration::from_millis(100);
/// The most prefetched elements for each slot. Only function calls are short enough to reach this
/// limit.
const MOST_PER_SLOT: u32 = 1024;

/// A job's urgency and age. The job with the higher place gets a slot first.
pub type Place = ((i32, i32), Reverse<JobId>);

impl Pass<'_> {
    pub(super) fn last_prefetched_by_queue(&self) -> BTreeMap<usize, Place> {
        let (allocations, mut by_queue) = (&self.scheduler.allocations, BTreeMap::new());
        let hosts = self.scheduler.prefetching_hosts.iter().map(|&id| &allocations.hosts[id]);
        for prefetch in hosts.filter_map(|host| host.prefetch.as_ref()).filter(|it| !it.is_revoked)
        {
            let place = (allocations.urgency(&prefetch.shape), Reverse(prefetch.first));
            let queue =
                allocations.conf.queues.iter().position(|it| it.name == prefetch.shape.queue);
            let last = by_queue.entry(queue.unwrap_or(usize::MAX)).or_insert(place);
            *last = place.min(*last);
        }
        by_queue
    }

    /// A place that no class within the bounds has a higher one than, beside the jobs of `queue`. Where
    /// that is the family's own queue and does not go by age, any job may come first.
    fn highest_place(&self, family: &Family, bounds: &Bounds, queue: usize) -> Place {
        let own = &self.scheduler.allocations.conf.queues[family.queue];
        if family.queue == queue && !is_by_age(own) {
            return ((i32::MAX, i32::MAX), Reverse(JobId(0)));
        }
        let oldest = if own.largest_first { bounds.oldest } else { bounds.rank.demand };
        (self.urgency_within(family, bounds), Reverse(oldest.job))
    }

    /// Whether a class within the bounds may have a prefetch queue revoked, which takes a turn.
    pub(super) fn may_overtake_prefetch(&self, family: &Family, bounds: &Bounds) -> bool {
        self.last_prefetched
            .iter()
            .any(|(&queue, last)| self.highest_place(family, bounds, queue) > *last)
    }

    /// The highest place among the other listed classes of this class's queue, and of the queues that have a
    /// blocked job. Most of those classes have had no turn.
    fn highest_place_beside(&self, own: Turn) -> Option<Place> {
        let classes = &self.scheduler.classes;
        let queues = BTreeSet::from_iter(self.blocked.iter().chain([&own]).map(|turn| turn.queue));
        let families =
            classes.families.iter().filter(|(_, it)| it.is_listed && queues.contains(&it.queue));
        let place = |(id, family): (_, &Family)| {
            let mut tree = family.tree.clone();
            if classes.all[own.class].family == Some(id) {
                tree.remove(classes.all[own.class].key);
            }
            Some(self.highest_place(family, &tree.root()?.bounds, own.queue))
        };
        families.filter_map(place).max()
    }

    pub(super) fn update_prefetch_queues(&mut self) {
        let mut taken = self.misplaced_prefetch_queues();
        let allocations = &self.scheduler.allocations;
        self.decisions.extend(
            taken
                .iter()
                .map(|&id| Decision::RevokePrefetch { host: allocations.hosts[id].name.clone() }),
        );
        // A slot that passes from one element to the next changes nothing that a limit counts.
        let limited = self.limited.iter().map(|&(turn, holder)| (turn, Some(holder)));
        for (turn, holder) in
            self.blocked.first().map(|&turn| (turn, None)).into_iter().chain(limited)
        {
            let hosts = self.scheduler.index.fresh(self.since).filter(|id| !taken.contains(id));
            let decisions = self.prefetch((turn, holder), hosts);
            // A host has only one prefetch queue.
            taken.extend(decisions.iter().filter_map(|decision| match decision {
                Decision::Prefetch { host, .. } if !self.limited.is_empty() => allocations.id(host),
                _ => None,
            }));
            self.decisions.extend(decisions);
        }
    }

    /// Whether a waiting job should get a slot before a job that is being prefetched.
    fn is_more_urgent(&self, waiting: Turn, shape: &Shape, job: JobId) -> bool {
        let allocations = &self.scheduler.allocations;
        let other = &*self.scheduler.classes.all[waiting.class].shape;
        let key = |shape: &Shape, job| (allocations.urgency(shape), Reverse(job));
        let reordered =
            other.queue == shape.queue && !is_by_age(&allocations.conf.queues[waiting.queue]);
        let is_guaranteed = self.unmet_claims.iter().any(|claim| claim.class == waiting.class);
        other != shape
            && (reordered
                || is_guaranteed
                || other.former_hosts.is_some()
                || key(other, waiting.head.0.job) > key(shape, job))
    }

    /// The hosts whose prefetch queues should be revoked: each queue that a more urgent job waits
    /// behind, and the longest queue of each shape that has room on another host.
    fn misplaced_prefetch_queues(&self) -> Vec<HostId> {
        let (allocations, classes) = (&self.scheduler.allocations, &self.scheduler.classes);
        let mut misplaced = Vec::new();
        let mut longest = BTreeMap::<&Shape, (&PrefetchQueue, HostId)>::new();
        for &id in &self.scheduler.prefetching_hosts {
            let host = &allocations.hosts[id];
            let Some(prefetch) = &host.prefetch else { continue };
            let overtakes = |&turn: &Turn| {
                self.is_more_urgent(turn, &prefetch.shape, prefetch.first)
                    && allocations
                        .could_take(&classes.all[turn.class].shape, host, self.now)
                        .is_some()
            };
            if !prefetch.is_revoked && self.blocked.iter().chain(&self.unmet_claims).any(overtakes)
            {
                misplaced.push(id);
            } else if host.connected {
                // A queue that is already being revoked counts as the longest, so that no second
                // one is revoked.
                let known = longest.entry(&prefetch.shape).or_insert((prefetch, id));
                if (prefetch.is_revoked, prefetch.count) > (known.0.is_revoked, known.0.count) {
                    *known = (prefetch, id);
                }
            }
        }
        let has_room = |shape: &Shape| {
            let cpus = shape.request.per_task.cpus;
            let mut hosts = self.scheduler.index.with_room(cpus, Placement::Spread, None);
            hosts.any(|(.., id)| self.try_host(shape, id, &mut HostSearch::anywhere()).is_some())
        };
        let idle_elsewhere = longest
            .into_values()
            .filter(|(prefetch, _)| !prefetch.is_revoked && has_room(&prefetch.shape));
        misplaced.extend(idle_elsewhere.map(|(_, id)| id));
        misplaced
    }

    /// Tops up the hosts on which elements of a class are turning over. It is the first that is blocked, or one that
    /// is at this holder's limit.
    fn prefetch(
        &self,
        (first, holder): (Turn, Option<Holder>),
        hosts: impl Iterator<Item = HostId>,
    ) -> Vec<Decision> {
        let class = &self.scheduler.classes.all[first.class];
        let run_time_estimate = first.head.1.run_time_estimate();
        if run_time_estimate > HORIZON {
            return Vec::new();
        }
        let per_slot = (HORIZON.div_duration_f32(run_time_estimate) as u32).min(MOST_PER_SLOT);

        let wanted = |id: HostId| {
            let host = &self.scheduler.allocations.hosts[id];
            Some((host, self.prefetch_wanted(host, &class.shape, per_slot)))
                .filter(|(_, wanted)| *wanted > 0)
        };
        let mut hosts = hosts.filter_map(wanted).peekable();
        if hosts.peek().is_none() {
            return Vec::new();
        }

        let (rival, urgency) =
            (self.highest_place_beside(first), self.scheduler.allocations.urgency(&class.shape));
        let shares_the_limit = |(turn, other): &&(Turn, Holder)| {
            Some(*other) == holder
                && (!other.is_per_user()
                    || self.scheduler.classes.all[turn.class].user == class.user)
        };
        let competitors: Vec<_> = self
            .blocked
            .iter()
            .chain(&self.unmet_claims)
            .copied()
            .chain(self.limited.iter().filter(shares_the_limit).map(|(turn, _)| *turn))
            .collect();
        let later = class.waiting.after(first.head.0).copied();
        let mut demands = [first.head].into_iter().chain(later).take_while(|(id, entry)| {
            entry.run_time_estimate() <= HORIZON
                && rival.is_none_or(|rival| rival <= (urgency, Reverse(id.job)))
                && !competitors
                    .iter()
                    .any(|&competitor| self.is_more_urgent(competitor, &class.shape, id.job))
        });

        let (mut decisions, mut room) = (Vec::new(), STARTS_PER_PASS as u32);
        let mut current = demands.next();
        for (host, wanted) in hosts {
            if room == 0 || current.is_none() {
                break;
            }
            let mut wanted = wanted.min(room);
            room -= wanted;
            while let Some((demand, entry)) = current.as_mut().filter(|_| wanted > 0) {
                let count = wanted.min(entry.count);
                decisions.push(Decision::Prefetch {
                    demand: *demand,
                    host: host.name.clone(),
                    count,
                });
                (wanted, entry.count) = (wanted - count, entry.count - count);
                if entry.count == 0 {
                    current = demands.next();
                }
            }
        }
        decisions
    }

    /// How many more elements the host's prefetch queue should get. The queue is topped up only
    /// when it is half empty.
    fn prefetch_wanted(&self, host: &Host, shape: &Shape, per_slot: u32) -> u32 {
        let held = match &host.prefetch {
            Some(prefetch) if prefetch.is_revoked || *prefetch.shape != *shape => return 0,
            prefetch => prefetch.as_ref().map_or(0, |prefetch| prefetch.count),
        };
        let turning_over = host.allocations.values().filter(|slot| {
            slot.activity == Activity::Running
                && self.now.since(slot.since) < 10 * HORIZON
                && *slot.shape == *shape
        });
        let depth = turning_over.count() as u32 * per_slot;
        match held <= depth / 2 && self.scheduler.allocations.allows_prefetch(shape, host, self.now)
        {
            true => depth - held,
            false => 0,
        }
    }
}
