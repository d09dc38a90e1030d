//! The jobs in memory: live ones, and ended ones until they are evicted.

mod attempt;
mod dependencies;
mod elements;
mod flow;
mod interner;
mod job;
mod reason;
mod steps;
mod table;
pub mod view;

pub use attempt::{
    Attempt, Conclusion, FIRST_MEMBER, Gang, Intent, Member, Pause, Phase, Shortfall,
};
pub use dependencies::{FromHistory, Remains, Unsatisfiable};
pub use elements::{Results, Status, Verdict};
pub use job::{Job, Notes, Progress, Variant, Wait};
pub use steps::{Step, StepProspect, check_generation};
pub use table::{JobTable, Jobs};
