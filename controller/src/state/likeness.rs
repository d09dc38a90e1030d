//! Keeping a long queue small: jobs that come together mostly have the same user and options, and
//! then share one copy of each.

use std::collections::VecDeque;
use std::sync::Arc;

use imbl::OrdMap;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use xce_model::JobId;
use xce_model::job::Options;

use super::Job;

const REMEMBERED: usize = 8;

/// What the latest jobs have had.
#[derive(Default)]
pub struct Likeness {
    users: VecDeque<Arc<String>>,
    options: VecDeque<Options>,
}

impl Likeness {
    pub fn share(&mut self, job: &mut Job) {
        share(&mut self.users, &mut job.user);
        if let Some(spec) = Arc::get_mut(&mut job.spec) {
            share(&mut self.options, &mut spec.options);
        }
    }
}

fn share<T: Clone + PartialEq>(latest: &mut VecDeque<T>, own: &mut T) {
    match latest.iter().find(|known| *known == own) {
        Some(known) => own.clone_from(known),
        None => {
            latest.truncate(REMEMBERED - 1);
            latest.push_front(own.clone());
        }
    }
}

type Jobs = OrdMap<JobId, Arc<Job>>;

/// For a snapshot. Each job shares as it is read, so the copies never pile up.
pub fn read_jobs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Jobs, D::Error> {
    deserializer.deserialize_map(Likeness::default())
}

impl<'de> Visitor<'de> for Likeness {
    type Value = Jobs;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("jobs by id")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Jobs, A::Error> {
        let mut jobs = Jobs::new();
        while let Some((id, mut job)) = entries.next_entry()? {
            self.share(&mut job);
            jobs.insert(id, Arc::new(job));
        }
        Ok(jobs)
    }
}
