//! Choosing the CPUs that a job is pinned to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::daemon::host::Cpu;

/// What a job wants of its CPUs, apart from their number.
#[derive(Default, Clone)]
pub struct Preferences {
    /// The NUMA nodes of the job's GPUs.
    pub nodes: Vec<u16>,
    /// The job has asked for cores, so it takes whole ones even if other jobs must move.
    pub whole_cores: bool,
}

/// The `wanted` CPUs that the fewest jobs have `taken`. Among equals they are on one NUMA node, on
/// idle cores, and then where the shepherd ran `last`.
pub fn least_loaded(
    pinnable: &[Cpu],
    taken: impl Iterator<Item = usize>,
    last: &[usize],
    wanted: usize,
    preferences: &Preferences,
) -> Vec<usize> {
    let Some(highest) = pinnable.iter().map(|cpu| cpu.id.max(cpu.core)).max() else {
        return Vec::new();
    };
    let mut loads = vec![0_u32; highest + 1];
    for cpu in taken.filter(|&cpu| cpu <= highest) {
        loads[cpu] += 1;
    }
    // By core: its load, whether the shepherd is new to it, and its place in the order of preference.
    let mut cores = vec![(0, true, usize::MAX); highest + 1];
    for (position, cpu) in pinnable.iter().enumerate() {
        let (load, is_new, place) = &mut cores[cpu.core];
        *load += loads[cpu.id];
        *is_new &= last.binary_search(&cpu.id).is_err();
        *place = position.min(*place);
    }
    let nodes = match &preferences.nodes[..] {
        [] if wanted > 1 => Vec::from_iter(roomiest_node(pinnable, &loads)),
        nodes => nodes.into(),
    };
    let rank = |cpu: &Cpu| {
        let core = cores[cpu.core];
        let load = if preferences.whole_cores { core.0 } else { loads[cpu.id] };
        (load, !nodes.contains(&cpu.node), core, cpu.id)
    };
    let mut ranks = Vec::from_iter(pinnable.iter().map(rank));
    if wanted < ranks.len() {
        ranks.select_nth_unstable(wanted);
    }
    let mut chosen = Vec::from_iter(ranks.into_iter().take(wanted).map(|(.., id)| id));
    chosen.sort_unstable();
    chosen
}

fn roomiest_node(pinnable: &[Cpu], loads: &[u32]) -> Option<u16> {
    let mut free = BTreeMap::<u16, usize>::new();
    for cpu in pinnable.iter().filter(|cpu| loads[cpu.id] == 0) {
        *free.entry(cpu.node).or_default() += 1;
    }
    free.into_iter().min_by_key(|&(_, count)| Reverse(count)).map(|(node, _)| node)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two nodes of two cores, numbered as Linux does: CPUs `n` and `n + 4` share core `n`.
    fn choose(
        taken: &[usize],
        last: &[usize],
        wanted: usize,
        nodes: &[u16],
        whole_cores: bool,
    ) -> Vec<usize> {
        let cpus =
            Vec::from_iter((0..8).map(|id| Cpu { id, core: id % 4, node: id as u16 % 4 / 2 }));
        least_loaded(
            &cpus,
            taken.iter().copied(),
            last,
            wanted,
            &Preferences { nodes: nodes.into(), whole_cores },
        )
    }

    #[test]
    fn a_job_gets_free_cpus_and_its_shepherd_stays_where_it_is() {
        assert_eq!(choose(&[0, 1, 2, 3, 4, 6, 9], &[0], 2, &[], false), [5, 7]);
        assert_eq!(choose(&[0], &[3], 1, &[], false), [3]);
        assert_eq!(choose(&[], &[], 9, &[], false).len(), 8);
    }

    #[test]
    fn a_job_gets_whole_cores_beside_its_gpus() {
        assert_eq!(choose(&[0], &[], 1, &[], false), [1]);
        assert_eq!(choose(&[0], &[], 4, &[], false), [2, 3, 6, 7]);
        assert_eq!(choose(&[2], &[], 2, &[1], false), [3, 7]);
        assert_eq!(choose(&[2], &[], 3, &[1], false), [3, 6, 7]);
        assert_eq!(choose(&[0, 1, 2, 3], &[], 2, &[1], true), [2, 6]);
    }
}
