//! Whether a failed prolog is the host's fault or the job's. A job for which the prolog always
//! fails must not close the host again at each try.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use xce_model::{AttemptId, JobId};

/// How long a job's failure is remembered. An older one says nothing about the next.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct FailedPrologs {
    /// The jobs for which the prolog failed when it last ran.
    jobs: HashMap<JobId, Failure>,
    /// The attempts that are at fault, and whose ends have yet to arrive.
    at_fault: HashSet<AttemptId>,
}

struct Failure {
    at: Instant,
    has_passed_for_another: bool,
}

impl FailedPrologs {
    pub fn handle_pass(&mut self, job: JobId) {
        self.jobs.remove(&job);
        for failure in self.jobs.values_mut() {
            failure.has_passed_for_another = true;
        }
    }

    pub fn handle_failure(&mut self, attempt: AttemptId, now: Instant) {
        self.jobs.retain(|_, failure| now < failure.at + MEMORY);
        let is_at_fault = self.jobs.get(&attempt.job).is_some_and(|it| it.has_passed_for_another);
        if is_at_fault {
            self.at_fault.insert(attempt);
        } else {
            // The host may have broken since the prolog last passed.
            for failure in self.jobs.values_mut() {
                failure.has_passed_for_another = false;
            }
        }
        self.jobs.insert(attempt.job, Failure { at: now, has_passed_for_another: is_at_fault });
    }

    /// Forgets an attempt that has ended, and says whether the prolog failed for that job alone.
    pub fn take_blame(&mut self, attempt: AttemptId) -> bool {
        self.at_fault.remove(&attempt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_blamed(prologs: &mut FailedPrologs, job: u64, now: Instant) -> bool {
        let attempt = AttemptId { job: JobId(job), index: 0, number: 1, member: 0 };
        prologs.handle_failure(attempt, now);
        prologs.take_blame(attempt)
    }

    #[test]
    fn a_job_is_blamed_only_while_the_prolog_is_known_to_pass_for_others() {
        let (mut prologs, now) = (FailedPrologs::default(), Instant::now());
        assert_eq!([1, 1].map(|job| is_blamed(&mut prologs, job, now)), [false, false]);
        prologs.handle_pass(JobId(2));
        let blamed = [1, 1, 2, 1].map(|job| is_blamed(&mut prologs, job, now));
        assert_eq!(blamed, [true, true, false, false]);

        prologs.handle_pass(JobId(1));
        assert!(!is_blamed(&mut prologs, 1, now));
        prologs.handle_pass(JobId(3));
        assert!(!is_blamed(&mut prologs, 1, now + MEMORY));
    }
}
