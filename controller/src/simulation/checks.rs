//! The promises, and the record of the run that they are judged by.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use xce_model::resources::{Capacity, Resource};
use xce_model::{AttemptId, BString, JobId};
use xce_protocol::codec;
use xce_protocol::message::{Fence, JobLaunch};

use super::client::{BEGIN_DELAY, Client};
use super::worker::Worker;
use super::{Fault, Node, Simulation};
use crate::commit::LiveState;
use crate::state::{Archived, Effects, RaftMembers};
use crate::store::{Position, snapshot};

/// Replicas' whole states are compared at every so many entries, and a few fields at the others.
const COMPARED_EVERY: u64 = 100;

/// What one controller had after one entry.
pub struct Applied {
    epoch: u64,
    position: Position,
    checksum: u32,
    members: RaftMembers,
    level: u16,
    ended: Vec<(JobId, BString)>,
    is_over_committed: bool,
}

impl Applied {
    pub fn new(live: &LiveState, effects: &Effects) -> Self {
        let (state, allocations) = (&live.state, live.state.allocations());
        let bytes = match live.applied.index % COMPARED_EVERY {
            0 => snapshot::encode(live.applied, &state.snapshot()),
            _ => codec::encode(&(state.now(), state.jobs().table().last_id(), state.last_event())),
        };
        let ended = effects.archive.iter().filter_map(|archived| match archived {
            Archived::Job(job, _) => Some((job.id, job.spec.name().into())),
            _ => None,
        });
        let is_a_host_over_committed = allocations.hosts.iter().any(|host| {
            [Resource::Cpus, Resource::Mem, Resource::Gpus]
                .into_iter()
                .any(|kind| host.used.resources.amount(kind) > host.offer.amount(kind))
        });
        let mut shared = allocations.shared_used.iter().zip(&allocations.conf.resources);
        Self {
            epoch: state.cluster().epoch(),
            position: live.applied,
            checksum: crc32fast::hash(&bytes),
            members: state.cluster().members().clone(),
            level: state.cluster().level(),
            ended: ended.collect(),
            is_over_committed: is_a_host_over_committed
                || shared.any(|(used, resource)| *used > resource.count),
        }
    }
}

/// Where there are two epochs, the older cluster's jobs and attempts may come again in the newer.
#[derive(Default)]
pub struct Checks {
    pub violation: Option<String>,
    /// Counts of what has happened, which show that a run reached what it was meant to.
    pub counts: BTreeMap<&'static str, u64>,
    /// By epoch and index: the term, and the state's checksum.
    entries: BTreeMap<(u64, u64), (u64, u32)>,
    /// The level of each epoch's cluster.
    levels: BTreeMap<u64, u16>,
    /// The latest controllers of each epoch's cluster.
    members: BTreeMap<u64, RaftMembers>,
    member_ids: BTreeMap<(u64, String), u64>,
    submitted_at: BTreeMap<BString, Duration>,
    acknowledged: Vec<(JobId, BString)>,
    /// The jobs that have ended, by epoch and name. A name is unique to a submission.
    ended: BTreeMap<(u64, BString), JobId>,
    started: BTreeSet<(u64, AttemptId)>,
    /// The least time that a job with a start delay has waited.
    shortest_delay: Option<Duration>,
    obeyed: BTreeMap<usize, (u64, u64)>,
    newest_read: BTreeMap<u64, u64>,
}

impl Checks {
    pub fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.fail(violation());
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn note_applied(&mut self, applied: Applied) {
        let Applied { epoch, position: Position { index, term }, checksum, .. } = applied;
        self.require(!applied.is_over_committed, || format!("over-committed at entry {index}"));
        let is_new = !self.entries.contains_key(&(epoch, index));
        let first = *self.entries.entry((epoch, index)).or_insert((term, checksum));
        self.require(first == (term, checksum), || format!("replicas disagree at entry {index}"));
        if !is_new {
            return;
        }
        if self.entries.range(..(epoch, index)).next_back().is_none_or(|(_, last)| last.0 != term) {
            self.count("leaders");
        }
        if self.levels.insert(epoch, applied.level).is_some_and(|last| last < applied.level) {
            self.count("cluster levels raised");
        }
        self.members.insert(epoch, applied.members.clone());
        for (id, member) in applied.members.by_id {
            self.member_ids.insert((epoch, member.candidate.name), id);
        }
        for (id, name) in applied.ended {
            let first = *self.ended.entry((epoch, name)).or_insert(id);
            self.require(first == id, || format!("one submission made the jobs {first} and {id}"));
        }
    }

    /// A program must never be left with something that only a newer one could read.
    pub fn note_sent(&mut self, reader: Node, level: u16, value: &impl Serialize) {
        let newest = codec::encode_noting_level(value, &mut Vec::new());
        if newest.is_some() {
            self.count("values of a later level");
        }
        let unreadable = newest.filter(|addition| addition.level > level);
        self.require(unreadable.is_none(), || format!("{reader:?} cannot read {unreadable:?}"));
    }

    pub fn has_removed(&self, epoch: u64, id: u64) -> bool {
        self.members.get(&epoch).is_some_and(|members| members.has_removed(id))
    }

    pub fn level(&self, epoch: u64) -> u16 {
        self.levels[&epoch]
    }

    pub fn member_named(&self, epoch: u64, name: &str) -> u64 {
        self.member_ids[&(epoch, name.into())]
    }

    pub fn note_submitted(&mut self, name: String, now: Duration) {
        self.submitted_at.insert(name.into(), now);
    }

    pub fn note_acknowledged(&mut self, id: JobId, name: &[u8]) {
        self.count("jobs");
        self.acknowledged.push((id, name.into()));
    }

    pub fn recent_job(&self, age: usize) -> Option<JobId> {
        self.acknowledged.iter().rev().nth(age).map(|(id, _)| *id)
    }

    /// A recovery may lose what only the other controllers had.
    pub fn note_recovery(&mut self) {
        self.count("recoveries");
        self.acknowledged.clear();
    }

    pub fn newest_read(&self, epoch: u64) -> u64 {
        self.newest_read.get(&epoch).copied().unwrap_or(0)
    }

    pub fn note_read(&mut self, epoch: u64, newest: u64, horizon: u64) {
        self.require(newest >= horizon, || format!("a stale read had event {newest} of {horizon}"));
        self.newest_read.insert(epoch, self.newest_read(epoch).max(newest));
    }

    pub fn note_order(&mut self, worker: usize, fence: Fence) {
        let (leader, last) = ((fence.epoch, fence.term), self.obeyed.get(&worker).copied());
        self.require(last <= Some(leader), || format!("w{worker} obeyed a deposed leader"));
        self.obeyed.insert(worker, leader);
    }

    pub fn note_start(
        &mut self,
        id: AttemptId,
        plan: &JobLaunch,
        epoch: u64,
        (used, cpus): (u32, u32),
        now: Duration,
    ) {
        self.count("attempts");
        let is_first = self.started.insert((epoch, id));
        self.require(is_first, || format!("attempt {id} started twice"));
        self.require(used <= cpus, || format!("attempt {id} over-committed its worker"));
        if plan.spec.options.gpus_per_node().is_some() {
            self.count("attempts with GPUs");
        }
        if plan.spec.options.nodes().is_some() {
            self.count("attempts of parallel jobs");
        }
        if plan.spec.options.begin().is_some() {
            let waited = now - self.submitted_at[plan.spec.name()];
            self.shortest_delay =
                Some(self.shortest_delay.map_or(waited, |least| least.min(waited)));
        }
    }
}

impl Simulation {
    /// What has yet to happen, now that the faults have stopped.
    pub fn unfinished(&self) -> Option<String> {
        let running = || self.controllers.iter().filter(|controller| !controller.is_retired);
        let Some(live) = running().find_map(|controller| controller.leader_state()) else {
            let states =
                running().filter_map(|controller| Some(controller.process.as_ref()?.live.read()));
            let views = states.map(|live| {
                format!(
                    "{:?}",
                    (
                        &live.role,
                        live.applied,
                        Vec::from_iter(live.state.cluster().members().voters())
                    )
                )
            });
            return Some(format!("there is no leader: {}", Vec::from_iter(views).join(", ")));
        };
        let stored = live.state.snapshot();
        if let Some(job) = stored.jobs.by_id().values().find(|job| job.ended_at.is_none()) {
            return Some(format!(
                "job {} has not ended: {:?}",
                job.id,
                (&job.results, job.progress())
            ));
        }
        if !self.clients.iter().all(Client::is_idle) || !self.workers.iter().all(Worker::is_idle) {
            return Some("a client or a worker is still busy".into());
        }
        stored.cluster.members().by_id.iter().find_map(|(&id, member)| {
            let process = running().find(|other| other.id == id).and_then(|it| it.process.as_ref());
            let applied = process.map(|process| process.live.read_recursive().applied);
            (!member.votes || applied != Some(live.applied))
                .then(|| format!("{} has not caught up: {applied:?}", member.candidate.name))
        })
    }

    pub fn check_the_end(&mut self) {
        let running = self.controllers.iter().filter(|controller| !controller.is_retired);
        let leader = running.clone().find_map(|controller| controller.leader_state()).unwrap();
        let (checks, stored) = (&mut self.checks, leader.state.snapshot());
        for member in running.filter(|other| stored.cluster.members().by_id.contains_key(&other.id))
        {
            let live = member.process.as_ref().unwrap().live.read_recursive();
            checks
                .require(live.state.snapshot() == stored, || "replicas disagree at the end".into());
        }
        let is_free =
            leader.state.allocations().hosts.iter().all(|host| host.used == Default::default());
        checks.require(is_free, || "capacity has not come back".into());
        for (id, name) in std::mem::take(&mut checks.acknowledged) {
            let is_there = stored.jobs.by_id().get(&id).map_or_else(
                || checks.ended.get(&(self.epoch, name.clone())) == Some(&id),
                |job| job.spec.name() == name,
            );
            checks.require(is_there, || format!("the acknowledged job {id} is lost"));
        }
        // A controller that starts cannot tell a step of its clock from time that it was away.
        let restarts =
            [Fault::Crash, Fault::Blackout, Fault::Restart, Fault::Members, Fault::Recovery];
        if !restarts.iter().any(|fault| self.faults.contains(fault))
            && let Some(waited) = checks.shortest_delay
        {
            checks.count("start delays checked");
            checks
                .require(waited >= BEGIN_DELAY * 3 / 4, || format!("a job began after {waited:?}"));
        }
    }
}
