//! The event loop: it owns every socket, moves frames in and out, and times heartbeats. It never
//! blocks, and never decodes a body.

mod dial;
mod event_loop;
mod in_process;
mod outbox;
mod peer;
mod quota;
mod rest;
mod wheel;

pub use dial::{PeerClient, PeerSenders};
pub use event_loop::{EventLoop, FromController};
pub use in_process::InProcessTransport;
pub use outbox::Outbox;
pub use peer::{Call, Item, Peer};
pub use quota::{UserQuotas, WaitLimit, WaitPermit};

/// A slot in the event loop's slab, with a generation that tells the slot's occupants apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId {
    slot: usize,
    generation: u64,
}
