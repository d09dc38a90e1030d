//! The XCE controller, `xced`.
//!
//! ```text
//! socket → net (event loop) → ops (vcpus) → commit (Raft, apply, schedule) → net → socket
//! ```
//!
//! The modules form layers, and each uses only those on the lines above it:
//!
//! ```text
//! tokens, site_programs  job and bearer tokens; running the site's programs
//! state, config          the replicated state machine; the settings file
//! billing                what an attempt has used, day by day
//! store, authority       the log, snapshots and history; the cluster's CA
//! keyring, metrics       the controller's own keys; what it measures of itself
//! migration, replica     older state folders; Raft
//! commit, net            the only writer of the state, without I/O; the event loop
//! shared                 what the threads have in common
//! threads, hooks         the commit and history threads; the site's hooks
//! provision, notify      the autoscaler; messages to users
//! ops                    the opcode handlers
//! daemon                 the process
//! ```

mod authority;
mod billing;
mod commit;
mod config;
mod daemon;
mod hooks;
mod keyring;
mod metrics;
mod migration;
mod net;
mod notify;
mod ops;
mod provision;
mod replica;
#[cfg(test)]
mod schema;
mod shared;
#[cfg(test)]
mod simulation;
mod site_programs;
mod state;
mod store;
mod threads;
mod tokens;

pub use daemon::{EmbeddedController, command, main};
pub use net::InProcessTransport;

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
