//! Sending the messages that the state owes to users. The leader does so on a thread of its own, and
//! logs each message that is out, so each is sent at least once.

mod channel;
mod message;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::Vector;
use xce_model::notify::NotifyConf;

use crate::commit::{Clock, Proposal};
use crate::hooks::Runner;
use crate::shared::Shared;
use crate::state::{Command, Notice};
use channel::Channel;
use message::Message;

const PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_millis(500);
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
/// With delays that double, a channel is tried for about 17 minutes.
const MOST_TRIES: u32 = 11;

pub struct Notifier {
    shared: Arc<Shared>,
    runner: Runner,
    /// How far each user's messages are out, which the state learns a little later.
    sent: BTreeMap<String, Sent>,
    retries: BTreeMap<String, Retry>,
    /// The channels that have failed every try. Until one works again it gets one try for each message,
    /// so that it does not hold up the others.
    broken: BTreeSet<Channel>,
}

/// A user's oldest message, which some channels have yet to take.
struct Retry {
    message: Message,
    channels: Vec<Channel>,
    tries: u32,
    due: Instant,
}

/// The number of a user's last message that is out, and how many messages with that number are out.
#[derive(Clone, Copy, Default)]
struct Sent {
    number: u64,
    count: usize,
}

impl Sent {
    fn next(self, waiting: &Vector<Notice>) -> Option<&Notice> {
        let mut rest = waiting.iter().skip_while(|it| it.number < self.number).enumerate();
        let is_unsent =
            |position, notice: &Notice| position >= self.count || notice.number > self.number;
        rest.find(|&(position, notice)| is_unsent(position, notice)).map(|(_, notice)| notice)
    }

    fn add(&mut self, notice: &Notice) {
        self.count = if notice.number == self.number { self.count + 1 } else { 1 };
        self.number = notice.number;
    }

    /// The number up to which all messages are out.
    fn complete_until(self, waiting: &Vector<Notice>) -> u64 {
        let is_halfway = self.next(waiting).is_some_and(|next| next.number == self.number);
        self.number.saturating_sub(is_halfway.into())
    }
}

impl Notifier {
    pub fn new(shared: Arc<Shared>, runner: Runner) -> Self {
        Self {
            shared,
            runner,
            sent: BTreeMap::new(),
            retries: BTreeMap::new(),
            broken: BTreeSet::new(),
        }
    }

    pub fn run(mut self) {
        loop {
            let live = self.shared.live.read();
            let (conf, waiting) =
                (live.state.conf().clone(), live.state.accounts().notices.by_user().clone());
            drop(live);
            self.sent.retain(|user, _| waiting.contains_key(user));
            self.retries.retain(|user, _| waiting.contains_key(user));
            let mut is_idle = true;
            // Users take turns, so that one user's flood delays another's message by little.
            for (user, notices) in &waiting {
                let Some(term) = self.shared.live.read().role.sure_term(Clock::read().uptime)
                else {
                    self.sent.clear();
                    self.retries.clear();
                    break;
                };
                let mut sent = self.sent.get(user).copied().unwrap_or_default();
                if let Some(notice) = sent.next(notices)
                    && self.deliver(&conf.notify, user, notice)
                {
                    sent.add(notice);
                    self.sent.insert(user.clone(), sent);
                    is_idle = false;
                }
                // The confirmation is repeated until the state has it, as a proposal can be lost.
                let number = sent.complete_until(notices);
                if notices.front().is_some_and(|first| first.number <= number) {
                    let confirmation = Command::Notified { user: user.clone(), number };
                    self.shared.propose(Proposal::Command(confirmation), None, term);
                }
            }
            if is_idle {
                std::thread::sleep(if conf.notify.has_channel() { PAUSE } else { IDLE_PAUSE });
            }
        }
    }

    /// Tries the channels that have yet to take the message, and returns whether it is dealt with.
    fn deliver(&mut self, conf: &NotifyConf, user: &str, notice: &Notice) -> bool {
        if self.retries.get(user).is_some_and(|retry| retry.due > Instant::now()) {
            return false;
        }
        let mut retry = self.retries.remove(user).unwrap_or_else(|| Retry {
            message: Message::about(notice, user, conf, &self.shared, &self.runner.admin_access),
            channels: Channel::ALL.into(),
            tries: 0,
            due: Instant::now(),
        });
        retry.tries += 1;
        retry.channels.retain(|&channel| {
            let Err(failure) = channel.send(&retry.message, conf, &self.runner) else {
                self.broken.remove(&channel);
                return false;
            };
            if retry.tries == MOST_TRIES {
                self.broken.insert(channel);
            }
            let goes_on = !self.broken.contains(&channel);
            let outlook = if goes_on { "will be tried again" } else { "is given up" };
            tracing::warn!(
                "a message about job {} {outlook}: {}",
                notice.job,
                failure.of(channel.name())
            );
            goes_on
        });
        if retry.channels.is_empty() {
            return true;
        }
        retry.due = Instant::now() + FIRST_RETRY_DELAY * (1 << (retry.tries - 1));
        self.retries.insert(user.into(), retry);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_messages_of_one_event_are_sent_before_it_is_confirmed() {
        let waiting = Vector::from_iter([3, 7, 7, 9].map(Notice::numbered));
        let (mut sent, mut progress) = (Sent::default(), Vec::new());
        while let Some(notice) = sent.next(&waiting) {
            sent.add(notice);
            progress.push((notice.number, sent.complete_until(&waiting)));
        }
        assert_eq!(progress, [(3, 3), (7, 6), (7, 7), (9, 9)]);
    }
}
