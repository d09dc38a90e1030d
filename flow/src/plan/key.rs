//! What a step's job tells the cache: the parts of its key that need no file, and its paths.

use bstr::ByteSlice;
use xce_cache::{digest_of, short};
use xce_model::job::{Definition, Files, Reuse, Sink};

use crate::shell::Interpreter;
use crate::step::WorkflowStep;
use crate::workflow::Workflow;

pub fn files_of(workflow: &Workflow, step: &WorkflowStep) -> Files {
    let (job, options) = (&step.job, &step.job.options);
    let identity = digest_of(&(&workflow.folder.path, &workflow.project.name, &step.name));
    // Where a stream goes matters only if that is an output.
    let captures = [options.stdout(), options.stderr()].map(|sink| match sink {
        Some(Sink::File(pattern)) => {
            let path = workflow.folder.normal(&pattern.to_string().replace("%%", "%"));
            step.outputs.iter().position(|output| output.path == path)
        }
        _ => None,
    });
    // A step without outputs works only by side effects, so no other step's result can stand in for
    // it.
    let owner = step.outputs.is_empty().then_some(identity);
    let action =
        (&job.command, &job.script, options.function(), options.input(), options.pre_exec());
    let mut command = digest_of(&(action, captures, owner));
    // A check has to run again when it changes. Results from before checks counted were all made
    // under `sh`, and keep their keys.
    if let Some(check) = options.post_exec().filter(|_| step.interpreter != Some(Interpreter::Sh)) {
        command = digest_of(&(command, check));
    }

    if let Some(path) = options.stdin() {
        command = digest_of(&(command, "stdin", path));
    }
    let mut declared = Vec::from_iter(options.variables());
    declared.sort();
    let mentioned = &step.named.variables;
    let variables = if mentioned.is_empty() {
        digest_of(&declared)
    } else {
        digest_of(&(&declared, mentioned))
    };
    let declared = declared.iter().filter_map(|entry| entry.split_once_str("="));
    let declared =
        declared.map(|(name, value)| (name.to_str_lossy().into_owned(), digest_of(&value)));
    Files {
        cache: workflow.project.cache.clone(),
        identity,
        definition: Definition { command, variables, image: digest_of(&options.image()) },
        inputs: step.inputs.iter().map(|input| input.path.text.clone()).collect(),
        outputs: step.outputs.clone(),
        reuse: if step.is_cached { Reuse::Allowed } else { Reuse::Never },
        fed: step.declared_inputs as u32,
        named: step.named.files.clone(),
        variables: declared
            .chain(mentioned.iter().cloned())
            .map(|(name, it)| (name, short(&it) as u32))
            .collect(),
        ..Files::default()
    }
}
