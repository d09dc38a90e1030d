//! The open requests: which to send, which to send again, and when to give up. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use xce_model::fault::FaultKind;
use xce_model::identity::Bearer;
use xce_model::limits::OPEN_REQUESTS;
use xce_protocol::message::{Answer, Forward, Greeting, Reply, Request, RequestKey};
use xce_protocol::net::Outgoing;

use super::mailbox::Ticket;
use crate::answer_slot::Responder;
use crate::{Error, Result};

/// The key that callers put in a request. The real key is filled in when the request is admitted.
pub(crate) const UNASSIGNED_KEY: RequestKey =
    RequestKey { session: 0, sequence: 0, oldest_open: 0 };

/// The limit on sent requests. It leaves room for heartbeats and withdrawals, which must get
/// through.
const MOST_IN_FLIGHT: usize = OPEN_REQUESTS - 64;
const AGAIN_PAUSE: Duration = Duration::from_millis(50);
/// A request that was held for this long had been accepted, so a refusal after it is a new one.
const ACCEPTED_AFTER: Duration = Duration::from_secs(5);

struct OpenRequest {
    request: Request,
    /// The token on whose behalf an API server sends the request.
    token: Option<Bearer>,
    responder: Responder,
    /// The request's id on this connection, and when it was sent.
    sent_as: Option<(u32, Instant)>,
    /// Since when no controller has accepted the request.
    stuck_since: Option<Instant>,
    /// Whether the request is a change that was sent on a connection that was then lost.
    in_doubt: bool,
}

impl OpenRequest {
    fn is_hello(&self) -> bool {
        matches!(self.request, Request::Hello(_))
    }
}

pub(super) struct InFlightRequests {
    open: BTreeMap<Ticket, OpenRequest>,
    unsent: BTreeSet<Ticket>,
    /// The requests that the controller has, by id. A withdrawn request stays until it is answered,
    /// as the controller still counts it.
    sent: HashMap<u32, Ticket>,
    /// The requests that were told to try again, and when they will.
    paused: Option<(Vec<Ticket>, Instant)>,
    /// Shutdowns that were accepted, and are complete once the controller hangs up.
    shutdowns: Vec<Responder>,
    /// The latest greeting, which stays valid because a client keeps its identity from one
    /// connection to the next.
    greeting: Option<Greeting>,
    last_id: u32,
    session: u128,
    last_sequence: u64,
    open_sequences: BTreeSet<u64>,
}

impl InFlightRequests {
    pub fn new(session: u128) -> Self {
        Self {
            open: BTreeMap::new(),
            unsent: BTreeSet::new(),
            sent: HashMap::new(),
            paused: None,
            shutdowns: Vec::new(),
            greeting: None,
            last_id: 0,
            session,
            last_sequence: 0,
            open_sequences: BTreeSet::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Queues a request. A hello is never sent: each connection sends its own, and a caller's hello
    /// gets that answer.
    pub fn admit(
        &mut self,
        ticket: Ticket,
        mut request: Request,
        token: Option<Bearer>,
        responder: Responder,
    ) {
        if let (Request::Hello(_), Some(greeting)) = (&request, &self.greeting) {
            return responder.answer(Ok(Reply::Hello(greeting.clone())));
        }
        if let Some(key) = key_of(&mut request).filter(|key| **key == UNASSIGNED_KEY) {
            self.last_sequence += 1;
            let sequence = self.last_sequence;
            let oldest_open = self.open_sequences.first().copied().unwrap_or(sequence);
            self.open_sequences.insert(sequence);
            *key = RequestKey { session: self.session, sequence, oldest_open };
        }
        let call = OpenRequest {
            request,
            token,
            responder,
            sent_as: None,
            stuck_since: None,
            in_doubt: false,
        };
        self.open.insert(ticket, call);
        self.unsent.insert(ticket);
    }

    /// Forgets a request. Returns its id if the controller has it.
    pub fn withdraw(&mut self, ticket: Ticket) -> Option<u32> {
        self.remove(ticket)?.sent_as.map(|(id, _)| id)
    }

    /// Like [`Self::withdraw`], but a request that the controller has stays open for its answer.
    pub fn interrupt(&mut self, ticket: Ticket) -> Option<u32> {
        let sent_as = self.open.get(&ticket)?.sent_as;
        if sent_as.is_none() {
            self.finish(ticket, Err(FaultKind::Withdrawn.because("it was not sent").into()));
        }
        sent_as.map(|(id, _)| id)
    }

    /// An id that no open request has.
    pub fn fresh_id(&mut self) -> u32 {
        loop {
            self.last_id = self.last_id.checked_add(1).unwrap_or(1);
            if !self.sent.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    /// The next request to send, oldest first.
    pub fn poll_frame(&mut self, now: Instant) -> Option<Outgoing> {
        if let Some((tickets, _)) = self.paused.take_if(|(_, until)| *until <= now) {
            self.unsent.extend(tickets);
        }
        while self.sent.len() < MOST_IN_FLIGHT {
            let ticket = self.unsent.pop_first()?;
            let id = self.fresh_id();
            let call = self.open.get_mut(&ticket);
            let Some(call) = call.filter(|call| !call.is_hello()) else { continue };
            let wrap = |token| Request::Forward(Forward::new(token, &call.request));
            let wrapper = call.token.clone().map(wrap);
            match Outgoing::request(id, wrapper.as_ref().unwrap_or(&call.request)) {
                Ok(frame) => {
                    call.sent_as = Some((id, now));
                    self.sent.insert(id, ticket);
                    return Some(frame);
                }
                Err(too_large) => self.finish(ticket, Err(too_large.into())),
            }
        }
        None
    }

    /// When [`Self::poll_frame`] will have more without any answer arriving.
    pub fn deadline(&self) -> Option<Instant> {
        self.paused.as_ref().map(|(_, until)| *until)
    }

    /// Passes an answer to its caller, or queues a retry. Answers to heartbeats and to withdrawn
    /// requests are dropped.
    pub fn handle_answer(&mut self, id: u32, answer: Answer, now: Instant, timeout: Duration) {
        let Some(ticket) = self.sent.remove(&id) else { return };
        let Some(call) = self.open.get_mut(&ticket) else { return };
        let sent_at = call.sent_as.take().map_or(now, |(_, sent_at)| sent_at);
        match answer {
            Err(fault) if fault.kind == FaultKind::Again => {
                if now - sent_at >= ACCEPTED_AFTER {
                    call.stuck_since = None;
                }
                if now - *call.stuck_since.get_or_insert(now) >= timeout {
                    return self.abandon(ticket, fault.into());
                }
                self.paused.get_or_insert((Vec::new(), now + AGAIN_PAUSE)).0.push(ticket);
            }
            // A full disk refuses a request without looking at its key, so an earlier copy may have
            // been accepted.
            Err(fault) if fault.kind == FaultKind::NoSpace => self.abandon(ticket, fault.into()),
            Ok(_) if matches!(call.request, Request::Shutdown(())) => {
                if let Some(call) = self.remove(ticket) {
                    self.shutdowns.push(call.responder);
                }
            }
            answer => self.finish(ticket, answer.map_err(Error::from)),
        }
    }

    /// Answers the waiting hellos, and starts every request's timeout anew, since a controller has
    /// been reached.
    pub fn handle_greeting(&mut self, greeting: Greeting) {
        for (_, hello) in self.open.extract_if(.., |_, call| call.is_hello()) {
            hello.responder.answer(Ok(Reply::Hello(greeting.clone())));
        }
        for call in self.open.values_mut() {
            call.stuck_since = None;
        }
        self.greeting = Some(greeting);
    }

    /// Queues everything to be sent again. `delivered` says whether the controller may have acted
    /// on what was in flight.
    pub fn handle_disconnect(&mut self, delivered: bool) {
        for call in self.open.values_mut() {
            call.in_doubt |= call.sent_as.take().is_some() && delivered && call.request.is_change();
        }
        self.unsent = self.open.keys().copied().collect();
        self.sent.clear();
        self.paused = None;
        for responder in self.shutdowns.drain(..) {
            responder.answer(Ok(Reply::Done));
        }
    }

    /// No controller has answered since `since`. Fails the requests whose timeout has passed.
    pub fn expire(&mut self, since: Instant, now: Instant, timeout: Duration, error: &Error) {
        let expired = self.open.iter_mut().filter_map(|(&ticket, call)| {
            (now - *call.stuck_since.get_or_insert(since) >= timeout).then_some(ticket)
        });
        for ticket in expired.collect::<Vec<_>>() {
            self.abandon(ticket, error.clone());
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        while let Some((&ticket, _)) = self.open.first_key_value() {
            self.abandon(ticket, error.clone());
        }
    }

    /// Fails a request that the controller neither did nor refused, as far as is known.
    fn abandon(&mut self, ticket: Ticket, error: Error) {
        let in_doubt = self.open.get(&ticket).is_some_and(|call| call.in_doubt);
        self.finish(
            ticket,
            Err(if in_doubt { Error::OutcomeUnknown(error.into()) } else { error }),
        );
    }

    fn finish(&mut self, ticket: Ticket, answer: Result<Reply>) {
        if let Some(call) = self.remove(ticket) {
            call.responder.answer(answer);
        }
    }

    fn remove(&mut self, ticket: Ticket) -> Option<OpenRequest> {
        let mut call = self.open.remove(&ticket)?;
        self.unsent.remove(&ticket);
        if let Some(key) = key_of(&mut call.request).filter(|key| key.session == self.session) {
            self.open_sequences.remove(&key.sequence);
        }
        Some(call)
    }
}

fn key_of(request: &mut Request) -> Option<&mut RequestKey> {
    match request {
        Request::JobSub(submission) => Some(&mut submission.key),
        Request::Resubmit(request) => Some(&mut request.key),
        Request::JobControl(control) => Some(&mut control.key),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use xce_model::identity::Role;
    use xce_protocol::message::{Hello, JobControl, JobVerb, Opcode, Query};
    use xce_protocol::net::{Frame, FrameKind};

    use super::*;
    use crate::Pending;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn admit(requests: &mut InFlightRequests, ticket: Ticket, request: Request) -> Pending<Reply> {
        let (pending, responder) = Pending::new(Some);
        requests.admit(ticket, request, None, responder);
        pending
    }

    fn change() -> Request {
        let (key, verb) = (UNASSIGNED_KEY, JobVerb::Cancel);
        Request::JobControl(JobControl { key, verb, jobs: Vec::new(), only_states: Vec::new() })
    }

    fn query() -> Request {
        Request::Get(Query::Cluster)
    }

    /// The ids that go out, each with its key's sequence number and oldest open one.
    fn sent(requests: &mut InFlightRequests, now: Instant) -> Vec<(u32, Option<(u64, u64)>)> {
        let frames = std::iter::from_fn(|| requests.poll_frame(now));
        let read = |sent: Outgoing| {
            let (frame, _) = Frame::parse(sent.as_bytes()).unwrap().unwrap();
            let FrameKind::Request(opcode) = frame.kind else { panic!("not a request") };
            let request = Request::decode(Opcode::from_number(opcode).unwrap(), &frame.body);
            (frame.id, key_of(&mut request.unwrap()).map(|key| (key.sequence, key.oldest_open)))
        };
        frames.map(read).collect()
    }

    #[test]
    fn open_requests_are_sent_again_in_order_with_the_same_keys() {
        let (mut requests, now) = (InFlightRequests::new(7), Instant::now());
        let _open = [0, 1, 2].map(|ticket| admit(&mut requests, ticket, change()));
        assert_eq!(
            sent(&mut requests, now),
            [(1, Some((1, 1))), (2, Some((2, 1))), (3, Some((3, 1)))]
        );
        requests.handle_answer(1, Ok(Reply::Done), now, TIMEOUT);
        requests.handle_disconnect(true);
        let _late = admit(&mut requests, 3, change());
        assert_eq!(
            sent(&mut requests, now),
            [(4, Some((2, 1))), (5, Some((3, 1))), (6, Some((4, 2)))]
        );
    }

    #[test]
    fn only_a_change_that_was_delivered_has_an_unknown_outcome() {
        let (mut requests, now) = (InFlightRequests::new(7), Instant::now());
        let (delivered, read) =
            (admit(&mut requests, 0, change()), admit(&mut requests, 1, query()));
        sent(&mut requests, now);
        requests.handle_disconnect(true);
        let error = Error::Unreachable("nobody".into());
        requests.expire(now, now, TIMEOUT, &error);
        let mut later = admit(&mut requests, 2, change());
        requests.expire(now + TIMEOUT, now + TIMEOUT, TIMEOUT, &error);
        assert_eq!(delivered.wait(), Err(Error::OutcomeUnknown(error.clone().into())));
        assert_eq!(read.wait(), Err(error.clone()));
        assert_eq!(later.try_take(), None);
        requests.fail_all(&error);
        assert_eq!(later.wait(), Err(error));
    }

    #[test]
    fn again_is_retried_after_a_pause_until_patience_ends() {
        let (mut requests, mut now) = (InFlightRequests::new(7), Instant::now());
        let (start, again) = (now, FaultKind::Again.because("busy"));
        let pending = admit(&mut requests, 0, query());
        while let [(id, _)] = sent(&mut requests, now)[..] {
            requests.handle_answer(id, Err(again.clone()), now, TIMEOUT);
            assert!(sent(&mut requests, now).is_empty());
            now = requests.deadline().unwrap_or(now);
        }
        assert_eq!((pending.wait(), now - start), (Err(again.into()), TIMEOUT));
    }

    #[test]
    fn a_withdrawn_request_holds_its_place_until_it_is_answered() {
        let (mut requests, now) = (InFlightRequests::new(7), Instant::now());
        let tickets = 0..OPEN_REQUESTS as u64;
        let _open: Vec<_> = tickets.map(|ticket| admit(&mut requests, ticket, query())).collect();
        assert_eq!(sent(&mut requests, now).len(), MOST_IN_FLIGHT);
        assert_eq!(requests.withdraw(0), Some(1));
        assert!(sent(&mut requests, now).is_empty());
        requests.handle_answer(1, Err(FaultKind::Withdrawn.because("")), now, TIMEOUT);
        assert_eq!(sent(&mut requests, now).len(), 1);
    }

    #[test]
    fn a_hello_is_answered_by_the_connection_s_own() {
        let mut requests = InFlightRequests::new(7);
        let early = admit(&mut requests, 0, Request::Hello(Hello::new(None)));
        assert!(sent(&mut requests, Instant::now()).is_empty());
        let (role, name, timing) = (Role::Client, "ann".into(), Default::default());
        let greeting = Greeting { role, name, admin: false, timing };
        requests.handle_greeting(greeting.clone());
        let late = admit(&mut requests, 1, Request::Hello(Hello::new(None)));
        let answer = Ok(Reply::Hello(greeting));
        assert_eq!((early.wait(), late.wait()), (answer.clone(), answer));
    }

    #[test]
    fn a_shutdown_is_complete_when_the_controller_hangs_up() {
        let (mut requests, now) = (InFlightRequests::new(7), Instant::now());
        let mut pending = admit(&mut requests, 0, Request::Shutdown(()));
        sent(&mut requests, now);
        requests.handle_answer(1, Ok(Reply::Done), now, TIMEOUT);
        assert_eq!(pending.try_take(), None);
        requests.handle_disconnect(true);
        assert_eq!((pending.wait(), sent(&mut requests, now).len()), (Ok(Reply::Done), 0));
    }
}
