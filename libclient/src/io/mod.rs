//! The thread that owns the connection.

mod connection;
mod driver;
mod in_flight;
pub(crate) mod mailbox;
mod unreachable;

use std::sync::Arc;
use std::thread::JoinHandle;

use mio::{Poll, Token};
use nix::sys::signal::{SigSet, SigmaskHow};
use xce_protocol::net::{AccessFile, Backoff, Dialler};

use self::driver::Driver;
pub(crate) use self::in_flight::UNASSIGNED_KEY;
use self::mailbox::{IoCommand, Mailbox};
use self::unreachable::ConnectTimeout;
use crate::{Error, Result, Settings};

const WAKER: Token = Token(0);
const LINK: Token = Token(1);

/// The I/O thread's handle. Dropping it fails the open requests, closes the connection and joins
/// the thread.
pub(crate) struct IoThread {
    pub mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
}

impl IoThread {
    pub fn spawn(settings: Settings) -> Result<Self> {
        let dialler = AccessFile::locate(settings.access.as_deref())
            .and_then(|path| Dialler::new(&path, Backoff::CLIENT))
            .map_err(|cause| Error::Access(cause.0))?;
        let poll = Poll::new().map_err(|cause| Error::system("make an epoll instance", cause))?;
        let waker = mio::Waker::new(poll.registry(), WAKER)
            .map_err(|cause| Error::system("make an eventfd", cause))?;
        let (commands, inbox) = crossbeam_channel::unbounded();
        let mailbox = Arc::new(Mailbox::new(commands, waker));
        let driver =
            Driver::new(poll, inbox, dialler, ConnectTimeout::new(settings.connect_timeout));
        let thread = spawn_without_signals(move || driver.run())
            .map_err(|cause| Error::system("start a thread", cause))?;
        Ok(Self { mailbox, thread: Some(thread) })
    }
}

impl Drop for IoThread {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if !self.mailbox.is_inherited() => {
                self.mailbox.post(IoCommand::Stop);
                // A panic needs no report here, because dropped responders have already told the
                // callers.
                let _ = thread.join();
            }
            absent => std::mem::forget(absent),
        }
    }
}

/// The host program's signals must never land on this thread, and a write to a dead socket must
/// not raise SIGPIPE there. Inheriting the mask leaves no moment at which either could happen.
pub(crate) fn spawn_without_signals(
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name("xce-client".into()).spawn(work);
    before.thread_set_mask()?;
    thread
}
