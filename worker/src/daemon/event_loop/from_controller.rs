//! What the event loop does with the controller's messages, and what it sends to the controller.

use xce_model::cluster::Timing;
use xce_model::job::paths::Destination;
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Order, RELEASE, Relay, Request, UpdateRequest, Welcome, WorkerJoin};

use xce_protocol::net::Amendment;

use super::Daemon;
use super::background::Done;
use crate::channel::{self, Command};
use crate::daemon::controller::{Dialled, Disconnect, Incoming};
use crate::daemon::relays::output::{self, Read};
use crate::lease::uptime;

impl Daemon {
    /// The worker takes no work before its first health check, nor while it ends the jobs of another
    /// state folder or of another cluster.
    pub(super) fn may_dial(&self) -> bool {
        self.host.has_checked_health()
            && !self.awaits_predecessors
            && !self.is_changing_cluster
            && !self.shutdown.has_failed()
    }

    pub(super) fn dial_if_due(&mut self) {
        if self.is_changing_cluster {
            self.journal.acknowledge(&self.attempts.discard_reports());
            self.is_changing_cluster = !self.attempts.is_idle();
        }
        if self.may_dial()
            && let Some(dial) = self.controller.poll_dial(self.now)
        {
            self.background.run(move || Done::Dialled(Box::new(dial())));
        }
    }

    pub(super) fn join(&mut self, dialled: Dialled) {
        self.joins += 1;
        let join = WorkerJoin {
            name: self.folders.site().host.clone(),
            session: self.session,
            incarnation: self.folders.incarnation(),
            offer: self.host.offer_for_join(),
            attempts: self.attempts.handle_join(),
            draining: self.attempts.is_draining_unasked(),
            unhealthy: self.attempts.health_failure().cloned(),
            release: RELEASE.into(),
            unadopted: self.incompatible.attempts(),
            sequence: self.joins,
        };
        if let Err(reason) = self.controller.open(dialled, join, self.now) {
            self.disconnect(reason);
        }
    }

    pub(super) fn handle_controller_ready(&mut self) {
        if let Err(reason) = self.receive_all() {
            self.disconnect(reason);
        }
    }

    /// Sends the renewal of the lease, the reports, the offer and the relayed answers that are due.
    pub(super) fn send_to_controller(&mut self) {
        let now = self.now;
        // A resting worker runs nothing that needs the lease, so the renewal waits for its next heartbeat.
        if !self.controller.is_resting(now)
            && let Some(left) = self.lease.poll_renewal(uptime())
        {
            self.controller.send(&Request::RenewLease(left), now);
        }
        self.controller.send_reports(&mut self.attempts, self.shutdown.is_handing_over(), now);
        if self.controller.is_joined()
            && let Some(offer) = self.host.poll_unsent_offer()
        {
            self.controller.send(&Request::Update(UpdateRequest::Offer(offer)), now);
        }
        for answer in self.streams.poll_answers().chain(self.steps.poll_answers()) {
            self.controller.send(&Request::Relay(answer), now);
        }
        if let Err(reason) = self.controller.flush(self.attempts.holds_nothing(), now) {
            self.disconnect(reason);
        }
    }

    pub(super) fn disconnect(&mut self, reason: Disconnect) {
        self.lease.handle_disconnect();
        self.streams.handle_disconnect();
        self.steps.handle_disconnect();
        if let Some(refusal) = self.controller.close(reason, self.attempts.has_left(), self.now) {
            if refusal.is_name_taken {
                self.attempts.handle_stop(Timestamp::now());
            }
            self.shutdown.fail(refusal.error);
        }
    }

    fn receive_all(&mut self) -> Result<(), Disconnect> {
        while let Some(incoming) = self.controller.receive(self.now)? {
            match incoming {
                Incoming::Timing(timing) => self.handle_timing(timing),
                Incoming::Controllers(addresses) => self.handle_controllers(addresses),
                Incoming::Amendment(amendment) => self.handle_amendment(amendment),
                Incoming::Welcome(welcome) => self.handle_welcome(welcome)?,
                Incoming::Order(order) => self.handle_order(order),
                Incoming::Lease(Some((length, own))) => self.lease.handle_granted(length, own),
                Incoming::Lease(None) => self.lease.handle_refused(uptime()),
                Incoming::Unreadable(refused) => {
                    tracing::error!("refusing an order that cannot be read: {}", refused.cause);
                    self.controller.send(&Request::Refuse(refused), self.now);
                }
                Incoming::Acknowledged(id) => {
                    self.journal.acknowledge(&self.attempts.handle_acknowledged(id));
                }
                Incoming::Rest(_) => {}
            }
        }
        Ok(())
    }

    fn handle_timing(&mut self, timing: Timing) {
        self.controller.set_timing(timing);
        self.lease.renew_soon();
        self.folders.handle_timing(&timing);
        self.pool.broadcast(Command::KillGrace(timing.kill_grace));
    }

    fn handle_controllers(&mut self, addresses: Vec<String>) {
        let Some(dialler) = self.controller.dialler() else { return };
        self.folders.handle_controllers(addresses.clone(), dialler.access());
        if let Some(update) = dialler.handle_controllers(addresses) {
            self.background.run(move || {
                // If the file cannot be changed, the state folder still has the addresses.
                let _ = update.write();
                Done::Nothing
            });
        }
    }

    fn handle_amendment(&mut self, amendment: Amendment) {
        let Some(dialler) = self.controller.dialler() else { return };
        let has_new_ca = matches!(amendment, Amendment::NewCa(_));
        let (update, path) = (dialler.update(amendment), dialler.path().to_owned());
        self.background.run(move || match update.write() {
            Ok(()) if has_new_ca => Done::Recertified,
            Ok(()) => Done::Nothing,
            Err(error) => {
                tracing::warn!("cannot renew {}, which will stop working: {error}", path.display());
                Done::Nothing
            }
        });
    }

    /// Accepts the controller, unless a newer one has replaced it, or it leads another cluster than
    /// the one whose jobs are here.
    fn handle_welcome(&mut self, welcome: Welcome) -> Result<(), Disconnect> {
        let fence = welcome.fence;
        match self.folders.fence() {
            Some(last) if last.cluster != fence.cluster && !self.attempts.holds_nothing() => {
                self.is_changing_cluster = true;
                self.attempts.handle_foreign_cluster(Timestamp::now());
                let why = "it leads another cluster, so the last cluster's jobs are being killed";
                return Err(Disconnect::Transient(why.into()));
            }
            Some(last) if last.cluster != fence.cluster => {
                output::remove_spools(&self.folders.site().state);
            }
            Some(last) if fence.is_behind(last) => {
                return Err(Disconnect::Transient("a newer controller has taken its place".into()));
            }
            _ => {}
        }
        if let Some(dialler) = self.controller.dialler() {
            self.folders.handle_welcome(welcome, dialler.access());
        }
        self.controller.handle_joined(&self.folders.site().host, self.host.offer());
        self.lease.handle_joined(uptime());
        Ok(())
    }

    fn expect_signal_answers(&mut self, attempts: &[AttemptId]) {
        self.job_signals.handle_order(attempts);
        for &attempt in attempts.iter().filter(|&&attempt| !self.incompatible.has(attempt)) {
            if self.pool.has(attempt) {
                self.job_signals.handle_sent(attempt, self.now);
            } else if self.attempts.is_unfinished(attempt) {
                self.job_signals.refuse(attempt, "its command has not started yet", self.now);
            } else {
                self.job_signals.refuse(attempt, "it has ended", self.now);
            }
        }
    }

    fn handle_order(&mut self, order: Order) {
        self.lease.handle_order(&order);
        match &order {
            Order::Start { .. } => self.folders.repair_runtime(),
            Order::Act { attempts, action } if channel::is_signal(*action) => {
                self.expect_signal_answers(attempts);
            }
            _ => {}
        }
        let Some(order) = self.attempts.handle_order(order, Timestamp::now()) else { return };
        match order {
            // The attempt table has taken these.
            Order::Start { .. }
            | Order::Prefetch { .. }
            | Order::RevokePrefetch
            | Order::Confirm { .. }
            | Order::Act { .. } => {}
            Order::Drain(drain) => {
                // `xcectl host open` is also the word that the host's GPUs have been repaired.
                if !drain {
                    self.gpu_monitor.forget_faults();
                }
                self.shutdown.handle_drain_order(drain, &mut self.attempts);
            }
            Order::ExtendLease => self.lease.handle_extended(uptime()),
            Order::ResendOffer => self.host.resend_offer(),
            Order::Timing(timing) => self.handle_timing(timing),
            Order::Read { relay, source, cursor, wait } => {
                let read = Read { source, cursor };
                for (stream, destination, offset) in read.streams() {
                    if *destination == Destination::Client && offset > 0 {
                        self.pool.send(read.source.attempt, Command::Consumed { stream, offset });
                    }
                }
                self.streams.handle_read(relay, read, wait, self.now);
            }
            Order::Write { relay, attempt, data } => {
                self.pool.send(attempt, self.streams.handle_write(relay, attempt, data));
                if !self.attempts.is_unfinished(attempt) {
                    self.streams.handle_ended(attempt, self.now);
                }
            }
            Order::Roster { attempts, roster } => {
                for attempt in attempts.into_iter().filter(|&it| self.attempts.is_unfinished(it)) {
                    self.pool.send(attempt, self.steps.handle_roster(attempt, roster.clone()));
                }
            }
            Order::StepRequest { relay, attempt, step, request } => {
                if let Some(refusal) = self.incompatible.refusal(attempt) {
                    let answer = Request::Relay(Relay { relay, result: Err(refusal) });
                    return self.controller.send(&answer, self.now);
                }
                self.pool.send(attempt, self.steps.handle_request(relay, attempt, step, request));
                if !self.attempts.is_unfinished(attempt) {
                    self.steps.handle_ended(attempt);
                }
            }
            Order::LiveSteps { attempt, made, live } => {
                self.pool.send(attempt, Command::LiveSteps { made, live });
            }
            Order::Supervise { attempt, supervision } => {
                self.incompatible.supervise(attempt, supervision, self.now);
            }
            Order::Abandon { relay } => {
                self.streams.handle_abandon(relay);
                self.steps.handle_abandon(relay);
            }
        }
    }
}
