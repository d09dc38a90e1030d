//! What a job is, from the options that describe it to the record of how it ended.

mod container;
mod efficiency;
mod environment;
mod flow;
mod function;
mod goodput;
mod info;
mod inputs;
mod layout;
mod memory;
mod option_values;
mod options;
mod outcome;
mod parse;
pub mod paths;
mod requirement;
mod revision;
mod roster;
mod script;
pub mod slurm;
mod spec;
mod spelling;
mod step;
pub mod variables;

pub use container::{ImageKind, Runtime, require_runtime};
pub use environment::{Environment, ResourceLimit, Words};
pub use flow::{
    Definition, Digest, Expected, ExpectedContent, Files, FlowId, FlowOutput, FlowStep,
    FlowStepInfo, NamedFile, Reuse, StepRef, Version, check_submission,
};
pub use function::{CallEnd, CallResult, Calls, EndedCall, FinishedCall, Function};
pub use goodput::Goodput;
pub use info::{
    AttemptInfo, Checkpoints, Controlled, Counts, Explanation, Fact, JobDetail, JobInfo, JobState,
    Reason, RowDetail, Submitted,
};
pub use inputs::{Inputs, SomeInputs};
pub use layout::{Extent, Layout, Placements, Portion};
pub use memory::{AutoMem, Peaks};
pub use option_values::{
    Array, Attach, Condition, Dependency, QueueChoice, Sink, Terminal, Warning,
};
pub use options::{JobOption, Mutability, Options};
pub use outcome::{Ending, Exit, FirstFailure, Outcome, StopCause, TaskFailure};
pub use parse::{OPTIONS, OptionSyntax, parse_option};
pub use requirement::Requirement;
pub use revision::Revision;
pub use roster::{MemberInfo, Roster, RosterEntry};
pub use script::{JobScript, interpreter_words};
pub use spec::JobSpec;
pub use step::{ProcessUse, StepInfo, StepOutcome};
