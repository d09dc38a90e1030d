//! A cluster of several controllers.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::Signal;
use serde_json::Value;

use super::{Cluster, Daemon, Network, Ran, until};

pub const TRIO: [&str; 3] = ["c1", "c2", "c3"];

/// It can be used as its [`Cluster`]. Controller NAME has `state/NAME.access` and `NAME.state`.
pub struct Group {
    pub running: BTreeMap<String, Daemon>,
    pub network: Option<Network>,
    pub cluster: Cluster,
}

impl std::ops::Deref for Group {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// A free port on a loopback address of its own, where no other test can take it meanwhile.
pub fn free_address() -> String {
    static TAKEN: AtomicU8 = AtomicU8::new(1);
    let ([low, high, ..], number) =
        (std::process::id().to_le_bytes(), TAKEN.fetch_add(1, Ordering::Relaxed));
    let listener = TcpListener::bind(format!("127.{}.{low}.{number}:0", high | 1)).unwrap();
    listener.local_addr().unwrap().to_string()
}

impl Group {
    pub fn start(settings: &str) -> Self {
        Self::start_on(None, settings)
    }

    /// With a network, each controller is on the machine of its name.
    pub fn start_on(network: Option<Network>, settings: &str) -> Self {
        let mut group = Self::unstarted(network, settings);
        TRIO.iter().for_each(|name| group.launch(name));
        group.wait_until_level(3);
        group
    }

    /// Writes the settings and the access files.
    pub fn unstarted(network: Option<Network>, settings: &str) -> Self {
        let mut text = settings.to_owned();
        for name in TRIO {
            let address =
                network.as_ref().map_or_else(free_address, |net| net.address(name) + ":7460");
            let (host, port) = address.split_once(':').unwrap();
            text += &format!("\n[[candidate]]\nname = '{name}'\nhost = '{host}'\nport = {port}\n");
        }
        let mut group = Self::around(Cluster::unstarted(""));
        group.network = network;
        group.write("group.conf", text);
        Ran::of(group.command("xced").args("init -c group.conf --out state".split(' '))).ok();
        group
    }

    pub fn around(cluster: Cluster) -> Self {
        cluster.write("group.conf", "");
        Self { running: BTreeMap::new(), network: None, cluster }
    }

    /// Starts a program on the machine of that name, if there is a network.
    pub fn spawn_on(&self, machine: &str, program: &str, arguments: &str) -> Daemon {
        match &self.network {
            Some(net) => {
                self.daemon("nsenter", &format!("{} {program} {arguments}", net.entrance(machine)))
            }
            None => self.daemon(program, arguments),
        }
    }

    pub fn spawn_controller(&self, name: &str, file: &str) -> Daemon {
        self.spawn_on(
            name,
            "xced",
            &format!("-c {file} --access state/{name}.access --state-dir {name}.state"),
        )
    }

    pub fn launch(&mut self, name: &str) {
        let mut daemon = self.spawn_controller(name, "group.conf");
        daemon.wait_for_log("ready on");
        self.running.insert(name.into(), daemon);
    }

    pub fn stop(&mut self, name: &str, signal: Signal) {
        let mut daemon = self.running.remove(name).expect("the controller is running");
        daemon.signal(signal);
        let status = daemon.wait();
        assert!(status.success() || signal == Signal::KILL, "{status}");
    }

    pub fn leader(&self) -> String {
        self.json("cluster")["leader"].as_str().unwrap().into()
    }

    /// Returns its name.
    pub fn kill_leader(&mut self) -> String {
        let leader = self.leader();
        self.stop(&leader, Signal::KILL);
        leader
    }

    pub fn candidates(&self) -> Vec<Value> {
        serde_json::from_value(self.json("cluster")["candidates"].take()).unwrap()
    }

    /// Waits until that many controllers vote and have the whole log, and there is no other.
    #[track_caller]
    pub fn wait_until_level(&self, count: usize) {
        let is_level = |row: &Value| {
            matches!(row["role"].as_str(), Some("leader" | "follower"))
                && row["lag"] == 0
                && row["version"].is_string()
        };
        until("the controllers are level", || {
            let rows = self.candidates();
            rows.len() == count && rows.iter().all(is_level)
        });
    }
}
