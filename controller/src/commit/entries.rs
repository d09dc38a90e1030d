//! A command's way through the log: proposing it, applying it once it is committed, and answering.

use parking_lot::RwLockWriteGuard;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Submitted;
use xce_model::limits::ENTRY_BYTES;
use xce_protocol::codec::level::LEVEL;
use xce_protocol::message::Reply;

use super::{Core, Io, LiveState};
use crate::state::{Command, Effects, LogRecord, Receipt};
use crate::store::{Position, check_level, read_record, seal_encoded, seal_record};

/// Readers that wait for the live state get their turn after this many entries.
const ENTRIES_PER_TURN: usize = 64;

/// A proposal that is in the log, and not yet applied.
pub(super) struct InFlight<Caller> {
    pub position: Position,
    caller: Option<Caller>,
    bytes: usize,
    /// The entry's record, if the entry holds all of it. The leader then need not decode the entry.
    record: Option<LogRecord>,
}

impl<O: Io> Core<O> {
    /// Proposes a command, which only a leader may do. Returns the index at which it will be
    /// applied.
    pub(super) fn log(&mut self, command: Command, caller: Option<O::Caller>) -> Option<u64> {
        self.log_encoded(command, None, caller)
    }

    /// Like [`Self::log`], for a command that its proposer may have encoded already.
    pub(super) fn log_encoded(
        &mut self,
        command: Command,
        encoded: Option<Vec<u8>>,
        caller: Option<O::Caller>,
    ) -> Option<u64> {
        let changes_members = matches!(&command, Command::Member(change) if change.concerns_raft());
        let level = self.live.read().state.cluster().level();
        let (record, is_whole) = (LogRecord { at: self.clock.wall, command }, level >= LEVEL);
        let sealed = match encoded {
            Some(command) if is_whole => Ok(seal_encoded(record.at, &command)),
            _ => seal_record(&record, level),
        };
        let sealed = match sealed {
            Ok(sealed) => sealed,
            Err(addition) => {
                let text = format!(
                    "{addition} needs level {}, and the cluster stays at level {level} until every \
                     controller has been upgraded; `xcectl cluster` lists them",
                    addition.level
                );
                self.refuse(caller, FaultKind::Unsupported.because(text));
                return None;
            }
        };
        let bytes = sealed.len();
        if bytes > ENTRY_BYTES {
            let text = format!("the change is {bytes} bytes, and the limit is {ENTRY_BYTES}");
            self.refuse(caller, FaultKind::Invalid.because(text));
            return None;
        }
        let position = self.replica.propose(sealed, changes_members);
        self.bytes_in_flight += bytes;
        self.in_flight.push_back(InFlight {
            position,
            caller,
            bytes,
            record: is_whole.then_some(record),
        });
        Some(position.index)
    }

    pub(super) fn apply_committed(&mut self) -> anyhow::Result<()> {
        let (committed, bytes) = self.replica.poll_committed();
        if committed.is_empty() {
            return Ok(());
        }
        self.growth += bytes;
        self.last_growth = self.clock.uptime;
        let shared = self.live.clone();
        let mut live = shared.write();
        let mut follow_ups = Vec::new();
        for (count, entry) in (1..).zip(committed) {
            live.applied = Position::of(&entry);
            let own = self.in_flight.front_mut().filter(|it| it.position == live.applied);
            let kept = own.and_then(|it| it.record.take());
            debug_assert!(
                kept.is_none() || kept == read_record(&entry)?,
                "followers would read another record"
            );
            if let Some(record) = kept.map_or_else(|| read_record(&entry), |it| Ok(Some(it)))? {
                self.apply(record, &mut live, &mut follow_ups);
            }
            check_level(live.state.cluster().level(), self.replica.level())?;
            self.replica.handle_applied(live.applied, live.state.cluster().members())?;
            if count % ENTRIES_PER_TURN == 0 {
                RwLockWriteGuard::bump(&mut live);
            }
        }
        drop(live);
        if self.replica.leading().is_none() {
            self.resign();
        }
        if self.leader.is_some() {
            for command in follow_ups {
                self.log(command, None);
            }
        }
        Ok(())
    }

    /// Adds to `follow_ups` what a leader must log because of the record.
    fn apply(&mut self, record: LogRecord, live: &mut LiveState, follow_ups: &mut Vec<Command>) {
        let (receipt, mut effects) = live.state.apply(record);
        self.io.applied(live, &mut effects);
        let Effects { changes, hosts, orders, has_set_clock, .. } = effects;
        live.scheduler.queue(changes);
        let Some(leader) = self.leader.as_mut().filter(|it| it.term == live.applied.term) else {
            if has_set_clock {
                (self.clock.wall, self.leader_clock) = (live.state.now(), None);
            }
            return;
        };
        for name in &hosts {
            leader.timers.watch_host(&live.state, name, self.clock);
        }
        let mut caller = None;
        if let Some(flight) = self.in_flight.pop_front_if(|it| it.position == live.applied) {
            self.bytes_in_flight -= flight.bytes;
            caller = flight.caller;
        }

        // A welcome must precede its worker's orders, and a request to confirm must follow them.
        if let Ok(Receipt::Joined(connection)) = &receipt
            && !caller.take().is_some_and(|caller| self.io.welcome(caller, connection, live))
        {
            follow_ups.push(Command::Disconnected(connection.clone()));
        }
        for (host, order) in orders {
            self.io.order(&host, order, live);
        }
        if matches!(&receipt, Ok(Receipt::Decided(refused)) if !refused.is_empty()) {
            live.scheduler.reconsider();
        }
        if let Some(caller) = caller {
            self.answer(caller, receipt, live);
        }
    }

    fn answer(&mut self, caller: O::Caller, receipt: Result<Receipt, Fault>, live: &LiveState) {
        let answer = match receipt {
            Ok(Receipt::Delivering(controlled, deliveries)) => {
                return self.io.answer_once_confirmed(caller, controlled, deliveries);
            }
            Ok(Receipt::Decided(refused)) => Ok(Reply::Decided(refused)),
            Ok(Receipt::Submitted(ids)) => {
                Ok(Reply::Submitted(Submitted { warnings: live.warnings(&ids), ids }))
            }
            Ok(Receipt::Controlled(controlled)) => Ok(Reply::Controlled(controlled)),
            Ok(Receipt::Configured) => {
                Ok(Reply::Conf(Box::new(live.state.cluster().public_conf())))
            }
            Ok(Receipt::Step(placement)) => Ok(Reply::Step(placement)),
            Ok(Receipt::Done | Receipt::Joined(_)) => Ok(Reply::Done),
            Err(fault) => Err(fault),
        };
        self.io.answer(caller, answer);
    }
}
