//! The options that ask for GPUs and other generic resources, for jobs and steps alike.

use anyhow::{Result, ensure};
use xce_model::text::split_list;
use xce_model::{Invalid, invalid};

use crate::flags::Flags;
use crate::values;

pub const GPU_OPTIONS: &[&str] =
    &["gres", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu"];

const ONE_KIND: &str = "only one kind of GPU can be asked for";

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
        _ if text.contains(',') => Err(invalid!("{ONE_KIND}")),
        Ok(count) => Ok((model, count)),
        Err(_) if model.is_none() && count.starts_with(char::is_alphanumeric) => {
            Ok((Some(count.into()), 1))
        }
        Err(_) => Err(invalid!("{text:?} is not a number of GPUs")),
    }
}

/// What `--gres` asks for on each node.
#[derive(Default)]
pub struct Gres {
    gpus: Option<(Option<String>, u32)>,
    /// The hosts' own counted resources.
    pub others: Vec<(String, u64)>,
}

/// Parses a count, whose suffix multiplies it by a power of 1,024.
fn gres_count(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let suffix = text[digits.len()..].to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|it| *it == suffix)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

impl Gres {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let mut gres = Self::default();
        for item in split_list(text).iter().filter(|item| !item.eq_ignore_ascii_case("none")) {
            let item = item.trim_start_matches("gres:").trim_start_matches("gres/");
            match item.split_once(':').unwrap_or((item, "1")) {
                ("gpu", _) if gres.gpus.is_some() => return Err(invalid!("{ONE_KIND}")),
                ("gpu", gpus) => gres.gpus = Some(model_and_count(gpus)?),
                (name, count) => {
                    let count = gres_count(count)
                        .ok_or_else(|| invalid!("write {item:?} as {name}:COUNT"))?;
                    gres.others.retain(|(other, _)| other != name);
                    if count > 0 {
                        gres.others.push((name.into(), count));
                    }
                }
            }
        }
        Ok(gres)
    }
}

impl GpuRequest {
    pub fn of(flags: &Flags) -> Result<Self> {
        let gres = flags.read("gres", Gres::parse)?;
        // A step whose `--gres` names no GPUs gets none of its job's.
        let without_gpus = gres.is_some().then_some((None, 0));
        let on_each_node = flags.read("gpus-per-node", model_and_count)?;
        let asked = [
            flags.read("gpus", model_and_count)?,
            gres.and_then(|gres| gres.gpus).or(on_each_node).or(without_gpus),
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
