//! A hashed timer wheel. Time is an argument, so tests control it.
//!
//! Timers are never cancelled or moved. A heartbeat only notes when it came; the timer, when it
//! fires, finds that it is early and is set again. So traffic costs the wheel nothing.

use std::time::Duration;

const TICK: Duration = Duration::from_millis(20);
const SLOTS: u64 = 512;

pub struct Wheel<T> {
    /// A timer for tick `t` is in slot `t % SLOTS`, beside those of later turns.
    slots: Vec<Vec<(u64, T)>>,
    /// The first tick that has not yet expired.
    next: u64,
    len: usize,
}

impl<T> Wheel<T> {
    pub fn new() -> Self {
        Self { slots: (0..SLOTS).map(|_| Vec::new()).collect(), next: 0, len: 0 }
    }

    /// The timer fires no earlier than `deadline`, and at most one tick later.
    pub fn insert(&mut self, deadline: Duration, value: T) {
        let tick = (deadline.as_nanos().div_ceil(TICK.as_nanos()) as u64).max(self.next);
        self.slots[(tick % SLOTS) as usize].push((tick, value));
        self.len += 1;
    }

    pub fn expire(&mut self, now: Duration) -> Vec<T> {
        let current = (now.as_nanos() / TICK.as_nanos()) as u64;
        let mut fired = Vec::new();
        for tick in (self.next..=current).take(SLOTS as usize) {
            let due = self.slots[(tick % SLOTS) as usize].extract_if(.., |(at, _)| *at <= current);
            fired.extend(due.map(|(_, value)| value));
        }
        self.next = self.next.max(current + 1);
        self.len -= fired.len();
        fired
    }

    /// When [`Wheel::expire`] should next be called. The time may be early, and is never late.
    pub fn next_deadline(&self) -> Option<Duration> {
        let mut turn = (self.next..self.next + SLOTS).take_while(|_| self.len > 0);
        let tick = turn.find(|tick| !self.slots[(tick % SLOTS) as usize].is_empty())?;
        Some(Duration::from_millis(tick * TICK.as_millis() as u64))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn each_timer_fires_once_and_within_a_tick(deadlines in prop::collection::vec(0..60_000u64, 1..50)) {
            let mut wheel = Wheel::new();
            for &ms in &deadlines { wheel.insert(Duration::from_millis(ms), ms); }
            let mut fired = Vec::new();
            while let Some(now) = wheel.next_deadline() {
                for ms in wheel.expire(now) {
                    let late = now.checked_sub(Duration::from_millis(ms));
                    prop_assert!(late.is_some_and(|late| late < TICK), "{ms} ms fired at {now:?}");
                    fired.push(ms);
                }
            }
            prop_assert_eq!(fired.len(), deadlines.len());
        }
    }

    #[test]
    fn a_long_stall_fires_what_is_due_and_nothing_else() {
        let mut wheel = Wheel::new();
        for s in [1, 30, 100] {
            wheel.insert(Duration::from_secs(s), s);
        }
        assert_eq!(wheel.expire(Duration::from_secs(99)), [1, 30]);
        assert_eq!(wheel.expire(Duration::from_secs(100)), [100]);
    }
}
