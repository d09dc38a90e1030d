//! Dividing an element's time into the parts of its goodput. Each attempt accounts for the time from
//! the end of the one before it.

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::job::{AttemptInfo, Goodput, Outcome, StopCause};

use super::attempt::Attempt;
use super::job::Job;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastEnd {
    at: Timestamp,
    was_fault: bool,
}

impl Attempt {
    pub fn note_interruption(&mut self, at: Timestamp) {
        self.interrupted_at = Some(self.interrupted_at.map_or(at, |earlier| earlier.min(at)));
    }
}

impl Job {
    /// The elements of a plain array are many and short, and mostly wait for each other.
    fn has_goodput(&self) -> bool {
        let options = &self.spec.options;
        options.function().is_none()
            && (!self.results.is_array() || options.takes_checkpoints() || self.is_parallel())
    }

    /// The time between the element's last attempt, or its submission, and `until`.
    fn gap_until(&self, index: u32, is_first: bool, until: Timestamp) -> Goodput {
        let submitted = is_first.then_some(LastEnd { at: self.submitted_at, was_fault: false });
        match self.notes(index).and_then(|notes| notes.last_end).or(submitted) {
            Some(LastEnd { at, was_fault: true }) => {
                Goodput { restarting: until.since(at), ..Goodput::default() }
            }
            Some(LastEnd { at, .. }) => Goodput { waiting: until.since(at), ..Goodput::default() },
            None => Goodput::default(),
        }
    }

    /// The attempt's time until `end`, with its work kept until `saved`.
    fn goodput_of(
        &self,
        index: u32,
        attempt: &Attempt,
        saved: Timestamp,
        end: Timestamp,
    ) -> Goodput {
        let (start, end) = (attempt.since, end.max(attempt.since));
        let stopped = attempt.interrupted_at.map_or(end, |at| at.max(saved).clamp(start, end));
        let paused =
            end.since(start).saturating_sub(attempt.elapsed(end)).min(stopped.since(start));
        let worked = stopped.since(start) - paused;
        let lost_work = stopped.since(saved).min(worked);
        let mut goodput = self.gap_until(index, attempt.number == 1, start);
        goodput += Goodput {
            useful: worked - lost_work,
            waiting: paused,
            restarting: end.since(stopped),
            lost_work,
        };
        goodput
    }

    /// Accounts for an attempt that has ended.
    pub fn close_goodput(
        &mut self,
        index: u32,
        (attempt, outcome): (&Attempt, &Outcome),
        runs_again: bool,
    ) -> Option<Goodput> {
        if !self.has_goodput() {
            return None;
        }
        let checkpoint = self.notes(index).and_then(|notes| notes.checkpoints).map(|it| it.last_at);
        let saved =
            if outcome.is_success() { outcome.ended_at } else { checkpoint.unwrap_or_default() };
        let goodput = self.goodput_of(index, attempt, saved, outcome.ended_at);
        if runs_again || self.notes(index).is_some() {
            let was_fault = outcome.is_fault() || attempt.stop_cause() == Some(StopCause::Stalled);
            let last_end = runs_again.then_some(LastEnd { at: outcome.ended_at, was_fault });
            self.progress_mut().notes.entry(index).or_default().last_end = last_end;
        }
        Some(goodput)
    }

    /// The element's goodput so far. The work of a running attempt counts as useful.
    pub fn goodput(&self, index: u32, ended: &[AttemptInfo], now: Timestamp) -> Option<Goodput> {
        let mut sum = match self.attempt(index).filter(|attempt| !attempt.is_prefetched()) {
            _ if !self.has_goodput() || self.attempts_made(index) == 0 => return None,
            Some(attempt) => {
                self.goodput_of(index, attempt, attempt.interrupted_at.unwrap_or(now), now)
            }
            None if self.results.completion(index).is_some() => Goodput::default(),
            None => self.gap_until(index, false, now),
        };
        // History may already have the end of the attempt that this record shows as running.
        let is_over =
            |it: &&AttemptInfo| self.attempt(index).is_none_or(|own| it.number < own.number);
        for attempt in ended.iter().filter(is_over) {
            sum += *attempt.goodput.clone()?;
        }
        Some(sum)
    }
}
