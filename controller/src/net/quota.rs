//! One user's quota of the controller, over all of their connections.
//!
//! A user has [`LANES`] places in the vcpus' queue, and their other connections wait for one of
//! those. So however many connections someone opens, and however slow their requests are, another
//! user waits for no more than that many turns. A user who is over the request rate keeps a lane
//! taken for a while, which slows them down without refusing anything.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use xce_model::fault::{Fault, FaultKind};
use xce_model::limits::{BYTES_IN_TRANSIT, WAITING_REQUESTS};

use super::Peer;

const LANES: usize = 2;
/// After a pause, the requests of this much time may come at once.
const BURST: Duration = Duration::from_secs(1);
/// A connection that holds fewer bytes than this is never closed for its user's budget.
const SMALL_BYTES: usize = 64 << 10;

/// A user's quota stays once it is made, so that hanging up does not reset the rate limit. The map
/// is bounded, since only an administrator or a host's list of users can add a name.
#[derive(Default)]
pub struct UserQuotas(Mutex<BTreeMap<String, Arc<UserQuota>>>);

struct UserQuota {
    connections: AtomicUsize,
    bytes: AtomicUsize,
    lanes: Mutex<Lanes>,
    rate_limit: Mutex<RateLimit>,
    wait_limit: WaitLimit,
}

/// Counts the requests that wait for something, each of which costs the commit thread a wake-up.
#[derive(Default)]
pub struct WaitLimit(Arc<()>);

pub struct WaitPermit {
    _held: Arc<()>,
}

impl WaitLimit {
    pub fn enter(&self, most: usize) -> Result<WaitPermit, Fault> {
        match Arc::strong_count(&self.0) <= most {
            true => Ok(WaitPermit { _held: self.0.clone() }),
            false => Err(FaultKind::Again
                .because(format!("{most} requests of this user are waiting, which is the limit"))),
        }
    }
}

#[derive(Default)]
struct Lanes {
    lanes_in_use: usize,
    waiting: VecDeque<Arc<Peer>>,
}

/// The time at which the requests so far would be over, had they come at exactly the allowed rate.
struct RateLimit(Instant);

/// One connection's part of its user's quota. Dropping it gives that part back.
pub struct ConnectionQuota {
    user_quota: Arc<UserQuota>,
    bytes: AtomicUsize,
}

impl UserQuotas {
    fn of(&self, user: &str) -> Arc<UserQuota> {
        let new = || UserQuota {
            connections: 0.into(),
            bytes: 0.into(),
            lanes: Mutex::default(),
            wait_limit: WaitLimit::default(),
            rate_limit: Mutex::new(RateLimit(Instant::now())),
        };
        self.0.lock().entry(user.into()).or_insert_with(|| new().into()).clone()
    }

    /// Counts a request that an API server has forwarded. That connection serves many users and
    /// cannot be paused, so a request over the rate is refused.
    pub fn admit(&self, user: &str, rate: u32) -> Result<(), Fault> {
        let (user_quota, now) = (self.of(user), Instant::now());
        let mut rate_limit = user_quota.rate_limit.lock();
        if rate_limit.0 > now + BURST {
            let text = format!("{user} is over the limit of {rate} requests a second");
            return Err(FaultKind::Again.because(text));
        }
        rate_limit.charge(rate, now);
        Ok(())
    }

    pub fn quota(&self, user: &str, most: u32) -> Result<ConnectionQuota, Fault> {
        let user_quota = self.of(user);
        let others = user_quota.connections.fetch_add(1, Relaxed);
        let quota = ConnectionQuota { user_quota, bytes: 0.into() };
        match others < most as usize {
            true => Ok(quota),
            false => Err(FaultKind::Again
                .because(format!("{user} has {most} connections open, which is the limit"))),
        }
    }
}

impl ConnectionQuota {
    /// Gives the peer back if a lane is free. Otherwise a later [`ConnectionQuota::leave_lane`] returns the
    /// peer.
    pub(super) fn take_lane(&self, peer: Arc<Peer>) -> Option<Arc<Peer>> {
        let mut lanes = self.user_quota.lanes.lock();
        if lanes.lanes_in_use == LANES {
            lanes.waiting.push_back(peer);
            return None;
        }
        lanes.lanes_in_use += 1;
        Some(peer)
    }

    /// Returns the peer that takes the lane over.
    pub(super) fn leave_lane(&self) -> Option<Arc<Peer>> {
        let mut lanes = self.user_quota.lanes.lock();
        let next = lanes.waiting.pop_front();
        lanes.lanes_in_use -= usize::from(next.is_none());
        next
    }

    pub fn wait_permit(&self) -> Result<WaitPermit, Fault> {
        self.user_quota.wait_limit.enter(WAITING_REQUESTS)
    }

    /// Counts one request, and says how long the next must wait.
    pub fn charge(&self, rate: u32) -> Option<Duration> {
        self.user_quota.rate_limit.lock().charge(rate, Instant::now())
    }

    /// Records the bytes that the connection holds in the controller's memory, and says whether it
    /// may hold them.
    pub(super) fn hold(&self, bytes: usize) -> bool {
        let before = self.bytes.swap(bytes, Relaxed);
        let change = bytes.wrapping_sub(before);
        let total = self.user_quota.bytes.fetch_add(change, Relaxed).wrapping_add(change);
        total <= BYTES_IN_TRANSIT || bytes <= before.max(SMALL_BYTES)
    }
}

impl Drop for ConnectionQuota {
    fn drop(&mut self) {
        self.hold(0);
        self.user_quota.connections.fetch_sub(1, Relaxed);
    }
}

impl RateLimit {
    fn charge(&mut self, rate: u32, now: Instant) -> Option<Duration> {
        self.0 = self.0.max(now) + Duration::from_secs(1) / rate.max(1);
        self.0.checked_duration_since(now + BURST).filter(|wait| !wait.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use xce_model::user_policy::UsersConf;

    use super::*;

    /// How long `count` requests take if each is sent as soon as it may be.
    fn time_for(count: u32, rate: u32) -> Duration {
        let start = Instant::now();
        let (mut rate_limit, mut now) = (RateLimit(start), start);
        for _ in 0..count {
            now += rate_limit.charge(rate, now).unwrap_or_default();
        }
        now - start
    }

    #[test]
    fn a_burst_passes_and_the_rest_keeps_to_the_rate() {
        assert_eq!(time_for(100, 100), Duration::ZERO);
        assert_eq!(time_for(600, 100), Duration::from_secs(5));
    }

    #[test]
    fn the_default_rate_never_delays_fifty_thousand_a_second() {
        let start = Instant::now();
        let (mut rate_limit, rate) = (RateLimit(start), UsersConf::default().max_request_rate);
        let mut times = (0..500_000).map(|number| start + Duration::from_micros(20) * number);
        assert!(times.all(|now| rate_limit.charge(rate, now).is_none()));
    }

    #[test]
    fn connections_and_bytes_come_back_with_their_seat() {
        let quotas = UserQuotas::default();
        let [first, second] = [(); 2].map(|()| quotas.quota("ann", 2).unwrap());
        assert!(quotas.quota("ann", 2).is_err() && quotas.quota("bob", 2).is_ok());
        assert!(first.hold(BYTES_IN_TRANSIT) && second.hold(SMALL_BYTES));
        assert!(!second.hold(SMALL_BYTES + 1));
        drop(first);
        assert!(second.hold(BYTES_IN_TRANSIT) && quotas.quota("ann", 2).is_ok());
    }
}
