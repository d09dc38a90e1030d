//! Memory that changes after a job's submission: sizing by earlier jobs, growth after running out,
//! and more for a job that is running.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::account::Holding;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::HostState;
use xce_model::job::{AutoMem, JobOption, Options};
use xce_model::resources::{Resource, ResourceRequest, Resources};
use xce_model::shape::Shape;
use xce_model::units::Size;
use xce_model::{AttemptId, JobId, JobRef};
use xce_protocol::message::Action;

use super::State;

use crate::state::cluster::Rule;
use crate::state::jobs::{Attempt, Job, Status};

/// How many waiting jobs are sized again after one event. The oldest start first, and the others'
/// turn comes as these leave the queue, so a long queue costs no more than a short one.
const RESIZED_AT_ONCE: usize = 64;

impl State {
    /// Notes the peak of one task that has succeeded.
    pub(super) fn learn_peak(&mut self, id: JobId, peak: Size) {
        if peak == Size(0) || !self.cluster.follows(Rule::MemoryIsSized) {
            return;
        }
        let job = &self.jobs[id];
        self.accounts.note_peak(job, peak);
        if self.jobs.auto_sized().next().is_some() {
            self.resize_waiting(self.jobs.auto_sized_like(job).take(RESIZED_AT_ONCE).collect());
        }
    }

    /// Sizes some waiting jobs again, as they may have been sized for other hosts.
    pub(super) fn resize_oldest_waiting(&mut self) {
        self.resize_waiting(self.jobs.auto_sized().take(RESIZED_AT_ONCE).collect());
    }

    fn resize_waiting(&mut self, ids: Vec<JobId>) {
        for id in ids {
            self.update_auto_mem(id);
        }
    }

    pub(super) fn update_auto_mem(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let present = job.progress().map(|progress| progress.auto_mem);
        if let Some(size) = self.auto_mem(job).filter(|&size| Some(size) != present) {
            self.jobs.edit(id).progress_mut().auto_mem = size;
        }
    }

    /// What the job's `--mem auto` stands for now, if it has that and elements that wait.
    pub(super) fn auto_mem(&self, job: &Job) -> Option<Size> {
        let auto = job.spec.options.mem_auto()?;
        if Status::WAITING.iter().all(|&status| job.results.count(status) == 0) {
            return None;
        }
        let shape = job.shape(0);
        let wanted = auto.request(self.accounts.mem_estimate(job), self.first_guess(&shape));
        Some(self.obtainable_per_task(&shape, wanted))
    }

    /// A number for a job that has one, if its user's earlier jobs call for quite another.
    pub fn suggested_mem(&self, job: &Job) -> Option<Size> {
        let (asked, estimate) = (job.spec.options.mem()?, self.accounts.mem_estimate(job)?);
        let has_run_out = || job.results.completions().any(|(it, _)| it.is_out_of_memory());
        (estimate.0 <= asked.0 / 4 * 3 || (estimate > asked && has_run_out())).then_some(estimate)
    }

    /// The memory for a task of which nothing is known.
    fn first_guess(&self, shape: &Shape) -> Size {
        let default = self.conf().queue(&shape.queue).and_then(|queue| queue.default_mem);
        default.unwrap_or(Size(u64::from(shape.request.per_task.cpus) << 30))
    }

    /// As much of `wanted` for one task as the job's queue and hosts allow.
    fn obtainable_per_task(&self, shape: &Shape, wanted: Size) -> Size {
        let tasks = u64::from(shape.tasks().least_per_host());
        Size(self.obtainable_per_host(shape, Size(wanted.0.saturating_mul(tasks))).0 / tasks)
    }

    /// As much of `wanted` for one host's tasks as the job's queue and hosts allow.
    fn obtainable_per_host(&self, shape: &Shape, mut wanted: Size) -> Size {
        if let Some(most) = self.conf().queue(&shape.queue).and_then(|queue| queue.max_mem) {
            wanted = wanted.min(Size(most.0.saturating_mul(shape.tasks().least_per_host().into())));
        }
        let (allocations, mut largest) = (self.allocations(), None);
        // A job must not be sized so that it could never start.
        let hosts = shape.tasks().least_hosts().unwrap_or(shape.tasks().least_tasks());
        let everything = Holding::from(Resources { mem: Size(u64::MAX), ..Resources::default() });
        for breach in allocations.breaches(shape, &everything) {
            wanted = wanted.min(Size(breach.limit / u64::from(hosts)));
        }
        for host in allocations.hosts.iter().filter(|host| host.state != HostState::Gone) {
            if Some(host.offer.mem) > largest && allocations.request_on(shape, host).is_ok() {
                largest = Some(host.offer.mem);
            }
            if largest >= Some(wanted) {
                break;
            }
        }
        largest.map_or(wanted, |largest| largest.min(wanted))
    }

    /// The option that gives an element more memory than the attempt in which it ran out.
    pub(super) fn grown_mem(&self, job: &Job, index: u32, attempt: &Attempt) -> Option<JobOption> {
        let (options, shape) = (job.options_of(job.variant_of(index)), &*attempt.shape);
        let growth = options.mem_growth();
        if let Some(auto) = options.mem_auto() {
            let had = shape.request.per_task.mem;
            let least = self.obtainable_per_task(shape, auto.after_running_out(had, growth));
            return (least > had).then_some(JobOption::MemAuto(AutoMem { least, ..auto }));
        }
        if attempt.granted.resources.mem_limit().is_none() {
            return self.claim_after_giving_way(attempt);
        }
        let per_host = shape.request.per_host.mem_limit();
        let had = per_host.unwrap_or(shape.request.per_task.mem);
        let wanted = Size(had.0.saturating_mul(growth?.into()) / 100);
        let wanted = wanted.min(options.mem_ceiling().unwrap_or(wanted));
        let (grown, option): (_, fn(_) -> _) = match per_host {
            Some(_) => {
                (self.obtainable_per_host(shape, wanted), |it| JobOption::MemPerNode(Some(it)))
            }
            None => (self.obtainable_per_task(shape, wanted), JobOption::Mem),
        };
        (grown > had).then(|| option(grown))
    }

    /// A job that asked for no memory has broken no limit, so it does not fail for having made way.
    /// Its next attempt has a claim, or the same would happen again.
    fn claim_after_giving_way(&self, attempt: &Attempt) -> Option<JobOption> {
        let shape = &attempt.shape;
        if !shape.requeueable
            || shape.task_type.is_some()
            || !self.cluster.follows(Rule::MemoryIsSized)
        {
            return None;
        }
        let used = Size(attempt.peak_mem.0 / u64::from(shape.tasks().least_per_host()));
        let wanted = AutoMem::default().after_running_out(used, None).max(self.first_guess(shape));
        let least = self.obtainable_per_task(shape, wanted);
        (least > used).then_some(JobOption::MemAuto(AutoMem { least, most: None }))
    }

    /// The memory that each member of these running attempts would have under the new options.
    /// Fails unless all of it is free now.
    pub(super) fn plan_raise(
        &self,
        target: JobRef,
        running: &[AttemptId],
        options: &Options,
    ) -> Result<Vec<(AttemptId, Size)>, Fault> {
        let refuse = |why: String| Err(FaultKind::Conflict.because(format!("job {target} {why}")));
        let request = options.resource_request();
        let (mut raised, mut taken) = (Vec::new(), BTreeMap::<&str, u64>::new());
        let mut more_in_all = Holding::default();
        let attempts = running.iter().filter_map(|&whole| Some((whole, self.jobs.attempt(whole)?)));
        for (whole, attempt) in attempts {
            for member in &attempt.members {
                let (name, held) = (&member.host, member.grant.resources.mem);
                let host = &self.allocations().hosts[self.host_id(name)?];
                let wanted = match request.total(member.tasks, 1).mem {
                    ResourceRequest::ALL_MEMORY => host.offer.mem,
                    wanted => wanted,
                };
                if wanted < held {
                    return refuse(format!(
                        "is running with {held}, and its memory cannot be lowered"
                    ));
                }
                if member.is_unadopted || !self.understands(name, Action::SetMemory(wanted)) {
                    return refuse(format!(
                        "was started by an older release on {name}, so its memory cannot change"
                    ));
                }
                let (more, taken) = (Size(wanted.0 - held.0), taken.entry(name).or_default());
                let free = Size(host.used.free(&*host.offer, Resource::Mem) - *taken);
                if more > free {
                    return refuse(format!(
                        "would need {more} more on {name}, which has {free} free"
                    ));
                }
                *taken += more.0;
                // An exclusive job already counts for all of its host's memory.
                if !attempt.shape.request.exclusive {
                    more_in_all.resources.mem.0 += more.0;
                }
                if let Some(breach) =
                    self.allocations().breach(&attempt.shape, &more_in_all, self.out.now)
                {
                    return refuse(
                        self.allocations().explain_breach(&attempt.shape, &breach).reason.text,
                    );
                }
                raised.push((AttemptId { member: member.id, ..whole }, wanted));
            }
        }
        Ok(raised)
    }

    /// Gives a running member the memory that [`Self::plan_raise`] has found for it.
    pub(super) fn raise_mem(&mut self, id: AttemptId, mem: Size, options: &Options) {
        let attempt = self.jobs.edit_attempt(id);
        let (asked, request) =
            (options.resource_request(), &mut Arc::make_mut(&mut attempt.shape).request);
        (request.per_task.mem, request.per_host.mem) = (asked.per_task.mem, asked.per_host.mem);
        attempt.has_raised_mem = true;
        let Some(member) = attempt.member_mut(id.member) else { return };
        member.grant.resources.mem = mem;
        self.out.act(&member.host, id, Action::SetMemory(mem));
        let held = attempt.held();
        attempt.granted.resources.raise_to(&held);
        self.publish_member(id);
        self.settle_attempt(id.whole());
    }
}
