//! An authenticated endpoint, as the other threads see it.
//!
//! Each peer has an inbox, and is with at most one vcpu at a time. So its requests are taken up in
//! order, and a slow one holds up no other peer.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use xce_model::identity::{CredentialId, Role};
use xce_model::user_policy::Lineage;
use xce_model::{Invalid, Timestamp};
use xce_protocol::message::{Answer, Order, Reply};
use xce_protocol::net::{Credential, Frame, Identity, Outgoing, Validity};

use super::EndpointId;
use super::outbox::{Message, Outbox};
use super::quota::ConnectionQuota;

/// The peers that wait for a vcpu. Workers have vcpus of their own, so that no other peer waits behind
/// thousands that join at once.
#[derive(Clone)]
pub struct VcpuQueues {
    pub workers: Sender<Arc<Peer>>,
    pub others: Sender<Arc<Peer>>,
}

pub struct Peer {
    pub id: EndpointId,
    pub address: SocketAddr,
    pub identity: Identity,
    credential: CredentialId,
    pub life: Validity,
    issuers: Lineage,
    pub certificate: Vec<u8>,
    /// A user's connection has this from its greeting on. An administrator's connection has no
    /// limits.
    pub quota: OnceLock<ConnectionQuota>,
    /// The wall-clock time at which the peer's certificate next needs attention.
    review_at: AtomicU64,
    /// The newest level that the peer can read, from its hello on.
    level: AtomicU16,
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
    /// The peer's credential may have been revoked or be near its end, or the limits may have
    /// changed.
    Review,
    /// This order can never be sent, for this reason.
    Unsendable(Box<Order>, Invalid),
    Closed,
}

#[derive(Default)]
struct Inbox {
    items: VecDeque<Item>,
    /// The peer is with a vcpu, or in the queue for one.
    scheduled: bool,
    /// The peer is not reading its answers, so no more of its requests are handled.
    congested: bool,
    closed: bool,
}

impl Peer {
    pub(super) fn new(
        id: EndpointId,
        address: SocketAddr,
        (credential, certificate): (Credential, Vec<u8>),
        outbox: Outbox,
        queues: &VcpuQueues,
    ) -> Arc<Self> {
        let is_worker = credential.identity.role == Role::Worker;
        Arc::new(Self {
            id,
            address,
            identity: credential.identity,
            credential: credential.id,
            life: credential.life,
            issuers: credential.issuers,
            certificate,
            quota: OnceLock::new(),
            review_at: AtomicU64::new(Timestamp::NEVER.0),
            level: AtomicU16::new(xce_protocol::codec::level::LEVEL),
            inbox: Mutex::default(),
            outbox,
            vcpus: if is_worker { &queues.workers } else { &queues.others }.clone(),
        })
    }

    /// Items for a peer that has closed are dropped, so [`Item::Closed`] is always the last.
    pub fn deliver(self: &Arc<Self>, items: impl IntoIterator<Item = Item>) {
        self.edit_inbox(|inbox| {
            if !inbox.closed {
                inbox.items.extend(items);
            }
        });
    }

    pub fn credential(&self) -> Credential {
        Credential {
            id: self.credential,
            identity: self.identity.clone(),
            life: self.life,
            issuers: self.issuers.clone(),
        }
    }

    /// Queues a review ahead of the waiting requests, which a revoked peer must not get through.
    pub(super) fn review(self: &Arc<Self>) {
        self.edit_inbox(|inbox| {
            if !matches!(inbox.items.front(), Some(Item::Review)) {
                inbox.items.push_front(Item::Review);
            }
        });
    }

    pub fn review_at(&self, time: Timestamp) {
        self.review_at.store(time.0, Ordering::Relaxed);
    }

    pub(super) fn review_if_due(self: &Arc<Self>) {
        if self.review_at.load(Ordering::Relaxed) <= Timestamp::now().0 {
            self.review();
        }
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

    /// Only the vcpu that has the peer may call this.
    pub fn next_item(&self) -> Option<Item> {
        let mut inbox = self.inbox.lock();
        if inbox.congested { None } else { inbox.items.pop_front() }
    }

    /// Ends a vcpu's turn. With items left, the peer goes to the back of the line.
    pub fn end_turn(self: &Arc<Self>, had_lane: bool) {
        if let Some(next) =
            self.quota.get().filter(|_| had_lane).and_then(ConnectionQuota::leave_lane)
        {
            let _ = self.vcpus.send(next);
        }
        self.edit_inbox(|inbox| inbox.scheduled = false);
    }

    /// Ends a vcpu's turn after a delay, during which one of the user's lanes stays taken.
    pub fn pause(self: &Arc<Self>, time: Duration) {
        self.outbox.post(Message::Pause(self.clone(), time));
    }

    fn edit_inbox(self: &Arc<Self>, edit: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        edit(&mut inbox);
        if !inbox.scheduled && !inbox.congested && !inbox.items.is_empty() {
            inbox.scheduled = true;
            drop(inbox);
            let ready = match self.quota.get() {
                Some(quota) => quota.take_lane(self.clone()),
                None => Some(self.clone()),
            };
            if let Some(peer) = ready {
                let _ = self.vcpus.send(peer);
            }
        }
    }

    pub fn set_level(&self, level: u16) {
        self.level.store(level, Ordering::Relaxed);
    }

    pub(super) fn level(&self) -> u16 {
        self.level.load(Ordering::Relaxed)
    }

    pub fn order(self: &Arc<Self>, order: Order) {
        self.outbox.post(Message::Order(self.clone(), Box::new(order)));
    }

    /// An order that cannot be sent goes to the peer's vcpu instead.
    pub(super) fn encode_order(self: &Arc<Self>, order: Box<Order>) -> Option<Outgoing> {
        match Outgoing::order_for(self.level(), &order) {
            Ok(frame) => Some(frame),
            Err(cause) => {
                self.deliver([Item::Unsendable(order, cause)]);
                None
            }
        }
    }

    pub fn close(&self) {
        self.outbox.post(Message::Close(self.id));
    }

    /// Sends an unasked answer, which concerns the whole connection.
    pub fn tell(&self, news: &Answer) {
        self.outbox.post(Message::Tell {
            to: self.id,
            frame: Outgoing::answer_for(self.level(), 0, news),
        });
    }

    /// Tells the peer why, and closes its connection.
    pub fn dismiss(&self, why: &Answer) {
        self.tell(why);
        self.close();
    }
}

/// A request that has not been answered. Until it is, it counts against its peer's limits.
pub struct Call {
    peer: Arc<Peer>,
    id: u32,
    cost: usize,
    pub taken_up: std::time::Instant,
    /// A reply to send in place of the commit thread's own, if the command succeeds.
    pub prepared: Option<Box<Reply>>,
    /// Nothing waits for the answer, so it may be held back to share a packet with a later frame.
    pub may_be_delayed: bool,
}

impl Call {
    pub fn new(peer: &Arc<Peer>, frame: &Frame) -> Self {
        Self {
            peer: peer.clone(),
            id: frame.id,
            cost: frame.body.len(),
            taken_up: std::time::Instant::now(),
            prepared: None,
            may_be_delayed: false,
        }
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn answer(self, answer: &Answer) {
        let prepared = self.prepared.filter(|_| answer.is_ok()).map(|reply| Ok(*reply));
        let frame =
            Outgoing::answer_for(self.peer.level(), self.id, prepared.as_ref().unwrap_or(answer));
        let (to, cost, may_be_delayed) = (self.peer.id, self.cost, self.may_be_delayed);
        self.peer.outbox.post(Message::Answer { to, frame, cost, may_be_delayed });
    }
}
