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
pub use opcode::{BodyVisitor, Opcode, Request};
pub use reply::{Answer, ControllerStatus, Greeting, OutputChunk, Recertified, Redirect, Reply};
pub use request::{
    Access, Conf, ControllerControl, Filter, Hello, HostControl, HostVerb, InputData, JobControl,
    JobInput, JobSub, JobVerb, OutputCursor, Query, QueueControl, QueueVerb, ReadOutput,
    RequestKey, Resize, Resubmit, Stream, Token, UpdateRequest,
};
pub use steps::{
    NewStep, Puts, RunTasks, Session, Sharing, StepId, StepMember, StepPlacement, StepRequest,
    StepShape, TaskGrant, TaskInput, TaskLaunch, TaskProgram, TaskReport,
};
pub use worker::{
    Action, Assignment, Fence, Incarnation, JobLaunch, Join, Membership, Order, OutputSource,
    RefusedOrder, Relay, Report, Supervision, Welcome, WorkerJoin,
};

/// The version of the frames and of their encoding. Within one version, messages grow by
/// [levels](crate::codec::level).
pub const VERSION: u16 = 2;
/// This build's release.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
