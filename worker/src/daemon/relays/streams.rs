//! Clients' reads of output and writes of input, which the controller relays.
//!
//! Each read or write gets a ticket from this daemon, so that a late result is never taken for a
//! relay of the same number on a later connection.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::paths::Destination;
use xce_protocol::message::{InputData, OutputChunk, Relay, Reply};

use super::output::Read;
use super::spools::Spools;
use crate::channel::Command;

/// How often an output file is polled. Nothing reports a change that is made over NFS.
const FILE_TICK: Duration = Duration::from_millis(50);
/// How long a leaving worker waits for a client that has yet to fetch a spool.
const LINGER: Duration = Duration::from_secs(3);

struct Reading {
    relay: u64,
    read: Arc<Read>,
    wait: bool,
    is_under_way: bool,
    /// When to read next. With `None`, the read waits for the attempt to write or to end.
    due: Option<Instant>,
}

struct Writing {
    relay: u64,
    attempt: AttemptId,
    /// The data is kept here, as the attempt may not have its shepherd yet.
    data: InputData,
}

#[derive(Default)]
pub struct StreamRelays {
    pub spools: Spools,
    last_ticket: u64,
    reads: BTreeMap<u64, Reading>,
    writes: BTreeMap<u64, Writing>,
    answers: Vec<Relay>,
    /// Ended attempts whose spools have not been read to their end.
    unfetched: HashSet<AttemptId>,
    linger_until: Option<Instant>,
}

impl StreamRelays {
    /// A shepherd may still answer an earlier daemon's writes, so each daemon's tickets start at a
    /// random number.
    pub fn new(random: u128) -> Self {
        Self { last_ticket: random as u64 >> 1, ..Self::default() }
    }

    pub fn handle_read(&mut self, relay: u64, read: Read, wait: bool, now: Instant) {
        if self.unfetched.contains(&read.source.attempt) {
            self.linger_until = Some(now + LINGER);
        }
        self.last_ticket += 1;
        let reading =
            Reading { relay, read: read.into(), wait, is_under_way: false, due: Some(now) };
        self.reads.insert(self.last_ticket, reading);
    }

    /// Keeps a write until the job has taken it, and returns the command for the attempt's
    /// shepherd.
    pub fn handle_write(&mut self, relay: u64, attempt: AttemptId, data: InputData) -> Command {
        self.last_ticket += 1;
        self.writes.insert(self.last_ticket, Writing { relay, attempt, data: data.clone() });
        Command::Input { ticket: self.last_ticket, data }
    }

    /// The commands for a shepherd that has just been given the attempt.
    pub fn waiting_input(&self, attempt: AttemptId) -> impl Iterator<Item = Command> {
        let writes = self.writes.iter().filter(move |(_, write)| write.attempt == attempt);
        writes.map(|(&ticket, write)| Command::Input { ticket, data: write.data.clone() })
    }

    pub fn handle_abandon(&mut self, relay: u64) {
        self.reads.retain(|_, reading| reading.relay != relay);
        self.writes.retain(|_, writing| writing.relay != relay);
    }

    pub fn handle_disconnect(&mut self) {
        self.reads.clear();
        self.writes.clear();
        self.answers.clear();
    }

    /// The job has taken a write. The end of input stays unanswered, so that the client passes it
    /// on to the next attempt too.
    pub fn handle_taken(&mut self, ticket: u64) {
        let taken = self.writes.extract_if(ticket..=ticket, |_, it| it.data != InputData::End);
        self.answers
            .extend(taken.map(|(_, write)| Relay { relay: write.relay, result: Ok(Reply::Done) }));
    }

    /// The attempt has written something, or has ended.
    pub fn handle_output(&mut self, attempt: AttemptId, now: Instant) {
        let reads = self.reads.values_mut().filter(|it| it.read.source.attempt == attempt);
        reads.for_each(|reading| reading.due = Some(now));
    }

    pub fn handle_ended(&mut self, attempt: AttemptId, now: Instant) {
        self.handle_output(attempt, now);
        let writes = self.writes.extract_if(.., |_, write| write.attempt == attempt);
        // The controller knows whether another attempt is to get the input.
        let again = || Err(FaultKind::Again.because("the attempt has ended"));
        self.answers.extend(writes.map(|(_, write)| Relay { relay: write.relay, result: again() }));
    }

    /// An attached attempt has ended, and its client will want the rest of its output.
    pub fn expect_fetch(&mut self, attempt: AttemptId, now: Instant) {
        if self.lingers_until(now).is_none() {
            self.unfetched.clear();
        }
        self.unfetched.insert(attempt);
        self.linger_until = Some(now + LINGER);
    }

    pub fn lingers_until(&self, now: Instant) -> Option<Instant> {
        self.linger_until.filter(|&until| until > now && !self.unfetched.is_empty())
    }

    pub fn handle_result(
        &mut self,
        ticket: u64,
        mut result: Result<OutputChunk, Fault>,
        now: Instant,
    ) {
        let Some(reading) = self.reads.get_mut(&ticket) else { return };
        if result.as_ref().is_ok_and(|output| output.bytes.is_empty())
            && let Some(unspooled) = self.spools.read_unspooled(&reading.read)
        {
            result = Ok(unspooled);
        }
        if let Ok(output) = &result
            && reading.read.streams().any(|(_, to, _)| *to == Destination::Client)
        {
            self.spools.handle_sent(reading.read.source.attempt, output, now);
        }
        match &result {
            Ok(output) if output.end => {
                self.unfetched.remove(&reading.read.source.attempt);
            }
            Ok(output) if output.bytes.is_empty() && reading.wait => {
                let is_file = |(_, to, _)| matches!(to, &Destination::File { .. });
                let tick = reading.read.streams().any(is_file).then_some(now + FILE_TICK);
                (reading.is_under_way, reading.due) = (false, reading.due.or(tick));
                return;
            }
            _ => {}
        }
        self.answers
            .push(Relay { relay: reading.relay, result: result.map(Some).map(Reply::Output) });
        self.reads.remove(&ticket);
    }

    /// The reads to perform now, with their tickets.
    pub fn poll_reads(&mut self, now: Instant) -> impl Iterator<Item = (u64, Arc<Read>)> {
        self.reads.iter_mut().filter_map(move |(&ticket, reading)| {
            reading.due.take_if(|due| *due <= now && !reading.is_under_way)?;
            reading.is_under_way = true;
            Some((ticket, reading.read.clone()))
        })
    }

    pub fn poll_answers(&mut self) -> impl Iterator<Item = Relay> {
        self.answers.drain(..)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let reads = self.reads.values().filter(|it| !it.is_under_way).filter_map(|it| it.due);
        reads.chain(self.spools.deadline()).min()
    }
}

#[cfg(test)]
mod tests {
    use xce_model::JobId;
    use xce_protocol::message::{OutputSource, Stream};

    use super::*;

    const ATTEMPT: AttemptId = AttemptId { job: JobId(1), index: 0, number: 1, member: 0 };

    fn start_read(relays: &mut StreamRelays, now: Instant) -> u64 {
        let streams = [Destination::Client, Destination::Client];
        let source = OutputSource { attempt: ATTEMPT, user: "ann".into(), streams, tail: None };
        relays.handle_read(7, Read { source, cursor: [Some(0); 2] }, true, now);
        relays.poll_reads(now).next().unwrap().0
    }

    fn output(bytes: &str) -> Result<OutputChunk, Fault> {
        Ok(OutputChunk {
            attempt: 1,
            stream: Stream::Stdout,
            offset: 0,
            bytes: bytes.into(),
            end: false,
        })
    }

    #[test]
    fn output_during_a_read_that_found_nothing_is_not_lost() {
        let (mut relays, now) = (StreamRelays::default(), Instant::now());
        let ticket = start_read(&mut relays, now);
        relays.handle_output(ATTEMPT, now);
        assert_eq!(relays.poll_reads(now).count(), 0);
        relays.handle_result(ticket, output(""), now);
        assert_eq!(relays.poll_reads(now).count(), 1);
        relays.handle_result(ticket, output(""), now);
        assert_eq!((relays.deadline(), relays.poll_answers().count()), (None, 0));
    }

    #[test]
    fn a_result_goes_only_to_the_connection_that_asked() {
        let (mut relays, now) = (StreamRelays::default(), Instant::now());
        let old = start_read(&mut relays, now);
        relays.handle_disconnect();
        let new = start_read(&mut relays, now);
        relays.handle_result(old, output("old"), now);
        relays.handle_result(new, output("new"), now);
        let answer = Relay { relay: 7, result: output("new").map(Some).map(Reply::Output) };
        assert_eq!(Vec::from_iter(relays.poll_answers()), [answer]);
    }

    #[test]
    fn an_answer_to_an_earlier_daemons_write_confirms_nothing() {
        let data = || InputData::Bytes { offset: 0, bytes: "a".into() };
        let Command::Input { ticket, .. } = StreamRelays::new(0).handle_write(7, ATTEMPT, data())
        else {
            panic!("a write becomes input");
        };
        let mut relays = StreamRelays::new(1000);
        relays.handle_write(7, ATTEMPT, data());
        relays.handle_taken(ticket);
        assert_eq!(relays.poll_answers().count(), 0);
        assert_eq!(relays.waiting_input(ATTEMPT).count(), 1);
    }
}
