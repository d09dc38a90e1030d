//! Connections to other controllers. They block, so each has a thread, and none can hold up the
//! event loop or be held up by it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use crossbeam_channel::{Receiver, Sender};
use rustix::net::sockopt;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use xce_protocol::codec;
use xce_protocol::message::{Answer, Hello, Reply, Request};
use xce_protocol::net::{Frame, Outgoing, tls};

use crate::replica::Envelope;

/// For connecting, and for what is sent to be acknowledged. After a partition, a new connection is
/// far quicker than the old one's next retransmission.
const PATIENCE: Duration = Duration::from_secs(1);
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// For the leader to copy its history.
const DOWNLOAD_PATIENCE: Duration = Duration::from_secs(600);
/// Messages that may wait for one controller. Raft repeats any that are dropped.
const QUEUE_LENGTH: usize = 256;

type Line = StreamOwned<ClientConnection, TcpStream>;

#[derive(Clone)]
pub struct Dialler(pub Arc<ClientConfig>);

impl Dialler {
    fn dial(&self, address: &str) -> io::Result<Line> {
        let mut connected = Err(io::ErrorKind::NotFound.into());
        for address in address.to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
        }
        let socket = connected?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        sockopt::set_tcp_user_timeout(&socket, PATIENCE.as_millis() as u32)?;
        let name = tls::CONTROLLER_NAME.try_into().map_err(io::Error::other)?;
        let session = ClientConnection::new(self.0.clone(), name).map_err(io::Error::other)?;
        let mut line = StreamOwned::new(session, socket);
        line.conn.complete_io(&mut line.sock)?;
        Ok(line)
    }

    /// Writes a backup from the controller at `address` to the file.
    pub fn download(&self, address: &str, file: &mut impl Write) -> anyhow::Result<()> {
        let mut line = self.dial(address)?;
        line.sock.set_read_timeout(Some(DOWNLOAD_PATIENCE))?;
        // This notices a leader whose machine dies meanwhile.
        sockopt::set_socket_keepalive(&line.sock, true)?;
        sockopt::set_tcp_keepidle(&line.sock, PATIENCE)?;
        sockopt::set_tcp_keepintvl(&line.sock, PATIENCE)?;
        let (mut unread, mut offset) = (Vec::new(), 0);
        send(&mut line, &Request::Hello(Hello::new(None)))?;
        loop {
            match receive(&mut line, &mut unread)?? {
                Reply::Controllers(_) => continue,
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
            send(&mut line, &Request::Backup(offset))?;
        }
    }
}

fn send(line: &mut Line, request: &Request) -> anyhow::Result<()> {
    line.write_all(Outgoing::request(1, request)?.as_bytes())?;
    Ok(line.flush()?)
}

fn receive(line: &mut Line, unread: &mut Vec<u8>) -> anyhow::Result<Answer> {
    let mut buffer = [0; 1 << 16];
    loop {
        if let Some((frame, used)) = Frame::parse(unread)? {
            unread.drain(..used);
            return Ok(frame.answer()?);
        }
        let read = std::num::NonZero::new(line.read(&mut buffer)?).context("it has hung up")?;
        unread.extend(&buffer[..read.get()]);
    }
}

/// A thread for each other controller, which takes it Raft's messages. Nothing comes back that way.
pub struct Couriers {
    dialler: Dialler,
    by_address: BTreeMap<String, (Sender<Envelope>, JoinHandle<()>)>,
}

impl Couriers {
    pub fn new(dialler: Dialler) -> Self {
        Self { dialler, by_address: BTreeMap::new() }
    }

    pub fn send(&mut self, address: &str, envelope: Envelope) {
        if !self.by_address.contains_key(address) {
            let (sender, queue) = crossbeam_channel::bounded(QUEUE_LENGTH);
            let (dialler, to) = (self.dialler.clone(), address.to_owned());
            let thread = crate::spawn("courier", move || deliver(&dialler, &to, &queue));
            self.by_address.extend(thread.map(|thread| (address.into(), (sender, thread))));
        }
        self.by_address.get(address).inspect(|(sender, _)| drop(sender.try_send(envelope)));
    }

    pub fn keep_only(&mut self, addresses: &[String]) {
        self.by_address.retain(|address, _| addresses.contains(address));
    }
}

/// The last messages get their chance to leave.
impl Drop for Couriers {
    fn drop(&mut self) {
        let couriers = std::mem::take(&mut self.by_address).into_values();
        let threads: Vec<_> = couriers.map(|(_, thread)| thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn deliver(dialler: &Dialler, address: &str, queue: &Receiver<Envelope>) {
    let (mut line, mut redial_at, mut complaint) = (None, Instant::now(), None);
    for envelope in queue {
        if line.is_none() && Instant::now() < redial_at {
            continue;
        }
        let request = Request::Raft(codec::encode(&envelope).into());
        let open = line.take().map_or_else(|| dialler.dial(address), Ok).map_err(Into::into);
        match open.and_then(|mut open| send(&mut open, &request).map(|()| open)) {
            Ok(open) => {
                complaint.take().inspect(|_| tracing::info!("the controller at {address} is back"));
                line = Some(open);
            }
            Err(error) => {
                redial_at = Instant::now() + REDIAL_PAUSE;
                let error = error.to_string();
                if complaint.as_ref() != Some(&error) {
                    tracing::warn!("cannot reach the controller at {address}: {error}");
                }
                complaint = Some(error);
            }
        }
    }
}
