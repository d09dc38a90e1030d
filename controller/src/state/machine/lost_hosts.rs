//! Giving up the members on a host: once their leases have surely ended, or on proof of its death.

use std::time::Duration;

use xce_model::cluster::Timing;
use xce_model::fault::Fault;
use xce_model::job::{Ending, Outcome, StopCause};
use xce_protocol::message::Action;

use super::State;
use crate::state::cluster::Rule;
use crate::state::hosts::{HostConnection, Presence};

impl State {
    /// The own wait of each job on the host, or `None` for one that goes by the cluster's.
    pub fn own_waits_on(&self, name: &str) -> impl Iterator<Item = Option<Duration>> {
        let host = self.allocations().host(name).into_iter();
        let shapes = host.flat_map(|host| {
            let running = host.allocations.values().map(|it| &it.shape);
            running.chain(host.prefetch.as_ref().map(|queue| &queue.shape))
        });
        shapes.map(|shape| shape.host_lost_after)
    }

    /// The host has been silent for the cluster's `host_lost_after`.
    pub(super) fn lose_host(&mut self, from: &HostConnection) -> Result<(), Fault> {
        if self.hosts.current(from)?.presence == Presence::Silent {
            self.give_up_if(&from.host, Duration::ZERO, |own_wait| own_wait.is_none());
        }
        Ok(())
    }

    pub(super) fn end_own_leases(
        &mut self,
        from: &HostConnection,
        time: Duration,
    ) -> Result<(), Fault> {
        self.hosts.disconnect(from, &mut self.out)?;
        if self.hosts.current(from)?.lost_after < Timing::NEVER {
            self.give_up_if(&from.host, time, |own_wait| own_wait.is_some_and(|wait| wait <= time));
        }
        Ok(())
    }

    pub(super) fn fence(&mut self, from: &HostConnection) -> Result<(), Fault> {
        self.hosts.disconnect(from, &mut self.out)?;
        self.give_up_dead_host(&from.host);
        Ok(())
    }

    /// A host that seems connected may have died a moment ago, or may be alive. So its worker is
    /// told to kill everything, and the leader fences the host if no answer comes at once.
    pub(super) fn declare_down(&mut self, name: &str, reason: Option<String>) {
        self.hosts.declare_down(name, reason, &mut self.out);
        if self.hosts.get(name).is_none_or(|host| host.presence != Presence::Connected) {
            return self.give_up_dead_host(name);
        }
        for id in self.members_on(name) {
            self.out.act(name, id, Action::Stop(StopCause::Superseded));
        }
    }

    fn give_up_dead_host(&mut self, name: &str) {
        self.give_up_members(name);
        self.hosts.forget_strays(name);
    }

    /// Ends every member on the host as lost. Prefetched elements may have started, so they are
    /// lost too.
    pub(super) fn give_up_members(&mut self, name: &str) {
        self.give_up_if(name, Duration::ZERO, |_| true);
    }

    /// Gives up the members for whose own wait `is_over` holds. The host is known to have been
    /// silent for `silent_for`, and may have been for longer.
    fn give_up_if(
        &mut self,
        name: &str,
        silent_for: Duration,
        is_over: impl Fn(Option<Duration>) -> bool,
    ) {
        let silent = self.hosts.get(name).filter(|host| host.presence == Presence::Silent);
        let failed_at =
            silent.map_or(self.out.now, |host| host.since).min(self.out.now - silent_for);
        for id in self.members_on(name) {
            let Some(shape) = self.jobs.attempt(id).map(|it| &it.shape) else { continue };
            if !is_over(shape.host_lost_after) {
                continue;
            }
            if !shape.requeueable && self.cluster.follows(Rule::LostHostOverrulesRequeue) {
                self.hosts.add_stray(name, id);
            }
            self.note_interruption(id, failed_at);
            self.end_member(id, Outcome::bare(Ending::HostLost, self.out.now));
        }
    }
}
