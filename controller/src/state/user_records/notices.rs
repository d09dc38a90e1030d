//! The messages that are owed to users. They are part of the state, so a failover loses none.

use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};
use xce_model::job::{FlowId, Reason};
use xce_model::notify::NotifyEvent;
use xce_model::{JobId, JobRef, Timestamp};

/// The most messages that may wait for one user.
pub const MOST_NOTICES: usize = 1000;

/// A message to send. Its details are looked up when it is sent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// The sequence number of the event that caused the message. A step's end can cause two: one
    /// about the step, and the summary of its run.
    pub number: u64,
    pub at: Timestamp,
    pub event: NotifyEvent,
    pub job: JobRef,
    /// The stages of the job's workflow, if the message is about that whole run.
    pub run: Vec<FlowId>,
    pub reason: Option<Reason>,
    pub to: Vec<String>,
    /// How many later messages found no room.
    pub dropped: u32,
}

#[cfg(test)]
impl Notice {
    pub fn numbered(number: u64) -> Self {
        Self {
            number,
            at: Timestamp(0),
            event: NotifyEvent::End,
            job: JobId(number).into(),
            run: Vec::new(),
            reason: None,
            to: Vec::new(),
            dropped: 0,
        }
    }
}

/// What is remembered of an array or a workflow's run, which has at most one message for each event.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub wanted: Vec<NotifyEvent>,
    pub to: Vec<String>,
    pub seen: Vec<NotifyEvent>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notices {
    by_user: OrdMap<String, Vector<Notice>>,
    /// The summaries by the id of their array or run.
    pub summaries: OrdMap<JobId, Summary>,
}

impl Notices {
    /// Keeps the user's messages in the order of their numbers, on which confirming them relies. A
    /// summary is made after the messages about the later events of its record.
    pub fn push(&mut self, user: &str, notice: Notice) {
        let waiting = self.by_user.entry(user.into()).or_default();
        match waiting.get_mut(MOST_NOTICES - 1) {
            Some(last) => last.dropped += 1,
            None => {
                let later = waiting.iter().rev().take_while(|it| it.number > notice.number).count();
                waiting.insert(waiting.len() - later, notice);
            }
        }
    }

    /// Forgets a user's messages up to this number.
    pub fn confirm(&mut self, user: &str, number: u64) {
        let Some(waiting) = self.by_user.get_mut(user) else { return };
        while waiting.front().is_some_and(|notice| notice.number <= number) {
            waiting.pop_front();
        }
        if waiting.is_empty() {
            self.by_user.remove(user);
        }
    }

    /// Each user's messages, oldest first.
    pub fn by_user(&self) -> &OrdMap<String, Vector<Notice>> {
        &self.by_user
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_takes_its_place_before_the_messages_about_later_events() {
        let mut notices = Notices::default();
        for number in [1, 4, 5, 3, 4] {
            notices.push("ann", Notice::numbered(number));
        }
        let numbers = notices.by_user()["ann"].iter().map(|it| it.number);
        assert_eq!(Vec::from_iter(numbers), [1, 3, 4, 4, 5]);
    }

    #[test]
    fn a_flood_costs_only_its_own_user_messages_and_is_counted() {
        let notice = Notice::numbered;
        let mut notices = Notices::default();
        for number in 1..=MOST_NOTICES as u64 + 7 {
            notices.push("ann", notice(number));
        }
        notices.push("bob", notice(5000));
        notices.confirm("ann", MOST_NOTICES as u64 - 1);
        let left = notices.by_user().values().flatten().map(|it| (it.number, it.dropped));
        assert_eq!(Vec::from_iter(left), [(MOST_NOTICES as u64, 7), (5000, 0)]);
    }
}
