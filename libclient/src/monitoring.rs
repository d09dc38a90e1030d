//! Requests about how the cluster is doing, and what its jobs use.

use std::collections::BTreeMap;

use xce_model::load::LoadHistory;
use xce_model::metrics::{HostShare, LiveUsage, Metrics, UsageKey, UsageQuery, UsageTotals};
use xce_model::{JobRef, Timestamp};
use xce_protocol::message::{Query, Reply};

use crate::pending_answer::expecting;
use crate::{Client, Pending, Result};

impl Client {
    pub fn metrics(&self) -> Pending<Metrics> {
        self.query(Query::Metrics, expecting!(Reply::Metrics(metrics) => *metrics))
    }

    /// The cluster's load over a period of the past year.
    pub fn load(&self, since: Timestamp, until: Timestamp) -> Pending<LoadHistory> {
        self.query(Query::Load { since, until }, expecting!(Reply::Load(history) => history))
    }

    /// Which jobs are on which hosts.
    pub fn host_shares(&self) -> Pending<Vec<HostShare>> {
        self.query(Query::HostShare, expecting!(Reply::HostShare(rows) => rows))
    }

    /// What a running job has used so far. In a parallel job the figures are one member's, by
    /// default the first's.
    pub fn live_usage(&self, job: JobRef, member: Option<u32>) -> Pending<LiveUsage> {
        self.live_usage_of_step(job, member, None)
    }

    /// Like [`Self::live_usage`], for the tasks of one step if one is named.
    pub fn live_usage_of_step(
        &self,
        job: JobRef,
        member: Option<u32>,
        step: Option<u32>,
    ) -> Pending<LiveUsage> {
        self.query(
            Query::LiveUsage { job, member, step },
            expecting!(Reply::LiveUsage(reading) => reading),
        )
    }

    /// What was used in a period. The call blocks, as the answer may take many pages.
    pub fn usage(&self, mut query: UsageQuery) -> Result<BTreeMap<UsageKey, UsageTotals>> {
        let mut sums = BTreeMap::<_, UsageTotals>::new();
        loop {
            let expected =
                expecting!(Reply::Usage { rows, next, next_day } => (rows, next, next_day));
            let (rows, next, next_day) =
                self.query(Query::Usage(query.clone()), expected).wait()?;
            for (key, totals) in rows {
                *sums.entry(key).or_default() += totals;
            }
            if next.is_none() && next_day.is_none() {
                return Ok(sums);
            }
            (query.from, query.from_day) = (next, next_day.unwrap_or(0));
        }
    }
}
