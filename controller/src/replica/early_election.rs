//! Electing a new leader soon after the old one's process has ended, without waiting out the election
//! timeout.
//!
//! A follower that hears from its leader promises to vote for nobody else for a part of the timeout, and
//! the leader's lease rests on that promise alone. A closed connection is only a hint, which lets followers
//! vote once their promises have run out. So a wrong hint breaks no lease, and a leader that is merely slow
//! still has the whole timeout.

use std::time::Duration;

use raft::StateRole;

use super::{ELECTION_TICKS, Replica};

/// How long a follower with this election timeout promises to vote for nobody else.
pub fn promise(election_timeout: Duration) -> Duration {
    election_timeout * 2 / 5
}

#[derive(Clone, Copy)]
pub struct Suspicion {
    term: u64,
    /// One early campaign is made, and the election timeout takes care of the rest.
    campaign_at: Option<Duration>,
}

impl Replica {
    /// Reports that another controller has closed its connection to this one.
    pub fn handle_hang_up(&mut self) {
        let (raft, timeout) = (&self.node.raft, self.setup.election_timeout);
        if raft.state != StateRole::Follower || self.suspicion.is_some() {
            return;
        }
        // The followers campaign a tick apart in the order of their ids, so that they do not split the vote.
        // The first leaves a margin for the others' promises, which began a little after its own.
        let tick = timeout / ELECTION_TICKS as u32;
        let first = self.leader_heard_at + promise(timeout) + tick / 10;
        let place =
            self.members.voters().filter(|&id| id != raft.leader_id).position(|id| id == self.id());
        let campaign_at = place.map(|place| first.max(self.now) + tick * place as u32);
        self.suspicion = Some(Suspicion { term: raft.term, campaign_at });
    }

    pub(super) fn note_leader_heard(&mut self) {
        (self.leader_heard_at, self.suspicion) = (self.now, None);
    }

    /// Until when this controller counts on its leader, and so refuses its vote.
    pub(super) fn loyal_until(&self) -> Duration {
        let timeout = self.setup.election_timeout;
        self.leader_heard_at + if self.suspicion.is_some() { promise(timeout) } else { timeout }
    }

    /// Raft itself ignores candidates for as long as it remembers a leader within the whole timeout.
    pub(super) fn forget_suspected_leader(&mut self) {
        if self.suspicion.is_some() && self.node.raft.state == StateRole::Follower {
            self.node.raft.leader_id = raft::INVALID_ID;
        }
    }

    /// A new term shows that another controller's campaign has got further.
    pub(super) fn early_campaign_at(&self) -> Option<Duration> {
        let is_follower = self.node.raft.state == StateRole::Follower;
        self.suspicion.filter(|it| it.term == self.term() && is_follower)?.campaign_at
    }

    pub(super) fn campaign_if_due(&mut self) {
        if self.early_campaign_at().is_some_and(|at| at <= self.now) {
            self.suspicion = Some(Suspicion { term: self.term(), campaign_at: None });
            let _ = self.node.campaign();
        }
    }
}
