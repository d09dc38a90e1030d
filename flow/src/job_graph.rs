//! The graph of jobs that carries out a plan.

use std::collections::BTreeMap;

use xce_cache::digest_of;
use xce_model::Invalid;
use xce_model::job::{Files, FlowOutput, JobOption, JobSpec, Reuse, Sink};
use xceclient::Graph;

use crate::plan::RunPlan;
use crate::step::WorkflowStep;
use crate::workflow::Workflow;

pub fn build(workflow: &Workflow, plan: &RunPlan, keep_going: bool) -> Result<Graph, Invalid> {
    // The intermediate outputs to remove, and the step that made them, by the set of steps that
    // read them.
    let mut spent = BTreeMap::<Vec<usize>, (usize, Vec<FlowOutput>)>::new();
    for (origin, readers) in &plan.intermediates {
        let mut readers = readers.clone();
        readers.retain(|&reader| plan.actions[reader].is_submitted());
        readers.dedup();
        let (_, products) = spent.entry(readers).or_insert((origin.step, Vec::new()));
        products.push(plan.files[origin.step].outputs[origin.output].clone());
    }
    let logs = format!("{}/logs/%j", workflow.cache.replace('%', "%%"));
    let log = |extension| Sink::File(format!("{logs}.{extension}").into());

    let mut graph = Graph { name: workflow.name.as_str().into(), keep_going, steps: Vec::new() };
    let mut places = vec![None; workflow.steps.len()];
    for &position in workflow.order.iter().filter(|&&it| plan.actions[it].is_submitted()) {
        let WorkflowStep { job, needs, .. } = &workflow.steps[position];
        let spent = spent.remove(&[position][..]).unwrap_or_default().1;
        let files = Files { spent, ..plan.files[position].clone() };
        let defaults = [
            JobOption::Stdout(log("out")),
            JobOption::Stderr(log("err")),
            JobOption::Files(files.into()),
        ];
        let job = JobSpec {
            options: defaults.into_iter().chain(job.options.iter().cloned()).collect(),
            ..job.clone()
        };
        places[position] = Some(graph.steps.len() as u32);
        graph.steps.push((job, needs.iter().filter_map(|&need| places[need]).collect()));
    }
    for (readers, (maker, products)) in spent.into_iter().filter(|(readers, _)| !readers.is_empty())
    {
        let after = readers.iter().filter_map(|&reader| places[reader]).collect();
        graph.steps.push((cleanup_job(workflow, &workflow.steps[maker], products)?, after));
    }
    Ok(graph)
}

/// A job that only removes intermediate outputs. It is needed when several steps read them, since
/// any of those may end last.
fn cleanup_job(
    workflow: &Workflow,
    maker: &WorkflowStep,
    spent: Vec<FlowOutput>,
) -> Result<JobSpec, Invalid> {
    let (cache, identity) = (workflow.cache.clone(), digest_of(&(&workflow.folder.path, &spent)));
    let files = Files { cache, identity, spent, reuse: Reuse::Never, ..Files::default() };
    let mut job = JobSpec::command(["/bin/sh", "-c", ":"])?;
    let inherited = maker.job.options.iter().filter(|option| {
        matches!(
            option,
            JobOption::Cwd(_) | JobOption::Queue(_) | JobOption::Account(_) | JobOption::Require(_)
        )
    });
    job.options.extend(inherited.cloned().chain([
        JobOption::Name(format!("drop[{}]", maker.name).into()),
        JobOption::Stdout(Sink::Discard),
        JobOption::Files(files.into()),
    ]));
    Ok(job)
}
