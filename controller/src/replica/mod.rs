//! This controller's member of the Raft group: records go in, and come out committed.
//!
//! The replica does no I/O and reads no clock. Feed it with `handle_*` and [`Replica::propose`],
//! call [`Replica::turn`], and drain it with `poll_*`. The caller writes the log in the background,
//! so a slow disk delays commits but no heartbeat.

mod early_election;
mod envelope;
mod log_window;
mod peers;
#[cfg(test)]
mod tests;
mod writes;

use std::collections::BTreeMap;
use std::time::Duration;

use raft::eraftpb::{
    ConfChange, ConfChangeType, ConfState, Entry, EntryType, HardState, Message, MessageType,
    Snapshot,
};
use raft::{RaftState, RawNode, StateRole};
use xce_model::Timestamp;

pub use envelope::{Envelope, EnvelopeBody, SenderHeader};
pub use peers::PeerNotice;

use crate::state::{Digest, Profile, RaftMembers};
use crate::store::{Loaded, Position, Write, entry_of};
use early_election::Suspicion;
use log_window::{LogWindow, entry_bytes};
use peers::Contact;
use writes::{HeldMessages, Writes};

/// The number of ticks in an election timeout. A follower waits one to five ticks longer, at
/// random.
const ELECTION_TICKS: usize = 10;
const JITTER_TICKS: u8 = 5;
/// One round applies about this many bytes of entries, which keeps it short.
const ROUND_BYTES: u64 = 256 << 10;
const MESSAGE_BYTES: u64 = 1 << 20;
const MESSAGES_IN_FLIGHT: usize = 64;
/// The log stays in memory, up to this size, for a reachable follower that still needs it.
const MOST_WINDOW_BYTES: u64 = 256 << 20;
/// A disk that takes this long over one write counts as unable to write.
const STUCK_AFTER: Duration = Duration::from_secs(5);

pub struct ReplicaSetup {
    pub epoch: u64,
    pub id: u64,
    /// The address that this controller gives to its peers until the replicated state lists it.
    pub address: String,
    pub profile: Profile,
    pub election_timeout: Duration,
    /// How many bytes of applied entries stay in memory, for a follower that has been away.
    pub trailing_bytes: u64,
    pub seed: u128,
}

pub struct Replica {
    setup: ReplicaSetup,
    node: RawNode<LogWindow>,
    members: RaftMembers,
    contacts: BTreeMap<u64, Contact>,
    /// The monotonic time, as of the last call that supplied it.
    now: Duration,
    next_tick: Duration,
    ticks: u64,
    /// The number of elections that this controller has begun. Each gets a new random timeout.
    campaigns: u64,
    /// When this controller last heard from a leader, or started.
    leader_heard_at: Duration,
    /// A peer has hung up since then, and that peer may have been the leader.
    suspicion: Option<Suspicion>,
    lease_until: Duration,
    /// This controller has begun to hand over the lead, and will not act as leader again in this
    /// term.
    is_handing_over: bool,
    pub has_room: bool,
    /// While this is set a follower drops new entries, and the leader sends them again later.
    pub is_busy: bool,
    proposed: Vec<Entry>,
    committed: Vec<Entry>,
    applied: Position,
    writes: Writes,
    /// The commit index to store. Raft can relearn it after a restart, except where it decides who
    /// votes, so it advances only with a change of members.
    durable_commit: u64,
    /// A durable snapshot covers the log up to this index, so the log may drop those entries.
    released: u64,
    outgoing: Vec<(u64, EnvelopeBody)>,
}

fn conf_state(members: &RaftMembers) -> ConfState {
    let learners = members.by_id.iter().filter(|(_, member)| !member.votes).map(|(&id, _)| id);
    ConfState::from((members.voters(), learners))
}

fn snapshot_at(position: Position, conf: ConfState) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (position.index, position.term);
    metadata.set_conf_state(conf);
    snapshot
}

impl Replica {
    /// The entries after the snapshot come out of [`Replica::poll_committed`] like any others.
    pub fn open(
        setup: ReplicaSetup,
        (snapshot, members): (Position, &RaftMembers),
        Loaded { mut state, entries }: Loaded,
        now: Duration,
    ) -> anyhow::Result<Self> {
        state.term = state.term.max(snapshot.term);
        state.commit = state.commit.clamp(snapshot.index, snapshot.index + entries.len() as u64);
        let mut window =
            LogWindow::new(RaftState::new(state.clone(), conf_state(members)), snapshot);
        window.append(&entries);
        let config = raft::Config {
            id: setup.id,
            applied: snapshot.index,
            pre_vote: true,
            check_quorum: true,
            election_tick: ELECTION_TICKS,
            // Each tick also renews the lease, which is a heartbeat too.
            heartbeat_tick: ELECTION_TICKS / 2,
            skip_bcast_commit: true,
            max_size_per_msg: MESSAGE_BYTES,
            max_inflight_msgs: MESSAGES_IN_FLIGHT,
            max_committed_size_per_ready: ROUND_BYTES,
            ..raft::Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut writes = Writes::default();
        writes.durable = state.clone();
        Ok(Self {
            node: RawNode::new(&config, window, &logger)?,
            members: members.clone(),
            contacts: BTreeMap::new(),
            now,
            next_tick: now,
            ticks: 0,
            campaigns: 0,
            // This controller may have made the same promise to a leader just before it stopped.
            leader_heard_at: now,
            suspicion: None,
            lease_until: Duration::ZERO,
            is_handing_over: false,
            has_room: true,
            is_busy: false,
            proposed: Vec::new(),
            committed: Vec::new(),
            applied: snapshot,
            writes,
            durable_commit: state.commit,
            released: snapshot.index,
            outgoing: Vec::new(),
            setup,
        })
    }

    pub fn id(&self) -> u64 {
        self.setup.id
    }

    /// The newest level that this controller can read.
    pub fn level(&self) -> u16 {
        self.setup.profile.level
    }

    pub fn members(&self) -> &RaftMembers {
        &self.members
    }

    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    /// The current term, if this controller leads.
    pub fn leading(&self) -> Option<u64> {
        (self.is_leader() && !self.is_handing_over).then_some(self.node.raft.term)
    }

    fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    fn is_only_voter(&self) -> bool {
        self.members.voters().eq([self.id()])
    }

    /// The time until which no other controller can have been elected.
    pub fn lease(&self) -> Duration {
        if self.is_only_voter() { Duration::MAX } else { self.lease_until }
    }

    pub fn can_write(&self) -> bool {
        self.has_room && self.writes.delay(self.now) < STUCK_AFTER
    }

    /// Whether every entry that is known to be committed has been applied.
    pub fn is_caught_up(&self) -> bool {
        self.applied.index >= self.node.raft.raft_log.committed
    }

    pub fn is_changing_members(&self) -> bool {
        self.node.raft.has_pending_conf()
    }

    /// Proposes a record, which only the leader may do. The record is committed at the returned
    /// position, unless the lead is lost.
    pub fn propose(&mut self, record: Vec<u8>, changes_members: bool) -> Position {
        self.proposed.push(entry_of(Position::default(), changes_members, record));
        let index = self.node.raft.raft_log.last_index() + self.proposed.len() as u64;
        if changes_members {
            self.submit_proposed();
        }
        Position { index, term: self.node.raft.term }
    }

    /// Gives Raft all waiting proposals together, because it would send each in a message of its
    /// own.
    fn submit_proposed(&mut self) {
        if !self.proposed.is_empty() {
            let (msg_type, entries) = (MessageType::MsgPropose, self.proposed.drain(..).collect());
            let taken = self.node.step(Message { msg_type, entries, ..Message::default() });
            debug_assert!(taken.is_ok(), "nothing is stepped between a proposal and this");
        }
    }

    pub fn hand_over(&mut self, successor: u64) {
        self.submit_proposed();
        self.node.transfer_leader(successor);
        self.is_handing_over = true;
    }

    /// Makes one tick at most, because time in which this process stood still says nothing about
    /// its peers.
    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        // Raft assumes that a new leader has no unwritten entries.
        let may_campaign = self.writes.is_idle() && self.is_caught_up();
        if self.is_only_voter() && !self.is_leader() && may_campaign {
            let _ = self.node.campaign();
        }
        if may_campaign {
            self.campaign_if_due();
        }
        if self.next_tick().is_none_or(|tick| now < tick) {
            return;
        }
        self.submit_proposed();
        self.next_tick = now + self.setup.election_timeout / ELECTION_TICKS as u32;
        self.ticks += 1;
        if self.is_leader() || self.writes.is_idle() {
            self.tick();
        }
        if self.leading().is_some() {
            self.node.read_index((now.as_micros() as u64).to_le_bytes().into());
        }
        if self.ticks.is_multiple_of(ELECTION_TICKS as u64 / 2) {
            self.ping_peers();
        }
    }

    fn tick(&mut self) {
        let raft = &mut self.node.raft;
        // Raft's own jitter comes from a source that no seed can replay.
        let die = Digest::of(&(self.setup.seed, raft.term, self.campaigns)).0[0];
        raft.set_randomized_election_timeout(ELECTION_TICKS + 1 + usize::from(die % JITTER_TICKS));
        let was_waiting = raft.state != StateRole::Leader;
        let has_timed_out = raft.tick();
        if has_timed_out && was_waiting {
            self.campaigns += 1;
        }
        // The successor's call to campaign may yet arrive, so the lease cannot be trusted again.
        if self.is_handing_over && raft.state == StateRole::Leader && raft.lead_transferee.is_none()
        {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }

    /// A lone controller has nothing to time.
    fn next_tick(&self) -> Option<Duration> {
        self.members.by_id.keys().ne([&self.id()]).then_some(self.next_tick)
    }

    /// When [`Replica::handle_time`] is next needed.
    pub fn deadline(&self) -> Option<Duration> {
        self.next_tick()
            .into_iter()
            .chain(self.early_campaign_at().filter(|&at| at > self.now))
            .min()
    }

    /// Reports that the write from [`Replica::poll_write`] is durable.
    pub fn handle_written(&mut self) {
        if let Some(waiting) = self.writes.finish() {
            self.release(waiting);
        }
    }

    fn release(&mut self, waiting: HeldMessages) {
        self.node.on_persist_ready(waiting.ready);
        // A fetched snapshot counts as applied only now.
        self.node.advance_apply_to(self.applied.index.min(self.node.raft.raft_log.persisted));
        self.send(waiting.messages);
    }

    fn send(&mut self, messages: Vec<Message>) {
        let own = |sent: Message| {
            Some((sent.to, EnvelopeBody::Raft(envelope::RaftMessage::from_raft(&sent)?)))
        };
        self.outgoing.extend(messages.into_iter().filter_map(own));
    }

    /// Reports that a snapshot fetched from the leader is durable. Returns whether the caller must
    /// replace its state with that snapshot.
    pub fn handle_fetched(&mut self, position: Position, members: &RaftMembers) -> bool {
        let raft = &self.node.raft;
        if raft.state != StateRole::Follower || raft.leader_id == raft::INVALID_ID {
            return false;
        }
        // Any leader has all that is committed, so the current one need not be the snapshot's
        // sender.
        let (msg_type, from, term) = (MessageType::MsgSnapshot, raft.leader_id, raft.term);
        let mut message = Message { msg_type, from, to: self.id(), term, ..Message::default() };
        message.set_snapshot(snapshot_at(position, conf_state(members)));
        let _ = self.node.step(message);
        if self.node.snap().is_none() {
            return false;
        }
        self.committed.clear();
        (self.applied, self.members) = (position, members.clone());
        self.turn();
        true
    }

    /// Reports that a durable snapshot covers the log up to `index`.
    pub fn handle_snapshotted(&mut self, index: u64) {
        self.released = self.released.max(index.min(self.applied.index));
    }

    /// Collects the writes, messages and committed entries that follow from Raft's inputs so far.
    pub fn turn(&mut self) {
        self.submit_proposed();
        if self.node.has_ready() {
            self.take_ready();
        }
        if !self.is_leader() {
            (self.lease_until, self.is_handing_over) = (Duration::ZERO, false);
        }
    }

    fn take_ready(&mut self) {
        let mut ready = self.node.ready();
        for confirmed in ready.take_read_states() {
            let micros = confirmed.request_ctx.try_into().map_or(0, u64::from_le_bytes);
            self.lease_until = Duration::from_micros(micros) + self.lease_length();
        }
        let snapshot = ready.snapshot().get_metadata();
        let restarts_at =
            (snapshot.index > 0).then_some(Position { index: snapshot.index, term: snapshot.term });
        if let Some(base) = restarts_at {
            self.node.mut_store().restart_at(base);
        }
        let entries = ready.take_entries();
        self.node.mut_store().append(&entries);
        if entries.iter().any(|entry| entry.entry_type == EntryType::EntryConfChange) {
            self.durable_commit = self.node.raft.raft_log.committed;
        }
        if ready.must_sync() {
            self.writes.add(restarts_at, entries);
        }
        // A leader's messages need not wait for the disk, nor need the answer to a heartbeat, which
        // promises nothing about the log. But their term must be durable: an only voter elects
        // itself without a write, and after a crash would use the same term for other entries.
        let (term, is_leader) = (self.writes.durable.term, self.is_leader());
        let may_send_now = |message: &Message| {
            let needs_no_write = is_leader || message.msg_type == MessageType::MsgHeartbeatResponse;
            needs_no_write && message.term == term
        };
        let messages = ready.take_messages().into_iter().chain(ready.take_persisted_messages());
        let (immediate, held) = messages.partition(may_send_now);
        self.send(immediate);
        self.committed.extend(ready.take_committed_entries());
        let number = ready.number();
        self.node.advance_append_async(ready);
        if let Some(waiting) = self.writes.hold(number, held) {
            self.release(waiting);
        }
    }

    /// Whether another [`Replica::turn`] would produce anything.
    pub fn has_work(&self) -> bool {
        !self.committed.is_empty() || !self.proposed.is_empty() || self.node.has_ready()
    }

    pub fn is_written(&self) -> bool {
        self.writes.is_idle()
    }

    /// Takes the committed entries, with their size in bytes. Apply each, and then call
    /// [`Replica::handle_applied`].
    pub fn poll_committed(&mut self) -> (Vec<Entry>, u64) {
        let bytes = self.committed.iter().map(entry_bytes).sum();
        (std::mem::take(&mut self.committed), bytes)
    }

    pub fn handle_applied(
        &mut self,
        position: Position,
        members: &RaftMembers,
    ) -> anyhow::Result<()> {
        if *members != self.members {
            self.follow_members(members)?;
        }
        self.applied = position;
        self.node.advance_apply_to(position.index);
        let trailing = if self.members.is_lone() { 0 } else { self.setup.trailing_bytes };
        let replicated = self.least_matched().map_or(position.index, |had| had.min(position.index));
        self.node.mut_store().trim(replicated, trailing);
        self.node.mut_store().trim(position.index, MOST_WINDOW_BYTES);
        Ok(())
    }

    /// Brings Raft's configuration into line with the state's members. The two differ by one change
    /// at most.
    fn follow_members(&mut self, members: &RaftMembers) -> anyhow::Result<()> {
        let old = std::mem::replace(&mut self.members, members.clone());
        for (node_id, before, after) in (old.by_id.keys().chain(members.by_id.keys()))
            .map(|&id| (id, old.by_id.get(&id), members.by_id.get(&id)))
            .map(|(id, old, new)| (id, old.map(|old| old.votes), new.map(|new| new.votes)))
        {
            let change_type = match after {
                _ if after == before => continue,
                Some(true) => ConfChangeType::AddNode,
                Some(false) => ConfChangeType::AddLearnerNode,
                None => ConfChangeType::RemoveNode,
            };
            self.submit_proposed();
            self.node.apply_conf_change(&ConfChange {
                change_type,
                node_id,
                ..Default::default()
            })?;
            self.durable_commit = self.node.raft.raft_log.committed;
            self.writes.add(None, Vec::new());
        }
        // A removed leader steps down, but goes on voting until a peer tells it to go, because the
        // peers may not know of the removal yet.
        if self.is_leader() && members.has_removed(self.id()) {
            let term = self.term();
            self.node.raft.become_follower(term, raft::INVALID_ID);
        }
        Ok(())
    }

    /// Takes the next write to the log. Call this only just after a turn, make the write durable,
    /// and then call [`Replica::handle_written`].
    pub fn poll_write(&mut self) -> Option<Write> {
        let state = HardState { commit: self.durable_commit, ..self.node.raft.hard_state() };
        self.writes.begin(state, self.released, self.now)
    }

    /// Takes the messages to send, each with its receiver's address. Any of them may be lost.
    pub fn poll_envelopes(&mut self, cluster_time: Timestamp) -> Vec<(String, Envelope)> {
        let outgoing = std::mem::take(&mut self.outgoing).into_iter();
        outgoing.filter_map(|(to, body)| self.address_envelope(to, body, cluster_time)).collect()
    }
}
