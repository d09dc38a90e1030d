//! Connections to other controllers. They block, so each has a thread, and none can hold up the
//! event loop or be held up by it.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::bail;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::RwLock;
use rustix::net::sockopt;
use xce_protocol::codec;
use xce_protocol::message::{Hello, Reply, Request};
use xce_protocol::net::BlockingLink;

use crate::keyring::Keyring;
use crate::replica::Envelope;

/// The limit for connecting, and for the peer's kernel to acknowledge what is sent. After a
/// partition, a new connection is far quicker than the old one's next retransmission.
const TIMEOUT: Duration = Duration::from_secs(1);
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// How long the leader may take to copy its history before it sends a backup.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(600);
/// How many messages may wait for one controller. Raft repeats any that are dropped.
const QUEUE_LENGTH: usize = 256;

/// Connects to a given controller with this controller's certificate.
#[derive(Clone)]
pub struct PeerClient(pub Arc<RwLock<Arc<Keyring>>>);

impl PeerClient {
    fn connect(&self, address: &str) -> anyhow::Result<BlockingLink> {
        let tls = self.0.read().client_tls.clone();
        let mut link = BlockingLink::connect(address, &tls, TIMEOUT)?;
        // From here on the kernel times the peer, as only it sees a large message make progress.
        sockopt::set_tcp_user_timeout(&link, TIMEOUT.as_millis() as u32)?;
        link.set_timeout(None);
        Ok(link)
    }

    /// Writes a backup from the controller at `address` to the file.
    pub fn download(&self, address: &str, file: &mut impl Write) -> anyhow::Result<()> {
        let mut link = self.connect(address)?;
        link.set_timeout(Some(DOWNLOAD_TIMEOUT));
        // Keepalives notice a leader whose machine dies while it prepares the backup.
        sockopt::set_socket_keepalive(&link, true)?;
        sockopt::set_tcp_keepidle(&link, TIMEOUT)?;
        sockopt::set_tcp_keepintvl(&link, TIMEOUT)?;
        let mut offset = 0;
        link.queue(1, &Request::Hello(Hello::new(None)))?;
        loop {
            match link.answer_to(1)?? {
                Reply::Hello(_) => {}
                Reply::Backup { bytes, size } => {
                    file.write_all(&bytes)?;
                    offset += bytes.len() as u64;
                    if offset >= size {
                        return Ok(());
                    }
                }
                _ => bail!("it has sent something else"),
            }
            link.queue(1, &Request::Backup(offset))?;
        }
    }
}

/// A thread for each other controller, which sends it Raft's messages. Replies come back over that
/// controller's own connection.
pub struct PeerSenders {
    client: PeerClient,
    by_address: BTreeMap<String, (Sender<Envelope>, JoinHandle<()>)>,
}

impl PeerSenders {
    pub fn new(client: PeerClient) -> Self {
        Self { client, by_address: BTreeMap::new() }
    }

    pub fn send(&mut self, address: &str, envelope: Envelope) {
        if !self.by_address.contains_key(address) {
            let (sender, queue) = crossbeam_channel::bounded(QUEUE_LENGTH);
            let (client, to) = (self.client.clone(), address.to_owned());
            if let Ok(thread) = crate::spawn("peer-sender", move || deliver(&client, &to, &queue)) {
                self.by_address.insert(address.into(), (sender, thread));
            }
        }
        if let Some((sender, _)) = self.by_address.get(address) {
            // A full queue drops the message, and Raft sends it again.
            let _ = sender.try_send(envelope);
        }
    }

    pub fn keep_only(&mut self, addresses: &[String]) {
        self.by_address.retain(|address, _| addresses.contains(address));
    }
}

/// Closes every queue and waits for the threads, so that the last messages get their chance to leave.
impl Drop for PeerSenders {
    fn drop(&mut self) {
        let senders = std::mem::take(&mut self.by_address).into_values();
        for thread in Vec::from_iter(senders.map(|(_, thread)| thread)) {
            let _ = thread.join();
        }
    }
}

fn deliver(client: &PeerClient, address: &str, queue: &Receiver<Envelope>) {
    let (mut link, mut redial_at, mut logged_error) = (None, Instant::now(), None);
    for envelope in queue {
        if link.is_none() && Instant::now() < redial_at {
            continue;
        }
        let request = Request::Raft(codec::encode(&envelope).into());
        let open = link.take().map_or_else(|| client.connect(address), Ok);
        match open.and_then(|mut open| Ok(open.send(1, &request).map(|()| open)?)) {
            Ok(open) => {
                if logged_error.take().is_some() {
                    tracing::info!("the controller at {address} is back");
                }
                link = Some(open);
            }
            Err(error) => {
                redial_at = Instant::now() + REDIAL_PAUSE;
                let error = error.to_string();
                if logged_error.as_ref() != Some(&error) {
                    tracing::warn!("cannot reach the controller at {address}: {error}");
                }
                logged_error = Some(error);
            }
        }
    }
}
