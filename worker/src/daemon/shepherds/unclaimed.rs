//! Choosing the jobs that give way when those without a memory limit use too much.

/// The `users` that must end for the others to fit into `spare` bytes, the largest first. Each user
/// is a key and its bytes.
pub fn must_give_way(mut users: Vec<(usize, u64)>, spare: u64) -> Vec<usize> {
    let mut used = users.iter().fold(0, |sum: u64, &(_, bytes)| sum.saturating_add(bytes));
    users.sort_by_key(|&(_, bytes)| bytes);
    let mut chosen = Vec::new();
    while used > spare
        && let Some((key, bytes)) = users.pop()
    {
        chosen.push(key);
        used = used.saturating_sub(bytes);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_jobs_give_way_until_the_rest_fit() {
        let users = || vec![(0, 30), (1, 50), (2, 20)];
        assert!(must_give_way(users(), 100).is_empty());
        assert_eq!(must_give_way(users(), 99), [1]);
        assert_eq!(must_give_way(users(), 20), [1, 0]);
    }
}
