//! Growing the cluster when jobs wait. A leader's keeper looks at the state again and again, logs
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

use crate::commit::{Clock, Proposal, World};
use crate::ops::Shared;
use crate::state::{Command, Presence, Provision, ProvisionChange, Stage};
use backend::{Berth, COMMAND_LIMIT};

/// The pauses between looks: after a change, with provisioners, and without.
const BUSY_PAUSE: Duration = Duration::from_millis(5);
const PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
const STOP_TRIES: u32 = 5;

/// The body of the keeper's thread.
pub fn keep(shared: &Arc<Shared>) {
    let mut keeper: Option<Keeper> = None;
    loop {
        let world = shared.world.read();
        let (state, uptime) = (&world.state, Clock::read().uptime);
        let has_work =
            !state.conf().provisioners.is_empty() || !state.cluster().provisions.by_host.is_empty();
        let mut changes = Vec::new();
        if let Some(term) = world.standing.sure_term(uptime).filter(|_| has_work) {
            keeper.take_if(|keeper| keeper.term != term);
            let keeper = keeper.get_or_insert_with(|| Keeper::new(shared, &world, term));
            changes = keeper.look(&world, uptime);
        }
        // The commit thread needs the world to empty its queue.
        drop(world);
        let pause = if !changes.is_empty() {
            BUSY_PAUSE
        } else if has_work {
            PAUSE
        } else {
            IDLE_PAUSE
        };
        for (change, keeper) in changes.into_iter().zip(keeper.iter().cycle()) {
            shared.propose(Proposal::Command(Command::Provision(change)), None, keeper.term);
        }
        std::thread::sleep(pause);
    }
}

/// All that a leader knows of provisioned workers beyond the state. It lasts one term.
struct Keeper {
    shared: Arc<Shared>,
    term: u64,
    /// Requests up to this number are an earlier leader's, which may have carried them out.
    inherited: u64,
    watches: BTreeMap<String, Watch>,
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    /// When each provisioner next asks Slurm. `Duration::MAX` while it is asking.
    next_checks: BTreeMap<String, Duration>,
}

/// Its times are uptimes.
#[derive(Default)]
struct Watch {
    first_seen: Duration,
    was_launched: bool,
    /// A command is running for it.
    is_busy: bool,
    /// Since when it has been silent, or has been on its way with nothing waiting for it.
    useless_since: Option<Duration>,
    failed_stops: u32,
    next_stop: Duration,
}

enum Outcome {
    Started(String, Result<(), String>),
    Stopped(String, Result<(), String>),
    /// A provisioner's workers, each with its last words if Slurm no longer has its job.
    Checked(String, Vec<(String, Option<String>)>),
}

impl Keeper {
    fn new(shared: &Arc<Shared>, world: &World, term: u64) -> Self {
        Self {
            shared: shared.clone(),
            term,
            inherited: world.state.cluster().provisions.last_number,
            watches: BTreeMap::new(),
            outcomes: crossbeam_channel::unbounded(),
            next_checks: BTreeMap::new(),
        }
    }

    fn look(&mut self, world: &World, uptime: Duration) -> Vec<ProvisionChange> {
        let state = &world.state;
        let provisions = &state.cluster().provisions;
        self.watches.retain(|host, _| provisions.by_host.contains_key(host));
        let mut changes = Vec::new();
        while let Ok(outcome) = self.outcomes.1.try_recv() {
            self.take(outcome, world, uptime, &mut changes);
        }
        let mut plan = world.plan(|number| number > self.inherited, world.now(Clock::read()));
        let number = provisions.last_number + 1;
        changes.extend(plan.next.map(|supply| ProvisionChange::Request { number, supply }));

        changes.extend(plan.to_retire.map(|host| ProvisionChange::Retire { host }));

        // The oldest are likely to come first, so they are the ones that are wanted.
        let mut by_age: Vec<_> = provisions.by_host.iter().collect();
        by_age.sort_by_key(|(_, provision)| provision.number);
        for (host, provision) in by_age {
            let is_wanted = provision.is_coming() && {
                let left = plan.wanted.entry(provision.supply.clone()).or_default();
                std::mem::replace(left, left.saturating_sub(1)) > 0
            };
            changes.extend(self.tend(world, host, provision, is_wanted, uptime));
        }
        state.conf().provisioners.iter().for_each(|conf| self.check_slurm(world, conf, uptime));
        changes
    }

    /// Takes one worker a step further, if anything is due.
    fn tend(
        &mut self,
        world: &World,
        host: &str,
        provision: &Provision,
        is_wanted: bool,
        uptime: Duration,
    ) -> Option<ProvisionChange> {
        let state = &world.state;
        let stop = |failure| Some(give_up(host, failure));
        let release = || Some(ProvisionChange::Release { host: host.into() });
        let fresh = || Watch { first_seen: uptime, ..Watch::default() };
        let watch = self.watches.entry(host.into()).or_insert_with(fresh);
        let Some(conf) = state.conf().provisioner(&provision.supply.provisioner) else {
            tracing::warn!("the provisioner of {host} has been removed, and will not stop it");
            return release();
        };
        let presence = state.hosts().get(host).map_or(Presence::Gone, |host| host.presence);
        let is_useless =
            if provision.is_coming() { !is_wanted } else { presence == Presence::Silent };
        watch.useless_since = is_useless.then(|| watch.useless_since.unwrap_or(uptime));
        let useless_for = watch.useless_since.map(|since| uptime - since);
        let overdue = conf.start_timeout.filter(|&limit| uptime >= watch.first_seen + limit);
        match provision.stage {
            _ if watch.is_busy => None,
            Stage::Requested if provision.number > self.inherited && !watch.was_launched => {
                (watch.was_launched, watch.is_busy) = (true, true);
                self.start(world, self.berth(conf, host, provision));
                None
            }
            Stage::Requested | Stage::Started => match overdue {
                Some(limit) => stop(Some(format!("{host} did not join within {}", Span(limit)))),
                None if useless_for >= Some(conf.idle_timeout) => stop(None),
                None => None,
            },
            Stage::Joined => match (presence, &conf.backend) {
                // Its Slurm job ends with it.
                (Presence::Gone, Backend::Slurm { .. }) => release(),
                (Presence::Gone, Backend::Commands { .. }) => stop(None),
                _ if useless_for >= Some(state.conf().timing.host_lost_after) => {
                    stop(Some(format!("{host} fell silent")))
                }
                _ => None,
            },
            Stage::Stopping if uptime < watch.next_stop => None,
            Stage::Stopping => {
                watch.is_busy = true;
                let berth = self.berth(conf, host, provision);
                self.in_background(move || Outcome::Stopped(berth.host.clone(), berth.stop()));
                None
            }
        }
    }

    fn take(
        &mut self,
        outcome: Outcome,
        world: &World,
        uptime: Duration,
        changes: &mut Vec<ProvisionChange>,
    ) {
        let state = &world.state;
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
                let conf = provision(&host)
                    .and_then(|it| state.conf().provisioner(&it.supply.provisioner));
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
                for (host, last_words) in workers {
                    let has_left =
                        state.hosts().get(&host).is_some_and(|it| it.presence == Presence::Gone);
                    match (provision(&host).map(|provision| provision.stage), last_words) {
                        (Some(Stage::Requested), None) => {
                            changes.push(ProvisionChange::Started { host })
                        }
                        (Some(Stage::Requested | Stage::Started | Stage::Joined), Some(words))
                            if !has_left =>
                        {
                            let cause = format!("the Slurm job of {host} has ended{words}");
                            changes.push(give_up(&host, Some(cause)));
                        }
                        _ => {}
                    }
                }
            }
        }
    }

    fn start(&self, world: &World, berth: Berth) {
        let state = &world.state;
        let (shared, kill_grace) = (self.shared.clone(), state.conf().timing.kill_grace);
        let (controllers, lifetime) =
            (state.cluster().members().addresses(), state.conf().users.credential_lifetime.0);
        tracing::info!("starting {} for the jobs of {}", berth.host, berth.user);
        self.in_background(move || {
            let (name, user) = (Some(berth.host.clone()), Some(berth.user.clone()));
            let identity = Identity { name, user, ..Identity::of_role(Role::Worker) };
            let prepare = || {
                let (id, life) = (shared.new_id(), Validity::Renewed(Timestamp::now() + lifetime));
                let access =
                    shared.authority.grant(&Credential { id, identity, life }, controllers)?;
                anyhow::Ok((access.to_text(), crate::daemon::program_folder()?.join("xce-worker")))
            };
            let prepared = prepare().map_err(|error| format!("{error:#}"));
            let result =
                prepared.and_then(|(access, program)| berth.start(&access, program, kill_grace));
            Outcome::Started(berth.host, result)
        });
    }

    /// Asks Slurm about the workers that should be there and are not connected.
    fn check_slurm(&mut self, world: &World, conf: &ProvisionerConf, uptime: Duration) {
        let is_due = self.next_checks.get(&conf.name).is_none_or(|&next| next <= uptime);
        if !is_due || !matches!(conf.backend, Backend::Slurm { .. }) {
            return;
        }
        let (state, now) = (&world.state, world.now(Clock::read()));
        let is_in_doubt = |(host, provision): &(&String, &Provision)| match provision.stage {
            _ if provision.supply.provisioner != conf.name => false,
            // A killed leader's sbatch may still be at work.
            Stage::Requested => {
                provision.number <= self.inherited && now > provision.requested_at + COMMAND_LIMIT
            }
            Stage::Started => true,
            Stage::Joined => {
                state.hosts().get(*host).is_some_and(|it| it.presence == Presence::Silent)
            }
            Stage::Stopping => false,
        };
        let in_doubt = state.cluster().provisions.by_host.iter().filter(is_in_doubt);
        let berths: Vec<_> = in_doubt.map(|(host, it)| self.berth(conf, host, it)).collect();
        if berths.is_empty() {
            return;
        }
        let name = conf.name.clone();
        self.next_checks.insert(name.clone(), Duration::MAX);
        self.in_background(move || {
            let listed =
                backend::listed_in_slurm(&berths).inspect_err(|cause| tracing::warn!("{cause}"));
            let fate = |berth: &Berth| {
                let is_missing = !listed.as_ref().ok()?.contains(&berth.host);
                Some((berth.host.clone(), is_missing.then(|| berth.last_words())))
            };
            Outcome::Checked(name, berths.iter().filter_map(fate).collect())
        });
    }

    fn berth(&self, conf: &ProvisionerConf, host: &str, provision: &Provision) -> Berth {
        let (cluster, user) = (self.shared.authority.cluster_id(), provision.supply.user.clone());
        let folder = self.shared.reloader.folder().into();
        Berth { conf: conf.clone(), cluster, host: host.into(), user, folder }
    }

    fn in_background(&self, work: impl FnOnce() -> Outcome + Send + 'static) {
        let outcomes = self.outcomes.0.clone();
        if let Err(error) = crate::spawn("provision", move || drop(outcomes.send(work()))) {
            let _ = self.shared.daemon.send(crate::daemon::Event::Failed(error.into()));
        }
    }
}

fn give_up(host: &str, failure: Option<String>) -> ProvisionChange {
    failure.iter().for_each(|cause| tracing::warn!("giving up {host}: {cause}"));
    ProvisionChange::Stop { host: host.into(), failure }
}
