//! The cluster at a glance, fetched once a second for all the pages that are open.
//!
//! The overview holds only what any user may read.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use axum::body::Bytes;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::{Notify, watch};
use xce_model::Timestamp;
use xce_model::cluster::ClusterInfo;
use xce_model::fault::FaultKind;
use xce_model::job::{JobInfo, JobState};
use xce_model::json::{Time, ToJson};
use xce_model::metrics::HostShare;
use xce_protocol::message::Filter;
use xceclient::Client;

use crate::blocking::blocking;
use crate::problem::Problem;
use crate::stream::{self, BodySender};

const INTERVAL: Duration = Duration::from_secs(1);
/// The controller counts as absent after this long, which a failover stays under.
const TIMEOUT: Duration = Duration::from_secs(3);
const SAMPLES: usize = 3600;
const NEWEST_JOBS: u32 = 100;
const RUNNING_JOBS: usize = 10;
const LATEST_EVENTS: u64 = 12;

#[derive(Default)]
pub struct Overview {
    /// The text of each part's event, by name.
    parts: watch::Sender<Parts>,
    samples: Mutex<VecDeque<Sample>>,
    wanted: Notify,
}

type Parts = BTreeMap<&'static str, Bytes>;

/// The cluster's load at one moment.
#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct Sample {
    at: Time,
    cpus: u64,
    cpus_used: u64,
    pending: u64,
    running: u64,
}

xce_model::is_own_view!(Sample);

impl Overview {
    pub fn samples(&self) -> Vec<Sample> {
        self.samples.lock().iter().copied().collect()
    }

    pub async fn follow(&self, client: Client) {
        loop {
            let fetched = tokio::time::timeout(TIMEOUT, self.fetch(&client)).await;
            let parts = fetched.ok().and_then(Result::ok).unwrap_or_else(|| {
                Parts::from([part(
                    "outage",
                    &serde_json::json!({ "at": Timestamp::now().to_json() }),
                )])
            });
            self.parts.send_replace(parts);
            let _ = tokio::time::timeout(INTERVAL, self.wanted.notified()).await;
        }
    }

    /// Fetches one round of all parts. While no page is open, only the load is sampled.
    async fn fetch(&self, client: &Client) -> xceclient::Result<Parts> {
        if self.parts.is_closed() {
            self.record(&client.cluster().await?);
            return Ok(Parts::new());
        }
        let newest = Filter { all: true, newest_first: true, ..Filter::default() };
        let (cluster, queues, resources) = (client.cluster(), client.queues(), client.resources());
        let (slots, jobs) = (client.host_shares(), client.job_page(newest, None, NEWEST_JOBS));
        let (last_event, reservations) = (client.event_page(None, false), client.reservations());
        let hosts = blocking(client, |client| client.hosts()).await?;
        let first_event = last_event.await?.newest.saturating_sub(LATEST_EVENTS);
        let mut events = client.event_page(Some(first_event), false).await?.events;
        events.drain(..events.len().saturating_sub(LATEST_EVENTS as usize));
        let (cluster, slots) = (cluster.await?, slots.await?);
        let running = newest_running(client, &slots).await?;
        Ok(Parts::from([
            part("cluster", &cluster),
            part("events", &events),
            part("hosts", &hosts),
            part("jobs", &jobs.await?.rows),
            part("queues", &queues.await?),
            part("reservations", &reservations.await?),
            part("resources", &resources.await?),
            part("running", &running),
            part("slots", &slots),
            // Parts are sent in the order of their names, so `tick` comes last and marks the round
            // as complete.
            part("tick", &self.record(&cluster)),
        ]))
    }

    fn record(&self, &ClusterInfo { cpus, cpus_used, counts, .. }: &ClusterInfo) -> Sample {
        let (pending, running) = (counts[JobState::Pending], counts[JobState::Running]);
        let sample = Sample { at: Timestamp::now().view(), cpus, cpus_used, pending, running };
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
        sample
    }

    /// Sends every part, and from then on those that change. A slow reader skips rounds.
    pub async fn relay(&self, sink: BodySender) -> Result<(), Problem> {
        let (mut parts, mut sent) = (self.parts.subscribe(), Parts::new());
        if parts.borrow().is_empty() {
            self.wanted.notify_one();
        }
        loop {
            let latest = parts.borrow_and_update().clone();
            for (_, text) in latest.iter().filter(|(name, text)| sent.get(*name) != Some(text)) {
                sink.send(text.clone()).await;
            }
            sent = latest;
            let _ = parts.changed().await;
        }
    }
}

/// The slots name the running jobs at once, whereas a listing by state would search the whole queue.
async fn newest_running(client: &Client, slots: &[HostShare]) -> xceclient::Result<Vec<JobInfo>> {
    let ids = BTreeSet::from_iter(slots.iter().map(|slot| slot.job));
    let jobs = Vec::from_iter(ids.into_iter().rev().take(RUNNING_JOBS).map(Into::into));
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let filter = Filter { jobs, newest_first: true, ..Filter::default() };
    match client.job_page(filter, None, RUNNING_JOBS as u32).await {
        // A job may have ended and left a very short history since the slots were read.
        Err(error) if error.is(FaultKind::NotFound) => Ok(Vec::new()),
        page => Ok(page?.rows),
    }
}

fn part(name: &'static str, data: &impl ToJson) -> (&'static str, Bytes) {
    (name, stream::event(Some(name), None, data).into())
}
