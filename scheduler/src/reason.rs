//! Why a job waits, as data, and in words that follow "it" or a job's id.

use std::fmt;

use xce_model::account::Measure;
use xce_model::host::HostState;
use xce_model::job::{Explanation, Fact, Layout, Reason};
use xce_model::resources::Resource;
use xce_model::units::{Gpus, Size};
use xce_model::{JobId, Timestamp};

use crate::fair_share::Precedence;

#[derive(Debug, Clone, PartialEq)]
pub struct PendingDiagnosis {
    pub reason: PendingReason,
    /// The latest time at which the job will start, if the running jobs keep to their time limits.
    pub expected_start: Option<Timestamp>,
    /// The job has no time limit, and a short one might let it start in the meantime.
    pub limit_would_help: bool,
    /// The job that fair share has put first in the queue, if that is another one.
    pub behind: Option<(JobId, Precedence)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PendingReason {
    /// The cluster has no worker.
    NoHosts,
    /// The hosts that could run the job are not open. `host` is one of them.
    HostsNotOpen {
        host: String,
        state: HostState,
    },
    /// No host passes this check, whatever it has free.
    Mismatch(Box<Explanation>),
    TooLarge {
        needs: ResourceAmount,
        host: String,
        has: ResourceAmount,
    },
    /// The host would be large enough, were none of its GPUs out of service.
    GpusFailed {
        host: String,
    },
    /// The job needs more of a shared resource than any of its hosts can draw on.
    TooFewShared {
        name: String,
        needs: u64,
        count: u64,
    },
    QueueInactive {
        queue: String,
    },
    /// The job would exceed a limit or a budget.
    Limit(Box<Explanation>),
    /// What is left of a limit or a shared resource is kept for this job.
    KeptFor {
        job: JobId,
        measure: Measure,
    },
    Reserved {
        reservation: String,
        host: String,
        from: Timestamp,
        until: Timestamp,
    },
    /// The job's hosts leave before its time limit. `host` is the one that stays longest.
    HostLeaves {
        host: String,
        at: Timestamp,
    },
    SharedInUse {
        name: String,
        needs: u64,
        count: u64,
        holders: Vec<JobId>,
    },
    /// The job is behind `job` in a first-in, first-out queue.
    Behind {
        job: JobId,
        queue: String,
    },
    /// The job would fit on the host, but for the room reserved there for `job`.
    WouldDelay {
        job: JobId,
        host: String,
    },
    /// Less urgent jobs are being ended to make room for the job.
    Preempting {
        host: String,
    },
    Busy {
        needs: ResourceAmount,
        host: String,
        free: ResourceAmount,
    },
    /// Only `fit` tasks of a parallel job would have room, even if the open hosts were idle.
    ClusterTooSmall {
        layout: Layout,
        within: Option<String>,
        fit: u32,
    },
    TooFewFree {
        layout: Layout,
        within: Option<String>,
        fit: u32,
    },
    /// Only `fit` elements have room, of an array that must start whole or not at all.
    OnlySomeFit {
        fit: u32,
        count: u32,
    },
    /// Nothing is in the job's way, and it has not yet been placed.
    Placing,
}

#[derive(Debug, Clone, PartialEq, PartialOrd)]
pub enum ResourceAmount {
    Cpus(u32),
    Mem(Size),
    Disk(Size),
    Gpus(Gpus),
    Resource(String, u64),
}

impl ResourceAmount {
    pub(crate) fn of(resource: Resource, amount: u64) -> Self {
        match resource {
            Resource::Cpus => Self::Cpus(amount as u32),
            Resource::Mem => Self::Mem(Size(amount)),
            Resource::Disk => Self::Disk(Size(amount)),
            Resource::Gpus => Self::Gpus(Gpus(amount as u32)),
            Resource::Named(name) => Self::Resource(name.into(), amount),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Cpus(_) => "cpus",
            Self::Mem(_) => "mem",
            Self::Disk(_) => "disk",
            Self::Gpus(_) => "gpu_thousandths",
            Self::Resource(name, _) => name,
        }
    }

    pub(crate) fn number(&self) -> u64 {
        match *self {
            Self::Cpus(number) | Self::Gpus(Gpus(number)) => number.into(),
            Self::Mem(Size(number)) | Self::Disk(Size(number)) | Self::Resource(_, number) => {
                number
            }
        }
    }

    /// The amount without the name of its resource.
    fn bare(&self) -> String {
        match self {
            Self::Mem(size) | Self::Disk(size) => size.to_string(),
            Self::Gpus(gpus) => gpus.to_string(),
            other => other.number().to_string(),
        }
    }
}

impl fmt::Display for ResourceAmount {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let unit = match self {
            Self::Cpus(1) => " CPU",
            Self::Cpus(_) => " CPUs",
            Self::Mem(_) => "",
            Self::Disk(_) => " of disk",
            Self::Gpus(gpus) if gpus.0 <= Gpus::DEVICE => " GPU",
            Self::Gpus(_) => " GPUs",
            Self::Resource(name, _) => &format!(" {name}"),
        };
        write!(f, "{}{unit}", self.bare())
    }
}

impl fmt::Display for PendingReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoHosts => write!(f, "waits for a worker, as the cluster has none"),
            Self::HostsNotOpen { host, state } => {
                write!(f, "fits no open host; {host} could run it, but is {}", state.name())
            }
            Self::Mismatch(why) => f.write_str(&why.reason.text),
            Self::TooLarge { needs, has, .. } if has.number() == 0 => {
                write!(f, "needs {needs}; no open host has any")
            }
            Self::TooLarge { needs, host, has } => {
                write!(f, "needs {needs}; the largest open host, {host}, has {}", has.bare())
            }
            Self::GpusFailed { host } => {
                write!(f, "needs GPUs of {host} that are out of service; `xcectl gpus` says why")
            }
            Self::TooFewShared { name, needs, count } => {
                write!(f, "needs {needs} {name}; its hosts share {count}")
            }
            Self::QueueInactive { queue } => write!(f, "is in queue {queue}, which is inactive"),
            Self::Limit(why) => f.write_str(&why.reason.text),
            Self::KeptFor { job, measure } => write!(
                f,
                "waits behind job {job}, for which the {measure} that it could have are kept"
            ),
            Self::Reserved { reservation, host, .. } => {
                write!(f, "would run into the reservation {reservation} on {host}")
            }
            Self::HostLeaves { host, at } => {
                write!(f, "has a time limit that would outlast {host}, which leaves at {at:.0}")
            }
            Self::SharedInUse { name, needs, count, holders } => {
                write!(f, "waits for {needs} of {count} {name}, held by {}", list(holders))
            }
            Self::Behind { job, queue } => {
                write!(f, "is behind job {job} in queue {queue}, which keeps its order")
            }
            Self::WouldDelay { job, host } => {
                write!(f, "would fit on {host}, but would delay job {job}, which is ahead of it")
            }
            Self::Preempting { host } => {
                write!(f, "waits for less urgent jobs to leave {host}")
            }
            Self::Busy { needs, free, .. } if free.number() == 0 => {
                write!(f, "needs {needs}, and none is free")
            }
            Self::Busy { needs, host, free } => {
                write!(f, "needs {needs}; the most free is {}, on {host}", free.bare())
            }
            Self::ClusterTooSmall { layout, within: Some(level), fit } => {
                write!(
                    f,
                    "needs {layout} within one {level}; the largest {level} could take only {fit}"
                )
            }
            Self::TooFewFree { layout, within: Some(level), fit } => {
                write!(
                    f,
                    "needs {layout} within one {level}; no {level} has room for more than {fit} now"
                )
            }
            Self::ClusterTooSmall { layout, fit, .. } => {
                write!(f, "needs {layout}; the open hosts could take only {fit}")
            }
            Self::TooFewFree { layout, fit: 0, .. } => {
                write!(f, "needs {layout}, and none has room now")
            }
            Self::TooFewFree { layout, fit, .. } => {
                write!(f, "needs {layout}; there is room for only {fit} now")
            }
            Self::OnlySomeFit { fit, count } => {
                write!(f, "has room for only {fit} of its {count} elements")
            }
            Self::Placing => write!(f, "is waiting only for the scheduler to place it"),
        }
    }
}

fn list(jobs: &[JobId]) -> String {
    match jobs {
        [] => "other jobs".into(),
        [only] => format!("job {only}"),
        [most @ .., last] => {
            format!(
                "jobs {} and {last}",
                most.iter().map(JobId::to_string).collect::<Vec<_>>().join(", ")
            )
        }
    }
}

impl PendingReason {
    /// The reason's code, and its facts by name.
    fn describe(&self) -> (&str, Vec<(&str, Fact)>) {
        use Fact::{Jobs, Number, Time};
        let text = |text: &dyn ToString| Fact::Text(text.to_string());
        let amounts = |needs: &ResourceAmount, host: &String, key, other: &ResourceAmount| {
            let (resource, needs) = (text(&needs.name()), Number(needs.number()));
            vec![
                ("resource", resource),
                ("needs", needs),
                ("host", text(host)),
                (key, Number(other.number())),
            ]
        };
        let tasks = |layout: &Layout, key, fit: &u32| {
            let needs = Number(layout.least_tasks().into());
            vec![("resource", text(&"tasks")), ("needs", needs), (key, Number((*fit).into()))]
        };
        let shared = |name: &String, needs: &u64, count: &u64| {
            vec![("resource", text(name)), ("needs", Number(*needs)), ("count", Number(*count))]
        };
        match self {
            Self::NoHosts => ("no_hosts", vec![]),
            Self::HostsNotOpen { host, state } => {
                ("hosts_not_open", vec![("host", text(host)), ("state", text(&state.name()))])
            }
            Self::Mismatch(why) | Self::Limit(why) => {
                let facts = why.facts.iter().map(|(name, fact)| (name.as_str(), fact.clone()));
                (&why.reason.code, facts.collect())
            }
            Self::TooLarge { needs, host, has } => ("too_large", amounts(needs, host, "has", has)),
            Self::GpusFailed { host } => ("gpus_failed", vec![("host", text(host))]),
            Self::TooFewShared { name, needs, count } => {
                ("too_few_shared", shared(name, needs, count))
            }
            Self::QueueInactive { queue } => ("queue_inactive", vec![("queue", text(queue))]),
            Self::KeptFor { job, measure } => {
                ("behind", vec![("jobs", Jobs(vec![*job])), ("resource", text(measure))])
            }
            Self::Reserved { reservation, host, from, until } => {
                let names = [("reservation", text(reservation)), ("host", text(host))];
                ("reserved", [names, [("from", Time(*from)), ("until", Time(*until))]].concat())
            }
            Self::HostLeaves { host, at } => {
                ("host_leaves", vec![("host", text(host)), ("until", Time(*at))])
            }
            Self::SharedInUse { name, needs, count, holders } => (
                "shared_resource",
                [shared(name, needs, count), vec![("jobs", Jobs(holders.clone()))]].concat(),
            ),
            Self::Behind { job, queue } => {
                ("behind", vec![("jobs", Jobs(vec![*job])), ("queue", text(queue))])
            }
            Self::WouldDelay { job, host } => {
                ("would_delay", vec![("jobs", Jobs(vec![*job])), ("host", text(host))])
            }
            Self::Preempting { host } => ("preempting", vec![("host", text(host))]),
            Self::Busy { needs, host, free } => ("resources", amounts(needs, host, "free", free)),
            Self::OnlySomeFit { fit, count } => (
                "only_some_fit",
                vec![("free", Number((*fit).into())), ("needs", Number((*count).into()))],
            ),
            Self::ClusterTooSmall { layout, fit, .. } => ("too_large", tasks(layout, "has", fit)),
            Self::TooFewFree { layout, fit, .. } => ("resources", tasks(layout, "free", fit)),
            Self::Placing => ("placing", vec![]),
        }
    }
}

impl From<PendingReason> for PendingDiagnosis {
    fn from(reason: PendingReason) -> Self {
        let expected_start =
            if let PendingReason::Limit(why) = &reason { why.expected_start } else { None };
        Self { reason, expected_start, limit_would_help: false, behind: None }
    }
}

impl From<PendingDiagnosis> for Explanation {
    fn from(
        PendingDiagnosis { reason, expected_start, limit_would_help, behind }: PendingDiagnosis,
    ) -> Self {
        let (code, facts) = reason.describe();
        let mut facts = Vec::from_iter(facts.into_iter().map(|(name, fact)| (name.into(), fact)));
        let mut text = reason.to_string();
        if let Some((job, Precedence { branches: [(first, less), (own, more)] })) = behind {
            text += &format!(
                "; job {job} goes first, as {first} has used {less} hours for each share, and {own} {more}"
            );
            facts.push(("first".into(), Fact::Jobs(vec![job])));
        }
        let advice = if limit_would_help { "; a short --time may let it start sooner" } else { "" };
        Self { reason: Reason::new(code, text + advice), facts, expected_start }
    }
}
