//! What `top` fetches from the controller for one refresh.

use xce_model::JobId;
use xce_model::cluster::{ClusterInfo, QueueInfo};
use xce_model::host::HostInfo;
use xce_model::job::{JobDetail, JobInfo, JobState};
use xce_protocol::message::Filter;
use xceclient::Client;

/// The limit on the running jobs, and again on the newest jobs.
const JOBS_FETCHED: u32 = 200;

pub struct Snapshot {
    pub cluster: ClusterInfo,
    pub queues: Vec<QueueInfo>,
    pub hosts: Vec<HostInfo>,
    /// The running jobs first, and then the newest.
    pub jobs: Vec<JobInfo>,
    /// The job whose details are on the screen.
    pub opened: Option<JobDetail>,
}

impl Snapshot {
    pub fn take(
        client: &Client,
        filter: &Filter,
        opened: Option<JobId>,
    ) -> xceclient::Result<Self> {
        let (cluster, queues) = (client.cluster(), client.queues());
        let page = |filter| client.job_page(filter, None, JOBS_FETCHED);
        let running = || {
            page(Filter { states: vec![JobState::Running], newest_first: false, ..filter.clone() })
        };
        let (running, newest) = (filter.states.is_empty().then(running), page(filter.clone()));
        let opened = opened.map(|id| client.job(id.into()));
        let mut jobs = newest.wait()?.rows;
        if let Some(running) = running {
            jobs.extend(running.wait()?.rows);
        }
        jobs.sort_by_key(|job| std::cmp::Reverse(job.id));
        jobs.dedup_by_key(|job| job.id);
        jobs.sort_by_key(|job| (job.state != JobState::Running, job.state.has_ended()));
        let opened = opened.and_then(|job| job.wait().ok());
        Ok(Self {
            cluster: cluster.wait()?,
            queues: queues.wait()?,
            hosts: client.hosts()?,
            jobs,
            opened,
        })
    }
}
