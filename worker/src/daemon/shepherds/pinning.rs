//! Choosing the CPUs that a job is pinned to.

/// The `wanted` CPUs that the fewest jobs have `taken`. Among equals, those that the shepherd used
/// `last` are preferred.
pub fn least_loaded(
    pinnable: &[usize],
    taken: impl Iterator<Item = usize>,
    last: &[usize],
    wanted: usize,
) -> Vec<usize> {
    let Some(&highest) = pinnable.iter().max() else { return Vec::new() };
    let mut loads = vec![0; highest + 1];
    taken.filter(|&cpu| cpu <= highest).for_each(|cpu| loads[cpu] += 1);
    let mut chosen = pinnable.to_vec();
    chosen.sort_by_key(|cpu| (loads[*cpu], last.binary_search(cpu).is_err()));
    chosen.truncate(wanted);
    chosen.sort_unstable();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_free_cpus_and_its_shepherd_stays_where_it_is() {
        let choose = |taken: &[usize], last: &[usize], wanted| {
            least_loaded(&[0, 1, 4, 5], taken.iter().copied(), last, wanted)
        };
        assert_eq!(choose(&[0, 4, 9], &[0], 2), [1, 5]);
        assert_eq!(choose(&[0], &[5], 1), [5]);
        assert_eq!(choose(&[], &[], 9), [0, 1, 4, 5]);
    }
}
