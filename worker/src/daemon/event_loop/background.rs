//! Work that may block, and so runs on other threads and reports back to the event loop.

use std::sync::Arc;

use crossbeam_channel::Receiver;
use mio::Waker;
use xce_model::fault::Fault;
use xce_protocol::message::OutputChunk;

use crate::daemon::controller::Dialled;
use crate::daemon::host::launch_fault::Probe;
use crate::daemon::host::{Hardware, HealthResult};
use crate::daemon::shepherds::LookedUp;
use crate::daemon::thread_pool::{Mailbox, ThreadPool};
use crate::gpu::monitor::Round;
use crate::sweep::{Orphan, SweepResult};

/// The result of one piece of background work.
pub enum Done {
    Dialled(Box<Dialled>),
    Detected(Box<Hardware>),
    HealthChecked(HealthResult),
    EpilogRepeated(HealthResult),
    GpusSampled(Box<Round>),
    Probed(Probe),
    LookedUp(LookedUp),
    /// No job of an earlier state folder is left on the host.
    PredecessorsGone(anyhow::Result<()>),
    /// The read of output with this ticket is over.
    Read(u64, Result<OutputChunk, Fault>),
    Swept(Orphan, SweepResult),
    /// The access file now has a certificate from the new CA.
    Recertified,
    Nothing,
}

/// There are three pools, so that a dead mount or an unkillable process keeps nothing else waiting.
pub struct Background {
    general: ThreadPool<Done>,
    readers: ThreadPool<Done>,
    sweepers: ThreadPool<Done>,
    results: Receiver<Done>,
    mailbox: Arc<Mailbox<Done>>,
}

impl Background {
    pub fn new(waker: Waker) -> Self {
        let (sender, results) = crossbeam_channel::unbounded();
        let mailbox = Arc::new(Mailbox { sender, waker });
        Self {
            general: ThreadPool::new(mailbox.clone(), 3),
            readers: ThreadPool::new(mailbox.clone(), 8),
            sweepers: ThreadPool::new(mailbox.clone(), 4),
            results,
            mailbox,
        }
    }

    /// Runs the worker's own work, such as a dial or a health check.
    pub fn run(&mut self, task: impl FnOnce() -> Done + Send + 'static) {
        self.general.run(task);
    }

    /// Runs work that may hang on a user's files or on the directory server.
    pub fn read(&mut self, task: impl FnOnce() -> Done + Send + 'static) {
        self.readers.run(task);
    }

    /// Runs work that waits for processes to die.
    pub fn sweep(&mut self, task: impl FnOnce() -> Done + Send + 'static) {
        self.sweepers.run(task);
    }

    /// Where a thread of another part's leaves its results.
    pub fn mailbox(&self) -> Arc<Mailbox<Done>> {
        self.mailbox.clone()
    }

    pub fn poll_done(&self) -> Option<Done> {
        self.results.try_recv().ok()
    }
}
