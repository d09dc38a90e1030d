//! An authenticated endpoint, as the other threads see it.
//!
//! Each peer has an inbox, and is with at most one vcpu at a time. So its requests are taken up in
//! order, and a slow one holds up no other peer.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use xce_protocol::message::{Answer, Order};
use xce_protocol::net::{Frame, Outgoing};

use super::outbox::Message;
use super::{EndpointId, Outbox};
use crate::authority::Identity;
use crate::ops::Session;

pub struct Peer {
    pub id: EndpointId,
    pub address: SocketAddr,
    pub identity: Identity,
    /// Only the vcpu that has the peer locks this, so nobody waits for it.
    pub session: Mutex<Session>,
    inbox: Mutex<Inbox>,
    outbox: Outbox,
    vcpus: Sender<Arc<Peer>>,
}

pub enum Item {
    Frame(Frame),
    /// What the parked request with this id waits for may have happened.
    Recheck(u32),
    /// A worker's result for the request with this id.
    Relayed {
        id: u32,
        relay: u64,
        result: Answer,
    },
    Closed,
}

#[derive(Default)]
struct Inbox {
    items: VecDeque<Item>,
    /// It is with a vcpu, or in line for one.
    scheduled: bool,
    /// It is not reading its answers, so no more are made.
    congested: bool,
    closed: bool,
}

impl Peer {
    pub(super) fn new(
        id: EndpointId,
        address: SocketAddr,
        identity: Identity,
        outbox: Outbox,
        vcpus: Sender<Arc<Peer>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            address,
            identity,
            session: Mutex::default(),
            inbox: Mutex::default(),
            outbox,
            vcpus,
        })
    }

    pub fn deliver(self: &Arc<Self>, items: impl IntoIterator<Item = Item>) {
        self.edit_inbox(|inbox| inbox.items.extend(items));
    }

    pub(super) fn set_congested(self: &Arc<Self>, congested: bool) {
        self.edit_inbox(|inbox| inbox.congested = congested);
    }

    pub(super) fn mark_closed(self: &Arc<Self>) {
        self.edit_inbox(|inbox| {
            (inbox.closed, inbox.congested) = (true, false);
            inbox.items.push_back(Item::Closed);
        });
    }

    pub fn is_closed(&self) -> bool {
        self.inbox.lock().closed
    }

    /// For the vcpu that has the peer.
    pub fn next_item(&self) -> Option<Item> {
        let mut inbox = self.inbox.lock();
        if inbox.congested { None } else { inbox.items.pop_front() }
    }

    /// Ends a vcpu's turn. With items left, the peer goes to the back of the line.
    pub fn end_turn(self: &Arc<Self>) {
        self.edit_inbox(|inbox| inbox.scheduled = false);
    }

    fn edit_inbox(self: &Arc<Self>, edit: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        edit(&mut inbox);
        if !inbox.scheduled && !inbox.congested && !inbox.items.is_empty() {
            inbox.scheduled = true;
            drop(inbox);
            let _ = self.vcpus.send(self.clone());
        }
    }

    pub fn order(&self, order: &Order) {
        match Outgoing::order(order) {
            Ok(frame) => self.outbox.post(Message::Order { to: self.id, frame }),
            Err(error) => tracing::error!("cannot send an order to {}: {error}", self.address),
        }
    }

    pub fn close(&self) {
        self.outbox.post(Message::Close(self.id));
    }

    /// Says something that concerns the whole connection.
    pub fn tell(&self, news: &Answer) {
        self.outbox.post(Message::Order { to: self.id, frame: Outgoing::answer(0, news) });
    }

    /// Tells the peer why, and closes its connection.
    pub fn dismiss(&self, why: &Answer) {
        self.tell(why);
        self.close();
    }
}

/// A request that has not been answered. It counts against its peer's limits until it is.
pub struct Call {
    peer: Arc<Peer>,
    id: u32,
    cost: usize,
    pub taken_up: std::time::Instant,
}

impl Call {
    pub fn new(peer: &Arc<Peer>, frame: &Frame) -> Self {
        Self {
            peer: peer.clone(),
            id: frame.id,
            cost: frame.body.len(),
            taken_up: std::time::Instant::now(),
        }
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn answer(self, answer: &Answer) {
        let frame = Outgoing::answer(self.id, answer);
        self.peer.outbox.post(Message::Answer { to: self.peer.id, frame, cost: self.cost });
    }
}
