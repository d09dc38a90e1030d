//! Peers that live in the controller's own process, so that a benchmark can have more of them than one
//! machine has sockets. They bypass the event loops and TLS, and nothing else.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mio::{Events, Poll, Token, Waker};
use xce_protocol::net::{Credential, Frame, Outgoing};

use super::outbox::{self, Inbox, Message, Outbox};
use super::{EndpointId, Item, Peer, VcpuQueues};

/// No endpoint of an event loop's gets this far.
const GENERATION: u64 = u64::MAX;

/// Carries the frames of many peers, each of which its owner knows by a number.
pub struct InProcessTransport {
    peers: HashMap<usize, Arc<Peer>>,
    poll: Poll,
    inbox: Inbox,
    outbox: Outbox,
    vcpus: VcpuQueues,
}

impl InProcessTransport {
    pub(crate) fn new(vcpus: VcpuQueues) -> std::io::Result<Self> {
        let poll = Poll::new()?;
        let (outbox, inbox) = outbox::channel(Waker::new(poll.registry(), Token(0))?);
        Ok(Self { peers: HashMap::new(), poll, inbox, outbox, vcpus })
    }

    /// Connects a peer under a number that has not been used before.
    pub fn connect(&mut self, number: usize, credential: Credential) {
        let id = EndpointId { slot: number, generation: GENERATION };
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let (outbox, vcpus) = (self.outbox.clone(), &self.vcpus);
        self.peers.insert(number, Peer::new(id, address, (credential, Vec::new()), outbox, vcpus));
    }

    pub fn send(&self, number: usize, frame: &Outgoing) {
        if let Some(peer) = self.peers.get(&number) {
            peer.deliver(arrived(frame).map(Item::Frame));
        }
    }

    /// Waits for frames, and gives each with its peer's number. `None` says that the controller has closed
    /// that peer's connection.
    pub fn receive(&mut self, timeout: Duration) -> Vec<(usize, Option<Frame>)> {
        let _ = self.poll.poll(&mut Events::with_capacity(1), Some(timeout));
        let mut received = Vec::new();
        for message in self.inbox.take() {
            match message {
                Message::Answer { to, frame, .. } | Message::Tell { to, frame } => {
                    received.push((to.slot, arrived(&frame)));
                }
                Message::Order(peer, order) => {
                    received
                        .extend(peer.encode_order(order).map(|it| (peer.id.slot, arrived(&it))));
                }
                Message::Close(id) => {
                    if let Some(peer) = self.peers.remove(&id.slot) {
                        peer.mark_closed();
                        received.push((id.slot, None));
                    }
                }
                Message::Pause(peer, _) => peer.end_turn(true),
                _ => {}
            }
        }
        received
    }
}

fn arrived(frame: &Outgoing) -> Option<Frame> {
    Some(Frame::parse(frame.as_bytes()).ok()??.0)
}
