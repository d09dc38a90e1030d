//! The workers that have joined: their links, and the requests that are relayed over them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::JobRef;
use xce_model::fault::Fault;
use xce_model::gpu::GpuReading;
use xce_model::host::HostInfo;
use xce_model::identity::Role;
use xce_model::job::Controlled;
use xce_protocol::message::{Order, Relay, Reply};

use crate::net::{Call, EndpointId, Item, Peer};
use crate::state::{Delivery, HostConnection};

#[derive(Default)]
pub struct Workers(Mutex<Links>);

#[derive(Default)]
struct Links {
    by_host: HashMap<String, Arc<Peer>>,
    by_endpoint: HashMap<EndpointId, HostConnection>,
    relays: BTreeMap<u64, OpenRelay>,
    last_relay: u64,
    /// What the GPUs of each connected host were last seen to do.
    gpu_readings: BTreeMap<String, Vec<GpuReading>>,
    /// The confirmations that workers owe, by worker and relay number.
    confirmations: BTreeMap<(EndpointId, u64), (Arc<PendingAnswer>, Vec<Delivery>)>,
}

/// The answer to a verb, which is sent when the last confirmation lets go of it.
struct PendingAnswer {
    call: Option<Call>,
    controlled: Mutex<Controlled>,
}

impl PendingAnswer {
    fn doubt(&self, deliveries: impl IntoIterator<Item = Delivery>) {
        let refusals = deliveries.into_iter().map(|it| (it.target, it.doubt()));
        self.controlled.lock().refused.extend(refusals);
    }

    /// Of the elements that a worker could not signal, takes those that this verb has signalled.
    fn refuse_signals(&self, deliveries: &[Delivery], refused: &[(JobRef, Fault)]) {
        let signals = deliveries.iter().filter(|it| it.only_over.is_some());
        let signals: BTreeMap<_, _> = signals.map(|it| (it.target, &it.elements)).collect();
        let own = refused.iter().filter_map(|(element, fault)| {
            let whole = JobRef::from(element.job);
            let target = match signals.get(element).or_else(|| signals.get(&whole))? {
                Some(indexes) => {
                    element.index.filter(|&it| indexes.contains(it)).map(|_| *element)?
                }
                None => whole,
            };
            Some((target, fault.clone()))
        });
        self.controlled.lock().refused.extend(own);
    }
}

impl Drop for PendingAnswer {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            call.answer(&Ok(Reply::Controlled(std::mem::take(self.controlled.get_mut()))));
        }
    }
}

struct OpenRelay {
    worker: Arc<Peer>,
    client: Arc<Peer>,
    request: u32,
}

impl Workers {
    /// Returns false if the peer has already closed, and so will never be detached.
    pub fn attach(
        &self,
        connection: &HostConnection,
        peer: Arc<Peer>,
        welcome: impl FnOnce(),
    ) -> bool {
        let mut links = self.0.lock();
        // The welcome is sent under the lock, so that no order can overtake it, and so that the
        // worker's next request finds its link.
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
        // Of two joins that one peer sent at once under different names, only the first could be
        // detached later.
        if links.by_endpoint.get(&peer.id).is_some_and(|first| first.host != connection.host) {
            return false;
        }
        links.by_endpoint.insert(peer.id, connection.clone());
        links.by_host.insert(connection.host.clone(), peer);
        true
    }

    /// Returns the peer's connection, if it was the latest of some worker.
    pub fn detach(&self, peer: &Peer) -> Option<HostConnection> {
        if peer.identity.role != Role::Worker {
            return None;
        }
        let mut links = self.0.lock();
        for (_, relay) in links.relays.extract_if(.., |_, relay| relay.worker.id == peer.id) {
            relay.client.deliver([Item::Recheck(relay.request)]);
        }
        let owed = (peer.id, 0)..=(peer.id, u64::MAX);
        for (_, (answer, deliveries)) in links.confirmations.extract_if(owed, |_, _| true) {
            answer.doubt(deliveries);
        }
        let connection = links.by_endpoint.remove(&peer.id)?;
        links.gpu_readings.remove(&connection.host);
        links.by_host.remove(&connection.host);
        Some(connection)
    }

    pub fn note_gpu_readings(&self, host: String, readings: Vec<GpuReading>) {
        self.0.lock().gpu_readings.insert(host, readings);
    }

    pub fn add_gpu_readings(&self, rows: &mut [HostInfo]) {
        let links = self.0.lock();
        for row in rows {
            let Some(readings) = links.gpu_readings.get(&row.name) else { continue };
            for (gpu, status) in row.offer.gpus.iter().zip(&mut row.gpu_statuses) {
                status.reading = readings.iter().find(|reading| reading.id == gpu.id).cloned();
            }
        }
    }

    pub fn is_connected(&self, host: &str) -> bool {
        self.0.lock().by_host.contains_key(host)
    }

    pub fn peer_of(&self, host: &str) -> Option<Arc<Peer>> {
        self.0.lock().by_host.get(host).cloned()
    }

    pub fn order(&self, host: &str, order: Order) {
        if let Some(peer) = self.0.lock().by_host.get(host) {
            peer.order(order);
        }
    }

    /// Answers a verb once each worker has confirmed the orders that it has had, or has gone.
    pub fn confirm(&self, call: Call, controlled: Controlled, deliveries: Vec<Delivery>) {
        let answer = Arc::new(PendingAnswer { call: Some(call), controlled: controlled.into() });
        let (mut links, mut by_worker) = (self.0.lock(), BTreeMap::<_, (_, Vec<_>)>::new());
        for delivery in deliveries {
            let is_that_link = |peer: &&Arc<Peer>| {
                let connection = links.by_endpoint.get(&peer.id).map(|it| it.number);
                delivery.only_over.is_none() || delivery.only_over == connection
            };
            match links.by_host.get(&delivery.host).filter(is_that_link) {
                Some(peer) => {
                    by_worker.entry(peer.id).or_insert((peer.clone(), Vec::new())).1.push(delivery)
                }
                None => answer.doubt([delivery]),
            }
        }
        for (worker, (peer, deliveries)) in by_worker {
            links.last_relay += 1;
            let relay = links.last_relay;
            peer.order(Order::Confirm { relay });
            links.confirmations.insert((worker, relay), (answer.clone(), deliveries));
        }
    }

    /// Returns the relay's number. If the worker has just left, the request is rechecked.
    pub fn relay(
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
                worker.order(order(number));
                links.relays.insert(number, OpenRelay { worker, client: client.clone(), request });
            }
            None => client.deliver([Item::Recheck(request)]),
        }
        number
    }

    pub fn abandon(&self, relay: u64) {
        if let Some(open) = self.0.lock().relays.remove(&relay) {
            open.worker.order(Order::Abandon { relay });
        }
    }

    pub fn connection_of(&self, peer: &Peer) -> Option<HostConnection> {
        self.0.lock().by_endpoint.get(&peer.id).cloned()
    }

    /// Passes a worker's result on to the client, if that worker is the one that was asked.
    pub fn finish_relay(&self, worker: &Peer, Relay { relay, result }: Relay) {
        let mut links = self.0.lock();
        if let Some((answer, deliveries)) = links.confirmations.remove(&(worker.id, relay))
            && let Ok(Reply::Controlled(signals)) = &result
        {
            answer.refuse_signals(&deliveries, &signals.refused);
        }
        let was_asked = links.relays.get(&relay).is_some_and(|open| open.worker.id == worker.id);
        if was_asked && let Some(open) = links.relays.remove(&relay) {
            open.client.deliver([Item::Relayed { id: open.request, relay, result }]);
        }
    }
}
