//! The autoscaler, which grows the cluster when jobs wait. On the leader it polls the state, logs
//! what should happen next, and runs a command only for what the log already has.

mod backend;
mod plan;
mod script;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use xce_model::Timestamp;
use xce_model::identity::Role;
use xce_model::provision::{Backend, ProvisionerConf};
use xce_model::units::Span;
use xce_protocol::net::{Credential, Identity, Validity};

use crate::commit::{Clock, LiveState, Proposal};
use crate::shared::Shared;
use crate::state::{Command, Presence, Provision, ProvisionChange, ProvisionStage};
use backend::{COMMAND_LIMIT, Instance};

/// The pauses between polls: after a change, with provisioners, and without any.
const BUSY_PAUSE: Duration = Duration::from_millis(5);
const PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
const STOP_TRIES: u32 = 5;

/// The body of the autoscaler's thread.
pub fn run(shared: &Arc<Shared>) {
    let mut autoscaler: Option<Autoscaler> = None;
    loop {
        let live = shared.live.read();
        let (state, uptime) = (&live.state, Clock::read().uptime);
        let has_work =
            !state.conf().provisioners.is_empty() || !state.cluster().provisions.by_host.is_empty();
        let mut changes = Vec::new();
        if let Some(term) = live.role.sure_term(uptime).filter(|_| has_work) {
            if autoscaler.as_ref().is_some_and(|autoscaler| autoscaler.term != term) {
                autoscaler = None;
            }
            let autoscaler = autoscaler.get_or_insert_with(|| Autoscaler::new(shared, &live, term));
            changes = autoscaler.poll(&live, uptime);
        }
        // The lock goes first, since proposing may wait for the commit thread, which needs it.
        drop(live);
        let pause = if !changes.is_empty() {
            BUSY_PAUSE
        } else if has_work {
            PAUSE
        } else {
            IDLE_PAUSE
        };
        if let Some(autoscaler) = &autoscaler {
            for change in changes {
                shared.propose(
                    Proposal::Command(Command::Provision(change)),
                    None,
                    autoscaler.term,
                );
            }
        }
        std::thread::sleep(pause);
    }
}

/// All that a leader knows of provisioned workers beyond the state. A new term starts afresh.
struct Autoscaler {
    shared: Arc<Shared>,
    term: u64,
    /// Requests up to this number are an earlier leader's, which may have carried them out.
    inherited: u64,
    watches: BTreeMap<String, Watch>,
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    /// The uptime at which each provisioner next asks Slurm, or `Duration::MAX` while it is asking.
    next_checks: BTreeMap<String, Duration>,
}

/// What the leader knows of one provisioned worker. The times are uptimes.
#[derive(Default)]
struct Watch {
    first_seen: Duration,
    was_launched: bool,
    /// A start or stop command is running for the worker.
    is_busy: bool,
    /// Since when the worker has been silent, or has been on its way with no job waiting for it.
    useless_since: Option<Duration>,
    failed_stops: u32,
    next_stop: Duration,
}

enum Outcome {
    Started(String, Result<(), String>),
    Stopped(String, Result<(), String>),
    /// A provisioner's workers, each with the end of its log if Slurm no longer has its job.
    Checked(String, Vec<(String, Option<String>)>),
}

impl Autoscaler {
    fn new(shared: &Arc<Shared>, live: &LiveState, term: u64) -> Self {
        Self {
            shared: shared.clone(),
            term,
            inherited: live.state.cluster().provisions.last_number,
            watches: BTreeMap::new(),
            outcomes: crossbeam_channel::unbounded(),
            next_checks: BTreeMap::new(),
        }
    }

    fn poll(&mut self, live: &LiveState, uptime: Duration) -> Vec<ProvisionChange> {
        // Waiting for a pass to end would keep the state locked, and so hold every commit up.
        let Some(scheduler) = live.scheduler.try_write() else { return Vec::new() };
        let state = &live.state;
        let provisions = &state.cluster().provisions;
        self.watches.retain(|host, _| provisions.by_host.contains_key(host));
        let mut changes = Vec::new();
        while let Ok(outcome) = self.outcomes.1.try_recv() {
            self.take(outcome, live, uptime, &mut changes);
        }
        let mut plan = plan::plan(
            state,
            &scheduler,
            |number| number > self.inherited,
            live.now(Clock::read()),
        );
        drop(scheduler);
        let number = provisions.last_number + 1;
        changes.extend(plan.next.map(|group| ProvisionChange::Request { number, group }));

        changes.extend(plan.to_retire.map(|host| ProvisionChange::Retire { host }));

        // The oldest requests are likely to be met first, so they are the ones that count as
        // wanted.
        let mut by_age: Vec<_> = provisions.by_host.iter().collect();
        by_age.sort_by_key(|(_, provision)| provision.number);
        for (host, provision) in by_age {
            let is_wanted = provision.is_coming() && {
                let left = plan.wanted.entry(provision.group.clone()).or_default();
                std::mem::replace(left, left.saturating_sub(1)) > 0
            };
            changes.extend(self.advance(live, host, provision, is_wanted, uptime));
        }
        for conf in state.conf().provisioners.iter() {
            self.check_slurm(live, conf, uptime);
        }
        changes
    }

    /// Takes one worker a step further, if anything is due.
    fn advance(
        &mut self,
        live: &LiveState,
        host: &str,
        provision: &Provision,
        is_wanted: bool,
        uptime: Duration,
    ) -> Option<ProvisionChange> {
        let state = &live.state;
        let stop = |failure| Some(give_up(host, failure));
        let release = || Some(ProvisionChange::Release { host: host.into() });
        let fresh = || Watch { first_seen: uptime, ..Watch::default() };
        let watch = self.watches.entry(host.into()).or_insert_with(fresh);
        let Some(conf) = state.conf().provisioner(&provision.group.provisioner) else {
            tracing::warn!("the provisioner of {host} has been removed, and will not stop it");
            return release();
        };
        let presence = state.hosts().get(host).map_or(Presence::Gone, |host| host.presence);
        let is_useless =
            if provision.is_coming() { !is_wanted } else { presence == Presence::Silent };
        watch.useless_since = is_useless.then(|| watch.useless_since.unwrap_or(uptime));
        let useless_for = watch.useless_since.map(|since| uptime - since);
        let lost_after =
            state.hosts().get(host).and_then(|it| it.given_up_after(&state.conf().timing));
        let overdue = conf.start_timeout.filter(|&limit| uptime >= watch.first_seen + limit);
        match provision.stage {
            _ if watch.is_busy => None,
            ProvisionStage::Requested
                if provision.number > self.inherited && !watch.was_launched =>
            {
                (watch.was_launched, watch.is_busy) = (true, true);
                self.start(live, self.instance(conf, host, provision));
                None
            }
            ProvisionStage::Requested | ProvisionStage::Started => match overdue {
                Some(limit) => stop(Some(format!("{host} did not join within {}", Span(limit)))),
                None if useless_for >= Some(conf.idle_timeout) => stop(None),
                None => None,
            },
            ProvisionStage::Joined => match (presence, &conf.backend) {
                // The worker's Slurm job ends with the worker.
                (Presence::Gone, Backend::Slurm { .. }) => release(),
                (Presence::Gone, Backend::Commands { .. }) => stop(None),
                _ if lost_after.is_some() && useless_for >= lost_after => {
                    stop(Some(format!("{host} fell silent")))
                }
                _ => None,
            },
            ProvisionStage::Stopping if uptime < watch.next_stop => None,
            ProvisionStage::Stopping => {
                watch.is_busy = true;
                let instance = self.instance(conf, host, provision);
                self.in_background(move || {
                    Outcome::Stopped(instance.host.clone(), instance.stop())
                });
                None
            }
        }
    }

    fn take(
        &mut self,
        outcome: Outcome,
        live: &LiveState,
        uptime: Duration,
        changes: &mut Vec<ProvisionChange>,
    ) {
        let state = &live.state;
        let provision = |host: &str| state.cluster().provisions.by_host.get(host);
        match outcome {
            Outcome::Started(host, result) => {
                self.watches.entry(host.clone()).and_modify(|watch| watch.is_busy = false);
                changes.push(match result {
                    Ok(()) => ProvisionChange::Started { host },
                    Err(cause) => give_up(&host, Some(cause)),
                });
            }
            Outcome::Stopped(host, Ok(())) => changes.push(ProvisionChange::Release { host }),
            Outcome::Stopped(host, Err(cause)) => {
                let Some(watch) = self.watches.get_mut(&host) else { return };
                watch.failed_stops += 1;
                if watch.failed_stops == STOP_TRIES {
                    tracing::error!("{host} may still be running, and is given up: {cause}");
                    return changes.push(ProvisionChange::Release { host });
                }
                tracing::warn!("cannot stop {host}: {cause}");
                let conf =
                    provision(&host).and_then(|it| state.conf().provisioner(&it.group.provisioner));
                let delay = conf.map(|conf| conf.retry_delay).unwrap_or_default();
                (watch.is_busy, watch.next_stop) = (false, uptime + delay * watch.failed_stops);
            }
            Outcome::Checked(provisioner, workers) => {
                if let Some(Backend::Slurm { check_interval, .. }) =
                    state.conf().provisioner(&provisioner).map(|conf| &conf.backend)
                {
                    self.next_checks.insert(provisioner, uptime + *check_interval);
                } else {
                    self.next_checks.remove(&provisioner);
                }
                for (host, log_tail) in workers {
                    let has_left =
                        state.hosts().get(&host).is_some_and(|it| it.presence == Presence::Gone);
                    match (provision(&host).map(|provision| provision.stage), log_tail) {
                        (Some(ProvisionStage::Requested), None) => {
                            changes.push(ProvisionChange::Started { host })
                        }
                        (
                            Some(
                                ProvisionStage::Requested
                                | ProvisionStage::Started
                                | ProvisionStage::Joined,
                            ),
                            Some(words),
                        ) if !has_left => {
                            let cause = format!("the Slurm job of {host} has ended{words}");
                            changes.push(give_up(&host, Some(cause)));
                        }
                        _ => {}
                    }
                }
            }
        }
    }

    fn start(&self, live: &LiveState, instance: Instance) {
        let state = &live.state;
        let (shared, kill_grace) = (self.shared.clone(), state.conf().timing.kill_grace);
        let (controllers, lifetime) =
            (state.cluster().members().addresses(), state.conf().users.credential_lifetime.0);
        tracing::info!("starting {} for the jobs of {}", instance.host, instance.user);
        self.in_background(move || {
            let (name, user) = (Some(instance.host.clone()), Some(instance.user.clone()));
            let identity = Identity { name, user, ..Identity::of_role(Role::Worker) };
            let prepare = || {
                let (id, life) = (shared.new_id(), Validity::Renewed(Timestamp::now() + lifetime));
                let access = shared
                    .keyring()
                    .authority
                    .grant(&Credential { id, identity, life, issuers: Vec::new() }, controllers)?;
                anyhow::Ok((
                    access.to_text(),
                    crate::site_programs::program_folder()?.join("xce-worker"),
                ))
            };
            let prepared = prepare().map_err(|error| format!("{error:#}"));
            let result =
                prepared.and_then(|(access, program)| instance.start(&access, program, kill_grace));
            Outcome::Started(instance.host, result)
        });
    }

    /// Asks Slurm about the workers that should be there and are not connected.
    fn check_slurm(&mut self, live: &LiveState, conf: &ProvisionerConf, uptime: Duration) {
        let is_due = self.next_checks.get(&conf.name).is_none_or(|&next| next <= uptime);
        if !is_due || !matches!(conf.backend, Backend::Slurm { .. }) {
            return;
        }
        let (state, now) = (&live.state, live.now(Clock::read()));
        let is_in_doubt = |(host, provision): &(&String, &Provision)| match provision.stage {
            _ if provision.group.provisioner != conf.name => false,
            // A killed leader's sbatch may still be at work.
            ProvisionStage::Requested => {
                provision.number <= self.inherited && now > provision.requested_at + COMMAND_LIMIT
            }
            ProvisionStage::Started => true,
            ProvisionStage::Joined => {
                state.hosts().get(host).is_some_and(|it| it.presence == Presence::Silent)
            }
            ProvisionStage::Stopping => false,
        };
        let in_doubt = state.cluster().provisions.by_host.iter().filter(is_in_doubt);
        let instances: Vec<_> = in_doubt.map(|(host, it)| self.instance(conf, host, it)).collect();
        if instances.is_empty() {
            return;
        }
        let name = conf.name.clone();
        self.next_checks.insert(name.clone(), Duration::MAX);
        self.in_background(move || {
            let listed =
                backend::listed_in_slurm(&instances).inspect_err(|cause| tracing::warn!("{cause}"));
            let fate = |instance: &Instance| {
                let is_missing = !listed.as_ref().ok()?.contains(&instance.host);
                Some((instance.host.clone(), is_missing.then(|| instance.log_tail())))
            };
            Outcome::Checked(name, instances.iter().filter_map(fate).collect())
        });
    }

    fn instance(&self, conf: &ProvisionerConf, host: &str, provision: &Provision) -> Instance {
        let (cluster, user) =
            (self.shared.keyring().authority.cluster_id(), provision.group.user.clone());
        let folder = self.shared.reloader.folder().into();
        Instance { conf: conf.clone(), cluster, host: host.into(), user, folder }
    }

    fn in_background(&self, work: impl FnOnce() -> Outcome + Send + 'static) {
        let outcomes = self.outcomes.0.clone();
        if let Err(error) = crate::spawn("provision", move || {
            let _ = outcomes.send(work());
        }) {
            let _ = self.shared.daemon.send(crate::shared::Event::Failed(error.into()));
        }
    }
}

fn give_up(host: &str, failure: Option<String>) -> ProvisionChange {
    if let Some(cause) = &failure {
        tracing::warn!("giving up {host}: {cause}");
    }
    ProvisionChange::Stop { host: host.into(), failure }
}
