//! Runs of workflows: submitting a graph, and seeing its steps together.

use std::borrow::Cow;
use std::collections::BTreeSet;

use bstr::BString;
use schemars::JsonSchema;
use serde::Serialize;
use xce_model::job::{Counts, FlowId, FlowStep, JobInfo, JobOption, JobSpec, JobState, Submitted};
use xce_model::json::{CountsView, JobView, StateName, Time, ToJson};
use xce_model::limits::PAGE_ROWS;
use xce_model::{JobId, Timestamp, invalid};
use xce_protocol::message::Filter;

use crate::{Client, Pending, Result};

/// Jobs that wait for each other, to be submitted in one step.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    pub name: BString,
    /// Whether other steps go on after a failure. If not, the first failure cancels every step that
    /// has not started.
    pub keep_going: bool,
    /// The steps, each with the positions of the earlier steps that must be done first.
    pub steps: Vec<(JobSpec, Vec<u32>)>,
    /// Whether the last step is a planner, which submits the run's next stage.
    pub ends_with_planner: bool,
    /// The planner that submits this graph, as the next stage of the planner's run.
    pub planned_by: Option<JobId>,
}

/// One run of a workflow, as it was when it was fetched.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flow {
    /// The run's first stage.
    pub id: FlowId,
    pub name: BString,
    /// The steps of all stages, by id. Each step comes after those that it waits for.
    pub steps: Vec<JobInfo>,
}

impl Graph {
    /// The steps as the jobs of one submission.
    pub fn into_jobs(self) -> Vec<JobSpec> {
        let Graph { name, keep_going, steps, ends_with_planner, planned_by } = self;
        let count = steps.len();
        let as_step = |(position, (mut job, after)): (usize, (JobSpec, _))| {
            job.options.set(JobOption::FlowStep(Box::new(FlowStep {
                flow_name: name.clone(),
                after,
                keep_going,
                is_planner: ends_with_planner && position + 1 == count,
                planned_by,
                ..FlowStep::default()
            })));
            job
        };
        steps.into_iter().enumerate().map(as_step).collect()
    }
}

impl Client {
    /// Submits all of the steps or none. The first step's id is the run's id.
    pub fn submit_graph(&self, graph: Graph) -> Pending<Submitted> {
        self.submit(graph.into_jobs())
    }

    /// The run that this job is a step of.
    pub fn flow(&self, job: JobId) -> Result<Flow> {
        let step = self.job(job.into()).wait()?.info.step;
        let step = step.ok_or_else(|| invalid!("job {job} is not a step of a workflow"))?;
        let mut stages = if step.stages.is_empty() { vec![step.flow] } else { step.stages };
        let (id, mut steps, mut fetched) = (stages[0], Vec::<JobInfo>::new(), 0);
        while let Some(stage) = stages.get(fetched) {
            let ids: Vec<_> = stage.jobs().map(Into::into).collect();
            for some in ids.chunks(PAGE_ROWS as usize) {
                for page in self.jobs(Filter { jobs: some.into(), ..Filter::default() }) {
                    steps.extend(page?);
                }
            }
            fetched += 1;
            // A stage's planner is its last step, and learns of the next stage before it ends.
            if let Some(planner) = steps.last().and_then(|last| last.step.as_ref()) {
                stages.extend(planner.stages.iter().skip(stages.len()));
            }
        }
        Ok(Flow { id, name: step.flow_name, steps })
    }
}

impl Flow {
    /// Where a job is among the steps.
    pub fn position(&self, job: JobId) -> Option<usize> {
        self.steps.binary_search_by_key(&job, |step| step.id).ok()
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for step in self.steps.iter() {
            counts[step.state] += 1;
        }
        counts
    }

    pub fn submitted_at(&self) -> Timestamp {
        self.steps.first().map(|step| step.submitted_at).unwrap_or_default()
    }

    /// When the last step ended, or `None` while any step has not.
    pub fn ended_at(&self) -> Option<Timestamp> {
        self.steps.iter().try_fold(self.submitted_at(), |last, step| Some(last.max(step.ended_at?)))
    }

    /// The steps that this one waits or waited for.
    pub fn before<'a>(&'a self, step: &'a JobInfo) -> impl Iterator<Item = &'a JobInfo> {
        let ids = step.step.iter().flat_map(|place| &place.after);
        ids.filter_map(|&id| self.steps.get(self.position(id)?))
    }

    /// When all that a step waits for was done, so that it lacked only resources.
    pub fn ready_at(&self, step: &JobInfo) -> Option<Timestamp> {
        self.before(step).try_fold(step.submitted_at, |latest, other| {
            Some(latest.max(other.ended_at.filter(|_| other.state == JobState::Done)?))
        })
    }

    /// The chain that set the run's length, in order: the last step to end, the step that made
    /// that one ready, and so on back to the start.
    pub fn critical_path(&self) -> Vec<JobId> {
        fn last<'a>(steps: impl Iterator<Item = &'a JobInfo>) -> Option<&'a JobInfo> {
            let started = steps.filter(|step| step.started_at.is_some());
            started.max_by_key(|step| (step.ended_at.is_none(), step.ended_at, step.id))
        }
        let chain = std::iter::successors(last(self.steps.iter()), |step| last(self.before(step)));
        let mut path: Vec<_> = chain.map(|step| step.id).take(self.steps.len()).collect();
        path.reverse();
        path
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Flow")]
pub struct FlowView<'a> {
    id: u64,
    name: Cow<'a, str>,
    state: StateName,
    counts: CountsView,
    submitted_at: Time,
    ended_at: Option<Time>,
    steps: Vec<FlowStepView<'a>>,
}

impl ToJson for Flow {
    type View<'a> = FlowView<'a>;

    fn view(&self) -> Self::View<'_> {
        let critical = BTreeSet::from_iter(self.critical_path());
        let steps = self.steps.iter().map(|step| FlowStepView {
            job: step.view(),
            ready_at: self.ready_at(step).view(),
            critical: critical.contains(&step.id),
        });
        FlowView {
            id: self.id.first.0,
            name: self.name.view(),
            state: self.counts().overall().view(),
            counts: self.counts().view(),
            submitted_at: self.submitted_at().view(),
            ended_at: self.ended_at().view(),
            steps: steps.collect(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FlowStep")]
struct FlowStepView<'a> {
    #[serde(flatten)]
    job: JobView<'a>,
    ready_at: Option<Time>,
    critical: bool,
}
