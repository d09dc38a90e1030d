//! The messages on a link. `docs/protocol.md` describes the conversation.
//!
//! A peer sends [`Request`]s, and gets exactly one [`Answer`] to each, under the request's id and
//! in any order. Requests that wait for something stay unanswered until it happens, and carry a
//! cursor, so a slow reader holds nothing up and any request can be sent again after a reconnect.
//! The controller also sends [`Order`]s to workers, which get no answer.

mod forward;
mod opcode;
mod reply;
mod request;
mod steps;
mod worker;

pub use forward::Forward;
pub use opcode::{Opcode, Request};
pub use reply::{Answer, ControllerStatus, Greeting, Output, Redirect, Reply};
pub use request::{
    Access, Conf, ControllerControl, Filter, Hello, HostControl, HostVerb, Input, InputData,
    JobControl, JobSub, JobVerb, OutputCursor, Query, QueueControl, QueueVerb, ReadOutput,
    RequestKey, Resize, Stream, Token, Update,
};
pub use steps::{
    NewStep, Puts, RunTasks, Sharing, StepId, StepMember, StepPlacement, StepRequest, StepShape,
    TaskInput, TaskLaunch, TaskProgram, TaskReport,
};
pub use worker::{
    Action, Assignment, Fence, Incarnation, JobLaunch, Join, Membership, Order, OutputSource,
    Relay, Report, Welcome, WorkerJoin,
};

/// The newest protocol version that this build speaks.
pub const VERSION: u16 = 1;
/// The oldest.
pub const OLDEST_VERSION: u16 = 1;
/// This build's release.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
