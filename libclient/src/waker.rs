//! A descriptor that turns readable when an answer arrives.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use crate::{Error, Result};

/// Lets one thread wait for several [`crate::Pending`] answers, or for answers and other
/// descriptors. Clear the waker first and look at the answers afterwards, so that none is missed.
#[derive(Debug, Clone)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    pub fn new() -> Result<Self> {
        let descriptor = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::system("make an eventfd", errno))?;
        Ok(Self(Arc::new(descriptor)))
    }

    pub fn wake(&self) {
        // The write fails only if the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // The read fails only if the waker is clear already.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// Blocks until the waker is woken, the time is up, or a signal is handled.
    pub fn wait(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.as_ref());
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
