//! The API servers that have joined.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::net::{EndpointId, Peer};

/// The URL of each server, by its connection.
#[derive(Default)]
pub struct Apiservers(Mutex<BTreeMap<EndpointId, String>>);

impl Apiservers {
    pub fn urls(&self) -> Vec<String> {
        self.0.lock().values().cloned().collect()
    }

    pub fn attach(&self, peer: &Peer, url: String) {
        self.0.lock().insert(peer.id, url);
    }

    pub fn detach(&self, peer: &Peer) {
        self.0.lock().remove(&peer.id);
    }
}
