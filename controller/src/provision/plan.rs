//! Which workers to ask for, and what to tell a job that waits for them.

use std::collections::BTreeMap;

use xce_model::Timestamp;
use xce_model::host::HostState;
use xce_model::job::{Explanation, Fact, Reason};
use xce_model::provision::ProvisionerConf;
use xce_model::shape::Shape;
use xce_scheduler::{PendingReason, Waiting};

use crate::commit::World;
use crate::state::{Stage, Supply};

/// Start commands that run at once.
const MOST_STARTING: usize = 8;

#[derive(Default)]
pub struct Plan {
    pub next: Option<Supply>,
    /// An idle worker whose place is wanted.
    pub to_retire: Option<String>,
    /// How many workers that have not yet joined the waiting jobs would use.
    pub wanted: BTreeMap<Supply, u32>,
}

impl World {
    /// `starting` is whether a request is still this leader's to carry out.
    pub(super) fn plan(&self, starting: impl Fn(u64) -> bool, now: Timestamp) -> Plan {
        let state = &self.state;
        let (provisions, confs) = (&state.cluster().provisions, &state.conf().provisioners);
        let most = |position: usize, user: &str| {
            let conf = &confs[position];
            let coming = provisions.coming(&Supply::of(conf, user));
            // All that the limits allow, or a job of several hosts would never seem worth a try.
            match provisions.allowance(conf, user, now) + coming {
                0 => self.in_the_way(conf, user, now).is_some().into(),
                _ => coming + provisions.places(conf, user),
            }
        };
        let (mut plan, mut short) = (Plan::default(), Vec::new());
        for (user, counts) in self.scheduler.forecast(provisions.by_host.keys(), most, now) {
            for (conf, count) in confs.iter().zip(counts) {
                let supply = Supply::of(conf, user);
                if count > provisions.coming(&supply) {
                    match provisions.allowance(conf, user, now) {
                        0 => {
                            plan.to_retire =
                                plan.to_retire.or_else(|| self.in_the_way(conf, user, now))
                        }
                        _ => short.push(supply.clone()),
                    }
                }
                plan.wanted.insert(supply, count);
            }
        }
        let all = provisions.by_host.values();
        if all.filter(|it| it.stage == Stage::Requested && starting(it.number)).count()
            < MOST_STARTING
        {
            plan.next = short.into_iter().min_by_key(|supply| provisions.of(supply).count());
        }
        plan
    }

    /// A spare worker whose leaving would make a place for one of the user's, unless one is leaving.
    fn in_the_way(&self, conf: &ProvisionerConf, user: &str, now: Timestamp) -> Option<String> {
        let (state, supply) = (&self.state, Supply::of(conf, user));
        let provisions = &state.cluster().provisions;
        let is_pausing = provisions.backoff(&supply).is_some_and(|it| now < it.retry_at);
        if is_pausing || provisions.places(conf, user) > 0 {
            return None;
        }
        let has_most = provisions.of(&supply).count() >= conf.max_workers_per_user as usize;
        let mut rivals = provisions.by_host.iter().filter(|(_, it)| {
            it.supply.provisioner == conf.name && (!has_most || it.supply == supply)
        });
        let is_leaving = |host: &String| {
            let state = state.hosts().get(host).map(|host| host.state());
            matches!(state, Some(HostState::Draining | HostState::Gone))
        };
        if rivals.clone().any(|(host, it)| it.stage == Stage::Stopping || is_leaving(host)) {
            return None;
        }
        rivals.find(|(host, _)| self.scheduler.is_spare(host, now)).map(|(host, _)| host.clone())
    }

    /// The provisioners whose workers could run the shape.
    pub fn provisioners_for<'a>(
        &'a self,
        shape: &'a Shape,
    ) -> impl Iterator<Item = &'a ProvisionerConf> {
        let allocations = self.state.allocations();
        allocations
            .conf
            .provisioners
            .iter()
            .filter(|conf| xce_scheduler::forecast::fit(allocations, shape, conf).is_ok())
    }

    /// Why no provisioner helps, to go after the reason that no host would do.
    pub fn provisioners_excuse(&self, shape: &Shape) -> String {
        let allocations = self.state.allocations();
        let excuse =
            |conf: &ProvisionerConf| match xce_scheduler::forecast::fit(allocations, shape, conf) {
                Ok(_) => format!("; provisioner {} is at its limit of workers", conf.name),
                Err(unfit) => format!("; the workers of provisioner {} {unfit}", conf.name),
            };
        allocations.conf.provisioners.iter().map(excuse).collect()
    }

    /// The scheduler's reason, or in its place what the provisioners are doing about it.
    pub fn explain_with_provisioners(&self, shape: &Shape, waiting: Waiting) -> Explanation {
        use PendingReason::{Placing, Preempting, QueueInactive, RunningLimit, SharedInUse};
        let lacks_hosts = !matches!(
            waiting.reason,
            Placing
                | Preempting { .. }
                | QueueInactive { .. }
                | RunningLimit { .. }
                | SharedInUse { .. }
        );
        if !lacks_hosts || self.state.conf().provisioners.is_empty() {
            return waiting.into();
        }
        let is_misfit = self.scheduler.misfit(shape).is_some();
        let doings = self.provisioners_for(shape).filter_map(|it| self.doing(it, shape, is_misfit));
        doings.min_by_key(|doing| doing.reason.code != "provisioning").unwrap_or_else(|| {
            let mut explanation = Explanation::from(waiting);
            explanation.reason.text.extend(is_misfit.then(|| self.provisioners_excuse(shape)));
            explanation
        })
    }

    fn doing(&self, conf: &ProvisionerConf, shape: &Shape, is_misfit: bool) -> Option<Explanation> {
        let (name, provisions) = (&conf.name, &self.state.cluster().provisions);
        let supply = Supply::of(conf, &shape.user);
        let mut facts = vec![("provisioner".into(), Fact::Text(name.clone()))];
        let reason = match (provisions.backoff(&supply), provisions.coming(&supply)) {
            (Some(backoff), coming) => {
                let (failures, cause) = (backoff.failures, &backoff.cause);
                facts.push(("failures".into(), Fact::Number(failures.into())));
                facts.push(("retry_at".into(), Fact::Time(backoff.retry_at)));
                let times = if failures == 1 { "once".into() } else { format!("{failures} times") };
                let next = match coming {
                    0 => format!("tries again at {:.0}", backoff.retry_at),
                    _ => "is trying again".into(),
                };
                let text = format!(
                    "waits for provisioner {name}, which has failed {times} and {next}: {cause}"
                );
                Reason::new("provisioner_failed", text)
            }
            (None, 0) if !is_misfit || provisions.places(conf, &shape.user) == 0 => return None,
            (None, coming) => {
                facts.push(("workers".into(), Fact::Number(coming.into())));
                let workers =
                    if coming > 1 { format!("{coming} workers") } else { "a worker".into() };
                Reason::new("provisioning", format!("waits for {workers} from provisioner {name}"))
            }
        };
        Some(Explanation { reason, facts, expected_start: None })
    }
}
