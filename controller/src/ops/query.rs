//! The `get` opcode. Listings of jobs are in `list.rs`.

use std::ops::Bound;
use std::sync::Arc;

use xce_model::cluster::ClusterInfo;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::HostState;
use xce_model::job::{
    AttemptInfo, Counts, Explanation, JobDetail, JobInfo, JobOption, JobSpec, JobState, MemberInfo,
    Reason,
};
use xce_model::limits::PAGE_ROWS;
use xce_model::{IndexSet, JobRef, Timestamp};
use xce_protocol::message::{Query, RELEASE, Reply};

use super::attempts::Attempts;
use super::{Action, Context, Handled};
use crate::commit::{Clock, LiveState, SharedScheduler};
use crate::shared::{Trigger, internal};
use crate::state::lookup::{check_element, no_such_job};
use crate::state::{Job, Status};

/// The attempts that `show` lists for one element, and the elements for a whole array.
const ATTEMPTS_SHOWN: u32 = 100;
const ELEMENTS_SHOWN: usize = 10;

/// A job, and the log index as of which it was read.
pub(super) struct Found {
    pub job: Arc<Job>,
    pub seen: u64,
}

impl Context<'_> {
    pub(super) fn query(&self, query: Query) -> Handled {
        let live = || self.shared.live.read();
        Ok(Action::Reply(match query {
            Query::Wait(target) => return self.wait(target),
            Query::Events { after, wait } => return self.events(after, wait),
            Query::Members { job, since } => return self.members(job, since),
            Query::LiveUsage { job, member, step } => return self.measure(job, member, step),
            Query::EndedCalls { job, among } => return self.await_calls(job, &among),
            Query::Changes { wait } => return self.changes(wait),
            Query::Jobs { filter, after, limit } => self.list(&filter, after, limit)?,
            Query::JobIds { filter, after } => self.list_ids(&filter, after)?,
            Query::Job(target) => Reply::Job(Box::new(self.detail(target)?)),
            Query::Results { job, after } => self.results(job, after)?,
            Query::Inputs(job) => self.inputs(job)?,
            Query::Why(target) => self.why(target)?,
            Query::Hosts { after } => self.hosts(after),
            Query::Claims => Reply::Claims(
                self.token
                    .as_ref()
                    .map(|token| token.claims.clone())
                    .ok_or_else(|| FaultKind::Invalid.because("there is no token"))?,
            ),
            Query::Apiservers => Reply::Apiservers(self.shared.apiservers.urls()),
            Query::Metrics => Reply::Metrics(Box::new(self.shared.metrics.read())),
            Query::HostShare => Reply::HostShare(super::slots::slots(&live())),
            Query::Usage(period) => self.usage(&period)?,
            Query::Accounts => {
                let (scheduler, now) = self.scheduler();
                Reply::Accounts(scheduler.read().accounts(now))
            }
            Query::Load { since, until } => {
                let live = live();
                let now = live.now(Clock::read());
                let recent = live.state.load_samples_until(now);
                drop(live);
                Reply::Load(
                    self.shared.read_history(|it| it.load(since..until, now, recent.as_ref()))?,
                )
            }
            Query::Queues => Reply::Queues(live().state.queue_rows()),
            Query::Resources => Reply::Resources(live().state.resource_rows()),
            Query::Reservations => {
                Reply::Reservations(live().state.cluster().settings.reservations().to_vec())
            }
            Query::Cluster => Reply::Cluster(Box::new(self.cluster(&live()))),
        }))
    }

    /// Why a job or an element is not running, if it is live and is not.
    pub(super) fn explain(&self, job: &Job, index: Option<u32>) -> Option<Explanation> {
        let index = index.or_else(|| job.nearest_to_starting())?;
        let (scheduler, now) = self.scheduler();
        if job.results.status(index) != Some(Status::Ready) || job.allowance() == 0 {
            return job.obstacle(index, now);
        }
        self.shared.external.reason(job.id).or_else(|| {
            let demand =
                self.shared.live.read().state.accounts().demand(job, job.variant_of(index))?;
            let diagnosis = scheduler.read().explain(&demand, now);
            Some(self.shared.live.read().explain_with_provisioners(&demand.shape, diagnosis))
        })
    }

    /// The scheduler and the cluster's time. Commits go on while the scheduler is read.
    fn scheduler(&self) -> (Arc<SharedScheduler>, Timestamp) {
        let live = self.shared.live.read();
        (live.scheduler.clone(), live.now(Clock::read()))
    }

    /// Finds a job in memory or in history.
    pub(super) fn find(&self, target: JobRef) -> Result<Found, Fault> {
        let live = self.shared.live.read();
        let (in_memory, seen) = (live.state.job(target.job).cloned(), live.applied.index);
        let once_existed = target.job <= live.state.jobs().table().last_id();
        drop(live);
        let job = match in_memory {
            None if once_existed => self.shared.read_history(|history| history.job(target.job))?,
            found => found,
        };
        let job = job.ok_or_else(|| match once_existed && target.job.0 > 0 {
            true => FaultKind::NotFound.because(format!("there is no job {target} in history")),
            false => no_such_job(target),
        })?;
        check_element(&job.results, target)?;
        Ok(Found { job, seen })
    }

    fn row(&self, job: &Job, index: Option<u32>) -> Result<JobInfo, Fault> {
        let Some(index) = index else { return Ok(job.info()) };
        let last = match job.results.completion(index) {
            Some(_) => {
                self.shared.read_history(|history| Attempts::new(history).latest(job, index))?
            }
            None => None,
        };
        Ok(job.element_info(index, last.as_ref()))
    }

    fn wait(&self, target: JobRef) -> Handled {
        let Found { job, seen } = self.find(target)?;
        let trigger = match target.index {
            None if job.ended_at.is_none() => Trigger::JobEnds(job.id),
            Some(index) if job.results.completion(index).is_none() => Trigger::JobChanges(job.id),
            _ => return Ok(Action::Reply(Reply::Ended(Box::new(self.row(&job, target.index)?)))),
        };
        Ok(Action::Park { trigger, seen })
    }

    fn why(&self, target: JobRef) -> Result<Reply, Fault> {
        let job = self.find(target)?.job;
        let row = self.row(&job, target.index)?;
        let element = target.index.or((!job.results.is_array()).then_some(0));
        let silence =
            element.and_then(|index| self.shared.live.read().state.silence_of(&job, index));
        let waits = silence.map(Into::into).or_else(|| self.explain(&job, target.index));
        let running = || Reason::new("running", format!("is running on {}", row.hosts.join(", ")));
        let mut explanation =
            waits.unwrap_or_else(|| row.reason.clone().unwrap_or_else(running).into());
        // The reason is that of an element which is not running, though the array is.
        let speaks_for = job
            .nearest_to_starting()
            .filter(|&index| job.results.status(index) != Some(Status::Running));
        if let (JobState::Running, None, Some(index)) = (row.state, target.index, speaks_for) {
            explanation.reason.text.insert_str(0, &format!("element {index} "));
        }
        Ok(Reply::Why { state: row.state, explanation })
    }

    fn detail(&self, target: JobRef) -> Result<JobDetail, Fault> {
        let job = self.find(target)?.job;
        let mut info = self.row(&job, target.index)?;
        if let Some(waits) = self.explain(&job, target.index) {
            info.reason = Some(waits.reason);
        }
        let element = target.index.or((!job.results.is_array()).then_some(0));
        let private = self.actor().is_ok_and(|actor| actor.may_manage(&job));
        let options = &job.spec.options;
        let checkpoints =
            options.checkpoint_signal().is_some() || options.checkpoint_dir().is_some();
        let mut attempts = self.attempts(&job, element)?;
        for attempt in attempts.iter_mut().filter(|_| !private) {
            attempt.account = None;
        }
        for attempt in attempts.iter_mut().rev().skip(usize::from(element.is_some())) {
            attempt.steps = Vec::new();
        }
        // An elastic job has a log for each member, and the first member's is the one shown.
        let first = attempts.last().and_then(|attempt| attempt.members.first());
        let writer = first.map(MemberInfo::output_owner).unwrap_or_default();
        let host =
            first.map(|member| &member.host).or(attempts.last().map(|attempt| &attempt.host));
        let host = host.cloned().unwrap_or_default();
        let paths = element.filter(|_| private).map(|index| job.paths(index, &host));
        let suggested_mem = self.shared.live.read().state.suggested_mem(&job);
        let now = self.shared.live.read().now(Clock::read());
        Ok(JobDetail {
            goodput: element.and_then(|index| job.goodput(index, &attempts, now)),
            info,
            spec: private.then(|| without_variables(&job.spec)),
            output: paths.map(|paths| paths.streams_of(writer)),
            checkpoint_dir: paths.filter(|_| checkpoints).map(|paths| paths.checkpoint_dir()),
            checkpoints: element.and_then(|index| job.notes(index)?.checkpoints),
            attempts,
            suggested_mem,
        })
    }

    fn attempts(&self, job: &Job, element: Option<u32>) -> Result<Vec<AttemptInfo>, Fault> {
        let notable = |statuses: &[Status]| {
            job.results.with_any(statuses.iter().copied()).into_iter().take(ELEMENTS_SHOWN)
        };
        let indexes: IndexSet = match element {
            Some(index) => IndexSet::from([index]),
            None => notable(&[Status::Failed])
                .chain(notable(&[Status::Running, Status::Suspended]))
                .collect(),
        };
        self.shared.read_history(|history| {
            let mut attempts = Vec::new();
            for index in indexes {
                let current = job.attempt(index).filter(|attempt| !attempt.is_prefetched());
                // History may have moved on since the job was read.
                let last_ended = job.attempts_made(index) - u32::from(current.is_some());
                let ended = Attempts::new(history).all(job, index, ATTEMPTS_SHOWN)?.into_iter();
                attempts.extend(ended.filter(|attempt| attempt.number <= last_ended));
                attempts.extend(current.map(|attempt| attempt.info(job.reference(index).index)));
            }
            Ok(attempts)
        })
    }

    fn events(&self, after: Option<u64>, wait: bool) -> Handled {
        let live = self.shared.live.read();
        let (newest, seen) = (live.state.last_event(), live.applied.index);
        drop(live);
        let events = match after {
            Some(after) if after < newest => {
                self.shared.history.events(after, PAGE_ROWS as usize).map_err(internal)?
            }
            Some(_) if wait => return Ok(Action::Park { trigger: Trigger::Anything, seen }),
            _ => Vec::new(),
        };
        let cursor = events.last().map_or(newest, |event| event.sequence);
        Ok(Action::Reply(Reply::Events { events, cursor, newest: newest.max(cursor) }))
    }

    fn hosts(&self, after: Option<String>) -> Reply {
        let live = self.shared.live.read();
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut hosts = live.state.hosts().by_name().range((start, Bound::Unbounded));
        let page = hosts.by_ref().take(PAGE_ROWS as usize);
        let mut rows =
            Vec::from_iter(page.filter_map(|(name, host)| live.state.host_row(name, host)));
        self.shared.workers.add_gpu_readings(&mut rows);
        Reply::Hosts { rows, more: hosts.next().is_some() }
    }

    fn cluster(&self, live: &LiveState) -> ClusterInfo {
        let state = &live.state;
        let leader = live.candidates.iter().find(|candidate| candidate.role == "leader");
        let hosts = || state.allocations().hosts.iter();
        let up =
            || hosts().filter(|host| !matches!(host.state, HostState::Gone | HostState::Unavail));
        let mut counts = Counts::default();
        for queue in state.queue_rows() {
            counts += queue.counts;
        }
        ClusterInfo {
            id: format!("{:032x}", self.shared.keyring().authority.cluster_id()),
            version: RELEASE.into(),
            leader: leader.map(|leader| leader.name.clone()).unwrap_or_default(),
            term: live.applied.term,
            candidates: live.candidates.clone(),
            timing: state.conf().timing,
            scheduler: self.shared.external.name(),
            hosts: state.hosts().by_name().len() as u32,
            hosts_ok: hosts().filter(|host| host.state == HostState::Ok).count() as u32,
            cpus: up().map(|host| u64::from(host.offer.cpus)).sum(),
            cpus_used: up().map(|host| u64::from(host.used.resources.cpus)).sum(),
            counts,
            level: state.cluster().level(),
            replacing_ca_since: state.cluster().trust.open_ca_replacement().map(|it| it.at),
        }
    }
}

/// Variables and inputs may hold secrets, which should not land on a screen.
fn without_variables(spec: &JobSpec) -> JobSpec {
    let mut spec = spec.clone();
    spec.options.retain(|option| {
        !matches!(option, JobOption::Env(_) | JobOption::Input(_) | JobOption::Inputs(_))
    });
    spec
}
