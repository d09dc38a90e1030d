//! The JSON views of the replies to requests about jobs.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::job::{JobIdView, ReasonView, StateName};
use super::view::{Bytes, Seconds, Time, ToJson};
use crate::fault::Fault;
use crate::job::{CallResult, Controlled, Explanation, Fact, JobState, Roster, Submitted};
use crate::metrics::LiveUsage;
use crate::{JobRef, is_own_view};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Submitted")]
pub struct SubmittedView<'a> {
    id: Option<u64>,
    ids: Vec<u64>,
    warnings: &'a [String],
}

impl ToJson for Submitted {
    type View<'a> = SubmittedView<'a>;

    fn view(&self) -> Self::View<'_> {
        SubmittedView {
            id: self.ids.first().map(|id| id.0),
            ids: self.ids.view(),
            warnings: &self.warnings,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Controlled")]
pub struct ControlledView<'a> {
    affected: u64,
    refused: Vec<RefusalView<'a>>,
}

impl ToJson for Controlled {
    type View<'a> = ControlledView<'a>;

    fn view(&self) -> Self::View<'_> {
        ControlledView {
            affected: self.affected,
            refused: self.refused.iter().map(RefusalView::new).collect(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Refusal")]
struct RefusalView<'a> {
    #[serde(flatten)]
    job: JobIdView,
    message: &'a str,
}

impl<'a> RefusalView<'a> {
    fn new((job, fault): &'a (JobRef, Fault)) -> Self {
        Self { job: job.view(), message: &fault.text }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Explanation")]
struct ExplanationView<'a> {
    reason: Option<ReasonView<'a>>,
    facts: Map<String, Value>,
    expected_start: Option<Time>,
}

impl<'a> ExplanationView<'a> {
    fn new(why: Option<&'a Explanation>) -> Self {
        let facts = why.into_iter().flat_map(|why| &why.facts);
        Self {
            reason: why.map(|why| why.reason.view()),
            facts: facts.map(|(name, fact)| (name.clone(), fact_value(fact))).collect(),
            expected_start: why.and_then(|why| why.expected_start.view()),
        }
    }
}

fn fact_value(fact: &Fact) -> Value {
    match fact {
        Fact::Number(number) => (*number).into(),
        Fact::Text(text) => text.as_str().into(),
        Fact::Jobs(jobs) => jobs.to_json(),
        Fact::Time(time) => time.to_json(),
    }
}

/// Why a job waits, or why it ended.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Why")]
pub struct WhyView<'a> {
    #[serde(flatten)]
    job: JobIdView,
    #[serde(flatten)]
    explanation: ExplanationView<'a>,
    state: StateName,
}

impl<'a> WhyView<'a> {
    pub fn new(job: JobRef, state: JobState, why: &'a Explanation) -> Self {
        Self { job: job.view(), explanation: ExplanationView::new(Some(why)), state: state.view() }
    }
}

is_own_view!(WhyView<'_>);

/// Where a job would start now, or why it would wait.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DryRun")]
pub struct DryRunView<'a> {
    can_start: bool,
    hosts: &'a [String],
    #[serde(flatten)]
    explanation: ExplanationView<'a>,
}

impl<'a> DryRunView<'a> {
    pub fn new(placement: &'a Result<Vec<String>, Explanation>) -> Self {
        Self {
            can_start: placement.is_ok(),
            hosts: placement.as_deref().unwrap_or_default(),
            explanation: ExplanationView::new(placement.as_ref().err()),
        }
    }
}

is_own_view!(DryRunView<'_>);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Reading")]
pub struct LiveUsageView {
    run_time: Seconds,
    cpu_time: Seconds,
    mem: Bytes,
}

impl ToJson for LiveUsage {
    type View<'a> = LiveUsageView;

    fn view(&self) -> Self::View<'_> {
        LiveUsageView {
            run_time: self.run_time.view(),
            cpu_time: self.cpu_time.view(),
            mem: self.mem.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CallResult")]
pub struct CallResultView<'a> {
    index: Option<u32>,
    exit_code: u8,
    text: Option<&'a str>,
    hex: String,
}

impl ToJson for CallResult {
    type View<'a> = CallResultView<'a>;

    fn view(&self) -> Self::View<'_> {
        CallResultView {
            index: self.index,
            exit_code: self.code,
            text: str::from_utf8(&self.bytes).ok(),
            hex: hex::encode(&self.bytes),
        }
    }
}

/// A running job's members. `rank` is the reader's own, and null for a reader that is no member.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Generation")]
pub struct GenerationView<'a> {
    generation: u32,
    size: usize,
    rank: Option<u32>,
    members: Vec<GenerationMemberView<'a>>,
}

impl<'a> GenerationView<'a> {
    pub fn new(roster: &'a Roster, reader: Option<u32>) -> Self {
        let members =
            roster.members.iter().enumerate().map(|(rank, member)| GenerationMemberView {
                rank,
                member: member.id,
                host: &member.host,
                address: &member.address,
                slots: member.slots,
            });
        Self {
            generation: roster.generation,
            size: roster.members.len(),
            rank: reader.and_then(|member| roster.rank_of(member)),
            members: members.collect(),
        }
    }
}

is_own_view!(GenerationView<'_>);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerationMember")]
struct GenerationMemberView<'a> {
    rank: usize,
    member: u32,
    host: &'a str,
    address: &'a str,
    slots: u32,
}
