//! What all requests share.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use xceclient::{Client, Settings};

use crate::events::EventFeed;
use crate::overview::Overview;

/// How many connections share the requests. The controller handles one connection's requests in
/// turn, so a slow request delays only a part of the others.
const CONNECTIONS: usize = 4;
/// How long a request waits for a controller before it gets a 503. A failover takes less.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Server {
    clients: Vec<Client>,
    turn: AtomicUsize,
    pub feed: EventFeed,
    pub overview: Overview,
}

impl Server {
    /// Starts the background tasks. The server is leaked, since it lasts as long as the process.
    pub fn start(access: &Path) -> xceclient::Result<&'static Self> {
        let connect = || {
            Client::new(Settings {
                access: Some(access.into()),
                connect_timeout: Some(CONTROLLER_TIMEOUT),
                ..Settings::default()
            })
        };
        let clients = (0..CONNECTIONS).map(|_| connect()).collect::<Result<_, _>>()?;
        let (turn, feed, overview) = Default::default();
        let server: &Self = Box::leak(Box::new(Self { clients, turn, feed, overview }));
        let watcher = connect()?;
        tokio::spawn(server.feed.follow(watcher.clone()));
        tokio::spawn(server.overview.follow(watcher));
        Ok(server)
    }

    /// The next connection in turn. It has the rights of the apiserver role, which can read what
    /// any user can.
    pub fn client(&self) -> &Client {
        &self.clients[self.turn.fetch_add(1, Ordering::Relaxed) % CONNECTIONS]
    }
}
