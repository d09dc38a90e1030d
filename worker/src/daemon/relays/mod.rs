//! Clients' requests that the controller relays to this host, which stay open until answered.

pub mod output;
mod signals;
mod spools;
mod steps;
mod streams;

pub use signals::SignalRelays;
pub use steps::StepRelays;
pub use streams::StreamRelays;
