//! The daemon's side of its shepherds: starting them, giving them attempts, and adopting survivors.

mod incompatible;
mod launcher;
mod pinning;
mod pool;
mod sockets;
pub mod survivors;
#[cfg(test)]
mod tests;
mod throttle;

pub use incompatible::IncompatibleShepherds;
pub use launcher::{LaunchParts, Launcher, LookedUp};
pub use pool::{Pool, PoolEvent};
pub use sockets::Sockets;
pub use throttle::Throttle;
