//! Keeping a parallel job's hosts close together.
//!
//! The settings name *levels*, such as zone and rack. The hosts that share their labels down to a
//! level form one *domain* of that level.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use xce_model::AttemptId;
use xce_model::allocations::HostId;

use crate::distribution::{Distribution, Distributor, HostTasks};

fn total_room(rooms: &HostTasks) -> u64 {
    rooms.iter().map(|(_, room)| u64::from(*room)).sum()
}

impl<'a> Distributor<'a> {
    /// The levels whose domains the job may not leave, which are none without `--within`.
    fn binding_levels(self) -> &'a [String] {
        self.shape.within.as_ref().map_or(&[], |level| self.allocations.conf.levels_down_to(level))
    }

    /// Splits hosts by their domain. The hosts of each keep their order.
    fn domains(self, levels: &[String], rooms: &HostTasks) -> Vec<HostTasks> {
        let mut domains = BTreeMap::<_, HostTasks>::new();
        for &(id, room) in rooms {
            domains.entry(self.allocations.hosts[id].domain(levels)).or_default().push((id, room));
        }
        domains.into_values().collect()
    }

    /// The groups of hosts among which the job may be placed.
    pub fn allowed_domains(self, rooms: &HostTasks) -> Vec<HostTasks> {
        self.domains(self.binding_levels(), rooms)
    }

    /// Drops the hosts that a running job could not add without leaving its domain.
    pub fn keep_beside(self, whole: AttemptId, hosts: &mut Vec<HostId>) {
        let (levels, all) = (self.binding_levels(), &self.allocations.hosts);
        if levels.is_empty() {
            return;
        }
        let members = whole..=AttemptId { member: u32::MAX, ..whole };
        if let Some(home) =
            all.iter().find(|host| host.allocations.range(members.clone()).next().is_some())
        {
            let domain = home.domain(levels);
            hosts.retain(|&id| all[id].domain(levels) == domain);
        }
    }

    /// Calls `distribute` on the narrowest domain that has room for all of the tasks. If there is
    /// none that the job may use, the result is the most tasks that any had room for.
    pub fn closest(
        self,
        tasks: u32,
        mut rooms: HostTasks,
        distribute: impl Fn(&HostTasks) -> Distribution,
    ) -> Distribution {
        let (binding, topology) = (self.binding_levels(), &self.allocations.conf.topology[..]);
        let levels = if topology.starts_with(binding) { topology } else { binding };
        if levels.is_empty() {
            return distribute(&rooms);
        }
        let least = self.layout.least_per_host();
        rooms.retain(|(_, room)| *room >= least);
        let mut most = distribute(&Vec::new());
        for depth in (binding.len()..=levels.len()).rev() {
            let mut domains = self.domains(&levels[..depth], &rooms);
            if depth > binding.len() {
                domains.retain(|domain| total_room(domain) >= tasks.into());
            }
            // The smallest domain that will do leaves the larger ones to larger jobs.
            domains.sort_by_cached_key(total_room);
            let tried =
                domains.iter().map(|domain| distribute(&self.largest_first(levels, domain)));
            let cost = |it: &Distribution| (Reverse(it.tasks()), self.span(levels, it));
            if let Some(best) = tried.min_by_key(cost).filter(|best| best.tasks() > most.tasks()) {
                most = best;
            }
            if most.tasks() >= tasks {
                break;
            }
        }
        most
    }

    /// The hosts with those of the roomiest domains first, so that the job spans few.
    fn largest_first(self, levels: &[String], rooms: &HostTasks) -> HostTasks {
        let mut domains = self.domains(levels, rooms);
        domains.sort_by_cached_key(|domain| Reverse(total_room(domain)));
        domains.concat()
    }

    /// How many of the narrowest domains the tasks lie in.
    fn span(self, levels: &[String], distribution: &Distribution) -> usize {
        let domains =
            distribution.shares.iter().map(|&(id, _)| self.allocations.hosts[id].domain(levels));
        BTreeSet::from_iter(domains).len()
    }
}
