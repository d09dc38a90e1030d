//! Requests about bearer tokens, and about the API servers that accept them.

use std::time::Duration;

use xce_model::identity::{Bearer, Claims};
use xce_protocol::message::{Access, Join, Query, Reply, Request};

use crate::pending_answer::expecting;
use crate::{Client, Pending};

impl Client {
    /// Issues a bearer token. Without a `name`, the token is for this client's own user and has its
    /// rights.
    pub fn issue_token(
        &self,
        name: Option<String>,
        admin: bool,
        life: Duration,
    ) -> Pending<(Bearer, Claims)> {
        let request = Request::Access(Access::Token { name, admin, life });
        self.request(request, expecting!(Reply::Token(token, claims) => (token, claims)))
    }

    /// What the token of [`Self::acting_for`] says, if the controller accepts it.
    pub fn claims(&self) -> Pending<Claims> {
        self.query(Query::Claims, expecting!(Reply::Claims(claims) => claims))
    }

    /// The URLs of the API servers that have joined.
    pub fn apiservers(&self) -> Pending<Vec<String>> {
        self.query(Query::Apiservers, expecting!(Reply::Apiservers(urls) => urls))
    }

    /// Announces an API server to each leader in turn. The request is answered only if it fails.
    pub fn serve_api(&self, url: String) -> Pending<()> {
        self.request(Request::Join(Join::Apiserver { url }), |_| None)
    }
}
