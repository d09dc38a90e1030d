//! The process that serves PMIx, by which the ranks of an Open MPI program find each other.
//!
//! The system's libpmix does the serving. It starts threads and takes many milliseconds to load, so
//! a shepherd only listens on a loopback port for each step, and starts this process when a task
//! first connects. The process has its link to the shepherd as standard input, and the listening
//! socket as standard output. It passes each connection on to the port that libpmix has opened.

mod layout;
mod library;
mod link;
mod mixed;
mod server;

use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_protocol::message::Puts;

pub use server::main;

/// The `argv[0]` that selects this mode, and the process's name in `ps`.
pub const NAME: &str = "xce-pmix";

pub fn is_requested() -> bool {
    std::env::args_os().next().is_some_and(|name| name == NAME)
}

/// The ranks of a step that one server serves.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LocalRanks {
    /// The step's PMIx namespace. It is secret, since any user of the host can reach the port.
    pub namespace: String,
    pub host: String,
    pub first: u32,
    pub count: u32,
    /// The number of ranks in the whole step.
    pub size: u32,
}

#[derive(Serialize, Deserialize)]
pub enum ToServer {
    Serve(LocalRanks),
    /// What each of the step's servers has brought to the oldest open barrier, by its first rank.
    Gathered(Puts),
}

#[derive(Serialize, Deserialize)]
pub enum FromServer {
    /// The server enters the step's next barrier with these bytes.
    Gather(BString),
    Aborted {
        rank: u32,
        code: u8,
    },
    /// The ranks cannot be served, and each would go on alone in a world of one.
    Failed(String),
}
