//! The opcodes that only workers send.

use std::time::Duration;

use xce_model::fault::{Fault, FaultKind};
use xce_model::host::Offer;
use xce_model::identity::Role;
use xce_model::job::{Ending, Outcome};
use xce_model::text::check_name;
use xce_model::{AttemptId, Invalid, Timestamp};
use xce_protocol::codec;
use xce_protocol::message::{Order, RefusedOrder, Relay, Reply, Report, WorkerJoin};

use super::{Action, Context, Handled};
use crate::commit::{Clock, Proposal};
use crate::state::{Command, HostConnection, Presence};

impl Context<'_> {
    pub(super) fn join_as_worker(&self, mut join: WorkerJoin) -> Handled {
        let identity = &self.peer.identity;
        let denied = |text: String| Err(FaultKind::Denied.because(text));
        if identity.role != Role::Worker {
            return denied(format!("the {} role cannot join as a worker", identity.role));
        }
        if let Some(only) = identity.name.as_ref().filter(|only| **only != join.name) {
            return denied(format!(
                "this access file serves only the host {only}; pass --name {only}"
            ));
        }
        if self.connection().is_ok() {
            return Err(FaultKind::Invalid.because("this connection has already joined"));
        }
        // Taking over another's host name would cost that host its jobs, and bring requests for
        // other users' output.
        if let (Some(bound), None) = (&identity.user, &identity.name)
            && let Some(host) = self.shared.live.read().state.hosts().by_name().get(&join.name)
            && host.offer.only_user != identity.user
        {
            let name = &join.name;
            return denied(format!("the host {name} is not {bound}'s alone; pass another --name"));
        }
        self.check_succession(&join)?;
        check_name("host", &join.name)?;
        check_name("release", &join.release)?;
        join.offer = self.checked_offer(join.offer)?;
        Ok(Command::Join(join).into())
    }

    /// Levels keep such an order from being sent, so the worker is at fault. Its host is closed,
    /// and the jobs in the order wait for another.
    pub(super) fn take_back_order(&self, refused: &RefusedOrder) -> Handled {
        let from = self.connection()?;
        let cause =
            format!("its worker cannot read an order, and needs an upgrade: {}", refused.cause);
        let mut reports = vec![Report::Fault { cause: cause.as_str().into() }];
        match codec::decode_strict(&refused.order) {
            Ok(Order::Start { attempts, .. }) => {
                let outcome = Outcome::bare(Ending::HostFault(cause), Timestamp::now());
                let end = |(attempt, _)| Report::Ended { attempt, outcome: outcome.clone() };
                reports.extend(attempts.into_iter().map(end));
            }
            Ok(Order::Prefetch { job_launch, indexes, .. }) => {
                reports.push(Report::Returned { job: job_launch.job, indexes });
            }
            Ok(
                Order::Read { relay, .. }
                | Order::Write { relay, .. }
                | Order::StepRequest { relay, .. },
            ) => {
                let text = format!("{} refused: {cause}", from.host);
                self.relayed(Relay { relay, result: Err(FaultKind::Unsupported.because(text)) })?;
            }
            _ => {}
        }
        Ok(Command::Reports { from, reports }.into())
    }

    /// Fails the attempts in an order that cannot be sent. They would otherwise hold their resources for
    /// ever, with no process.
    pub(super) fn fail_order(&self, order: Order, cause: &Invalid) {
        let Ok(from) = self.connection() else { return };
        tracing::error!("cannot send an order to {}: {cause}", from.host);
        let attempts: Vec<_> = match order {
            Order::Start { attempts, .. } => attempts.into_iter().map(|(id, _)| id).collect(),
            Order::Prefetch { job_launch, indexes, .. } => {
                let first = |index| AttemptId { job: job_launch.job, index, number: 1, member: 0 };
                indexes.into_iter().map(first).collect()
            }
            _ => return,
        };
        let ending = Ending::LaunchFailed(format!("it cannot be sent to its worker: {cause}"));
        let outcome = Outcome::bare(ending, Timestamp::now());
        let end = |attempt| Report::Ended { attempt, outcome: outcome.clone() };
        let reports = attempts.into_iter().map(end).collect();
        self.propose(Proposal::Command(Command::Reports { from, reports }), None);
    }

    /// Another machine that takes a host's name proves nothing about the first, whose jobs may be
    /// running still. So it must wait until they have been given up.
    fn check_succession(&self, join: &WorkerJoin) -> Result<(), Fault> {
        let state = &self.shared.live.read().state;
        let Some(host) = state.hosts().get(&join.name) else { return Ok(()) };
        let (old, new) = (host.incarnation, join.incarnation);
        let is_elsewhere = old.folder != new.folder && old.boot != new.boot;
        if is_elsewhere
            && host.presence == Presence::Silent
            && !state.members_on(&join.name).is_empty()
        {
            let silence = host.describe_silence(&state.conf().timing, None);
            return Err(
                FaultKind::Again.because(format!("another machine named {} {silence}", join.name))
            );
        }
        Ok(())
    }

    pub(super) fn renew_lease(&self, left: Option<Duration>) -> Handled {
        let from = self.connection()?;
        let (lease, command) =
            self.shared.live.read().renew_lease(from, left, Clock::read().uptime)?;
        if let Some(command) = command {
            self.propose(Proposal::Command(command), None);
        }
        Ok(Action::Reply(lease))
    }

    pub(super) fn checked_offer(&self, mut offer: Offer) -> Result<Offer, Fault> {
        offer.check()?;
        if let Some(bound) = &self.peer.identity.user {
            if let Some(other) = offer.only_user.filter(|user| user != bound) {
                let text = format!(
                    "this access file is for the jobs of {bound}, but the worker runs as {other}"
                );
                return Err(FaultKind::Denied.because(text));
            }
            offer.only_user = Some(bound.clone());
        }
        Ok(offer)
    }

    pub(super) fn connection(&self) -> Result<HostConnection, Fault> {
        let connection = self.shared.workers.connection_of(self.peer);
        connection
            .ok_or_else(|| FaultKind::Denied.because("this connection has not joined as a worker"))
    }

    pub(super) fn relayed(&self, relay: Relay) -> Handled {
        self.shared.workers.finish_relay(self.peer, relay);
        Ok(Action::Reply(Reply::Done))
    }
}
