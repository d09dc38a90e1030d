//! Taking turns with the other runs that use the same files.
//!
//! Each run leaves a [`Footprint`] in the cache. A new run that would clash with a live one submits
//! only a planner, which waits in the queue and holds nothing until that run has ended.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use xce_cache::{LAG_LIMIT, Sighting, Store};
use xce_model::job::{Files, JobState};
use xce_model::{JobId, Timestamp};
use xce_protocol::codec;
use xceclient::{Client, Error, Flow};

use crate::paths::{Kind, overlapping};
use crate::plan::{RunPlan, StepAction};

/// The real paths that a run uses, each with whether the run may write it.
#[derive(Default, Serialize, Deserialize)]
pub struct Footprint(BTreeMap<String, bool>);

pub struct LiveRun {
    /// The name of the run's folder in the cache.
    pub run: String,
    pub flow: Flow,
    pub footprint: Footprint,
}

impl Footprint {
    /// With `is_provisional`, any step may turn out to need running.
    pub fn of(plan: &RunPlan, is_provisional: bool) -> Self {
        let (folder, mut paths) = (plan.workflow.folder, BTreeMap::new());
        let mut add =
            |path: String, is_written: bool| *paths.entry(path).or_default() |= is_written;
        for (step, action) in plan.workflow.steps.iter().zip(&plan.actions) {
            if *action == StepAction::Unwanted {
                continue;
            }
            let is_written =
                is_provisional || !matches!(action, StepAction::UpToDate | StepAction::Done(_));
            for output in &step.outputs {
                add(folder.real_path(&output.path), is_written);
            }
            for glob in step.pending_outputs().unwrap_or_default() {
                add(folder.real_base(glob).trim_end_matches('/').into(), true);
            }
            let inputs =
                step.inputs.iter().filter(|it| it.origin.is_none()).map(|it| &it.path.text);
            let named = step
                .named
                .files
                .iter()
                .map(|it| &it.path)
                .filter(|it| folder.kind(it) == Kind::File);
            for path in inputs.chain(named) {
                add(folder.real_path(path), false);
            }
            for path in &step.named.leftovers {
                add(folder.real_path(path), true);
            }
        }
        for origin in plan.drops.keys() {
            add(folder.real_path(&plan.workflow.output(*origin).path), true);
        }
        Self(paths)
    }

    /// Whether either run may write a path that the other uses.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.0.iter().any(|(path, &is_written)| {
            overlapping(&other.0, path).any(|(_, &too)| is_written || too)
        })
    }

    pub fn register(self, store: &Store, run: &str, id: JobId) -> xce_cache::Result<()> {
        store.write_checked(&store.live_folder().join(run), &codec::encode(&(id, self)))
    }
}

/// The registered runs other than `own` that have not ended. Those that have are wound up.
pub fn live_runs(
    store: &Store,
    own: &str,
    client: &dyn Fn() -> xceclient::Result<Client>,
) -> anyhow::Result<Vec<LiveRun>> {
    let mut runs = Vec::new();
    for entry in store.live_folder().read_dir().into_iter().flatten().flatten() {
        let run = entry.file_name().to_string_lossy().into_owned();
        let bytes = store.read_checked(&entry.path()).filter(|_| run != own);
        let Some((id, footprint)) =
            bytes.and_then(|it| codec::decode::<(JobId, Footprint)>(&it).ok())
        else {
            continue;
        };
        let fetch = || {
            let client = client()?;
            let is_ours = files_of_run(&client, id)?.is_some_and(|files| files.run == run);
            is_ours.then(|| client.flow(id)).transpose()
        };
        match fetch() {
            Ok(Some(flow)) if flow.ended_at().is_none() => {
                runs.push(LiveRun { run, flow, footprint })
            }
            Ok(Some(flow)) => wind_up(store, &run, &flow),
            // A workflow that is up to date needs no cluster, and any other fails to be submitted.
            Err(Error::Access(_) | Error::Unreachable(_)) => return Ok(Vec::new()),
            // The run was another cluster's, or has been forgotten.
            Ok(None) | Err(Error::Refused(_)) => {
                let _ = std::fs::remove_file(entry.path());
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(runs)
}

/// The files of this job, which tell where its run's cache and receipts are.
pub fn files_of_run(client: &Client, job: JobId) -> xceclient::Result<Option<Files>> {
    Ok(client.job(job.into()).wait()?.spec.and_then(|spec| spec.options.files().cloned()))
}

/// Waits until this host shows what the run's steps that have ended left at their outputs.
pub fn await_results(store: &Store, run: &str, flow: &Flow) {
    if run.is_empty() || !store.run_folder(run).exists() {
        return;
    }
    let (deadline, never) = (Instant::now() + LAG_LIMIT, &mut || false);
    for step in flow.steps.iter().filter(|step| step.state.has_ended() && step.started_at.is_some())
    {
        let receipt = match step.state {
            JobState::Done => store.await_receipt(run, step.id, deadline, never),
            _ => store.receipt(run, step.id),
        };
        let mut sightings = receipt.unwrap_or_default().sightings;
        if step.step.as_ref().is_some_and(|it| it.is_planner) {
            let list = store.read_checked(&planner_sightings(store, run, step.id));
            sightings = list.and_then(|it| codec::decode(&it).ok()).unwrap_or_default();
        }
        store.catch_up(sightings, deadline, never);
    }
}

fn planner_sightings(store: &Store, run: &str, planner: JobId) -> PathBuf {
    store.run_folder(run).join(format!("{planner}.sightings"))
}

/// Records what a planner has left at the outputs that it may have restored or dropped.
pub fn leave_sightings(
    store: &Store,
    run: &str,
    planner: JobId,
    plan: &RunPlan,
    at: Timestamp,
) -> xce_cache::Result<()> {
    let settled = plan.workflow.steps.iter().zip(&plan.actions).filter(|(_, it)| it.is_settled());
    let paths = settled
        .flat_map(|(step, _)| &step.outputs)
        .map(|it| plan.workflow.folder.absolute(&it.path));
    let sighting = |path: String| {
        let version = store.version(path.as_ref());
        (path, Sighting { version, at })
    };
    let list = codec::encode(&Vec::from_iter(paths.map(sighting)));
    store.write_checked(&planner_sightings(store, run, planner), &list)
}

/// Catches up with a run that has ended, and takes it off the register.
pub fn wind_up(store: &Store, run: &str, flow: &Flow) {
    await_results(store, run, flow);
    let _ = std::fs::remove_file(store.live_folder().join(run));
}
