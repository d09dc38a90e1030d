//! Requests about how the cluster is doing, and what its jobs use.

use std::collections::BTreeMap;

use xce_model::metrics::{HostShare, LiveUsage, Metrics, UsageKey, UsageQuery, UsageTotals};
use xce_model::{JobRef, Timestamp};
use xce_protocol::message::{Query, Reply};

use crate::pending_answer::expecting;
use crate::{Client, Pending, Result};

impl Client {
    pub fn metrics(&self) -> Pending<Metrics> {
        self.query(Query::Metrics, expecting!(Reply::Metrics(metrics) => *metrics))
    }

    /// Which jobs are on which hosts.
    pub fn host_shares(&self) -> Pending<Vec<HostShare>> {
        self.query(Query::HostShare, expecting!(Reply::HostShare(rows) => rows))
    }

    /// What a running job has used so far. In a parallel job the figures are one member's, by
    /// default the first's.
    pub fn live_usage(&self, job: JobRef, member: Option<u32>) -> Pending<LiveUsage> {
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
            for (key, totals) in rows {
                *sums.entry(key).or_default() += totals;
            }
            from = next;
            if from.is_none() {
                return Ok(sums);
            }
        }
    }
}
