//! Sending short elements ahead of free slots, so that no slot waits for a round trip or a sync,
//! and calling them back when they are in the wrong place.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use xce_model::JobId;
use xce_model::schedule::{Activity, Decision, PrefetchQueue, Shape};

use super::line::Turn;
use super::place::Search;
use super::{Pass, STARTS_PER_PASS};
use crate::rank::is_by_age;
use xce_model::allocations::{Host, HostId};

/// A backlog holds about this much work for each slot. Longer elements are not sent ahead.
const HORIZON: Duration = Duration::from_millis(100);
/// Only function calls are short enough to reach this.
const MOST_PER_SLOT: u32 = 1024;

impl Pass<'_> {
    pub(super) fn tend_backlogs(&mut self) {
        let recalled = self.misplaced_backlogs();
        let allocations = &self.scheduler.allocations;
        self.decisions.extend(
            recalled
                .iter()
                .map(|&id| Decision::RevokePrefetch { host: allocations.hosts[id].name.clone() }),
        );
        if let Some(&first) = self.blocked.first() {
            let hosts = self.scheduler.index.fresh(self.since).filter(|id| !recalled.contains(id));
            let decisions = self.send_ahead(first, hosts);
            self.decisions.extend(decisions);
        }
    }

    /// Whether a waiting job should get a slot before one that is being sent ahead.
    fn is_more_urgent(&self, waiting: Turn, shape: &Shape, job: JobId) -> bool {
        let allocations = &self.scheduler.allocations;
        let other = &*self.scheduler.classes.all[waiting.class].shape;
        let key = |shape: &Shape, job| (allocations.urgency(shape), Reverse(job));
        let reordered =
            other.queue == shape.queue && !is_by_age(&allocations.conf.queues[waiting.queue]);
        other != shape && (reordered || key(other, waiting.head.0.job) > key(shape, job))
    }

    /// Those that a more urgent job waits behind, and for each shape that another host has room
    /// for, the longest.
    fn misplaced_backlogs(&self) -> Vec<HostId> {
        let (allocations, classes) = (&self.scheduler.allocations, &self.scheduler.classes);
        let mut misplaced = Vec::new();
        let mut longest = BTreeMap::<&Shape, (&PrefetchQueue, HostId)>::new();
        for &id in &self.scheduler.backlogs {
            let host = &allocations.hosts[id];
            let Some(backlog) = &host.backlog else { continue };
            let overtakes = |&turn: &Turn| {
                self.is_more_urgent(turn, &backlog.shape, backlog.first)
                    && allocations
                        .could_take(&classes.all[turn.class].shape, host, self.now)
                        .is_some()
            };
            if !backlog.recalled && self.blocked.iter().any(overtakes) {
                misplaced.push(id);
            } else if host.connected {
                // One that is already on its way back will do.
                let known = longest.entry(&backlog.shape).or_insert((backlog, id));
                if (backlog.recalled, backlog.count) > (known.0.recalled, known.0.count) {
                    *known = (backlog, id);
                }
            }
        }
        let has_room = |shape: &Shape| {
            let mut hosts =
                self.scheduler.index.with_room(shape.need.cpus, Default::default(), None);
            hosts.any(|(.., id)| self.try_host(shape, id, &mut Search::anywhere()).is_some())
        };
        let idle_elsewhere = longest
            .into_values()
            .filter(|(backlog, _)| !backlog.recalled && has_room(&backlog.shape));
        misplaced.extend(idle_elsewhere.map(|(_, id)| id));
        misplaced
    }

    /// Tops up the hosts on which elements of the first blocked class are turning over.
    fn send_ahead(&self, first: Turn, hosts: impl Iterator<Item = HostId>) -> Vec<Decision> {
        let class = &self.scheduler.classes.all[first.class];
        let pace = first.head.1.pace();
        if pace > HORIZON {
            return Vec::new();
        }
        let per_slot = (HORIZON.div_duration_f32(pace) as u32).min(MOST_PER_SLOT);

        // A first-in, first-out queue stops at its first blocked class, so look at all of them.
        let rivals = self
            .scheduler
            .classes
            .all
            .iter()
            .filter(|(id, rival)| *id != first.class && !rival.hopeless);
        let turns = rivals.filter_map(|(class, rival)| {
            Some(Turn { class, queue: rival.queue?, head: rival.head })
        });
        let rivals: Vec<_> = turns
            .filter(|turn| turn.queue == first.queue)
            .chain(self.blocked[1..].iter().copied())
            .collect();
        let later = class.waiting.after(first.head.0).copied();
        let mut supply = [first.head].into_iter().chain(later).take_while(|(id, entry)| {
            entry.pace() <= HORIZON
                && !rivals.iter().any(|&rival| self.is_more_urgent(rival, &class.shape, id.job))
        });

        let (mut decisions, mut room) = (Vec::new(), STARTS_PER_PASS as u32);
        let mut current = supply.next();
        for host in hosts.map(|id| &self.scheduler.allocations.hosts[id]) {
            if room == 0 || current.is_none() {
                break;
            }
            let mut wanted = self.appetite(host, &class.shape, per_slot).min(room);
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
                    current = supply.next();
                }
            }
        }
        decisions
    }

    /// How many more elements the host should hold. It is topped up only when half empty.
    fn appetite(&self, host: &Host, shape: &Shape, per_slot: u32) -> u32 {
        let held = match &host.backlog {
            Some(backlog) if backlog.recalled || *backlog.shape != *shape => return 0,
            backlog => backlog.as_ref().map_or(0, |backlog| backlog.count),
        };
        let turning_over = host.allocations.values().filter(|slot| {
            slot.activity == Activity::Running
                && self.now.since(slot.since) < 10 * HORIZON
                && *slot.shape == *shape
        });
        let depth = turning_over.count() as u32 * per_slot;
        match held <= depth / 2 && self.scheduler.allocations.allows_backlog(shape, host) {
            true => depth - held,
            false => 0,
        }
    }
}
