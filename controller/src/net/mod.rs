//! The event loops: they own every socket, move frames in and out, and time heartbeats. They never
//! block, and never decode a body.

mod acceptor;
mod dial;
mod endpoint;
mod event_loop;
mod in_process;
mod outbox;
mod peer;
mod quota;
mod rest;
mod wheel;

pub use dial::{PeerClient, PeerSenders};
pub use endpoint::FromController;
pub use event_loop::EventLoop;
pub use in_process::InProcessTransport;
pub use outbox::EventLoops;
pub use peer::{Call, Item, Peer, VcpuQueues};
pub use quota::{UserQuotas, WaitLimit, WaitPermit};

/// A slot in an event loop's slab, with a generation that tells it from every other endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId {
    slot: usize,
    generation: u64,
}
