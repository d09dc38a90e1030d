//! Fences between hosts whose PMIx libraries are of different releases.
//!
//! What a library brings to a fence is in a format of its release's own, which another release takes
//! for no data at all. One rank's data has kept its format since PMIx 4. So such servers exchange each
//! rank's data, end the fence without any, and hand a rank's data over when their library asks for it.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bstr::BString;
use xce_protocol::codec;
use xce_protocol::message::Puts;

use super::LocalRanks;
use super::library::{ALL_RANKS, PmixServer};

/// The first major release whose ranks' data the later ones can read.
pub const LEAST_MAJOR: u32 = 4;

type Contribution = Vec<(u32, BString)>;

/// What each rank had published at the last fence.
#[derive(Default)]
pub struct RankData(Mutex<HashMap<u32, BString>>);

impl RankData {
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, BString>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `then` with what this server brings to a fence.
    pub fn contribute(
        &'static self,
        library: &PmixServer,
        ranks: &LocalRanks,
        then: impl FnOnce(BString) + Send + 'static,
    ) -> Result<()> {
        let local = ranks.first..ranks.first + ranks.count;
        for rank in local.clone() {
            library.request_data(&ranks.namespace, rank, move |bytes| {
                self.lock().insert(rank, bytes.into());
            })?;
        }
        // A rank that has published nothing gets no answer, so this request marks the end of them.
        library.request_data(&ranks.namespace, ALL_RANKS, move |_| {
            let own: Contribution = local.filter_map(|rank| Some((rank, self.of(rank)?))).collect();
            then(codec::encode(&own).into());
        })
    }

    pub fn learn(&self, puts: &Puts) -> Result<()> {
        for (_, bytes) in puts {
            self.lock().extend(codec::decode::<Contribution>(bytes)?);
        }
        Ok(())
    }

    pub fn of(&self, rank: u32) -> Option<BString> {
        self.lock().get(&rank).filter(|bytes| !bytes.is_empty()).cloned()
    }
}
