//! The hard rules for the members of parallel jobs, each of which holds several tasks' worth.

use crate::schedule::{Grant, Resources, Shape};
use crate::units::{Gpus, Size};
use crate::{AttemptId, Timestamp};

use super::{Allocations, Host, HostId, Refusal, Used, require};

/// How many times `each` goes into what is left. Nothing goes in any number of times.
fn times(has: u64, used: u64, each: u64) -> u32 {
    let fitting = has.saturating_sub(used).checked_div(each);
    fitting.and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX)
}

impl Allocations {
    /// A parallel job counts once against running limits, however many members it has.
    pub fn admit_gang(&self, shape: &Shape) -> Result<(), Refusal> {
        require(self.reached_limit(shape).is_none(), Refusal::RunningLimit)
    }

    /// What a new member of `whole` would hold if it started on the host now.
    pub fn admit_member(
        &self,
        shape: &Shape,
        whole: AttemptId,
        id: HostId,
        slots: u32,
        now: Timestamp,
    ) -> Result<Grant, Refusal> {
        let host = &self.hosts[id];
        require(host.takes_work(), Refusal::HostNotOpen)?;
        require(self.is_active(&shape.queue), Refusal::QueueInactive)?;
        let need = self.need_on(shape, host).map_err(|_| Refusal::Mismatch)?;
        self.check_span(shape, host, now)?;
        require(slots <= host.allowance(shape, whole), Refusal::TooManyTasks)?;
        let alone = !shape.exclusive || host.allocations.is_empty();
        require(alone && slots <= self.room(shape, &need, host, &host.used), Refusal::NoRoom)?;
        let shared = self.shared_room(&need, host, &self.shared_used);
        require(slots <= shared, Refusal::SharedResource)?;
        Ok(host.member_holding(shape, &need, slots, &host.used))
    }

    /// How many tasks would fit on the host if `used` were in use there.
    pub fn room(&self, shape: &Shape, need: &Resources, host: &Host, used: &Used) -> u32 {
        let offer = &host.offer;
        if shape.exclusive && used.cpus > 0 {
            return 0;
        }
        let share = need.gpus.share();
        let loads = offer.gpus.iter().map(|id| used.gpus.get(id).copied().unwrap_or(0));
        let shares =
            loads.map(|load| u64::from(times(Gpus::DEVICE.into(), load.into(), share.into())));
        let local = need.resources.iter().filter(|(name, _)| !self.is_shared(name));
        local
            .map(|(name, count)| times(used.free_resource(offer, name), 0, *count))
            .chain((need.gpus.0 > 0).then(|| times(shares.sum(), 0, need.gpus.devices().into())))
            .chain([
                times(offer.mem.0, used.mem, need.mem.0),
                times(offer.disk.0, used.disk, need.disk.0),
            ])
            .fold(times(offer.cpus.into(), used.cpus.into(), need.cpus.into()), u32::min)
    }

    /// How many tasks on the host the shared resources would allow if `used` were in use.
    pub fn shared_room(&self, need: &Resources, host: &Host, used: &[u64]) -> u32 {
        let shared = need.resources.iter().filter(|(name, _)| self.is_shared(name));
        let room = |(name, count): &(String, u64)| {
            let position = self.conf.shared_resource(name, &host.name);
            position.map_or(0, |at| times(self.conf.resources[at].count, used[at], *count))
        };
        shared.map(room).min().unwrap_or(u32::MAX)
    }
}

impl Host {
    /// How many more of the attempt's tasks its layout allows here.
    pub fn allowance(&self, shape: &Shape, whole: AttemptId) -> u32 {
        let Some(layout) = shape.layout else { return 1 };
        let members = self.allocations.range(whole..=AttemptId { member: u32::MAX, ..whole });
        let each = layout.member_tasks().unwrap_or(layout.most_per_host());
        layout.most_per_host().saturating_sub(each.saturating_mul(members.count() as u32))
    }

    /// Its devices are those of each slot in turn. Tasks that share a GPU each list it.
    pub fn member_holding(
        &self,
        shape: &Shape,
        need: &Resources,
        slots: u32,
        used: &Used,
    ) -> Grant {
        let (mut used, mut devices) = (used.clone(), Vec::new());
        for _ in 0..if need.gpus.0 > 0 { slots } else { 0 } {
            let task = used.grant(&self.offer, need.clone());
            used.take(&task);
            devices.extend(task.devices);
        }
        let all = |each: u64| each.saturating_mul(slots.into());
        let cpus = need.cpus.saturating_mul(slots);
        let need = Resources {
            cpus: if shape.exclusive { cpus.max(self.offer.cpus) } else { cpus },
            mem: Size(all(need.mem.0)),
            disk: Size(all(need.disk.0)),
            // A holding takes its share of each device that it lists.
            gpus: if need.gpus.0 < Gpus::DEVICE {
                need.gpus
            } else {
                Gpus(need.gpus.0.saturating_mul(slots))
            },
            resources: need
                .resources
                .iter()
                .map(|(name, count)| (name.clone(), all(*count)))
                .collect(),
        };
        Grant { need, devices }
    }
}

#[cfg(test)]
mod tests {
    use crate::host::Offer;

    use super::*;

    #[test]
    fn a_member_holds_the_gpus_of_all_its_tasks() {
        let mut allocations = Allocations::default();
        let id = allocations.add_host("h");
        let host = &mut allocations.hosts[id];
        let gpus = (0..6).map(|id| id.to_string()).collect();
        host.offer = Offer { gpus, ..Offer::default() }.into();
        for each in [0, 500, 1000, 2000] {
            let need = Resources { gpus: Gpus(each), ..Resources::default() };
            let grant = host.member_holding(&Shape::default(), &need, 3, &host.used);
            assert_eq!(grant.gpus(), Gpus(3 * each));
        }
    }
}
