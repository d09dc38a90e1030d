//! The part of a job that placement depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::account::{AccountId, AccountTree};
use crate::gpu::GpuFilter;
use crate::job::{JobOption, Layout, Options, Requirement};
use crate::resources::{ResourceRequest, Resources};
use crate::units::Gpus;

/// All that placement depends on. Elements of one shape can stand in for each other.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub user: String,
    pub queue: String,
    pub priority: i32,
    pub request: ResourceRequest,
    /// With a type, the CPUs, memory and GPUs of a task are what that type costs on each host.
    pub task_type: Option<String>,
    pub requirements: Vec<Requirement>,
    pub time_limit: Option<Duration>,
    /// A host on which the job has just failed, to be used only if no other could ever take it.
    pub avoid: Option<String>,
    /// The job may be ended and run again.
    pub requeueable: bool,
    /// The layout of a parallel job, or `None` for an ordinary job, which is one member with one
    /// task.
    pub layout: Option<Layout>,
    /// The level that a worker needs in order to read the job's options, or 0 if any will do.
    pub level: u16,
    /// The level of the topology in one domain of which all of the job's hosts must lie.
    pub within: Option<String>,
    /// The job's `--account`, which is only a label unless the settings have an account of that name.
    pub account: Option<BString>,
    /// The job may be ended to make room even though it cannot run again.
    pub preemptible: bool,
    /// The job's own wait for a silent host, in place of the cluster's.
    pub host_lost_after: Option<Duration>,
    /// The other hosts of an attempt that a host's failure has ended. The job keeps them, and starts
    /// before any waiting job.
    pub former_hosts: Option<Vec<String>>,
}

impl Shape {
    /// The shape of a job whose options have passed [`crate::job::JobSpec::check`].
    pub fn of(user: &str, options: &Options) -> Self {
        let layout = Layout::of(options).unwrap_or_default();
        let mut request = options.resource_request();
        if layout.is_none() {
            // With one host, a resource of that host can serve the whole job too.
            request.per_host.named = std::mem::take(&mut request.per_job);
        }
        Self {
            user: user.into(),
            queue: options.queue().unwrap_or_default().into(),
            priority: options.priority().unwrap_or(0),
            request,
            task_type: options.task_type().map(Into::into),
            requirements: Vec::from_iter(BTreeSet::from_iter(options.requirements().cloned())),
            time_limit: options.time(),
            avoid: None,
            requeueable: options.is_requeueable(),
            layout,
            level: 0,
            within: options.within().map(Into::into),
            account: options.account().cloned(),
            preemptible: options.has(JobOption::Preemptible),
            host_lost_after: options.host_lost_after(),
            former_hosts: None,
        }
    }

    pub fn may_be_ended(&self) -> bool {
        self.requeueable || self.preemptible
    }

    pub fn account_in(&self, accounts: &AccountTree) -> Option<AccountId> {
        accounts.id(self.account.as_ref()?.as_ref())
    }

    /// The layout, with an ordinary job as one task.
    pub fn tasks(&self) -> Layout {
        self.layout.unwrap_or(Layout::Packed { tasks: 1 })
    }
}

impl Options {
    pub fn gpu_filter(&self) -> Option<GpuFilter> {
        let (models, mem) = (self.gpu_models(), self.gpu_mem());
        let is_counted = || self.gpus().is_some() || self.gpus_per_node().is_some();
        (models.is_some() || mem.is_some()).then(|| GpuFilter {
            models: models.unwrap_or_default().into(),
            mem: mem.unwrap_or_default(),
            sizes_the_share: mem.is_some() && !is_counted(),
        })
    }

    /// A job that describes a GPU and gives no number asks for one, or for at most one.
    pub fn gpus_per_task(&self) -> Gpus {
        let is_implied = || self.gpu_filter().is_some() && self.gpus_per_node().is_none();
        self.gpus().unwrap_or_else(|| Gpus::whole(is_implied().into()))
    }

    pub fn resource_request(&self) -> ResourceRequest {
        let sorted = |counts: &mut dyn Iterator<Item = &(String, u64)>| {
            Vec::from_iter(BTreeMap::from_iter(counts.cloned()))
        };
        let host_mem = self.mem_per_node().map(|mem| mem.unwrap_or(ResourceRequest::ALL_MEMORY));
        ResourceRequest {
            per_task: Resources {
                cpus: self.cpus().unwrap_or(1),
                mem: self.mem().unwrap_or_default(),
                disk: self.disk().unwrap_or_default(),
                gpus: self.gpus_per_task(),
                named: sorted(&mut self.resources()),
            },
            per_host: Resources {
                mem: host_mem.unwrap_or_default(),
                gpus: Gpus::whole(self.gpus_per_node().unwrap_or(0)),
                ..Resources::default()
            },
            per_job: sorted(&mut self.job_resources()),
            exclusive: self.has(JobOption::Exclusive),
            gpu_filter: self.gpu_filter().map(Box::new),
            whole_cores: self.has(JobOption::WholeCores),
        }
    }
}
