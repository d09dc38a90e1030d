//! What controllers send each other. Raft's messages travel in these types, not as protobuf.

use std::time::Duration;

use raft::eraftpb;
use raft::eraftpb::{EntryType, MessageType};
use serde::{Deserialize, Serialize};
use xce_model::{BString, Timestamp};

use crate::state::Profile;
use crate::store::{Position, entry_of, record_in};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub from: SenderHeader,
    pub to: u64,
    /// The [`Profile::folder`] that the cluster knows the receiver by.
    pub to_folder: Option<u128>,
    pub body: EnvelopeBody,
}

/// Every message introduces its sender, so that none depends on an earlier one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SenderHeader {
    pub epoch: u64,
    pub id: u64,
    pub address: String,
    pub profile: Profile,
    pub election_timeout: Duration,
    /// The sender's disk has room, and is not stuck in a write.
    pub can_write: bool,
    pub cluster_time: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum EnvelopeBody {
    Raft(RaftMessage),
    /// Keeps the links between followers warm, so that an election's first message is not lost.
    Ping,
    Removed,
    /// An administrator has shut the cluster down.
    Stop,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RaftMessage {
    /// A position in [`KINDS`].
    kind: u8,
    term: u64,
    log: Position,
    commit: Position,
    entries: Vec<RaftEntry>,
    /// Set if the message is a rejection, to Raft's hint of where the logs may match.
    rejection: Option<u64>,
    context: BString,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct RaftEntry {
    position: Position,
    changes_members: bool,
    record: BString,
}

/// Messages name their kind by its position here, so the list may only grow at the end.
const KINDS: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgTimeoutNow,
];

impl RaftMessage {
    /// Returns `None` for the kinds by which Raft forwards a follower's requests, which XCE never
    /// makes.
    pub fn from_raft(message: &eraftpb::Message) -> Option<Self> {
        let entry = |entry: &eraftpb::Entry| RaftEntry {
            position: Position::of(entry),
            changes_members: entry.entry_type == EntryType::EntryConfChange,
            record: record_in(entry).into(),
        };
        Some(Self {
            kind: KINDS.iter().position(|&kind| kind == message.msg_type)? as u8,
            term: message.term,
            log: Position { index: message.index, term: message.log_term },
            commit: Position { index: message.commit, term: message.commit_term },
            entries: message.entries.iter().map(entry).collect(),
            rejection: message.reject.then_some(message.reject_hint),
            context: message.context[..].into(),
        })
    }

    pub fn into_raft(self, from: u64, to: u64) -> Option<eraftpb::Message> {
        let entry = |new: RaftEntry| entry_of(new.position, new.changes_members, new.record.into());
        Some(eraftpb::Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            from,
            to,
            term: self.term,
            index: self.log.index,
            log_term: self.log.term,
            commit: self.commit.index,
            commit_term: self.commit.term,
            entries: self.entries.into_iter().map(entry).collect(),
            reject: self.rejection.is_some(),
            reject_hint: self.rejection.unwrap_or(0),
            context: Vec::from(self.context).into(),
            ..eraftpb::Message::default()
        })
    }
}
