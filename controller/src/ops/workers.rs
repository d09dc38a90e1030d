//! The workers that have joined: their links, and the requests relayed over them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::Timestamp;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::Offer;
use xce_model::identity::Role;
use xce_model::job::{Ending, Outcome};
use xce_model::text::check_name;
use xce_protocol::codec;
use xce_protocol::message::{Order, RefusedOrder, Relay, Reply, Report, WorkerJoin};

use super::{Context, Handled, Step};
use crate::net::{EndpointId, Item, Peer};
use crate::state::{Command, Connection};

#[derive(Default)]
pub struct Workers(Mutex<Links>);

#[derive(Default)]
struct Links {
    by_host: BTreeMap<String, Arc<Peer>>,
    by_endpoint: BTreeMap<EndpointId, Connection>,
    relays: BTreeMap<u64, OpenRelay>,
    last_relay: u64,
}

struct OpenRelay {
    worker: Arc<Peer>,
    client: Arc<Peer>,
    request: u32,
}

impl Workers {
    /// Returns false if the peer has already closed, and so will never be detached.
    pub fn attach(&self, connection: &Connection, peer: Arc<Peer>, welcome: impl FnOnce()) -> bool {
        let mut links = self.0.lock();
        // Under the lock, so that no order can overtake it, and its worker's next request finds it.
        welcome();
        if let Some(replaced) =
            links.by_host.remove(&connection.host).filter(|old| old.id != peer.id)
        {
            links.by_endpoint.remove(&replaced.id);
            replaced.close();
        }
        if peer.is_closed() {
            return false;
        }
        // Two joins sent at once under different names: only the first can be detached later.
        if links.by_endpoint.get(&peer.id).is_some_and(|first| first.host != connection.host) {
            return false;
        }
        links.by_endpoint.insert(peer.id, connection.clone());
        links.by_host.insert(connection.host.clone(), peer);
        true
    }

    /// Returns the connection that the peer was, if it was a worker's latest.
    pub(super) fn detach(&self, peer: &Peer) -> Option<Connection> {
        if peer.identity.role != Role::Worker {
            return None;
        }
        let mut links = self.0.lock();
        for (_, relay) in links.relays.extract_if(.., |_, relay| relay.worker.id == peer.id) {
            relay.client.deliver([Item::Recheck(relay.request)]);
        }
        let connection = links.by_endpoint.remove(&peer.id)?;
        links.by_host.remove(&connection.host);
        Some(connection)
    }

    pub fn is_connected(&self, host: &str) -> bool {
        self.0.lock().by_host.contains_key(host)
    }

    pub fn order(&self, host: &str, order: &Order) {
        let peer = self.0.lock().by_host.get(host).cloned();
        peer.inspect(|peer| peer.order(order));
    }

    /// Returns the relay's number. If the worker has just left, the request is rechecked.
    pub(super) fn relay(
        &self,
        host: &str,
        client: &Arc<Peer>,
        request: u32,
        order: impl FnOnce(u64) -> Order,
    ) -> u64 {
        let mut links = self.0.lock();
        links.last_relay += 1;
        let number = links.last_relay;
        match links.by_host.get(host).cloned() {
            Some(worker) => {
                worker.order(&order(number));
                links.relays.insert(number, OpenRelay { worker, client: client.clone(), request });
            }
            None => client.deliver([Item::Recheck(request)]),
        }
        number
    }

    pub(super) fn abandon(&self, relay: u64) {
        if let Some(open) = self.0.lock().relays.remove(&relay) {
            open.worker.order(&Order::Abandon { relay });
        }
    }
}

impl Context<'_> {
    pub(super) fn join_as_worker(&self, mut join: WorkerJoin) -> Handled {
        let identity = &self.peer.identity;
        let denied = |text: String| Err(FaultKind::Denied.because(text));
        if identity.role != Role::Worker {
            return denied(format!("the {} role cannot join as a worker", identity.role));
        }
        if let Some(only) = identity.name.as_ref().filter(|only| **only != join.name) {
            return denied(format!(
                "this access file serves only the host {only}; pass --name {only}"
            ));
        }
        if self.connection().is_ok() {
            return Err(FaultKind::Invalid.because("this connection has already joined"));
        }
        // It would cost that host its jobs, and be asked for other users' output.
        if let (Some(bound), None) = (&identity.user, &identity.name)
            && let Some(host) = self.shared.world.read().state.hosts().by_name().get(&join.name)
            && host.offer.only_user != identity.user
        {
            let name = &join.name;
            return denied(format!("the host {name} is not {bound}'s alone; pass another --name"));
        }
        check_name("host", &join.name)?;
        check_name("release", &join.release)?;
        join.offer = self.checked_offer(join.offer)?;
        Ok(Command::Join(join).into())
    }

    /// Levels keep such an order from being sent, so the worker is at fault. Its host is closed,
    /// and the jobs in the order wait for another.
    pub(super) fn take_back_order(&self, refused: &RefusedOrder) -> Handled {
        let from = self.connection()?;
        let cause =
            format!("its worker cannot read an order, and needs an upgrade: {}", refused.cause);
        let mut reports = vec![Report::Fault { cause: cause.as_str().into() }];
        match codec::decode_strict(&refused.order) {
            Ok(Order::Start { attempts, .. }) => {
                let outcome = Outcome::bare(Ending::HostFault(cause), Timestamp::now());
                let end = |(attempt, _)| Report::Ended { attempt, outcome: outcome.clone() };
                reports.extend(attempts.into_iter().map(end));
            }
            Ok(Order::Prefetch { plan, indexes, .. }) => {
                reports.push(Report::Returned { job: plan.job, indexes });
            }
            Ok(
                Order::Read { relay, .. }
                | Order::Write { relay, .. }
                | Order::StepRequest { relay, .. },
            ) => {
                let text = format!("{} refused: {cause}", from.host);
                self.relayed(Relay { relay, result: Err(FaultKind::Unsupported.because(text)) })?;
            }
            _ => {}
        }
        Ok(Command::Reports { from, reports }.into())
    }

    pub(super) fn checked_offer(&self, mut offer: Offer) -> Result<Offer, Fault> {
        offer.check()?;
        if let Some(bound) = &self.peer.identity.user {
            if let Some(other) = offer.only_user.filter(|user| user != bound) {
                let text = format!(
                    "this access file is for the jobs of {bound}, but the worker runs as {other}"
                );
                return Err(FaultKind::Denied.because(text));
            }
            offer.only_user = Some(bound.clone());
        }
        Ok(offer)
    }

    pub(super) fn connection(&self) -> Result<Connection, Fault> {
        let connection = self.shared.workers.0.lock().by_endpoint.get(&self.peer.id).cloned();
        connection
            .ok_or_else(|| FaultKind::Denied.because("this connection has not joined as a worker"))
    }

    pub(super) fn relayed(&self, Relay { relay, result }: Relay) -> Handled {
        let mut links = self.shared.workers.0.lock();
        let mine = links.relays.get(&relay).is_some_and(|open| open.worker.id == self.peer.id);
        if let Some(open) = mine.then(|| links.relays.remove(&relay)).flatten() {
            open.client.deliver([Item::Relayed { id: open.request, relay, result }]);
        }
        Ok(Step::Reply(Reply::Done))
    }
}
