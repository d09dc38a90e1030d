//! A worker's settings, which `controller.conf` can hold too.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::gpu::Gpu;
use crate::host::{Cost, Offer};
use crate::units::{Size, Span};
use crate::{Invalid, invalid};

/// The file that `xce-worker -c` reads, and the `[local_worker]` table. What is missing is
/// detected, or has the default that `docs/workers.md` gives.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkerSettings {
    /// Whether the controller runs a worker of its own. This key is only for `[local_worker]`.
    pub enabled: Option<bool>,
    pub name: Option<String>,
    pub access: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    /// The folder that holds each job's `TMPDIR`, and in which free disk is measured.
    pub scratch_dir: Option<PathBuf>,
    pub cpus: Option<u32>,
    pub mem: Option<Size>,
    pub disk: Option<Size>,
    /// The ids of the GPUs to offer, of those that are detected or declared.
    #[serde(deserialize_with = "gpu_ids")]
    pub gpus: Option<Vec<Scalar>>,
    pub idle_timeout: Option<Span>,
    pub lifetime: Option<Span>,
    /// Whether jobs go into cgroups. By default they do if the worker has a delegated subtree.
    pub cgroup: Option<bool>,
    /// The socket on which the worker takes the calls of `xcectl login`.
    pub login_socket: Option<PathBuf>,
    /// The prolog, the epilog and the health check are shell commands, run as the worker's user.
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub health_check: Option<String>,
    pub health_check_interval: Option<Span>,
    /// How long the prolog, the epilog or the health check may take.
    pub script_timeout: Option<Span>,
    /// Keeps the host for the task types below.
    pub types_only: bool,
    /// The container runtimes to offer, of those that are on `PATH`.
    pub containers: Option<Vec<crate::job::Runtime>>,
    pub labels: BTreeMap<String, Scalar>,
    /// Counted resources of this host alone.
    pub resources: BTreeMap<String, u64>,
    /// The task types that the host serves, and what one task of each costs there.
    pub types: BTreeMap<String, Cost>,
    /// Devices that are declared and not detected.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu: Vec<GpuSettings>,
    /// Whether jobs are kept from the GPUs that they were not given. By default they are.
    pub confine_gpus: Option<bool>,
    /// How many processes and threads a job in a cgroup may have for each of its CPUs.
    pub processes_per_cpu: Option<NonZero<u64>>,
    /// A shell command that collects the stacks of a stalled job, run as the worker's user.
    pub on_stall: Option<String>,
}

/// One `[[gpu]]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuSettings {
    pub id: Scalar,
    pub model: Option<Scalar>,
    pub mem: Option<Size>,
    pub numa_node: Option<u16>,
    /// The ids of the devices that this one has a direct link to.
    #[serde(default)]
    pub linked: Vec<Scalar>,
    /// The device's files, which jobs that were not given it cannot open.
    #[serde(default)]
    pub files: Vec<PathBuf>,
}

impl From<&GpuSettings> for Gpu {
    fn from(GpuSettings { id, model, mem, numa_node, .. }: &GpuSettings) -> Self {
        let model = model.clone().map(|model| model.0).unwrap_or_default();
        Self {
            id: id.0.clone(),
            model,
            mem: mem.unwrap_or_default(),
            numa_node: *numa_node,
            ..Self::default()
        }
    }
}

impl WorkerSettings {
    /// Replaces the ranges in `gpus` and in the `[[gpu]]` tables with their ids. If there are such
    /// tables, `gpus` may only choose among their devices.
    pub fn resolve_gpus(&mut self) -> Result<(), Invalid> {
        self.gpus = self.gpus.take().map(expand_gpu_ranges).transpose()?;
        for table in std::mem::take(&mut self.gpu) {
            let ids = expand_gpu_ranges(vec![table.id.clone()])?;
            self.gpu.extend(ids.into_iter().map(|id| GpuSettings { id, ..table.clone() }));
        }
        let declared = BTreeSet::from_iter(self.gpu.iter().map(|table| &table.id.0));
        let mut chosen = self.gpus.iter().flatten().map(|id| &id.0);
        match chosen.find(|id| !declared.is_empty() && !declared.contains(id)) {
            Some(id) => Err(invalid!("`gpus` names GPU {id}, which no [[gpu]] table declares")),
            None => Ok(()),
        }
    }

    /// What the settings say of the host, with the least possible for what must be detected.
    pub fn declared_offer(&self) -> Offer {
        let labels = self.labels.iter().map(|(key, value)| (key.clone(), value.0.clone()));
        Offer {
            cpus: self.cpus.unwrap_or(1),
            mem: self.mem.unwrap_or_default(),
            disk: self.disk.unwrap_or_default(),
            gpus: self.offered_gpus(),
            labels: labels.collect(),
            resources: self.resources.clone(),
            types: self.types.clone(),
            types_only: self.types_only,
            ..Offer::default()
        }
    }

    fn offered_gpus(&self) -> Vec<Gpu> {
        let Some(ids) = &self.gpus else { return self.gpu.iter().map(Gpu::from).collect() };
        let declared = |id: &Scalar| self.gpu.iter().find(|gpu| gpu.id == *id).map(Gpu::from);
        ids.iter().map(|id| declared(id).unwrap_or_else(|| Gpu::named(&id.0))).collect()
    }

    /// The paths that a file may give relative to its own folder.
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let paths =
            [&mut self.access, &mut self.state_dir, &mut self.scratch_dir, &mut self.login_socket];
        paths.into_iter().flatten()
    }
}

/// Reads a list of ids, or one text with commas as `--gpus` takes it.
fn gpu_ids<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Vec<Scalar>>, D::Error> {
    let ids = match toml::Value::deserialize(from)? {
        toml::Value::String(list) => Ok(split_gpu_ids(&list).map(Scalar).collect()),
        list => list.try_into(),
    };
    ids.map(Some).map_err(|error| serde::de::Error::custom(error.message()))
}

/// The ids in a list such as `0,1`.
pub fn split_gpu_ids(list: &str) -> impl Iterator<Item = String> {
    list.split(',').map(str::trim).filter(|id| !id.is_empty()).map(String::from)
}

/// Replaces each range, such as `0-3`, with its ids.
fn expand_gpu_ranges(ids: Vec<Scalar>) -> Result<Vec<Scalar>, Invalid> {
    let mut expanded = Vec::new();
    for id in ids {
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        match id.0.split_once('-').filter(|(first, last)| is_number(first) && is_number(last)) {
            None => expanded.push(id),
            Some((first, last)) => match (first.parse::<u16>(), last.parse::<u16>()) {
                (Ok(first), Ok(last)) if first <= last => {
                    expanded.extend((first..=last).map(|index| Scalar(index.to_string())));
                }
                _ => return Err(invalid!("{} is not a range of GPUs, such as 0-3", id.0)),
            },
        }
    }
    Ok(expanded)
}

/// Text that people also write without quotes, such as `rack = 7` or `gpus = [0, 1]`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Array(_) | toml::Value::Table(_) => {
                Err(serde::de::Error::custom("expected a single value"))
            }
            other => Ok(Self(other.to_string())),
        }
    }
}
