//! Which workers must confirm a verb before it can be said to have taken effect.

use std::collections::BTreeMap;

use xce_model::{IndexSet, JobRef};
use xce_protocol::message::JobVerb;

use super::State;
use crate::state::jobs::Attempt;
use crate::state::user_records::Delivery;

/// Whether the verb is sent only once, since it would act again if it were repeated.
fn is_signal(verb: &JobVerb) -> bool {
    matches!(
        verb,
        JobVerb::Signal { .. }
            | JobVerb::SignalTasks(_)
            | JobVerb::SignalStep { .. }
            | JobVerb::Checkpoint
    )
}

/// Whether the attempt would start, or run on, the old way until its worker hears of the verb.
fn needs_confirming(verb: &JobVerb, attempt: &Attempt) -> bool {
    match verb {
        JobVerb::Cancel | JobVerb::Suspend => true,
        JobVerb::Hold => attempt.is_prefetched(),
        JobVerb::Update(options) => {
            attempt.is_prefetched() || options.time().is_some() || options.has_fixed_mem()
        }
        JobVerb::Resume => !attempt.is_prefetched(),
        _ => is_signal(verb) && !attempt.is_prefetched(),
    }
}

impl State {
    pub(super) fn deliveries_for(&self, target: JobRef, verb: &JobVerb) -> Vec<Delivery> {
        let Some(job) = self.job(target.job) else { return Vec::new() };
        let mut attempts: Vec<_> = match target.index {
            Some(index) => Vec::from_iter(job.attempt(index).map(|attempt| (index, attempt))),
            None => job.attempts().map(|(id, attempt)| (id.index, attempt)).collect(),
        };
        attempts.retain(|(_, attempt)| needs_confirming(verb, attempt));
        let mut by_host = BTreeMap::<&str, IndexSet>::new();
        for (index, attempt) in attempts {
            for member in &attempt.members {
                by_host.entry(&member.host).or_default().insert(index);
            }
        }
        let delivery = |(host, indexes): (&str, IndexSet)| Delivery {
            host: host.into(),
            only_over: self.hosts.get(host).filter(|_| is_signal(verb)).map(|it| it.connection),
            target,
            elements: job.results.is_array().then_some(indexes),
        };
        by_host.into_iter().map(delivery).collect()
    }
}
