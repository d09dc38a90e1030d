//! Keeping the memory that jobs have claimed free of idle helpers, and of jobs without a memory limit.

use super::Pool;
use crate::channel::{Command, ToShepherd};

impl Pool {
    /// Lets the longest idle pools' helpers go, until the rest fit the `offered` bytes beside the
    /// running attempts.
    pub fn free_warm_memory(&mut self, offered: u64) {
        let warm = self.idle.iter().map(|&(key, _)| (key, self.shepherds[key].warm_bytes));
        let warm = Vec::from_iter(warm.filter(|&(_, bytes)| bytes > 0));
        if warm.is_empty() {
            return;
        }
        let busy = self.busy.values().map(|&key| &self.shepherds[key]);
        let mut spare = busy.fold(offered, |left, it| left.saturating_sub(it.claim + it.unclaimed));
        for (key, bytes) in warm.into_iter().rev() {
            match spare.checked_sub(bytes) {
                Some(left) => spare = left,
                None => self.retire(key),
            }
        }
    }

    /// Ends attempts without a memory limit, until they use no more of the `offered` bytes than the
    /// other attempts have left unclaimed.
    pub fn protect_claims(&mut self, offered: u64) {
        let busy = || self.busy.values().map(|&key| (key, &self.shepherds[key]));
        let spare = busy().fold(offered, |left, (_, shepherd)| left.saturating_sub(shepherd.claim));
        let users = busy().map(|(key, shepherd)| (key, shepherd.unclaimed));
        for key in must_give_way(users.filter(|&(_, bytes)| bytes > 0).collect(), spare) {
            self.shepherds[key].unclaimed = 0;
            self.send_to(key, &ToShepherd::Command(Command::GiveWay));
        }
    }
}

/// The `users` that must end for the others to fit into `spare` bytes, the largest first. Each user
/// is a key and its bytes.
fn must_give_way(mut users: Vec<(usize, u64)>, spare: u64) -> Vec<usize> {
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
