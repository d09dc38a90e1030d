//! A TCP relay on loopback between a worker and its controller, which a test can cut.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use xce_protocol::net::AccessFile;

use crate::harness::{Cluster, Daemon};

pub struct Relay {
    address: SocketAddr,
    /// `None` while it turns connections away.
    streams: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Relay {
    pub fn to(cluster: &Cluster) -> Self {
        let controller = AccessFile::read(&cluster.admin_access()).unwrap().resolve().unwrap()[0];
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let streams = Arc::new(Mutex::new(Some(Vec::new())));
        let relay = Self { address: listener.local_addr().unwrap(), streams };
        let streams = Arc::downgrade(&relay.streams);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(streams) = streams.upgrade() else { return };
                if let Some(streams) = &mut *streams.lock().unwrap()
                    && let Ok(far) = TcpStream::connect(controller)
                {
                    forward(&near, &far);
                    forward(&far, &near);
                    streams.extend([near, far]);
                }
            }
        });
        relay
    }

    /// Starts a worker that knows no other way to the controller.
    pub fn worker(&self, cluster: &Cluster, name: &str, arguments: &str) -> Daemon {
        cluster.ok("access issue --role worker -o relayed.access");
        let path = cluster.path("relayed.access");
        let controllers = vec![self.address.to_string()];
        AccessFile { controllers, ..AccessFile::read(&path).unwrap() }.write(&path).unwrap();
        let own = format!("--access relayed.access --name {name} --state-dir {name}.state");
        let mut worker = cluster.daemon("xce-worker", &format!("{own} {arguments}"));
        worker.wait_for_log("joined");
        worker
    }

    /// Ends every connection, and takes no more until [`Relay::mend`].
    pub fn cut(&self) {
        for stream in self.streams.lock().unwrap().take().into_iter().flatten() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn mend(&self) {
        self.streams.lock().unwrap().get_or_insert_default();
    }
}

fn forward(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    std::thread::spawn(move || {
        let _ = to.set_nodelay(true).and_then(|()| std::io::copy(&mut from, &mut to));
        let _ = to.shutdown(Shutdown::Both);
    });
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        // The listening thread ends at the first connection that finds the list gone.
        self.streams = Arc::default();
        let _ = TcpStream::connect(self.address);
    }
}
