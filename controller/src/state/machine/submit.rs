//! Accepting jobs: all of a submission, or none of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use xce_model::cluster::QueueConf;
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{FlowId, JobOption, JobSpec, Layout, Options, require_runtime};
use xce_model::scheduler_interface::{Demand, DemandId};
use xce_model::text::{printable, suggestion};
use xce_model::{BString, IndexSet, JobId, Timestamp, invalid};
use xce_protocol::codec;
use xce_protocol::message::RequestKey;

use super::State;
use crate::state::cluster::Rule;
use crate::state::command::SubmitCommand;
use crate::state::digest::Digest;
use crate::state::jobs::{Job, bytes_of_waits, check_bytes_of_waits};
use crate::state::user_records::Receipt;

/// A submission that has passed every check.
#[derive(Default)]
struct Accepted {
    /// An id for each job in the request. A known `--key` gives the id of the earlier job.
    ids: Vec<JobId>,
    jobs: Vec<Job>,
    keys: BTreeMap<BString, (JobId, Digest)>,
}

/// What would become of a submission of one job.
pub enum Preview {
    /// The submission has been made before, and would change nothing.
    Repeat,
    /// The job would wait for something other than resources.
    Waits(Box<Job>),
    /// The given elements of the job would wait only for resources.
    Demands(Demand, IndexSet),
}

impl State {
    pub(super) fn submit(&mut self, submit: SubmitCommand) -> Result<Receipt, Fault> {
        let (user, now) = (&submit.user, self.out.now);
        if let Some(receipt) = self.accounts.keys.receipt(user, submit.key)? {
            return Ok(receipt);
        }
        let accepted = self.accept(&submit, now)?;
        let mut starts_now = None;
        if let Some(job) = accepted.jobs.first().filter(|_| !submit.placements.is_empty()) {
            starts_now = self.can_start(job, &submit.placements).then_some(job.id);
        }
        let must_start = accepted.jobs.iter().any(|job| job.spec.options.has(JobOption::Now));
        if must_start && starts_now.is_none() {
            return Err(FaultKind::Again.because("the cluster has just changed"));
        }

        for (key, (job, request)) in accepted.keys {
            self.accounts.keys.name(user, key, job, request);
        }
        let first = accepted.jobs.first().map(|job| job.id);
        for job in accepted.jobs {
            let (id, queue) = (job.id, job.queue().into());
            self.out.event(EventKind::Submitted { job: id.into(), user: user.clone(), queue });
            self.accounts.quotas.add(&job);
            self.jobs.add(job, &submit.environment);
            let unsatisfiable = self.jobs.review_waits(id, &submit.from_history);
            self.end_unsatisfiable(unsatisfiable);
        }
        if let Some(first) = first {
            self.jobs.announce_stage(first);
        }
        if let Some(job) = starts_now {
            self.jobs.edit(job).unblock(now);
            // The placements have been checked. Were one refused, its element would only wait.
            let _ = self.start(DemandId { job, variant: 0 }, submit.placements);
        }
        let receipt = Receipt::Submitted(accepted.ids);
        self.accounts.keys.remember(user, submit.key, &receipt, now);
        Ok(receipt)
    }

    pub fn has_answered(&self, user: &str, key: RequestKey) -> bool {
        !matches!(self.accounts.keys.receipt(user, key), Ok(None))
    }

    pub fn preview(&self, submit: &SubmitCommand, now: Timestamp) -> Result<Preview, Fault> {
        if self.accounts.keys.receipt(&submit.user, submit.key)?.is_some() {
            return Ok(Preview::Repeat);
        }
        let Some(mut job) = self.accept(submit, now)?.jobs.pop() else {
            return Ok(Preview::Repeat);
        };
        job.waits.retain(|wait| !self.jobs.is_met(wait, &submit.from_history));
        job.unblock(now);
        Ok(match self.accounts.demand(&job, 0) {
            Some(demand) => Preview::Demands(demand, job.ready(0)),
            None => Preview::Waits(Box::new(job)),
        })
    }

    fn accept(&self, submit: &SubmitCommand, now: Timestamp) -> Result<Accepted, Fault> {
        let mut accepted = Accepted::default();
        let flow = FlowId {
            first: JobId(self.jobs.table().last_id().0 + 1),
            steps: submit.jobs.len() as u32,
        };
        let stages = self.jobs.stages_with(flow, &submit.jobs, &submit.user)?;
        let is_known = self.jobs.environment(submit.environment_id).is_some();
        let mut new_bytes = if is_known { 0 } else { submit.environment.variables.byte_len() };
        let (mut all_wait_bytes, mut last_id) = (0, self.jobs.table().last_id());
        for (spec, position) in submit.jobs.iter().zip(0..) {
            let id = JobId(last_id.0 + 1);
            if let Some(key) = spec.options.key() {
                let unamended = submit.unamended.get(&position).copied();
                let request = unamended.unwrap_or_else(|| request_digest(spec));
                let earlier = accepted.keys.get(key).copied();
                match earlier.or_else(|| self.accounts.keys.job_named(&submit.user, key)) {
                    Some((job, same)) if same == request => {
                        accepted.ids.push(job);
                        continue;
                    }
                    Some((job, _)) => {
                        let key = printable(key);
                        let text = format!(
                            "the key \"{key}\" belongs to job {job}, which was another request"
                        );
                        return Err(FaultKind::Conflict.because(text));
                    }
                    None => accepted.keys.insert(key.clone(), (id, request)),
                };
            }
            let spec = self.complete(spec, submit)?;
            let mut job = Job::new(id, &submit.user, spec, submit.environment_id, now);
            let elements = job.results.shown_as(&[]);
            let wait_bytes = bytes_of_waits(&job, &elements);
            all_wait_bytes += wait_bytes;
            if self.cluster.follows(Rule::DependenciesAreLimited) {
                check_bytes_of_waits(all_wait_bytes)?;
                new_bytes += wait_bytes as usize;
            }
            job.waits = self.jobs.waits_for(&job, &elements, &submit.from_history)?.into();
            job.join_flow(flow, &stages);
            if let Some(size) = self.auto_mem(&job) {
                job.progress_mut().auto_mem = size;
            }
            let (spec_bytes, level) = encoded_size(&job.spec);
            (job.bytes, job.level) = ((spec_bytes + std::mem::take(&mut new_bytes)) as u32, level);
            last_id = job.last_id();
            accepted.ids.push(id);
            accepted.jobs.push(job);
        }
        self.accounts.keys.check_room(&submit.user, self.cluster.conf().users.max_pending_size)?;
        self.accounts.quotas.check(&accepted.jobs, &self.cluster.conf().users)?;
        Ok(accepted)
    }

    /// Fills in the account, the queue and its defaults, and holds the job to their limits.
    fn complete(&self, spec: &JobSpec, submit: &SubmitCommand) -> Result<Arc<JobSpec>, Fault> {
        let mut spec = spec.clone();
        self.assign_account(&mut spec.options, &submit.user, &submit.affiliation)?;
        self.fit_to_queues(&mut spec.options, &submit.user)?;
        require_runtime(&mut spec.options, &self.cluster.conf().containers)?;
        Ok(Arc::new(spec))
    }

    /// The checks that a new job and an updated one both pass.
    pub(super) fn fit_to_cluster(
        &self,
        options: &mut Options,
        queue: &QueueConf,
        user: &str,
    ) -> Result<(), Fault> {
        queue.fit(options)?;
        self.default_to_quick_restart(options);
        self.check_within_limits(user, options)?;
        for address in options.notify_to().unwrap_or_default() {
            self.conf().notify.check_recipient(user, address)?;
        }
        let topology = &self.conf().topology;
        if let Some(level) =
            options.within().filter(|level| topology.iter().all(|known| known != level))
        {
            let levels = if topology.is_empty() { "none".into() } else { topology.join(", ") };
            return Err(invalid!(
                "--within: {level} is not a level of the cluster's topology, which has {levels}"
            )
            .into());
        }
        let mut per_job = options.job_resources().map(|(name, _)| name);
        if let Some(name) = per_job.find(|name| !self.allocations().is_shared(name))
            && Layout::of(options)?.is_some()
        {
            let near = suggestion(name, self.conf().resources.iter().map(|it| it.name.as_str()));
            return Err(invalid!(
                "--resource-per-job: {name} is not a resource that the cluster's hosts share{near}"
            )
            .into());
        }
        Ok(())
    }
}

/// How many bytes a value takes, and the level that a worker needs to read it, or 0.
pub(super) fn encoded_size(value: &impl Serialize) -> (usize, u16) {
    let mut bytes = Vec::with_capacity(256);
    let newest = codec::encode_noting_level(value, &mut bytes);
    (bytes.len(), newest.map_or(0, |addition| addition.level))
}

/// The digest that tells a repeat of a `--key` from another request. It leaves out the environment,
/// which differs from shell to shell, and the order of options.
pub fn request_digest(spec: &JobSpec) -> Digest {
    let mut options: Vec<_> = spec.options.iter().map(codec::encode).collect();
    options.sort();
    Digest::of(&(&spec.command, &spec.script, options))
}
