//! The daemon's dealings with the controller.

use anyhow::anyhow;
use xce_model::Timestamp;
use xce_model::cluster::Timing;
use xce_model::fault::FaultKind;
use xce_model::job::paths::Destination;
use xce_model::text::printable;
use xce_protocol::message::{
    Incarnation, Order, RELEASE, Redirect, Request, Update, Welcome, WorkerJoin,
};
use xce_protocol::net::Amendment;

use super::output::{self, Read};
use super::uplink::{Breach, Event, Route};
use super::{Daemon, Done, LINK, runtime};
use crate::attempts::Urgency;
use crate::channel::Command;
use crate::state_folder::Controllers;

impl Daemon {
    /// No work is taken before the health check has run, or while another cluster's is dying.
    pub(super) fn may_dial(&self) -> bool {
        self.upkeep.has_checked_health && !self.is_disowning && self.failure.is_none()
    }

    pub(super) fn redial_if_due(&mut self) {
        if self.is_disowning {
            self.journal.acknowledge(&self.attempts.discard_reports());
            self.is_disowning = !self.attempts.is_idle();
        }
        if self.may_dial() && self.uplink.poll_redial(self.now) {
            let path = self.config.access.clone();
            let (known, leader) = (self.identity.controllers.clone(), self.uplink.leader.take());
            let find = move || Route::find(&path, &known, leader.as_deref());
            self.chores.run(move || Done::Route(find().map(Box::new)));
        }
    }

    pub(super) fn dial(&mut self, route: Route) {
        let join = WorkerJoin {
            name: self.config.name.clone(),
            session: self.session,
            incarnation: Incarnation { folder: self.identity.folder, boot: self.site.state.boot },
            offer: self.offer.clone(),
            attempts: self.attempts.handle_join(),
            draining: self.attempts.is_draining_unasked(),
            unhealthy: self.attempts.health_failure().cloned(),
            release: RELEASE.into(),
        };
        self.is_offer_new = false;
        let dialled = self.uplink.dial(&route, join, (self.poll.registry(), LINK), self.now);
        self.access = route.access;
        dialled.unwrap_or_else(|breach| self.hang_up(breach));
    }

    pub(super) fn hear_controller(&mut self) {
        if let Err(breach) = self.receive_all() {
            self.hang_up(breach);
        }
    }

    fn receive_all(&mut self) -> Result<(), Breach> {
        while let Some(event) = self.uplink.receive(self.now)? {
            match event {
                Event::Timing(timing) => self.set_timing(timing),
                Event::Controllers(learned) => self.learn_controllers(learned),
                Event::Renewed(certificate) => self.keep_renewal(certificate),
                Event::Welcome(welcome) => self.accept(welcome)?,
                Event::Order(order) => self.obey(order),
                Event::Unreadable(refused) => {
                    tracing::error!("refusing an order that cannot be read: {}", refused.cause);
                    self.uplink.tell(&Request::Refuse(refused), self.now);
                }
                Event::Acknowledged(id) => {
                    self.journal.acknowledge(&self.attempts.handle_acknowledged(id));
                }
            }
        }
        Ok(())
    }

    fn learn_controllers(&mut self, learned: Vec<String>) {
        if self.access.controllers_with(&learned) != self.access.controllers {
            let (access, path, all) =
                (self.access.clone(), self.config.access.clone(), learned.clone());
            self.chores.run(move || {
                // The state folder remembers them too, for a file that is not ours to change.
                let _ = access.amend(&path, Amendment::Controllers(all));
                Done::Nothing
            });
        }
        let known = Controllers { learned, in_file: self.access.controllers.clone() };
        if known != self.identity.controllers {
            self.identity.controllers = known;
            self.save_identity();
            self.mend_runtime();
        }
    }

    fn keep_renewal(&mut self, certificate: String) {
        let (access, path) = (self.access.clone(), self.config.access.clone());
        self.chores.run(move || {
            if let Err(error) = access.amend(&path, Amendment::Certificate(certificate)) {
                tracing::warn!("cannot renew {}, which will expire: {error}", path.display());
            }
            Done::Nothing
        });
    }

    fn save_identity(&self) {
        self.site.state.save(&self.identity).unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }

    fn accept(&mut self, welcome: Welcome) -> Result<(), Breach> {
        let fence = welcome.fence;
        match self.identity.fence {
            Some(last) if last.cluster != fence.cluster && !self.attempts.holds_nothing() => {
                self.is_disowning = true;
                self.attempts.handle_foreign_cluster(Timestamp::now());
                let why = "it leads another cluster, so the last cluster's jobs are being killed";
                return Err(Breach::Passing(why.into()));
            }
            Some(last) if last.cluster != fence.cluster => output::remove_spools(&self.site.state),
            Some(last) if fence.is_behind(last) => {
                return Err(Breach::Passing("a newer controller has taken its place".into()));
            }
            _ => {}
        }
        if self.identity.fence.replace(fence) != Some(fence) {
            self.save_identity();
        }
        self.job_access = Some(runtime::job_access(&self.access, welcome));
        self.mend_runtime();
        self.complaint = None;
        let (name, offer, address) = (&self.config.name, &self.offer, self.controller_address());
        match std::mem::replace(&mut self.has_joined, true) {
            true => tracing::info!("worker {name} is back with the controller at {address}"),
            false => tracing::info!(
                "worker {name} joined the controller at {address} with {} CPU(s), {} of memory \
                 and {} GPU(s)",
                offer.cpus,
                offer.mem,
                offer.gpus.len()
            ),
        }
        Ok(())
    }

    fn obey(&mut self, order: Order) {
        if let Order::Start { .. } = order {
            self.mend_runtime();
        }
        let Some(order) = self.attempts.handle_order(order, Timestamp::now()) else { return };
        match order {
            Order::Start { .. }
            | Order::Prefetch { .. }
            | Order::RevokePrefetch
            | Order::Act { .. } => {}
            Order::Drain(drain) => {
                let was_draining = self.attempts.is_draining();
                self.attempts.handle_drain_order(drain);
                match (was_draining, self.attempts.is_draining()) {
                    (false, true) => tracing::info!(
                        "the controller is draining this host: leaving once no job runs"
                    ),
                    (true, false) => tracing::info!("the drain is called off"),
                    _ => {}
                }
                self.idle_since = None;
            }
            Order::ResendOffer => self.is_offer_new = true,
            Order::Timing(timing) => self.set_timing(timing),
            Order::Read { relay, source, cursor, wait } => {
                let read = Read { source, cursor };
                for (stream, destination, offset) in read.streams() {
                    if *destination == Destination::Client && offset > 0 {
                        self.pool.send(read.source.attempt, Command::Consumed { stream, offset });
                    }
                }
                self.relays.handle_read(relay, read, wait, self.now);
            }
            Order::Write { relay, attempt, data } => {
                self.pool.send(attempt, self.relays.handle_write(relay, attempt, data));
                if !self.attempts.is_unfinished(attempt) {
                    self.relays.handle_ended(attempt, self.now);
                }
            }
            Order::Roster { attempts, roster } => self.pass_roster(attempts, roster),
            Order::StepRequest { relay, attempt, step: set, request } => {
                self.pass_errand(relay, attempt, set, request)
            }
            Order::LiveSteps { attempt, made, live } => {
                self.pool.send(attempt, Command::LiveSteps { made, live })
            }
            Order::Abandon { relay } => {
                self.relays.handle_abandon(relay);
                self.errands.handle_abandon(relay);
            }
        }
    }

    fn set_timing(&mut self, timing: Timing) {
        self.uplink.timing = timing;
        self.site.kill_grace = timing.kill_grace;
        self.pool.broadcast(Command::KillGrace(timing.kill_grace));
    }

    /// Sends all that is due. With `at_once`, reports are not held back.
    pub(super) fn tell_controller(&mut self, at_once: bool) {
        let now = self.now;
        self.reports_due = match self.attempts.urgency().filter(|_| self.uplink.is_joined()) {
            Some(Urgency::Within(time)) if !at_once => {
                self.reports_due.into_iter().chain([now + time]).min()
            }
            urgency => urgency.map(|_| now),
        };
        if self.reports_due.take_if(|due| *due <= now).is_some() {
            self.uplink.notify(now, |id| self.attempts.poll_reports(id));
        }
        if self.uplink.is_joined() && std::mem::take(&mut self.is_offer_new) {
            self.uplink.tell(&Request::Update(Update::Offer(self.offer.clone())), now);
        }
        for answer in self.relays.poll_answers().chain(self.errands.poll_answers()) {
            self.uplink.tell(&Request::Relay(answer), now);
        }
        self.uplink.flush(now).unwrap_or_else(|breach| self.hang_up(breach));
    }

    pub(super) fn hang_up(&mut self, breach: Breach) {
        let leader = if let Breach::Redirect(said) = &breach { said.leader.clone() } else { None };
        self.uplink.hang_up(leader, self.now);
        self.relays.handle_disconnect();
        self.errands.handle_disconnect();
        let address = self.controller_address();
        let why = match breach {
            Breach::Expired if self.has_joined => self.access.expiry_notice(),
            Breach::Expired => {
                let fault = FaultKind::Denied.because(self.access.expiry_notice());
                return self.hang_up(Breach::Refused(fault));
            }
            Breach::Refused(fault) if !self.has_joined => {
                let mut remedy = format!("Check the access file {}", self.config.access.display());
                if fault.kind == FaultKind::Denied {
                    remedy += "; `xcectl access issue --role worker` makes one for a worker";
                } else if fault.kind == FaultKind::Conflict {
                    remedy = "Give this one another name with --name".into();
                    // The other worker has the host, so the controller has given these jobs up.
                    self.attempts.handle_stop(Timestamp::now());
                }
                let why = printable(fault.text);
                self.failure =
                    Some(anyhow!("cannot join the controller at {address}: {why}. {remedy}"));
                return;
            }
            Breach::Redirect(Redirect { leader: Some(_), .. }) => return,
            Breach::Redirect(Redirect { why, .. }) => why,
            Breach::Refused(fault) => fault.text,
            Breach::Passing(why) => why,
        };
        if self.complaint.as_ref() != Some(&why) && !self.attempts.has_left() {
            tracing::warn!("no controller at {address}: {}; trying again", printable(&why));
            self.complaint = Some(why);
        }
    }

    fn controller_address(&self) -> String {
        self.uplink.address.map_or_else(|| self.access.controllers.join(", "), |at| at.to_string())
    }
}
