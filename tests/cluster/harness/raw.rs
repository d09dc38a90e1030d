//! A bare connection to the controller, for sending what no client of ours would.

use std::path::Path;
use std::time::Duration;

use xce_model::host::Offer;
use xce_protocol::message::{Answer, Hello, Incarnation, Join, Order, Reply, Request, WorkerJoin};
use xce_protocol::net::{AccessFile, Frame, FrameKind, Link, LinkError, Outgoing, tls};

use super::{Cluster, until_some};

pub struct RawLink {
    link: Link,
    poll: mio::Poll,
    last_id: u32,
}

impl RawLink {
    /// Connects, and says nothing.
    pub fn dial(access: &AccessFile) -> Self {
        let mut link =
            Link::dial(access.resolve().unwrap()[0], tls::client_config(access).unwrap()).unwrap();
        let poll = mio::Poll::new().unwrap();
        link.register(poll.registry(), mio::Token(0)).unwrap();
        Self { link, poll, last_id: 0 }
    }

    pub fn greeted(access: &Path) -> Self {
        let mut link = Self::dial(&AccessFile::read(access).unwrap());
        assert!(matches!(link.call(&Request::Hello(Hello::new(None))), Ok(Reply::Hello(_))));
        link
    }

    /// Stands in for the worker of a new host.
    pub fn joined(cluster: &Cluster, name: &str, offer: Offer) -> Self {
        cluster.ok("access issue --role worker -o workers.access --force");
        Self::joined_with(&cluster.path("workers.access"), name, offer)
    }

    pub fn joined_with(access: &Path, name: &str, offer: Offer) -> Self {
        let mut link = Self::greeted(access);
        let join = WorkerJoin {
            name: name.into(),
            session: 1,
            incarnation: Incarnation { folder: 1, boot: 1 },
            offer,
            attempts: Vec::new(),
            draining: false,
            unhealthy: None,
            release: "1".into(),
            unadopted: Vec::new(),
            sequence: 0,
        };
        link.call(&Request::Join(Join::Worker(join))).unwrap();
        link
    }

    #[track_caller]
    pub fn call(&mut self, request: &Request) -> Answer {
        self.send(request);
        self.answer().unwrap()
    }

    pub fn send(&mut self, request: &Request) {
        self.last_id += 1;
        self.send_bytes(Outgoing::request(self.last_id, request).unwrap().as_bytes());
    }

    /// A frame whose header says whatever the test likes.
    pub fn send_frame(&mut self, length: u32, version: u16, opcode: u16, body: &[u8]) {
        self.last_id += 1;
        let header = [
            &length.to_le_bytes()[..],
            &version.to_le_bytes(),
            &opcode.to_le_bytes(),
            &self.last_id.to_le_bytes(),
        ];
        self.send_bytes(&[&header.concat(), body].concat());
    }

    /// Whatever cannot be written at once leaves while an answer is awaited.
    fn send_bytes(&mut self, bytes: &[u8]) {
        self.link.send_bytes(bytes);
        let _ = self.link.flush();
    }

    /// Waits until the kernel has all that was sent, or the connection is closed.
    pub fn drain(&mut self) {
        super::until("all is sent", || self.link.flush().is_err() || self.link.is_flushed());
    }

    pub fn is_closed(&mut self) -> bool {
        self.link.receive().is_err()
    }

    /// The next answer. Orders are passed over.
    #[track_caller]
    pub fn answer(&mut self) -> Result<Answer, LinkError> {
        loop {
            let frame =
                until_some("the controller says something", || self.try_receive().transpose())?;
            if frame.kind == FrameKind::Answer {
                return Ok(frame.answer().unwrap());
            }
        }
    }

    /// The bytes of the next order for which `is_wanted` holds.
    #[track_caller]
    pub fn order_that(&mut self, mut is_wanted: impl FnMut(&Order) -> bool) -> Vec<u8> {
        until_some("the controller sends the order", || {
            let frame = self.try_receive().unwrap().filter(|it| it.kind == FrameKind::Order)?;
            is_wanted(&frame.order().unwrap()).then_some(frame.body)
        })
    }

    fn try_receive(&mut self) -> Result<Option<Frame>, LinkError> {
        for _ in 0..10 {
            if let Some(frame) = self.link.receive()? {
                return Ok(Some(frame));
            }
            self.link.flush()?;
            self.poll.poll(&mut mio::Events::with_capacity(4), Some(Duration::from_millis(100)))?;
        }
        Ok(None)
    }
}
