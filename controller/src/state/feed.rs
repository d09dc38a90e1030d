//! The state as schedulers see it.

use std::sync::Arc;
use std::time::Duration;

use xce_model::AttemptId;
use xce_model::schedule::{Change, Demand, DemandId, PrefetchQueue};

use super::{Attempt, Job, Status, Stored};

impl Stored {
    /// What a variant of a job asks of a scheduler now, if anything.
    pub fn demand(&self, job: &Job, variant: u32) -> Option<Demand> {
        // A long queue is mostly of jobs to which nothing has happened, and those need no set.
        let (count, is_untried) = match job.progress() {
            None if variant == 0 => (job.results.count(Status::Ready), true),
            _ => {
                let ready = job.ready(variant);
                (ready.len(), ready.min().is_some_and(|first| job.attempts_made(first) == 0))
            }
        };
        let count = count.min(job.allowance()) as u32;
        (count > 0).then(|| Demand {
            id: DemandId { job: job.id, variant },
            shape: Arc::new(job.shape(variant)),
            count,
            submitted_at: job.submitted_at,
            pace: self.pace(job).filter(|_| is_untried && job.allowance() == u64::MAX),
        })
    }

    /// An array goes by its own elements, and a single job by its user's last of the same name.
    fn pace(&self, job: &Job) -> Option<Duration> {
        if job.results.is_array() {
            return job.progress()?.pace;
        }
        let (name, pace) = self.users.get(&*job.user)?.pace.as_ref()?;
        (name == job.spec.name()).then_some(*pace)
    }

    pub(super) fn first_in_backlog(&self, name: &str) -> Option<(AttemptId, &Attempt)> {
        let id = *self.hosts.get(name)?.backlog.values().next()?;
        Some((id, self.jobs.get(&id.job)?.attempt(id.index)?))
    }

    pub(super) fn backlog_change(&self, name: &str) -> Change {
        let host = &self.hosts[name];
        let backlog = self.first_in_backlog(name).map(|(id, first)| PrefetchQueue {
            shape: first.shape.clone(),
            count: host.backlog.len() as u32,
            first: id.job,
            recalled: host.recalled,
        });
        Change::PrefetchQueue { host: name.into(), backlog }
    }

    pub(super) fn inactive_queues(&self) -> Change {
        let inactive = self.switches.iter().filter(|(_, switches)| switches.inactive);
        Change::InactiveQueues(inactive.map(|(name, _)| name.clone()).collect())
    }

    /// The changes that bring a new scheduler up to date.
    pub fn all_changes(&self) -> impl Iterator<Item = Change> {
        let live = self.jobs.values().filter(|job| job.ended_at.is_none());
        let demands =
            live.flat_map(|job| job.variant_numbers().filter_map(|v| self.demand(job, v)));
        self.cluster_changes().into_iter().chain(demands.map(Change::Demand))
    }

    pub(super) fn cluster_changes(&self) -> Vec<Change> {
        let mut changes = vec![
            Change::Conf(self.conf.clone()),
            self.inactive_queues(),
            Change::Reservations(self.reservations.clone()),
        ];
        for (name, host) in &self.hosts {
            changes.extend([host.as_change(name), self.backlog_change(name)]);
        }
        let attempts = self.jobs.values().flat_map(|job| job.attempts());
        for (id, attempt) in attempts.filter(|(_, attempt)| !attempt.is_ahead()) {
            changes
                .extend(attempt.parts(id).map(|(id, part)| Change::Allocated(part.allocation(id))));
            changes.extend(
                attempt.bounds().map(|it| Change::ElasticBounds { attempt: id, bounds: Some(it) }),
            );
        }
        changes.extend(self.users.iter().map(|(user, record)| Change::Usage {
            user: user.clone(),
            usage: record.usage.clone(),
        }));
        changes
    }
}
