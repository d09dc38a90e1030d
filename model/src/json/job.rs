//! The JSON views of jobs, their requests and their attempts.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::view::{Amount, Bytes, Seconds, Time, ToJson};
use crate::gpu::GpuUse;
use crate::job::paths::Destination;
use crate::job::{
    AttemptInfo, Condition, Counts, Exit, FlowStepInfo, JobDetail, JobInfo, JobOption, JobSpec,
    JobState, Layout, MemberInfo, Reason,
};
use crate::units::{Gpus, Size};
use crate::{JobRef, indexes, is_own_view};

/// The exit code of a job that ended by itself. One that XCE stopped has none, whatever its
/// process returned on the way out.
pub fn own_exit_code(exit: Option<Exit>, reason: Option<&Reason>) -> Option<u8> {
    let is_own = |reason: &Reason| matches!(&*reason.code, "exit" | "signal" | "cached");
    exit?.code().filter(|_| reason.is_none_or(is_own))
}

pub(super) fn signal_number(exit: Option<Exit>) -> Option<u8> {
    exit?.signal().map(|signal| signal.0)
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "State", extend("enum" = JobState::ALL.map(JobState::name)))]
pub struct StateName(&'static str);

impl ToJson for JobState {
    type View<'a> = StateName;

    fn view(&self) -> StateName {
        StateName(self.name())
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "JobId")]
pub struct JobIdView {
    id: u64,
    index: Option<u32>,
}

impl ToJson for JobRef {
    type View<'a> = JobIdView;

    fn view(&self) -> Self::View<'_> {
        JobIdView { id: self.job.0, index: self.index }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Reason")]
pub struct ReasonView<'a> {
    code: &'a str,
    text: &'a str,
}

impl ToJson for Reason {
    type View<'a> = ReasonView<'a>;

    fn view(&self) -> Self::View<'_> {
        ReasonView { code: &self.code, text: &self.text }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Counts")]
pub struct CountsView {
    pending: u64,
    held: u64,
    running: u64,
    suspended: u64,
    done: u64,
    failed: u64,
    cancelled: u64,
}

impl ToJson for Counts {
    type View<'a> = CountsView;

    fn view(&self) -> Self::View<'_> {
        CountsView {
            pending: self[JobState::Pending],
            held: self[JobState::Held],
            running: self[JobState::Running],
            suspended: self[JobState::Suspended],
            done: self[JobState::Done],
            failed: self[JobState::Failed],
            cancelled: self[JobState::Cancelled],
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Exit")]
pub struct ExitView {
    exit_code: Option<u8>,
    signal: Option<u8>,
}

impl ToJson for Exit {
    type View<'a> = ExitView;

    fn view(&self) -> Self::View<'_> {
        ExitView { exit_code: self.code(), signal: signal_number(Some(*self)) }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Step")]
pub struct StepView<'a> {
    id: u64,
    name: Cow<'a, str>,
    steps: u32,
    after: Vec<u64>,
}

impl ToJson for FlowStepInfo {
    type View<'a> = StepView<'a>;

    fn view(&self) -> Self::View<'_> {
        StepView {
            id: self.run().0,
            name: self.flow_name.view(),
            steps: self.stages.iter().map(|stage| stage.steps).sum::<u32>().max(self.flow.steps),
            after: self.after.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Job")]
pub struct JobView<'a> {
    id: u64,
    index: Option<u32>,
    name: Cow<'a, str>,
    user: &'a str,
    queue: &'a str,
    state: StateName,
    exit_code: Option<u8>,
    signal: Option<u8>,
    reason: Option<ReasonView<'a>>,
    attempt: u32,
    hosts: &'a [String],
    submitted_at: Time,
    started_at: Option<Time>,
    ended_at: Option<Time>,
    counts: Option<CountsView>,
    cpus: u32,
    mem: Option<Bytes>,
    gpus: Amount,
    time_limit: Option<Seconds>,
    priority: i32,
    post_exec: Option<ExitView>,
    flow: Option<StepView<'a>>,
}

impl ToJson for JobInfo {
    type View<'a> = JobView<'a>;

    fn view(&self) -> Self::View<'_> {
        JobView {
            id: self.id.0,
            index: self.index,
            name: self.name.view(),
            user: &self.user,
            queue: &self.queue,
            state: self.state.view(),
            exit_code: own_exit_code(self.exit, self.reason.as_ref()),
            signal: signal_number(self.exit),
            reason: self.reason.view(),
            attempt: self.attempt,
            hosts: &self.hosts,
            submitted_at: self.submitted_at.view(),
            started_at: self.started_at.view(),
            ended_at: self.ended_at.view(),
            counts: self.counts.view(),
            cpus: self.cpus,
            mem: self.mem.view(),
            gpus: self.gpus.view(),
            time_limit: self.time_limit.view(),
            priority: self.priority,
            post_exec: self.post_exec.view(),
            flow: self.step.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "JobDetail")]
pub struct JobDetailView<'a> {
    #[serde(flatten)]
    job: JobView<'a>,
    #[serde(flatten)]
    request: RequestView<'a>,
    stdout: Option<Cow<'a, str>>,
    stderr: Option<Cow<'a, str>>,
    checkpoint_dir: Option<Cow<'a, str>>,
    checkpoints: u32,
    checkpointed_at: Option<Time>,
    attempts: Vec<AttemptView<'a>>,
    suggested_mem: Option<Bytes>,
    goodput: Option<GoodputView>,
}

impl ToJson for JobDetail {
    type View<'a> = JobDetailView<'a>;

    fn view(&self) -> Self::View<'_> {
        let output = self.output.as_ref();
        JobDetailView {
            job: self.info.view(),
            request: RequestView::new(self.spec.as_ref()),
            stdout: output.and_then(|[stdout, _]| path(stdout)),
            stderr: output.and_then(|[stdout, stderr]| match stderr {
                Destination::WithStdout => path(stdout),
                _ => path(stderr),
            }),
            checkpoint_dir: self.checkpoint_dir.view(),
            checkpoints: self.checkpoints.map_or(0, |taken| taken.count),
            checkpointed_at: self.checkpoints.map(|taken| taken.last_at.view()),
            attempts: self.attempts.view(),
            suggested_mem: self.suggested_mem.view(),
            goodput: self.goodput.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Goodput")]
pub struct GoodputView {
    /// The useful share of the job's time, from 0 to 1
    share: Option<f64>,
    useful: Seconds,
    waiting: Seconds,
    restarting: Seconds,
    lost_work: Seconds,
}

impl ToJson for crate::job::Goodput {
    type View<'a> = GoodputView;

    fn view(&self) -> GoodputView {
        let [useful, waiting, restarting, lost_work] = self.parts().map(|part| part.view());
        GoodputView { share: self.share(), useful, waiting, restarting, lost_work }
    }
}

fn path(destination: &Destination) -> Option<Cow<'_, str>> {
    match destination {
        Destination::File { path, .. } => Some(path.view()),
        _ => None,
    }
}

// Every field is null for a reader who may not see the request.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Request")]
struct RequestView<'a> {
    command: Option<Vec<Cow<'a, str>>>,
    script: Option<Cow<'a, str>>,
    function: Option<String>,
    image: Option<Cow<'a, str>>,
    cwd: Option<Cow<'a, str>>,
    array: Option<String>,
    throttle: Option<u32>,
    elastic: Option<bool>,
    r#type: Option<&'a str>,
    resources: Option<BTreeMap<String, u64>>,
    require: Option<Vec<String>>,
    dependencies: Option<Vec<DependencyView>>,
    retries: Option<u32>,
    account: Option<Cow<'a, str>>,
    comment: Option<Cow<'a, str>>,
    options: Option<Vec<String>>,
}

impl<'a> RequestView<'a> {
    fn new(spec: Option<&'a JobSpec>) -> Self {
        let options = spec.map(|spec| &spec.options);
        let array = options.and_then(|options| options.array());
        Self {
            command: spec.map(|spec| spec.command.iter().map(ToJson::view).collect()),
            script: spec.and_then(|spec| spec.script.as_ref()).map(ToJson::view),
            function: options.and_then(|options| options.function()).map(ToString::to_string),
            image: options.and_then(|options| options.image()).map(ToJson::view),
            cwd: options.and_then(|options| options.cwd()).map(ToJson::view),
            array: array.map(|array| indexes::format(&array.indexes, usize::MAX)),
            throttle: array.and_then(|array| array.throttle),
            elastic: options
                .map(|it| Layout::of(it).ok().flatten().is_some_and(Layout::is_elastic)),
            r#type: options.and_then(|options| options.task_type()),
            resources: options.map(|options| {
                options.resources().chain(options.job_resources()).cloned().collect()
            }),
            require: options.map(|it| it.requirements().map(ToString::to_string).collect()),
            dependencies: options.map(|it| it.dependencies().map(DependencyView::new).collect()),
            retries: options.map(|options| options.retries().unwrap_or(0)),
            account: options.and_then(|options| options.account()).map(ToJson::view),
            comment: options.and_then(|options| options.comment()).map(ToJson::view),
            options: options.map(|options| options.iter().filter_map(flag).collect()),
        }
    }
}

fn flag(option: &JobOption) -> Option<String> {
    Some(match option.spelling()? {
        (name, Some(value)) => format!("--{name}={value}"),
        (name, None) => format!("--{name}"),
    })
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Dependency")]
struct DependencyView {
    #[serde(flatten)]
    job: JobIdView,
    condition: &'static str,
}

impl DependencyView {
    fn new((condition, job): (Condition, JobRef)) -> Self {
        Self { job: job.view(), condition: condition.option_name() }
    }
}

/// A job that has no id yet, as a submit hook sees it. `mem` and `gpus` are what was asked for each
/// task or for each host, so that a hook's limit holds for both ways of asking.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Submission")]
pub struct SubmissionView<'a> {
    #[serde(flatten)]
    request: RequestView<'a>,
    user: &'a str,
    name: String,
    queue: &'a str,
    cpus: Option<u32>,
    mem: Option<Bytes>,
    gpus: Option<Amount>,
    time_limit: Option<Seconds>,
    priority: Option<i32>,
    tasks: Option<u32>,
    exclusive: bool,
}

impl<'a> SubmissionView<'a> {
    /// What a hook sees for `--mem-per-node all`, and for `--mem auto` without a `MAX`. One
    /// pebibyte is above any limit, and is still exact in a shell's arithmetic and in floating
    /// point.
    pub const ALL_MEMORY: Size = Size(1 << 50);

    pub fn new(user: &'a str, default_queue: &'a str, spec: &'a JobSpec) -> Self {
        let options = &spec.options;
        let per_host = options.mem_per_node().map(|mem| mem.unwrap_or(Self::ALL_MEMORY));
        let implied_gpus = options.gpu_filter().map(|_| options.gpus_per_task());
        let auto = options.mem_auto().map(|auto| auto.most.unwrap_or(Self::ALL_MEMORY));
        Self {
            request: RequestView::new(Some(spec)),
            user,
            name: spec.name().view().into_owned(),
            queue: options.queue().unwrap_or(default_queue),
            cpus: options.cpus(),
            mem: options.mem().or(auto).or(per_host).view(),
            gpus: options
                .gpus()
                .or(options.gpus_per_node().map(Gpus::whole))
                .or(implied_gpus)
                .view(),
            time_limit: options.time().view(),
            priority: options.priority(),
            tasks: Layout::of(options).ok().flatten().map(Layout::most_tasks),
            exclusive: options.has(JobOption::Exclusive),
        }
    }
}

is_own_view!(SubmissionView<'_>);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Attempt")]
pub struct AttemptView<'a> {
    index: Option<u32>,
    attempt: u32,
    host: &'a str,
    cpus: u32,
    mem: Option<Bytes>,
    gpus: &'a [String],
    started_at: Time,
    ended_at: Option<Time>,
    exit_code: Option<u8>,
    signal: Option<u8>,
    reason: Option<ReasonView<'a>>,
    run_time: Option<Seconds>,
    cpu_time: Option<Seconds>,
    peak_mem: Option<Bytes>,
    /// The share of the time in which the attempt's GPUs were busy, from 0 to 1
    gpu_utilisation: Option<f64>,
    gpu_peak_mem: Option<Bytes>,
    /// Joules
    gpu_energy: Option<f64>,
    queue: Option<&'a str>,
    account: Option<Cow<'a, str>>,
    post_exec: Option<ExitView>,
    members: Vec<MemberView<'a>>,
    first_failure: Option<FirstFailureView<'a>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FirstFailure")]
struct FirstFailureView<'a> {
    host: &'a str,
    text: &'a str,
}

impl ToJson for AttemptInfo {
    type View<'a> = AttemptView<'a>;

    fn view(&self) -> Self::View<'_> {
        let outcome = self.outcome.as_ref();
        let exit = outcome.and_then(|outcome| outcome.exit);
        let gpu_use = outcome.and_then(|outcome| outcome.gpu_use.as_deref());
        AttemptView {
            index: self.index,
            attempt: self.number,
            host: &self.host,
            cpus: self.cpus,
            mem: self.mem.view(),
            gpus: &self.gpus,
            started_at: self.started_at.view(),
            ended_at: outcome.map(|outcome| outcome.ended_at.view()),
            exit_code: own_exit_code(exit, self.reason.as_ref()),
            signal: signal_number(exit),
            reason: self.reason.view(),
            run_time: outcome.map(|outcome| outcome.run_time.view()),
            cpu_time: outcome.map(|outcome| outcome.cpu_time.view()),
            peak_mem: outcome.map(|outcome| outcome.peak_mem.view()),
            gpu_utilisation: gpu_use.and_then(GpuUse::utilisation),
            gpu_peak_mem: gpu_use.map(|it| it.peak_mem.view()),
            queue: Some(self.queue.as_str()).filter(|queue| !queue.is_empty()),
            account: self.account.view(),
            gpu_energy: gpu_use.filter(|it| it.millijoules > 0).map(GpuUse::joules),
            post_exec: outcome.and_then(|outcome| outcome.post_exec.view()),
            members: self.members.view(),
            first_failure: self
                .first_failure
                .as_deref()
                .map(|it| FirstFailureView { host: &it.host, text: &it.text }),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Member")]
pub struct MemberView<'a> {
    member: u32,
    host: &'a str,
    rank: u32,
    generation: u32,
    slots: u32,
    gpus: &'a [String],
    exit_code: Option<u8>,
    signal: Option<u8>,
    reason: Option<ReasonView<'a>>,
    cpus: u32,
    started_at: Time,
    run_time: Option<Seconds>,
}

impl ToJson for MemberInfo {
    type View<'a> = MemberView<'a>;

    fn view(&self) -> Self::View<'_> {
        MemberView {
            member: self.id,
            host: &self.host,
            rank: self.rank,
            generation: self.generation,
            slots: self.slots,
            gpus: &self.gpus,
            exit_code: own_exit_code(self.exit, self.reason.as_ref()),
            signal: signal_number(self.exit),
            reason: self.reason.view(),
            cpus: self.cpus,
            started_at: self.started_at.view(),
            run_time: self.run_time.view(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_was_stopped_has_no_exit_code() {
        let code = |reason| own_exit_code(Some(Exit::Code(0)), Some(&Reason::new(reason, "")));
        assert_eq!((code("exit"), code("time_limit")), (Some(0), None));
    }
}
