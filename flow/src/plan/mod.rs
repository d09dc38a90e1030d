//! Working out which steps have to run, and why.
//!
//! A step is decided here only if all the steps before it are settled. Any other step is submitted,
//! and its shepherd looks in the cache again once its inputs exist.

mod decide;
mod intermediates;
mod key;
mod targets;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use xce_cache::{ContentHasher, Store};
use xce_model::job::{Digest, Files, Reuse};
use xce_model::{JobId, invalid};

use self::decide::Decider;
pub use self::targets::Selection;
use crate::project::Project;
use crate::step::OutputRef;
use crate::workflow::Workflow;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StepAction {
    /// No target needs the step.
    Unwanted,
    UpToDate,
    /// The step is up to date once outputs have been copied from the cache. The text names the
    /// first.
    Restore(String),
    /// The outputs that are there are taken for the step's result.
    Adopt,
    Run(String),
    /// The step is submitted, and runs unless its inputs turn out as they were.
    Check(String),
    /// The step is left to a later stage of the run.
    Later(String),
    /// An earlier stage has submitted the step as this job, which has not ended.
    Live(JobId),
    /// An earlier stage has submitted the step as this job, which is done.
    Done(JobId),
    /// The step, or one that it needs, has failed in an earlier stage.
    Failed,
}

impl StepAction {
    pub fn is_submitted(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Check(_))
    }

    /// Whether the step's result is known.
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::UpToDate | Self::Restore(_) | Self::Adopt | Self::Done(_))
    }

    /// What a dry run says is to be done, and why.
    pub fn explained(&self) -> Option<(&'static str, &str)> {
        Some(match self {
            Self::UpToDate => ("skip", "is up to date"),
            Self::Restore(why) => ("restore", why),
            Self::Adopt => ("adopt", "its outputs exist"),
            Self::Run(why) => ("run", why),
            Self::Check(why) => ("check", why),
            Self::Later(why) => ("plan", why),
            Self::Unwanted | Self::Live(_) | Self::Done(_) | Self::Failed => return None,
        })
    }
}

/// What the user has asked of a run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunOptions {
    pub targets: Vec<String>,
    /// The folder that the targets are relative to.
    pub cwd: String,
    pub force: Vec<String>,
    pub keep_going: bool,
    pub drop_intermediates: bool,
    pub adopt: bool,
    /// The options that every job of the run gets.
    pub job_options: xce_model::job::Options,
}

/// What the earlier stages of a run have submitted, by the steps' names. A step that is done has the
/// digests of its outputs.
pub type EarlierSteps = HashMap<String, (StepAction, Vec<Digest>)>;

pub struct Planner<'p, 'a> {
    pub project: &'p Project,
    pub store: &'a Store,
    pub options: &'a RunOptions,
    pub earlier: &'a EarlierSteps,
    /// Takes the notices for the user. Without it the plan is a dry run, and changes no file.
    /// Otherwise outputs are restored, adopted and dropped as the plan is made.
    pub notify: Option<&'a dyn Fn(String)>,
}

/// What to do with each step. The lists are indexed by the steps' positions in the workflow.
pub struct RunPlan<'a> {
    pub workflow: Workflow<'a>,
    pub actions: Vec<StepAction>,
    pub files: Vec<Files>,
    /// The digests of the settled steps' outputs and of the other inputs that have been read.
    pub digests: HashMap<String, Digest>,
    /// The outputs that are to be dropped, each with its readers that have yet to end.
    pub drops: BTreeMap<OutputRef, Vec<usize>>,
}

impl<'p> Planner<'p, '_> {
    /// Plans as much of the workflow as can be known now. Finding steps up to date may resolve the
    /// globs of others, so the workflow is expanded until that no longer happens.
    pub fn plan(&self) -> anyhow::Result<RunPlan<'p>> {
        let is_done = |(name, (action, _)): (&String, &(StepAction, _))| {
            action.is_settled().then(|| name.clone())
        };
        let mut settled = HashSet::from_iter(self.earlier.iter().filter_map(is_done));
        // The steps that seemed settled until a newly known step needed a dropped file made again.
        let mut unreliable = HashSet::new();
        let mut repairs = HashMap::new();
        loop {
            self.project.folder.forget();
            let (mut plan, intermediates) =
                self.pass(Workflow::new(self.project, &settled)?, &unreliable)?;
            let now = plan.settled_names(self.notify.is_some());
            let steps = &plan.workflow.steps;
            let names = steps.iter().flat_map(|step| [&step.name, &step.family.text]);
            let lost = Vec::from_iter(
                names.filter(|it| settled.contains(*it) && !now.contains(*it)).cloned(),
            );
            let is_news = |name: &String| {
                now.contains(name) && !settled.contains(name) && !unreliable.contains(name)
            };
            let mut awaited =
                steps.iter().filter_map(|step| step.unresolved.as_ref()).flat_map(|it| &it.awaits);
            let has_news = awaited
                .any(|&step| is_news(&steps[step].name) || is_news(&steps[step].family.text));
            for (step, action) in steps.iter().zip(&mut plan.actions) {
                match action {
                    StepAction::Restore(_) | StepAction::Adopt => {
                        repairs.insert(step.name.clone(), action.clone());
                    }
                    StepAction::UpToDate => {
                        *action = repairs.get(&step.name).cloned().unwrap_or(StepAction::UpToDate)
                    }
                    _ => {}
                }
            }
            if lost.is_empty() && !has_news {
                self.plan_drops(&mut plan, intermediates)?;
                return Ok(plan);
            }
            unreliable.extend(lost);
            settled.extend(now);
            settled.retain(|name| !unreliable.contains(name));
        }
    }

    /// Decides each step of one expansion. Returns the intermediates too.
    fn pass(
        &self,
        workflow: Workflow<'p>,
        unreliable: &HashSet<String>,
    ) -> anyhow::Result<(RunPlan<'p>, BTreeMap<OutputRef, Vec<usize>>)> {
        let RunOptions { targets, cwd, force, drop_intermediates, .. } = self.options;
        let selection = Selection::of(&workflow, targets, cwd)?;
        workflow.check_sources(&selection.is_wanted)?;
        let intermediates = if *drop_intermediates {
            intermediates::find(&workflow, &selection)
        } else {
            BTreeMap::new()
        };
        let mut files =
            Vec::from_iter(workflow.steps.iter().map(|step| key::files_of(&workflow, step)));
        for it in intermediates.keys() {
            files[it.step].outputs[it.output].is_intermediate = true;
        }
        for name in force {
            for &step in workflow.names.find(name).map_err(|why| invalid!("--force: {why}"))? {
                if files[step].reuse == Reuse::Allowed {
                    files[step].reuse = Reuse::Forced;
                }
            }
        }
        let mut never = || false;
        let decider = Decider::new(self, &workflow, ContentHasher::new(self.store, &mut never));
        let (actions, digests) = decider.decide_all(&files, &selection.is_wanted, unreliable)?;
        Ok((RunPlan { workflow, actions, files, digests, drops: BTreeMap::new() }, intermediates))
    }

    /// Drops the intermediates that nothing needs any more, and notes when the others can go.
    fn plan_drops(
        &self,
        plan: &mut RunPlan,
        intermediates: BTreeMap<OutputRef, Vec<usize>>,
    ) -> anyhow::Result<()> {
        // A step that is not yet known may read any of them.
        if self.notify.is_some() && plan.count(|action| matches!(action, StepAction::Later(_))) > 0
        {
            return Ok(());
        }
        let (mut never, mut links) = (|| false, BTreeMap::new());
        let mut hasher = ContentHasher::new(self.store, &mut never);
        let folder = &self.project.folder;
        for (origin, readers) in intermediates {
            let (settled, mut waiting): (Vec<_>, Vec<_>) =
                readers.into_iter().partition(|&it| plan.actions[it].is_settled());
            waiting.dedup();
            let output = &plan.files[origin.step].outputs[origin.output];
            if waiting.iter().any(|&reader| plan.actions[reader] == StepAction::Failed)
                || (waiting.is_empty() && folder.join(&output.path).symlink_metadata().is_err())
                || intermediates::is_linked_from(&plan.workflow, origin, settled, &mut links)
            {
                continue;
            }
            match self.notify.filter(|_| waiting.is_empty()) {
                Some(notify) => {
                    if let Some(notice) = hasher.drop_output(folder.path.as_ref(), output)? {
                        notify(notice);
                    }
                }
                None => {
                    plan.drops.insert(origin, waiting);
                }
            }
        }
        Ok(())
    }
}

impl RunPlan<'_> {
    pub fn count(&self, like: fn(&StepAction) -> bool) -> usize {
        self.actions.iter().filter(|action| like(action)).count()
    }

    /// The names of the steps whose outputs are in place, and of the fan-outs that have no others.
    fn settled_names(&self, has_restored: bool) -> HashSet<String> {
        let is_in_place = |action: &StepAction| {
            action.is_settled() && (has_restored || !matches!(action, StepAction::Restore(_)))
        };
        let steps = || self.workflow.steps.iter().zip(&self.actions);
        let unsettled = HashSet::<_>::from_iter(
            steps().filter(|(_, it)| !is_in_place(it)).map(|(it, _)| &it.family.text),
        );
        let settled = steps().filter(|(_, action)| is_in_place(action));
        let names = settled.flat_map(|(step, _)| {
            [&step.name]
                .into_iter()
                .chain(Some(&step.family.text).filter(|it| !unsettled.contains(it)))
        });
        names.cloned().collect()
    }
}
