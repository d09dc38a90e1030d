//! The messages on a link. `docs/protocol.md` describes the conversation.
//!
//! A peer sends [`Request`]s, and gets exactly one [`Answer`] to each, under the request's id and
//! in any order. Requests that wait for something stay unanswered until it happens, and carry a
//! cursor, so a slow reader holds nothing up and any request can be sent again after a reconnect.
//! The controller also sends [`Order`]s to workers, which get no answer.

mod bearer;
mod event;
mod opcode;
mod reply;
mod request;
mod tasks;
mod worker;

pub use bearer::{Bearer, Claims, Forward};
pub use event::{Event, EventKind};
pub use opcode::{Opcode, Request, Role};
pub use reply::{
    Answer, Controlled, Elsewhere, Fault, FaultKind, Greeting, Output, Reply, Submitted, Vitals,
};
pub use request::{
    Access, Conf, ControllerControl, Filter, Hello, HostControl, HostVerb, Input, InputData,
    JobControl, JobSub, JobVerb, OutputCursor, Query, QueueControl, QueueVerb, ReadOutput,
    RequestKey, Resize, Stream, Token, Update,
};
pub use tasks::{
    Errand, Puts, RunTasks, SetId, SetPlan, SetRequest, SetShape, Share, Sharing, TaskInput,
    TaskLaunch, TaskNews, TaskProgram,
};
pub use worker::{
    Action, Fence, Grant, Incarnation, Join, Order, OutputSource, Plan, Relay, Report, Seat,
    Welcome, WorkerJoin,
};

/// The newest protocol version that this build speaks.
pub const VERSION: u16 = 1;
/// The oldest.
pub const OLDEST_VERSION: u16 = 1;
/// This build's release.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
