//! The handle that callers hold.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use xce_model::identity::Bearer;
use xce_protocol::message::{Greeting, Hello, Query, Reply, Request};

use crate::io::IoThread;
use crate::pending::expecting;
use crate::{Pending, Result};

#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// The access file. By default it is `XCE_ACCESS`, then the user's file, then the system's.
    pub access: Option<PathBuf>,
    /// How long a request may go without a controller. By default 30 seconds once there has been
    /// a connection or when several controllers are known, and otherwise no time at all.
    pub connect_timeout: Option<Duration>,
}

/// A connection to a cluster. Clones share it, and it closes with the last of them.
#[derive(Clone)]
pub struct Client {
    thread: Arc<IoThread>,
    token: Option<Bearer>,
}

impl Client {
    /// Reads the access file. The connection is made by the first request, which travels with the
    /// handshake and so costs no round trip of its own.
    pub fn new(settings: Settings) -> Result<Self> {
        IoThread::spawn(settings).map(|thread| Self { thread: Arc::new(thread), token: None })
    }

    /// For an API server: a handle on the same connection whose requests have this token's rights.
    pub fn acting_for(&self, token: Bearer) -> Self {
        Self { thread: self.thread.clone(), token: Some(token) }
    }

    /// Who the controller takes this client for. The answer comes once there has been a connection.
    pub fn greeting(&self) -> Pending<Greeting> {
        self.request(Request::Hello(Hello::new(None)), expecting!(Reply::Hello(said) => said))
    }

    pub(crate) fn request<T>(
        &self,
        request: Request,
        extract: fn(Reply) -> Option<T>,
    ) -> Pending<T> {
        self.thread.start(request, self.token.clone(), extract)
    }

    pub(crate) fn query<T>(&self, query: Query, extract: fn(Reply) -> Option<T>) -> Pending<T> {
        self.request(Request::Get(query), extract)
    }

    pub(crate) fn command(&self, request: Request) -> Pending<()> {
        self.request(request, expecting!(Reply::Done => ()))
    }
}
