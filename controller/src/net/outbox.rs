//! How other threads reach the event loops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use mio::Waker;
use xce_model::cluster::Timing;
use xce_protocol::message::{Order, Reply};
use xce_protocol::net::Outgoing;

use super::acceptor::Accepted;
use super::{EndpointId, Peer};
use crate::keyring::Keyring;

pub(super) enum Message {
    Accepted(Accepted),
    /// `cost` is what the request was counted as while it was open.
    Answer {
        to: EndpointId,
        frame: Outgoing,
        cost: usize,
        may_be_delayed: bool,
    },
    /// The event loop encodes orders, since the commit thread has less time to spare.
    Order(Arc<Peer>, Box<Order>),
    /// An unasked answer.
    Tell {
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
    /// Connections wait to be accepted, so those that have long sent no first frame must go.
    MakeRoom,
    /// The CA has been replaced or retired.
    Keys(Arc<Keyring>),
    /// Ends the peer's turn only after this long.
    Pause(Arc<Peer>, Duration),
    Stop,
}

/// The channel needs no bound of its own: it holds one answer for each open request, and orders
/// for the slots that workers have.
#[derive(Clone)]
pub(super) struct Outbox {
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

/// The outboxes of all the event loops.
#[derive(Clone)]
pub struct EventLoops(Arc<[Outbox]>);

impl EventLoops {
    pub(super) fn new(outboxes: impl Iterator<Item = Outbox>) -> Self {
        Self(outboxes.collect())
    }

    pub(super) fn in_turn(&self, number: u64) -> &Outbox {
        &self.0[(number % self.0.len() as u64) as usize]
    }

    pub fn set_timing(&self, timing: Timing) {
        self.post(|| Message::Timing(timing));
    }

    pub fn review_all(&self, idle_limit: Duration) {
        self.post(|| Message::Review { idle_limit });
    }

    pub fn use_keys(&self, keyring: &Arc<Keyring>) {
        self.post(|| Message::Keys(keyring.clone()));
    }

    pub fn announce(&self, news: Reply) {
        self.broadcast(news, false);
    }

    pub fn dismiss_all(&self, why: Reply) {
        self.broadcast(why, true);
    }

    pub(super) fn make_room(&self) {
        self.post(|| Message::MakeRoom);
    }

    pub fn stop(&self) {
        self.post(|| Message::Stop);
    }

    fn broadcast(&self, news: Reply, then_close: bool) {
        let frame = Outgoing::answer(0, &Ok(news));
        self.post(|| Message::Broadcast { frame: frame.clone(), then_close });
    }

    fn post(&self, message: impl Fn() -> Message) {
        for outbox in self.0.iter() {
            outbox.post(message());
        }
    }
}

impl Outbox {
    /// A message that is posted after the loop has stopped is dropped.
    pub fn post(&self, message: Message) {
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
