//! The replicated state machine: records go in, and effects come out.
//!
//! The state machine opens no socket or file, reads no clock, draws no randomness and depends on no
//! hash order, so live traffic and recovery run this same code and reach the same state.
//!
//! The state has four parts, each of which owns its fields: [`jobs`], [`hosts`], [`user_records`]
//! and [`cluster`]. [`machine`] carries out the commands, most of which concern several parts.

mod cluster;
mod command;
mod digest;
mod effects;
mod hosts;
mod jobs;
mod machine;
mod snapshot;
mod user_records;

pub use cluster::{
    CaReplacement, Cluster, MemberChange, Profile, Provision, ProvisionChange, ProvisionStage,
    Provisions, QueueSwitches, RaftMembers, Rule, Trust, TrustChange, WorkerGroup,
};
pub use command::{
    Actor, Affiliation, Audited, Command, ControlCommand, Dispatch, ElementPlacement, HookReview,
    LogRecord, StartStep, SubmitCommand,
};
pub use digest::Digest;
pub use effects::{Archived, Effects};
pub use hosts::{HostConnection, HostRecord, Presence};
pub use jobs::{
    Attempt, Conclusion, ElementNotes, ElementResults, EvictedJob, FIRST_MEMBER, FromHistory, Gang,
    Intent, Interner, Job, JobProgress, JobTable, JobVariant, Member, MemberPhase, Pause,
    Shortfall, Status, StepAllocation, StepProspect, UnmetDependency, lookup,
};
pub use machine::{CALL_BLOCK, LoadSamples, Preview, State, request_digest};
pub use snapshot::Snapshot;
pub use user_records::{Delivery, Keys, MOST_NOTICES, Notice, Receipt, UserRecord};
