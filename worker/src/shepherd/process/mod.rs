//! What it takes to start one process of a job: its program and variables, its streams, and the
//! spawn itself. The job's command and the tasks of its steps both use this.

pub mod appender;
pub mod oom_score;
pub mod prepared_job;
pub mod pump;
pub mod slurm_variables;
pub mod spawn;
pub mod streams;
pub mod terminal;

use std::io;

use xce_model::job::Ending;

/// The ending for something that no job can cause. A mere shortage hands the attempt back.
pub fn host_fault(what: &str, error: &io::Error) -> Ending {
    match crate::shortage::is_shortage(error) {
        true => Ending::NotStarted,
        false => Ending::HostFault(format!("{what}: {error}")),
    }
}

/// Turns the ending from [`host_fault`] into that of an attempt which is handed back, and returns
/// the cause. The daemon then closes the host only for as long as the fault lasts.
pub fn take_passing_fault(ending: &mut Ending) -> Option<String> {
    let Ending::HostFault(cause) = ending else { return None };
    let cause = std::mem::take(cause);
    *ending = Ending::NotStarted;
    Some(cause)
}
