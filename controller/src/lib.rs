//! The XCE controller, `xced`.
//!
//! ```text
//! socket → net (event loop) → ops (vcpus) → commit (Raft, apply, schedule) → net → socket
//! ```

mod authority;
mod commit;
mod config;
mod daemon;
mod hooks;
mod meters;
mod migration;
mod net;
mod ops;
mod program;
mod provision;
mod replica;
#[cfg(test)]
mod schema;
#[cfg(test)]
mod simulation;
mod state;
mod store;
mod tokens;

pub use daemon::{command, main};

/// Starts a thread that the controller cannot do without. If it panics the process ends, which a
/// restart recovers from, rather than limping on.
fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(|| {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err() {
            std::process::abort();
        }
    })
}
