//! Hosts that keep being the first to fail in parallel jobs.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::text::clip;
use xce_model::{JobId, Timestamp};

use super::Hosts;
use crate::state::effects::Publisher;

/// A host is suspect after this many first failures, in the jobs of this many users, within this time.
const FAILURES: usize = 3;
const USERS: usize = 2;
const MEMORY: Duration = Duration::from_secs(7 * 86_400);

/// One time that a host was the first to fail.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    pub job: JobId,
    pub user: String,
    pub at: Timestamp,
    /// A task failed, for which its program may be to blame. Otherwise the host or a GPU did.
    pub is_of_task: bool,
    pub text: String,
}

impl Hosts {
    pub fn add_evidence(&mut self, name: &str, new: Evidence, out: &mut Publisher) {
        let is_repeat = |old: &Evidence| new.is_of_task && old.is_of_task && old.job == new.job;
        let elsewhere = self
            .by_name
            .iter()
            .filter(|(other, host)| *other != name && host.evidence.iter().any(is_repeat));
        let elsewhere = Vec::from_iter(elsewhere.map(|(other, _)| other.clone()));
        // A program that fails wherever it runs says nothing of its hosts.
        if !elsewhere.is_empty() {
            for other in elsewhere {
                self.by_name[&other].evidence.retain(|old| !is_repeat(old));
            }
            return;
        }
        let Some(host) = self.by_name.get_mut(name).filter(|host| host.suspicion.is_none()) else {
            return;
        };
        host.evidence.retain(|old| old.at + MEMORY > new.at && !is_repeat(old));
        // One user's failures alone must not grow without a bound.
        if host.evidence.len() == FAILURES {
            host.evidence.remove(0);
        }
        host.evidence.push(new);
        let users = BTreeSet::from_iter(host.evidence.iter().map(|it| &it.user));
        if host.evidence.len() == FAILURES && users.len() >= USERS {
            let cases = std::mem::take(&mut host.evidence).into_iter();
            let cases = Vec::from_iter(
                cases.map(|it| format!("job {} of {} ({})", it.job, it.user, it.text)),
            );
            let suspicion = clip(&format!("was the first to fail in {}", cases.join(", ")));
            self.edit(name, out, |host| host.suspicion = Some(suspicion));
        }
    }

    /// The user's job has succeeded on these hosts, so the fault was more likely in the earlier programs.
    pub fn forget_failed_tasks_of(&mut self, user: &str, hosts: &[String]) {
        for name in hosts {
            if self.get(name).is_some_and(|host| !host.evidence.is_empty()) {
                self.by_name[name].evidence.retain(|it| !(it.is_of_task && it.user == user));
            }
        }
    }
}
