//! Choosing the GPUs that can talk to each other fastest.

use std::cmp::Reverse;

use super::Gpu;

/// With more free devices than this, the search would cost more than it gains.
const MOST_COMPARED: usize = 32;

/// How well two devices are connected. One direct link beats any route over PCIe.
fn closeness(gpus: &[Gpu], one: usize, other: usize) -> u32 {
    let (own, peer) = (&gpus[one], &gpus[other]);
    let links = own.links.get(other).copied().unwrap_or(0);
    let shares_switch = !own.pci_switch.is_empty() && own.pci_switch == peer.pci_switch;
    let shares_node = own.numa_node.is_some() && own.numa_node == peer.numa_node;
    4 * u32::from(links) + 2 * u32::from(shares_switch) + u32::from(shares_node)
}

/// The `wanted` of the `free` positions in `gpus` whose worst connection is the best. Among equals,
/// the choice breaks up as little as it can of what stays free.
pub fn best_linked(gpus: &[Gpu], mut free: Vec<usize>, wanted: usize) -> Vec<usize> {
    let count = free.len();
    if wanted >= count || count > MOST_COMPARED {
        free.truncate(wanted);
        return free;
    }
    let pair = |cell: usize| closeness(gpus, free[cell / count], free[cell % count]);
    let table = Vec::from_iter((0..count * count).map(pair));
    // The worst and the sum of one device's connections to some others.
    let ties = |one: usize, others: &[usize]| {
        let others = others.iter().filter(|&&other| other != one);
        let each = others.map(|other| table[one * count + other]);
        each.fold((u32::MAX, 0), |(worst, sum), it| (worst.min(it), sum + it))
    };
    let grow_from = |seed: usize| {
        let (mut chosen, mut rest) =
            (vec![seed], Vec::from_iter((0..count).filter(|&it| it != seed)));
        while chosen.len() < wanted
            && let Some(next) = (0..rest.len()).min_by_key(|&at| Reverse(ties(rest[at], &chosen)))
        {
            chosen.push(rest.remove(next));
        }
        let worst = chosen.iter().map(|&one| ties(one, &chosen).0).min();
        let total = |others: &[usize]| chosen.iter().map(|&one| ties(one, others).1).sum::<u32>();
        let cost = (Reverse(worst), Reverse(total(&chosen)), total(&rest));
        (cost, chosen)
    };
    let best = (0..count).map(grow_from).min_by_key(|(cost, _)| *cost);
    let mut chosen =
        Vec::from_iter(best.into_iter().flat_map(|(_, chosen)| chosen).map(|at| free[at]));
    chosen.sort_unstable();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight devices on two NUMA nodes, with bridges between 0 and 2, 1 and 3, 4 and 6, 5 and 7.
    fn bridged() -> Vec<Gpu> {
        let device = |own: u16| Gpu {
            numa_node: Some(own / 4),
            links: (0..8).map(|other| if other == own ^ 2 { 4 } else { 0 }).collect(),
            ..Gpu::default()
        };
        (0..8).map(device).collect()
    }

    #[test]
    fn several_gpus_are_the_best_linked_and_one_breaks_up_no_pair() {
        let choose = |free: &[usize], wanted| best_linked(&bridged(), free.into(), wanted);
        assert_eq!(choose(&[0, 1, 2, 3], 2), [0, 2]);
        assert_eq!(choose(&[0, 1, 3, 4], 2), [1, 3]);
        assert_eq!(choose(&[0, 1, 2], 1), [1]);
        assert_eq!(choose(&[0, 1, 2, 4, 5, 6, 7], 4), [4, 5, 6, 7]);
        assert_eq!(choose(&[0, 5], 3), [0, 5]);
    }
}
