//! What the daemon and a shepherd say to each other.
//!
//! A new daemon adopts the shepherds of an older release. So [`Command`] and [`Notice`] may only
//! grow, which a test checks against `worker/schema.txt`, and a message that cannot be read is
//! skipped. An adopted shepherd is never given another attempt, so the other messages may change.

mod launch;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_model::AttemptId;
use xce_model::job::{Outcome, Roster};
use xce_model::units::Size;
use xce_protocol::message::{Action, Answer, InputData, JobLaunch, StepRequest};

use crate::gpu::Sample;
pub use launch::{Launch, Setup, SiteSettings, is_first_start};
pub use socket::{Channel, is_trusted};

/// The version of the channel's encoding. Adding a message or a field does not change it.
///
/// A shepherd writes its version into the journal with each start, so that a later daemon knows
/// whether it may send commands, even to a shepherd that is stuck and says nothing.
pub const VERSION: u16 = 2;

/// A message from the daemon.
#[derive(Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "the largest is also the commonest")]
pub enum ToShepherd {
    /// This variant must stay first, since adopted shepherds read it too.
    Command(Command),
    /// The first message that a new shepherd gets.
    Setup(Box<Setup>),
    /// The job that every launch belongs to, until another job is sent.
    Job(Arc<JobLaunch>),
    Launch(Launch),
}

/// An instruction that a shepherd of any release may get. Between attempts, a shepherd ignores all
/// but `KillGrace`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename = "ShepherdCommand")]
pub enum Command {
    Act(Action),
    /// Input from the attached client. [`Notice::Taken`] answers it.
    Input {
        ticket: u64,
        data: InputData,
    },
    /// The client has read this much of a spool.
    Consumed {
        stream: usize,
        offset: u64,
    },
    /// The cluster's time between TERM and KILL.
    KillGrace(Duration),
    /// The daemon has heard of a successor, so every later command is for the successor.
    Proceed,
    /// The members of the attempt's parallel job have changed.
    Roster(Arc<Roster>),
    /// A request from the client that leads a step. [`Notice::Answered`] answers it.
    StepRequest {
        ticket: u64,
        step: u32,
        request: StepRequest,
    },
    /// Of the steps numbered below `made`, only the `live` ones go on.
    LiveSteps {
        made: u32,
        live: Vec<u32>,
    },
    /// The attempt has resumed, and others have taken the CPUs `from` meanwhile.
    MoveToCpus {
        from: Vec<usize>,
        to: Vec<usize>,
    },
    /// The attempt has claimed no memory, and must end because the host has none to spare.
    GiveWay,
    /// What all of the host's GPUs have done since the last such command.
    GpuSamples(Vec<Sample>),
}

/// A message from a shepherd.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "ShepherdNotice")]
pub enum Notice {
    /// The greeting for a daemon that has just connected. Every launch that the last daemon sent
    /// is in the journal by now.
    Adopted,
    /// An outcome of `NotStarted` hands the attempt back for want of processes or descriptors,
    /// and the shepherd exits to free its own. With such an outcome, `fault` is instead a fault of
    /// the host that may pass. With any other outcome, it is why the epilog failed.
    Ended {
        attempt: AttemptId,
        outcome: Outcome,
        fault: Option<String>,
    },
    Suspended(bool),
    /// A spool has grown.
    Output,
    /// The job has taken the input with this ticket.
    Taken(u64),
    /// The function call is slow, so no other element of its batch will run.
    BatchReturned,
    /// The answer to the step request with this ticket.
    Answered(u64, Box<Answer>),
    /// Output that the spool has no room for. The shepherd keeps it, and repeats this notice, until
    /// the client has read it or there is room.
    Unspooled {
        stream: usize,
        offset: u64,
        bytes: BString,
    },
    /// The bytes that an attempt without a memory limit uses now. Zero stands for a negligible use.
    UnclaimedMemory(u64),
    /// The answer to an action that [is a signal](is_signal), with the reason if nobody got it.
    Signalled(Option<String>),
    /// The epilog has failed, with these variables beside the worker's own. `Ended` follows.
    EpilogFailed {
        cause: String,
        variables: Vec<BString>,
    },
    /// The answer to [`Action::Offload`].
    Offloaded(Result<Size, String>),
    /// The site's prolog has run. If it has failed, `Ended` follows.
    PrologEnded {
        has_passed: bool,
    },
    /// The attempt has emptied its output files, so what they hold from now on is its own.
    OutputEmptied,
    /// Whether the attempt has gone without progress for its `--stall-after`.
    Quiet(bool),
    /// The answer to [`Action::Inspect`]: the ranks that were idle.
    Inspected(Vec<u32>),
    /// The health check has failed after the failure of a parallel job. `Ended` follows.
    Unhealthy(String),
}

/// Whether the action is one that needs a process to get it, and is never sent again.
pub fn is_signal(action: Action) -> bool {
    matches!(
        action,
        Action::Signal { .. }
            | Action::SignalTasks(_)
            | Action::SignalStep { .. }
            | Action::Checkpoint
    )
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use xce_schema_check::Tracer;

    use super::*;

    #[test]
    fn the_channels_schema_only_grows() {
        let mut tracer = Tracer::default();
        tracer.trace::<Notice>();
        tracer.trace::<Command>();
        let tag = xce_protocol::codec::encode(&ToShepherd::Command(Command::Proceed))[0];
        tracer.add_last("ToShepherd", tag.into(), "Command");
        tracer.trace::<xce_function::CallRequest>();
        tracer.trace::<xce_function::CallAnswer>();
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        tracer.skip_types_of(&folder.join("../protocol/schema.txt"));
        xce_schema_check::check(&folder.join("schema.txt"), tracer);
    }
}
