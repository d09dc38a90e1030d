//! The handle that callers hold.

use std::sync::Arc;

use xce_model::identity::Bearer;
use xce_protocol::message::{Greeting, Hello, Query, Reply, Request};

use crate::io::IoThread;
use crate::pending_answer::expecting;
use crate::{Pending, Result, Settings};

/// A connection to a cluster. Clones share it, and it closes with the last of them.
#[derive(Clone)]
pub struct Client {
    thread: Arc<IoThread>,
    token: Option<Bearer>,
    is_interrupted: Option<fn() -> bool>,
}

impl Client {
    /// Reads the access file. The connection is made by the first request, which travels with the
    /// handshake and so costs no round trip of its own.
    pub fn new(settings: Settings) -> Result<Self> {
        let is_interrupted = settings.is_interrupted;
        Ok(Self { thread: Arc::new(IoThread::spawn(settings)?), token: None, is_interrupted })
    }

    /// For an API server: a handle on the same connection whose requests have this token's rights.
    pub fn acting_for(&self, token: Bearer) -> Self {
        Self { token: Some(token), ..self.clone() }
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
        let ((pending, responder), mailbox) = (Pending::new(extract), &self.thread.mailbox);
        match mailbox.start(request, self.token.clone(), responder) {
            Ok(ticket) => {
                pending.withdrawn_at(mailbox.clone(), ticket).interrupted_by(self.is_interrupted)
            }
            Err(error) => Pending::failed(error),
        }
    }

    pub(crate) fn query<T>(&self, query: Query, extract: fn(Reply) -> Option<T>) -> Pending<T> {
        self.request(Request::Get(query), extract)
    }

    pub(crate) fn command(&self, request: Request) -> Pending<()> {
        self.request(request, expecting!(Reply::Done => ()))
    }
}
