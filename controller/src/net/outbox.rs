//! How other threads reach the event loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use mio::Waker;
use xce_model::cluster::Timing;
use xce_protocol::message::Reply;
use xce_protocol::net::Outgoing;

use super::{EndpointId, Peer};
use crate::keyring::Keyring;

pub(super) enum Message {
    /// `cost` is what the request was counted as while it was open.
    Answer {
        to: EndpointId,
        frame: Outgoing,
        cost: usize,
    },
    Order {
        to: EndpointId,
        frame: Outgoing,
    },
    /// Closes the endpoint once its last frames have had time to arrive.
    Close(EndpointId),
    /// A frame for every peer but the other controllers.
    Broadcast {
        frame: Outgoing,
        then_close: bool,
    },
    Timing(Timing),
    /// Has every peer's rights checked again, and sets the time after which a client is idle.
    Review {
        idle_limit: Duration,
    },
    /// The CA has been replaced or retired.
    Keys(Arc<Keyring>),
    /// Ends the peer's turn only after this long.
    Pause(Arc<Peer>, Duration),
    Stop,
}

/// The channel needs no bound of its own: it holds one answer for each open request, and orders
/// for the slots that workers have.
#[derive(Clone)]
pub struct Outbox {
    messages: Sender<Message>,
    waker: Arc<SharedWaker>,
}

struct SharedWaker {
    waker: Waker,
    /// Set while a wake-up is on its way, which saves a system call for every message but the first
    /// of a burst.
    is_pending: AtomicBool,
}

pub(super) struct Inbox {
    messages: Receiver<Message>,
    waker: Arc<SharedWaker>,
}

pub(super) fn channel(waker: Waker) -> (Outbox, Inbox) {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let waker = Arc::new(SharedWaker { waker, is_pending: AtomicBool::new(false) });
    (Outbox { messages: sender, waker: waker.clone() }, Inbox { messages: receiver, waker })
}

impl Outbox {
    pub fn set_timing(&self, timing: Timing) {
        self.post(Message::Timing(timing));
    }

    pub fn review_all(&self, idle_limit: Duration) {
        self.post(Message::Review { idle_limit });
    }

    pub fn use_keys(&self, keyring: Arc<Keyring>) {
        self.post(Message::Keys(keyring));
    }

    pub fn announce(&self, news: Reply) {
        self.post(Message::Broadcast { frame: Outgoing::answer(0, &Ok(news)), then_close: false });
    }

    pub fn dismiss_all(&self, why: Reply) {
        self.post(Message::Broadcast { frame: Outgoing::answer(0, &Ok(why)), then_close: true });
    }

    pub fn stop(&self) {
        self.post(Message::Stop);
    }

    /// A message that is posted after the loop has stopped is dropped.
    pub(super) fn post(&self, message: Message) {
        if self.messages.send(message).is_ok()
            && !self.waker.is_pending.swap(true, Ordering::SeqCst)
        {
            let _ = self.waker.waker.wake();
        }
    }
}

impl Inbox {
    /// Takes the messages that have been posted so far. A later one wakes the loop again.
    pub fn take(&self) -> Vec<Message> {
        self.waker.is_pending.store(false, Ordering::SeqCst);
        self.messages.try_iter().take(self.messages.len()).collect()
    }
}
