//! Letting the idle workers of a large cluster *rest*, which is to send no heartbeat for a while.
//!
//! An order ends a rest at both ends of the link. So the silence of a host that has been given a job is
//! timed as if the host had never rested.

use std::time::Duration;

use xce_model::cluster::Timing;

/// Rests are long enough that about one heartbeat comes in this time, however many workers there are.
const HEARTBEAT_SPACING: Duration = Duration::from_millis(2);
/// The longest rest, in heartbeat periods. Until it is over, neither end notices that the other has died.
const LONGEST_REST: u32 = 10;
/// Rests end at multiples of this share of a period, so that one wake-up answers many heartbeats.
const ENDS_PER_PERIOD: u32 = 8;

#[derive(Default)]
pub struct Rest {
    /// The end of the latest rest, from which on the worker's silence counts.
    pub until: Duration,
    ordered_at: Option<Duration>,
}

impl Rest {
    /// Begins a rest for a worker that has asked for one, and returns its length, which may be zero.
    pub fn grant(&mut self, timing: &Timing, connections: usize, now: Duration) -> Duration {
        let period = timing.heartbeat_period();
        let length =
            (HEARTBEAT_SPACING * connections as u32).min(period.saturating_mul(LONGEST_REST));
        // The worker may have asked before it got the latest order.
        let may_have_work = self.ordered_at.is_some_and(|at| now < at + timing.silence_limit());
        self.until = now;
        if length > period && !may_have_work {
            let grid = (period / ENDS_PER_PERIOD).as_nanos().max(1);
            self.until += length - Duration::from_nanos(((now + length).as_nanos() % grid) as u64);
        }
        self.until - now
    }

    /// Returns whether the order cuts a rest short.
    pub fn handle_order(&mut self, now: Duration) -> bool {
        self.ordered_at = Some(now);
        self.end(now)
    }

    /// Returns whether the worker was resting.
    pub fn end(&mut self, now: Duration) -> bool {
        let was_resting = self.until > now;
        self.until = self.until.min(now);
        was_resting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn rests_grow_with_the_cluster_up_to_a_limit() {
        let length = |workers| Rest::default().grant(&Timing::default(), workers, 100 * SECOND);
        assert_eq!([10, 1000, 5000, 100_000].map(length), [0, 0, 10, 20].map(|it| it * SECOND));
    }

    #[test]
    fn a_request_that_may_have_crossed_an_order_gets_no_rest() {
        let (mut rest, timing) = (Rest::default(), Timing::default());
        assert!(!rest.handle_order(100 * SECOND));
        assert_eq!(rest.grant(&timing, 100_000, 101 * SECOND), Duration::ZERO);
        assert_eq!(rest.grant(&timing, 100_000, 106 * SECOND), 20 * SECOND);
        assert!(rest.handle_order(110 * SECOND));
        assert_eq!(rest.until, 110 * SECOND);
    }
}
