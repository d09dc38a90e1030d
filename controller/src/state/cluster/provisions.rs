//! The workers that provisioners have been asked for. Each is recorded before anything is run for
//! it, so a new leader never asks twice.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::cluster::ClusterConf;
use xce_model::fault::{Fault, FaultKind};
use xce_model::provision::ProvisionerConf;
use xce_model::units::Span;
use xce_protocol::message::WorkerJoin;

const LONGEST_DELAY: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Provisions {
    pub last_number: u64,
    pub by_host: BTreeMap<String, Provision>,
    /// A group's backoff is forgotten when one of its workers joins, or the provisioners' settings
    /// change.
    backoffs: BTreeMap<WorkerGroup, ProvisionBackoff>,
}

/// One provisioner's workers for one user. Failures are counted for each group, so that one user's
/// failures delay no other user.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerGroup {
    pub provisioner: String,
    pub user: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Provision {
    pub group: WorkerGroup,
    pub number: u64,
    pub requested_at: Timestamp,
    pub stage: ProvisionStage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProvisionStage {
    /// The worker is recorded, and the command that starts it may or may not have run.
    Requested,
    Started,
    Joined,
    Stopping,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProvisionBackoff {
    pub failures: u32,
    pub cause: String,
    at: Timestamp,
    pub retry_at: Timestamp,
}

/// A step in the life of a provisioned worker. Each change is safe to repeat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ProvisionChange {
    /// The request takes effect only if `number` is the next unused one.
    Request {
        number: u64,
        group: WorkerGroup,
    },
    Started {
        host: String,
    },
    Stop {
        host: String,
        failure: Option<String>,
    },
    Release {
        host: String,
    },
    /// The worker is idle, and its place is needed for a different kind of worker.
    Retire {
        host: String,
    },
}

impl WorkerGroup {
    pub fn of(provisioner: &ProvisionerConf, user: &str) -> Self {
        Self { provisioner: provisioner.name.clone(), user: user.into() }
    }
}

impl Provision {
    pub fn is_coming(&self) -> bool {
        matches!(self.stage, ProvisionStage::Requested | ProvisionStage::Started)
    }
}

impl Provisions {
    pub fn of<'a>(&'a self, group: &'a WorkerGroup) -> impl Iterator<Item = &'a Provision> {
        self.by_host.values().filter(move |provision| provision.group == *group)
    }

    pub fn coming(&self, group: &WorkerGroup) -> u32 {
        self.of(group).filter(|provision| provision.is_coming()).count() as u32
    }

    pub fn backoff(&self, group: &WorkerGroup) -> Option<&ProvisionBackoff> {
        self.backoffs.get(group)
    }

    /// How many more workers the provisioner's limits allow for the user.
    pub fn places(&self, conf: &ProvisionerConf, user: &str) -> u32 {
        let all = || self.by_host.values().filter(|it| it.group.provisioner == conf.name);
        let own = all().filter(|provision| provision.group.user == user);
        let in_all = conf.max_workers.saturating_sub(all().count() as u32);
        in_all.min(conf.max_workers_per_user.saturating_sub(own.count() as u32))
    }

    /// How many workers may be requested now. After a failure, workers are tried one at a time.
    pub fn allowance(&self, conf: &ProvisionerConf, user: &str, now: Timestamp) -> u32 {
        let (group, places) = (WorkerGroup::of(conf, user), self.places(conf, user));
        match self.backoff(&group) {
            None => places,
            Some(backoff) if now < backoff.retry_at || self.coming(&group) > 0 => 0,
            Some(_) => places.min(1),
        }
    }

    pub(in crate::state) fn forget_failures(&mut self) {
        self.backoffs.clear();
    }

    /// Admits a joining worker, unless it has been given up. A worker with less time than promised
    /// is admitted but counts as a failure, or else a job that needs the full time would cause
    /// endless requests.
    pub(in crate::state) fn admit(
        &mut self,
        join: &WorkerJoin,
        conf: &ClusterConf,
        now: Timestamp,
    ) -> Result<(), Fault> {
        let host = &join.name;
        let Some(provision) = self.by_host.get_mut(host) else { return Ok(()) };
        if provision.stage == ProvisionStage::Stopping {
            return Err(FaultKind::Conflict.because(format!("{host} is no longer wanted")));
        }
        if std::mem::replace(&mut provision.stage, ProvisionStage::Joined) == ProvisionStage::Joined
        {
            return Ok(());
        }
        let own = conf.provisioner(&provision.group.provisioner);
        let promised = own.and_then(|own| own.longest_job(conf.timing.kill_grace));
        match (own, promised, join.offer.leaves_at.map(|at| at.since(now))) {
            (Some(own), Some(promised), Some(left)) if left < promised => {
                let (left, promised) = (Span(left), Span(promised));
                let cause =
                    format!("{host} came with {left} for jobs, where `time` promises {promised}");
                self.fail(host, cause, own.retry_delay, now);
            }
            _ => {
                self.backoffs.remove(&provision.group);
            }
        }
        Ok(())
    }

    /// Records a failure and doubles the delay. Workers that were requested together count as one
    /// failure.
    fn fail(&mut self, host: &str, cause: String, delay: Duration, now: Timestamp) {
        let Provision { group, requested_at, .. } = &self.by_host[host];
        let failures = match self.backoffs.get(group) {
            Some(last) if *requested_at < last.at => return,
            last => last.map_or(0, |last| last.failures),
        };
        let longest = LONGEST_DELAY.max(delay);
        let retry_at = now + delay.saturating_mul(2_u32.saturating_pow(failures)).min(longest);
        let backoff =
            ProvisionBackoff { failures: failures.saturating_add(1), cause, at: now, retry_at };
        self.backoffs.insert(group.clone(), backoff);
    }

    /// Moves a worker on to its next stage. The caller handles `Release` and `Retire`, which also
    /// change the host.
    pub(in crate::state) fn advance(
        &mut self,
        change: ProvisionChange,
        conf: &ClusterConf,
        now: Timestamp,
    ) {
        match change {
            ProvisionChange::Request { number, group } => {
                if let Some(conf) = conf.provisioner(&group.provisioner)
                    && number == self.last_number + 1
                    && self.allowance(conf, &group.user, now) > 0
                {
                    self.last_number = number;
                    let provision = Provision {
                        group,
                        number,
                        requested_at: now,
                        stage: ProvisionStage::Requested,
                    };
                    self.by_host.insert(conf.host_name(number), provision);
                }
            }
            ProvisionChange::Started { host } => {
                if let Some(provision) = self.by_host.get_mut(&host)
                    && provision.stage == ProvisionStage::Requested
                {
                    provision.stage = ProvisionStage::Started;
                }
            }
            ProvisionChange::Stop { host, failure } => {
                let Some(provision) = self.by_host.get_mut(&host) else { return };
                let earlier = std::mem::replace(&mut provision.stage, ProvisionStage::Stopping);
                if earlier != ProvisionStage::Stopping
                    && let Some(conf) = conf.provisioner(&provision.group.provisioner)
                    && let Some(cause) = failure
                {
                    self.fail(&host, cause, conf.retry_delay, now);
                }
            }
            ProvisionChange::Release { .. } | ProvisionChange::Retire { .. } => {}
        }
    }
}
