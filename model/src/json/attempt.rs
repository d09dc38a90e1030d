//! The JSON views of a job's attempts and their members.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::Serialize;

use super::job::{ExitView, ReasonView, own_exit_code, signal_number};
use super::view::{Bytes, Seconds, Time, ToJson};
use crate::gpu::GpuUse;
use crate::job::{AttemptInfo, MemberInfo};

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
