//! The jobs in memory: live ones, and ended ones until they are evicted.

mod attempt;
mod delays;
mod dependencies;
mod elements;
mod end_reason;
mod flow;
mod gang;
mod goodput;
mod interner;
mod job;
pub mod lookup;
mod member;
mod pending_reason;
mod step_placement;
mod steps;
mod stored_attempts;
mod table;
mod variants;
pub mod view;

pub use attempt::{Attempt, Conclusion, Intent, Offload, Pause, Stall};
pub use dependencies::{
    EvictedJob, FromHistory, Unsatisfiable, bytes_of_waits, check_bytes_of_waits,
};
pub use elements::{Completion, ElementResults, Status};
pub use gang::{Gang, Shortfall};
pub use interner::Interner;
pub use job::{ElementNotes, Job, JobProgress, UnmetDependency};
pub use member::{FIRST_MEMBER, Member, MemberPhase};
pub use steps::{StepAllocation, StepProspect, check_generation};
pub use table::{JobTable, Jobs};
pub use variants::JobVariant;
