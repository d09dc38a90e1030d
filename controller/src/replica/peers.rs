//! The other controllers: taking their messages, and what is known of each.

use std::time::Duration;

use anyhow::bail;
use raft::eraftpb::{Message, MessageType};
use raft::{ProgressState, SnapshotStatus};
use xce_model::Timestamp;
use xce_model::cluster::CandidateInfo;

use super::early_election::promise;
use super::{Envelope, EnvelopeBody, Replica, SenderHeader};
use crate::state::{MemberChange, Profile};

/// A new controller gets its vote once it is at most this many entries behind.
const PROMOTION_LAG: u64 = 64;
/// Marks the votes that a leader's chosen successor asks for.
const TRANSFER: &[u8] = b"CampaignTransfer";

pub(super) struct Contact {
    header: SenderHeader,
    heard_at: Duration,
}

/// What a message asks of the rest of the controller.
pub enum PeerNotice {
    LeaderTime(Timestamp),
    /// The leader at this address no longer has the entries that this controller lacks.
    Fetch(String),
    Removed,
    /// The message is meant for a newer controller at this address.
    Superseded,
    Stop,
}

impl Replica {
    /// Takes a peer's message. Fails if this controller has lost state, and so must not take part.
    pub fn handle_envelope(
        &mut self,
        Envelope { from, to, to_folder, body }: Envelope,
        now: Duration,
    ) -> anyhow::Result<Option<PeerNotice>> {
        self.now = now;
        if from.epoch != self.setup.epoch || to != self.id() {
            let is_newer = (from.epoch, to) > (self.setup.epoch, self.id());
            return Ok(is_newer.then_some(PeerNotice::Superseded));
        }
        if to_folder.is_some_and(|known| known != self.setup.profile.folder) {
            return self.fail_for_lost_state("is not the one that the cluster knows it by");
        }
        let id = from.id;
        if self.profile_of(id).is_some_and(|known| known.folder != from.profile.folder) {
            return Ok(None);
        }
        let (address, time) = (from.address.clone(), from.cluster_time);
        self.contacts.insert(id, Contact { header: from, heard_at: now });
        let message = match body {
            EnvelopeBody::Removed => return Ok(Some(PeerNotice::Removed)),
            _ if self.members.has_removed(id) => {
                // Until the removal is on disk, a crash could make this controller need the
                // sender's vote again.
                let is_final = self.writes.durable.commit >= self.durable_commit;
                self.outgoing.extend(is_final.then_some((id, EnvelopeBody::Removed)));
                return Ok(None);
            }
            EnvelopeBody::Stop => return Ok(Some(PeerNotice::Stop)),
            EnvelopeBody::Ping => None,
            EnvelopeBody::Raft(message) => message.into_raft(id, to),
        };
        message.map_or(Ok(None), |message| self.step(message, address, time))
    }

    fn step(
        &mut self,
        message: Message,
        address: String,
        time: Timestamp,
    ) -> anyhow::Result<Option<PeerNotice>> {
        use MessageType::{
            MsgAppend, MsgHeartbeat, MsgRequestPreVote, MsgRequestVote, MsgSnapshot,
        };
        self.submit_proposed();
        let raft = &self.node.raft;
        let is_current = message.term >= raft.term;
        let mut notice = None;
        match message.msg_type {
            MsgSnapshot => return Ok(is_current.then_some(PeerNotice::Fetch(address))),
            MsgAppend if self.is_busy || self.writes.delay(self.now) >= super::STUCK_AFTER => {
                return Ok(None);
            }
            MsgHeartbeat if is_current && message.commit > raft.raft_log.last_index() => {
                return self.fail_for_lost_state("lacks entries that it once had");
            }
            MsgAppend | MsgHeartbeat if is_current => {
                self.note_leader_heard();
                notice = Some(PeerNotice::LeaderTime(time));
            }
            MsgRequestPreVote | MsgRequestVote if message.context != TRANSFER => {
                if self.now < self.loyal_until() {
                    return Ok(None);
                }
                self.forget_suspected_leader();
            }
            _ => {}
        }
        // Raft refuses only answers from a controller that is not in its configuration.
        let _ = self.node.step(message);
        Ok(notice)
    }

    fn fail_for_lost_state<T>(&self, symptom: &str) -> anyhow::Result<T> {
        bail!(
            "this controller's state folder {symptom}, so its vote could lose jobs. Replace it: \
             `xcectl controller remove NAME`, then `xcectl controller add`, and start it with the \
             new access file and an empty folder"
        )
    }

    pub(super) fn ping_peers(&mut self) {
        let others = self.members.by_id.keys().filter(|&&id| id != self.setup.id);
        for id in others.copied().collect::<Vec<_>>() {
            self.outgoing.push((id, EnvelopeBody::Ping));
            // The notice to fetch a snapshot may have been lost, so have Raft send it again. A
            // follower that is already fetching ignores it.
            if self.node.raft.prs().get(id).is_some_and(|of| of.state == ProgressState::Snapshot) {
                self.node.report_snapshot(id, SnapshotStatus::Failure);
            }
        }
    }

    pub fn tell_peers_to_stop(&mut self) {
        let others = self.members.by_id.keys().filter(|&&id| id != self.setup.id);
        self.outgoing.extend(others.map(|&id| (id, EnvelopeBody::Stop)));
    }

    pub(super) fn address_envelope(
        &self,
        to: u64,
        body: EnvelopeBody,
        cluster_time: Timestamp,
    ) -> Option<(String, Envelope)> {
        let from = SenderHeader {
            epoch: self.setup.epoch,
            id: self.id(),
            address: self.address_of(self.id()).unwrap_or_else(|| self.setup.address.clone()),
            profile: self.setup.profile.clone(),
            election_timeout: self.setup.election_timeout,
            can_write: self.can_write(),
            cluster_time,
        };
        let to_folder = self.profile_of(to).map(|known| known.folder);
        Some((self.address_of(to)?, Envelope { from, to, to_folder, body }))
    }

    fn address_of(&self, id: u64) -> Option<String> {
        let told = || self.contacts.get(&id).map(|contact| contact.header.address.clone());
        let listed = self.members.by_id.get(&id).map(|member| member.candidate.address());
        listed.or_else(told)
    }

    fn profile_of(&self, id: u64) -> Option<&Profile> {
        self.members.by_id.get(&id)?.profile.as_ref()
    }

    /// The peer's latest header, if the peer has been heard within an election timeout.
    fn present(&self, id: u64) -> Option<&SenderHeader> {
        let Contact { header, heard_at } = self.contacts.get(&id)?;
        (self.now < *heard_at + self.setup.election_timeout.max(header.election_timeout))
            .then_some(header)
    }

    pub fn is_present(&self, id: u64) -> bool {
        id == self.id() || self.present(id).is_some()
    }

    /// A lease lasts a little less than the shortest time for which any follower promises to refuse votes.
    pub(super) fn lease_length(&self) -> Duration {
        let theirs = self.contacts.values().map(|contact| contact.header.election_timeout);
        promise(theirs.fold(self.setup.election_timeout, Duration::min)) * 9 / 10
    }

    fn matched(&self, id: u64) -> u64 {
        self.node.raft.prs().get(id).map_or(0, |progress| progress.matched)
    }

    /// The highest index that all reachable followers have, if this controller leads.
    pub(super) fn least_matched(&self) -> Option<u64> {
        let followers = self.members.by_id.keys().filter(|&&id| self.present(id).is_some());
        followers.filter(|_| self.is_leader()).map(|&id| self.matched(id)).min()
    }

    /// Whether a quorum of the voters can still write to their logs.
    pub fn quorum_can_write(&self) -> bool {
        let is_full = |id| self.present(id).is_some_and(|header| !header.can_write);
        self.has_room && self.members.is_quorum(|id| !is_full(id))
    }

    pub fn could_lead(&self, id: u64) -> bool {
        let is_following = |of: &raft::Progress| {
            of.state == ProgressState::Replicate || of.matched >= self.node.raft.raft_log.committed
        };
        self.members.voters().any(|voter| voter == id)
            && self.present(id).is_some_and(|header| header.can_write)
            && self.node.raft.prs().get(id).is_some_and(is_following)
    }

    pub fn best_successor(&self) -> Option<u64> {
        self.members.voters().filter(|&id| self.could_lead(id)).max_by_key(|&id| self.matched(id))
    }

    /// The change of members that a leader should log next: a new profile, or a promotion.
    pub fn due_change(&self) -> Option<MemberChange> {
        self.members.by_id.iter().find_map(|(&id, member)| {
            let own = (id == self.id()).then_some(&self.setup.profile);
            let profile = own.or(self.present(id).map(|header| &header.profile))?;
            if member.profile.as_ref() != Some(profile) {
                return Some(MemberChange::Describe(id, profile.clone()));
            }
            let has_caught_up = self.matched(id) > 0
                && self.matched(id) + PROMOTION_LAG >= self.node.raft.raft_log.committed;
            (!member.votes && has_caught_up && !self.is_changing_members())
                .then_some(MemberChange::Promote(id))
        })
    }

    /// The name and address of another controller that has lately been heard to lead.
    pub fn leader(&self) -> Option<(String, String)> {
        let id = self.node.raft.leader_id;
        let address =
            self.address_of(id).filter(|_| self.now < self.loyal_until() && id != self.id())?;
        let name = self.members.by_id.get(&id).map_or(&address, |member| &member.candidate.name);
        Some((name.clone(), address))
    }

    /// A row for each controller, as the leader sees it.
    pub fn candidate_rows(&self) -> Vec<CandidateInfo> {
        let committed = self.node.raft.raft_log.committed;
        let rows = self.members.by_id.iter().map(|(&id, member)| CandidateInfo {
            name: member.candidate.name.clone(),
            address: member.candidate.address(),
            role: match (id == self.id(), self.is_present(id), member.votes) {
                (true, ..) => "leader",
                (_, false, _) => "unreachable",
                (_, _, true) => "follower",
                (_, _, false) => "joining",
            }
            .into(),
            lag: if id == self.id() { 0 } else { committed.saturating_sub(self.matched(id)) },
            version: member.profile.as_ref().map(|profile| profile.release.clone()),
            level: member.profile.as_ref().map(|profile| profile.level),
        });
        rows.collect()
    }
}
