//! Where the I/O thread leaves an answer for its caller.
//!
//! This uses a plain mutex and condition variable because a channel would leave a thread handle
//! behind in every C thread that waits, which leak checkers report.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use xce_protocol::message::Reply;

use crate::{Error, Result, Waker};

#[derive(Default)]
pub(crate) struct Slot {
    contents: Mutex<Contents>,
    pub filled: Condvar,
}

#[derive(Default)]
pub(crate) struct Contents {
    pub answer: Option<Result<Reply>>,
    pub waker: Option<Waker>,
    /// The async task that awaits the answer.
    pub task: Option<std::task::Waker>,
}

impl Slot {
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fill(&self, answer: Result<Reply>) {
        let mut contents = self.lock();
        contents.answer = Some(answer);
        if let Some(waker) = contents.waker.take() {
            waker.wake();
        }
        if let Some(task) = contents.task.take() {
            task.wake();
        }
        drop(contents);
        self.filled.notify_all();
    }
}

/// Fills a slot exactly once, even if it is only dropped, so that no caller waits for ever.
pub(crate) struct Responder(Option<Arc<Slot>>);

impl Responder {
    pub fn new(slot: Arc<Slot>) -> Self {
        Self(Some(slot))
    }

    pub fn answer(mut self, answer: Result<Reply>) {
        if let Some(slot) = self.0.take() {
            slot.fill(answer);
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if let Some(slot) = self.0.take() {
            slot.fill(Err(Error::System("the client has been closed".into())));
        }
    }
}
