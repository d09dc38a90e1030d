//! The options that ask for GPUs, for jobs and steps alike.

use anyhow::{Result, ensure};
use xce_model::{Invalid, invalid};

use crate::flags::Flags;
use crate::values;

pub const GPU_OPTIONS: &[&str] =
    &["gres", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu"];

#[derive(Default)]
pub struct GpuRequest {
    pub in_all: Option<u32>,
    pub per_node: Option<u32>,
    pub per_task: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub model: Option<String>,
}

/// Parses `[MODEL:]N`, or a model alone.
fn model_and_count(text: &str) -> Result<(Option<String>, u32), Invalid> {
    let (model, count) =
        text.rsplit_once(':').map_or((None, text), |(model, count)| (Some(model.into()), count));
    match count.parse() {
        _ if text.contains(',') => Err(invalid!("only one kind of GPU can be asked for")),
        Ok(count) => Ok((model, count)),
        Err(_) if model.is_none() && count.starts_with(char::is_alphanumeric) => {
            Ok((Some(count.into()), 1))
        }
        Err(_) => Err(invalid!("{text:?} is not a number of GPUs")),
    }
}

fn gres(text: &str) -> Result<(Option<String>, u32), Invalid> {
    match text.trim_start_matches("gres:").trim_start_matches("gres/") {
        none if none.is_empty() || none.eq_ignore_ascii_case("none") => Ok((None, 0)),
        "gpu" => Ok((None, 1)),
        other => match other.strip_prefix("gpu:").filter(|gpus| !gpus.contains(',')) {
            Some(gpus) => model_and_count(gpus),
            None => Err(invalid!("only gpu[:MODEL][:N] is supported, not {text:?}")),
        },
    }
}

impl GpuRequest {
    pub fn of(flags: &Flags) -> Result<Self> {
        let asked = [
            flags.read("gpus", model_and_count)?,
            flags.read("gpus-per-node", model_and_count)?.or(flags.read("gres", gres)?),
            flags.read("gpus-per-task", model_and_count)?,
        ];
        let [in_all, per_node, per_task] =
            asked.each_ref().map(|it| it.as_ref().map(|(_, count)| *count));
        let model = asked
            .into_iter()
            .flatten()
            .filter(|(_, count)| *count > 0)
            .find_map(|(model, _)| model);
        let tasks_per_gpu = flags.read("ntasks-per-gpu", values::count)?;
        ensure!(
            tasks_per_gpu.is_none() || per_task.is_none(),
            "--ntasks-per-gpu cannot go with --gpus-per-task"
        );
        Ok(Self { in_all, per_node, per_task, tasks_per_gpu, model })
    }

    /// For a job, a count of 0 is the same as none.
    pub fn without_zeros(self) -> Self {
        let [in_all, per_node, per_task] =
            [self.in_all, self.per_node, self.per_task].map(|it| it.filter(|&count| count > 0));
        Self { in_all, per_node, per_task, ..self }
    }

    /// The number of tasks that the GPUs imply on this many nodes, if they imply any.
    pub fn implied_tasks(&self, nodes: u32) -> Option<u32> {
        let total = self.in_all.or(self.per_node.map(|each| each.saturating_mul(nodes)));
        let by_task =
            self.in_all.zip(self.per_task).and_then(|(total, each)| total.checked_div(each));
        by_task.or(total.zip(self.tasks_per_gpu).map(|(total, each)| total.saturating_mul(each)))
    }
}
