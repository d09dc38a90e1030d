//! Requests about how the cluster is doing, and about API servers and their tokens.

use std::collections::BTreeMap;
use std::time::Duration;

use xce_model::identity::{Bearer, Claims};
use xce_model::metrics::{HostShare, LiveUsage, Metrics, UsageKey, UsageQuery, UsageTotals};
use xce_model::{JobRef, Timestamp};
use xce_protocol::message::{Access, Join, Query, Reply, Request};

use crate::pending::expecting;
use crate::{Client, Pending, Result};

impl Client {
    pub fn metrics(&self) -> Pending<Metrics> {
        self.query(Query::Metrics, expecting!(Reply::Metrics(metrics) => *metrics))
    }

    /// Which jobs are on which hosts.
    pub fn slots(&self) -> Pending<Vec<HostShare>> {
        self.query(Query::HostShare, expecting!(Reply::HostShare(rows) => rows))
    }

    /// What a running job has used so far. In a parallel job the figures are one member's, by
    /// default the first's.
    pub fn reading(&self, job: JobRef, member: Option<u32>) -> Pending<LiveUsage> {
        self.query(
            Query::LiveUsage { job, member },
            expecting!(Reply::LiveUsage(reading) => reading),
        )
    }

    /// What was used in a period. The call blocks, as the answer may take many pages.
    pub fn usage(
        &self,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<BTreeMap<UsageKey, UsageTotals>> {
        let (mut sums, mut from) = (BTreeMap::<_, UsageTotals>::new(), None);
        loop {
            let query = Query::Usage(UsageQuery { since, until, from });
            let page = self.query(query, expecting!(Reply::Usage { rows, next } => (rows, next)));
            let (rows, next) = page.wait()?;
            rows.into_iter()
                .for_each(|(spender, spent)| *sums.entry(spender).or_default() += spent);
            from = next;
            if from.is_none() {
                return Ok(sums);
            }
        }
    }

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
