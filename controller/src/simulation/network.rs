//! The network. Between controllers, messages are late, lost or out of order. Workers and clients
//! have links, which keep their order, stall while the way is cut, and break.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use xce_protocol::codec;
use xce_protocol::message::{Answer, Order, Request};

use super::{Event, Fault, Node, Simulation};
use crate::commit::Input;
use crate::replica::Envelope;

const RETRANSMISSION: Duration = Duration::from_millis(200);
const TIMEOUT_POLL: Duration = Duration::from_millis(250);

pub type LinkId = u64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum End {
    Dialler,
    Controller,
}

#[derive(Debug)]
pub enum Packet {
    Request(u32, Box<Request>),
    Answer(u32, Answer),
    Order(Order),
    Closed,
}

struct Link {
    dialler: Node,
    controller: usize,
    /// The life of the controller's process when the link was dialled, if it had a process.
    life: u32,
    /// The packets on their way, by the [`End`] that they go to.
    packets: [VecDeque<Packet>; 2],
    is_open: [bool; 2],
    moved_at: Duration,
}

#[derive(Default)]
pub struct Network {
    cuts: BTreeSet<(Node, Node)>,
    links: BTreeMap<LinkId, Link>,
    last_link: LinkId,
}

impl Network {
    pub fn cut(&mut self, from: Node, to: Node) {
        self.cuts.insert((from, to));
    }

    pub fn mend(&mut self, from: Node, to: Node) {
        self.cuts.remove(&(from, to));
    }

    pub fn mend_all(&mut self) {
        self.cuts.clear();
    }

    pub fn connects(&self, one: Node, other: Node) -> bool {
        !self.cuts.contains(&(one, other)) && !self.cuts.contains(&(other, one))
    }

    pub fn links(&self) -> Vec<LinkId> {
        self.links.keys().copied().collect()
    }
}

impl Simulation {
    pub fn post_envelope(&mut self, from: usize, to: usize, envelope: &Envelope) {
        if !self.is_calm && self.faults.contains(&Fault::Loss) && self.one_in(20) {
            return;
        }
        let envelope = codec::decode(&codec::encode(envelope)).unwrap();
        let delay = self.latency(2, 1500, Fault::Delay);
        self.after(delay, Event::Envelope { from, to, envelope });
    }

    pub fn deliver_envelope(&mut self, from: usize, to: usize, envelope: Box<Envelope>) {
        if !self.network.cuts.contains(&(Node::Controller(from), Node::Controller(to))) {
            self.take_from_peer(to, Input::Envelope(envelope));
        }
    }

    /// The other controllers see this one's connections close, whether or not it still runs.
    pub fn hang_up_on_peers(&mut self, from: usize) {
        for to in (0..self.controllers.len()).filter(|&to| to != from) {
            let delay = self.latency(2, 1500, Fault::Delay);
            self.after(delay, Event::HangUp(to));
        }
    }

    pub fn dial(&mut self, dialler: Node, controller: usize) -> LinkId {
        self.network.last_link += 1;
        let (id, life) = (self.network.last_link, self.controllers[controller].life);
        let (packets, is_open, moved_at) = (Default::default(), [true; 2], self.now);
        self.network
            .links
            .insert(id, Link { dialler, controller, life, packets, is_open, moved_at });
        id
    }

    pub fn send(&mut self, id: LinkId, to: End, packet: Packet) {
        let Some(link) = self.network.links.get_mut(&id) else { return };
        link.packets[to as usize].push_back(packet);
        if link.packets[to as usize].len() == 1 {
            let delay = self.latency(2, 1500, Fault::Delay);
            self.after(delay, Event::Carry(id, to));
        }
    }

    /// Closes one end, which hears nothing more. The other end still gets the packets on their way.
    pub fn hang_up(&mut self, id: LinkId, by: End) {
        let Some(link) = self.network.links.get_mut(&id) else { return };
        link.is_open[by as usize] = false;
        let other = if by == End::Dialler { End::Controller } else { End::Dialler };
        self.send(id, other, Packet::Closed);
    }

    /// Breaks the link, and loses the packets on their way.
    pub fn break_link(&mut self, id: LinkId) {
        for end in [End::Dialler, End::Controller] {
            self.network.links.get_mut(&id).unwrap().packets[end as usize].clear();
            self.send(id, end, Packet::Closed);
        }
    }

    fn is_blocked(&self, link: &Link) -> bool {
        !self.network.connects(link.dialler, Node::Controller(link.controller))
            || self.controllers[link.controller].is_mute(self.now)
    }

    pub fn carry(&mut self, id: LinkId, to: End) {
        let Some(link) = self.network.links.get(&id) else { return };
        let (dialler, controller, life) = (link.dialler, link.controller, link.life);
        // What a controller has sent arrives even if it has stopped since.
        let is_cut = !self.network.connects(dialler, Node::Controller(controller));
        if is_cut || (to == End::Controller && self.is_blocked(link)) {
            return self.after(RETRANSMISSION, Event::Carry(id, to));
        }
        let packets =
            std::mem::take(&mut self.network.links.get_mut(&id).unwrap().packets[to as usize]);
        for packet in packets {
            let is_open = &mut self.network.links.get_mut(&id).unwrap().is_open[to as usize];
            if !std::mem::replace(is_open, *is_open && !matches!(packet, Packet::Closed)) {
                break;
            }
            match to {
                End::Controller => self.serve(controller, life, id, packet),
                End::Dialler => self.tell_dialler(dialler, id, packet),
            }
        }
    }

    fn tell_dialler(&mut self, dialler: Node, link: LinkId, packet: Packet) {
        match dialler {
            Node::Worker(number) => self.tell_worker(number, link, packet),
            Node::Client(number) => self.tell_client(number, link, packet),
            Node::Controller(_) => unreachable!("controllers send envelopes"),
        }
    }

    /// Stands in for heartbeats: each end gives a link up once nothing could pass for long enough.
    pub fn time_out_links(&mut self) {
        self.after(TIMEOUT_POLL, Event::Timeouts);
        self.network.links.retain(|_, link| link.is_open != [false; 2]);
        for id in self.network.links() {
            let link = &self.network.links[&id];
            let (dialler, controller, life) = (link.dialler, link.controller, link.life);
            let is_blocked = self.is_blocked(link);
            let is_orphan = !self.controllers[controller].has_life(life);
            let is_mute = self.controllers[controller].is_mute(self.now);
            let link = self.network.links.get_mut(&id).unwrap();
            link.moved_at = if is_blocked { link.moved_at } else { self.now };
            let limit = Duration::from_secs(if matches!(dialler, Node::Worker(_)) { 6 } else { 2 });
            let is_dead = self.now > link.moved_at + limit || (is_orphan && !is_blocked);
            if is_dead && link.is_open[End::Dialler as usize] {
                self.hang_up(id, End::Dialler);
                self.tell_dialler(dialler, id, Packet::Closed);
            }
            let is_open = &mut self.network.links.get_mut(&id).unwrap().is_open;
            if is_dead && !is_mute && std::mem::take(&mut is_open[End::Controller as usize]) {
                self.serve(controller, life, id, Packet::Closed);
            }
        }
    }
}
