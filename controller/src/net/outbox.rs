//! How other threads reach the event loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use mio::Waker;
use xce_protocol::message::Reply;
use xce_protocol::net::Outgoing;

use super::{EndpointId, Peer};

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
    /// Closes the endpoint once what it has been sent has had time to arrive.
    Close(EndpointId),
    /// For everyone but the other controllers.
    Broadcast {
        frame: Outgoing,
        then_close: bool,
    },
    SilenceLimit(Duration),
    /// Has every peer's rights looked at again, and sets the time after which a client is idle.
    Review {
        idle_limit: Duration,
    },
    /// Ends the peer's turn only after this long.
    Rest(Arc<Peer>, Duration),
    Stop,
}

/// The channel needs no bound of its own: it holds one answer for each open request, and orders
/// for the slots that workers have.
#[derive(Clone)]
pub struct Outbox {
    messages: Sender<Message>,
    bell: Arc<Bell>,
}

struct Bell {
    waker: Waker,
    /// Saves a system call for every message but the first of a burst.
    rung: AtomicBool,
}

pub(super) struct Inbox {
    messages: Receiver<Message>,
    bell: Arc<Bell>,
}

pub(super) fn channel(waker: Waker) -> (Outbox, Inbox) {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let bell = Arc::new(Bell { waker, rung: AtomicBool::new(false) });
    (Outbox { messages: sender, bell: bell.clone() }, Inbox { messages: receiver, bell })
}

impl Outbox {
    pub fn set_silence_limit(&self, limit: Duration) {
        self.post(Message::SilenceLimit(limit));
    }

    pub fn review_all(&self, idle_limit: Duration) {
        self.post(Message::Review { idle_limit });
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

    /// Once the loop has stopped, there is nobody left to tell.
    pub(super) fn post(&self, message: Message) {
        if self.messages.send(message).is_ok() && !self.bell.rung.swap(true, Ordering::SeqCst) {
            let _ = self.bell.waker.wake();
        }
    }
}

impl Inbox {
    /// What has been posted so far. Anything later rings again.
    pub fn take(&self) -> Vec<Message> {
        self.bell.rung.store(false, Ordering::SeqCst);
        self.messages.try_iter().take(self.messages.len()).collect()
    }
}
