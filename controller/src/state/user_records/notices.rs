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
    /// The sequence number of the event that caused it.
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
    pub fn push(&mut self, user: &str, notice: Notice) {
        let waiting = self.by_user.entry(user.into()).or_default();
        match waiting.get_mut(MOST_NOTICES - 1) {
            Some(last) => last.dropped += 1,
            None => waiting.push_back(notice),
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
    fn a_flood_costs_only_its_own_user_messages_and_is_counted() {
        let notice = |number| Notice {
            number,
            at: Timestamp(0),
            event: NotifyEvent::End,
            job: JobId(number).into(),
            run: Vec::new(),
            reason: None,
            to: Vec::new(),
            dropped: 0,
        };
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
