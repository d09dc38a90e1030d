//! The XCE client, for Rust and, through `include/xce.h`, for C.
//!
//! A [`Client`] can be shared by any number of threads. Its methods start a request and return a
//! [`Pending`] answer. One thread of its own keeps the connection, and sends open requests again
//! after a controller's restart.
//!
//! ```no_run
//! use xce_model::job::JobSpec;
//!
//! let client = xceclient::Client::new(xceclient::Settings::default())?;
//! let submitted = client.submit(vec![JobSpec::command(["echo", "hello"])?]).wait()?;
//! let ended = client.ended(submitted.ids[0].into()).wait()?;
//! println!("job {} is {}", ended.id, ended.state);
//! # Ok::<(), xceclient::Error>(())
//! ```

mod answer_slot;
mod call_watch;
mod capi;
mod client;
mod cluster;
mod control;
mod error;
mod events;
mod flows;
mod io;
mod jobs;
mod members;
mod monitoring;
mod output;
mod pending_answer;
mod results;
mod scheduling;
mod settings;
mod submit_queue;
mod tasks;
mod tokens;
mod usage;
mod usage_table;
mod waker;

pub use call_watch::CallWatch;
pub use client::Client;
pub use error::{Error, Result};
pub use events::{EventPage, Events};
pub use flows::{Flow, Graph};
pub use jobs::{JobPage, JobPages, Resubmission, calling_job, runs_in};
pub use members::calling_member;
pub use output::{
    HOST_AWAY_PAUSE, JobLog, LogSource, OutputPosition, OutputProgress, ReadAhead, member_output,
};
pub use pending_answer::Pending;
pub use results::ResultPages;
pub use scheduling::{SchedulerRole, SchedulerUpdate};
pub use settings::Settings;
pub use submit_queue::{NextAnswer, SubmitQueue};
pub use tasks::{TASK_OPTIONS, TaskEvent, TaskSpec, Tasks};
pub use usage::{Dimension, PastTime, UsageRow};
pub use usage_table::UsageTable;
pub use waker::Waker;
