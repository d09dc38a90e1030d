//! How long a client waits for a controller, and the errors for one that cannot be used.

use std::time::Duration;

use xce_model::units::Span;
use xce_protocol::message::Redirect;
use xce_protocol::net::Dialler;

use crate::Error;

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_GREETING_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct ConnectTimeout {
    /// The timeout that the client's settings give.
    given: Option<Duration>,
    has_reached_controller: bool,
}

impl ConnectTimeout {
    pub fn new(given: Option<Duration>) -> Self {
        Self { given, has_reached_controller: false }
    }

    /// A controller has answered, so one is worth waiting for from now on.
    pub fn handle_answer(&mut self) {
        self.has_reached_controller = true;
    }

    /// How long a request may go without a controller.
    pub fn for_request(&self, dialler: &Dialler) -> Duration {
        let expects_one = self.has_reached_controller || dialler.access().controllers.len() > 1;
        self.given.unwrap_or(if expects_one { DEFAULT_CONNECT_TIMEOUT } else { Duration::ZERO })
    }

    /// How long the address that was last dialled gets to answer the hello.
    pub fn for_greeting(&self, dialler: &Dialler) -> Duration {
        let alone = self.given.unwrap_or(LONGEST_GREETING_LIMIT);
        let alone = alone.clamp(Duration::from_secs(1), LONGEST_GREETING_LIMIT);
        dialler.greeting_limit().unwrap_or(alone)
    }
}

/// The error for a request that has found no leader within `timeout`.
pub(super) fn no_leader(dialler: &Dialler, timeout: Duration, cause: &str) -> Error {
    let tried = match timeout {
        Duration::ZERO => String::new(),
        timeout => format!(" within {}", Span(timeout)),
    };
    if let Some(Redirect { leader, why }) = dialler.redirect() {
        let silent = leader.as_ref().map(|at| format!(", but does not answer at {at}"));
        return Error::Unreachable(format!(
            "no controller has led{tried} at {}: {why}{}. Running jobs go on",
            describe(dialler),
            silent.unwrap_or_default()
        ));
    }
    Error::Unreachable(format!(
        "no controller answers at {}{tried}: {cause}. Start one with `xced`, or name another \
         cluster's access file with --access or XCE_ACCESS",
        describe(dialler)
    ))
}

pub(super) fn rejected(dialler: &Dialler, cause: &str) -> Error {
    Error::Access(format!(
        "cannot use the controller at {}: {cause}. Get a new access file from that cluster",
        describe(dialler)
    ))
}

pub(super) fn expired(dialler: &Dialler) -> Error {
    Error::Access(format!(
        "cannot use {}: {}. Run `xcectl login`, or ask for a new access file",
        dialler.path().display(),
        dialler.access().expiry_notice()
    ))
}

fn describe(dialler: &Dialler) -> String {
    format!("{} (from {})", dialler.access().controllers.join(", "), dialler.path().display())
}
