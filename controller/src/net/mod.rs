//! The event loop: it owns every socket, moves frames in and out, and times heartbeats. It never
//! blocks, and never decodes a body.

mod dial;
mod event_loop;
mod outbox;
mod peer;
mod share;
mod wheel;

pub use dial::{Couriers, Dialler};
pub use event_loop::EventLoop;
pub use outbox::Outbox;
pub use peer::{Call, Item, Peer};
pub use share::{Place, Shares, WaitingRoom};

/// A slot in the event loop's slab, and which of that slot's occupants is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId {
    slot: usize,
    generation: u64,
}
