//! An answer that has yet to arrive.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use xce_model::fault::FaultKind;
use xce_protocol::message::Reply;

use crate::answer_slot::{Contents, Responder, Slot};
use crate::io::mailbox::{Mailbox, Ticket};
use crate::{Error, Result, Waker};

const INTERRUPT_CHECK: Duration = Duration::from_millis(50);

/// A request in progress. Dropping it withdraws the request, though a change that has already
/// been sent is still made.
#[must_use = "dropping it withdraws the request"]
pub struct Pending<T> {
    slot: Arc<Slot>,
    extract: fn(Reply) -> Option<T>,
    /// Where to withdraw the request, until its answer is taken.
    open: Option<(Arc<Mailbox>, Ticket)>,
    is_interrupted: Option<fn() -> bool>,
}

impl<T> Pending<T> {
    /// `extract` picks the value out of the one kind of reply that is expected.
    pub(crate) fn new(extract: fn(Reply) -> Option<T>) -> (Self, Responder) {
        let slot = Arc::<Slot>::default();
        (
            Self { slot: slot.clone(), extract, open: None, is_interrupted: None },
            Responder::new(slot),
        )
    }

    pub(crate) fn failed(error: impl Into<Error>) -> Self {
        let (pending, responder) = Self::new(|_| None);
        responder.answer(Err(error.into()));
        pending
    }

    pub(crate) fn withdrawn_at(mut self, mailbox: Arc<Mailbox>, ticket: Ticket) -> Self {
        self.open = Some((mailbox, ticket));
        self
    }

    pub(crate) fn interrupted_by(mut self, is_interrupted: Option<fn() -> bool>) -> Self {
        self.is_interrupted = is_interrupted;
        self
    }

    /// Makes the answer's arrival wake `waker`, at once if the answer is here already.
    pub fn waking(self, waker: &Waker) -> Self {
        let mut contents = self.slot.lock();
        match contents.answer {
            Some(_) => waker.wake(),
            None => contents.waker = Some(waker.clone()),
        }
        drop(contents);
        self
    }

    pub fn wait(mut self) -> Result<T> {
        let slice = if self.is_interrupted.is_some() { INTERRUPT_CHECK } else { Duration::MAX };
        loop {
            if let Some(answer) = self.wait_timeout(slice) {
                return answer;
            }
            if self.is_interrupted.is_some_and(|is_interrupted| is_interrupted()) {
                return Err(FaultKind::Withdrawn.because("the wait was interrupted").into());
            }
        }
    }

    /// Waits for the answer, which is given only once. Returns `None` if the time ran out, and the
    /// request then stays open.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T>> {
        let is_empty = |contents: &mut Contents| contents.answer.is_none();
        let waited = self.slot.filled.wait_timeout_while(self.slot.lock(), timeout, is_empty);
        drop(waited);
        self.try_take()
    }

    /// Withdraws a request that waits, without losing an answer that is already on its way. If
    /// there is none, the result is a `Withdrawn` fault.
    pub(crate) fn interrupt(self) -> Result<T> {
        if let Some((mailbox, ticket)) = &self.open {
            mailbox.interrupt(*ticket);
        }
        self.wait()
    }

    /// The answer, if it has arrived. It is given only once.
    pub fn try_take(&mut self) -> Option<Result<T>> {
        let answer = self.slot.lock().answer.take()?;
        self.open = None;
        Some(answer.and_then(|reply| (self.extract)(reply).ok_or_else(Error::unfitting_answer)))
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<T>> {
        self.slot.lock().task = Some(context.waker().clone());
        self.try_take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some((mailbox, ticket)) = self.open.take() {
            mailbox.withdraw(ticket);
        }
    }
}

/// Makes the `extract` function for one pattern of [`Reply`].
macro_rules! expecting {
    ($pattern:pat => $value:expr) => {
        |reply| if let $pattern = reply { Some($value) } else { None }
    };
}
pub(crate) use expecting;

#[cfg(test)]
mod tests {
    use super::*;

    fn is_woken(waker: &Waker) -> bool {
        rustix::io::read(waker, &mut [0; 8]).is_ok()
    }

    #[test]
    fn an_answer_wakes_the_waker_whichever_comes_first() {
        let waker = Waker::new().unwrap();
        let (pending, responder) = Pending::new(expecting!(Reply::Done => ()));
        let mut pending = pending.waking(&waker);
        assert_eq!(pending.wait_timeout(Duration::from_millis(1)), None);
        assert!(!is_woken(&waker));
        responder.answer(Ok(Reply::Done));
        assert!(is_woken(&waker));
        let pending = pending.waking(&waker);
        assert!(is_woken(&waker));
        assert_eq!(pending.wait(), Ok(()));
    }

    #[test]
    fn a_wrong_answer_or_none_is_an_error() {
        let (pending, responder) = Pending::new(expecting!(Reply::Done => ()));
        responder.answer(Ok(Reply::Output(None)));
        assert!(matches!(pending.wait(), Err(Error::Protocol(_))));

        let (pending, responder) = Pending::new(expecting!(Reply::Done => ()));
        std::thread::spawn(move || drop(responder));
        assert!(matches!(pending.wait(), Err(Error::System(_))));
    }
}
