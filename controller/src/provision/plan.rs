//! Which workers to ask for, and which to retire.

use std::collections::BTreeMap;

use xce_model::Timestamp;
use xce_model::host::HostState;
use xce_model::provision::ProvisionerConf;

use crate::state::{ProvisionStage, State, WorkerGroup};
use xce_scheduler::Scheduler;

/// The most start commands that run at once.
const MOST_STARTING: usize = 8;

#[derive(Default)]
pub struct ScalingPlan {
    pub next: Option<WorkerGroup>,
    /// An idle worker whose place is wanted.
    pub to_retire: Option<String>,
    /// How many workers that have not yet joined the waiting jobs would use.
    pub wanted: BTreeMap<WorkerGroup, u32>,
}

/// `starting` is whether a request is still this leader's to carry out.
pub fn plan(
    state: &State,
    scheduler: &Scheduler,
    starting: impl Fn(u64) -> bool,
    now: Timestamp,
) -> ScalingPlan {
    let (provisions, confs) = (&state.cluster().provisions, &state.conf().provisioners);
    let most = |position: usize, user: &str| {
        let conf = &confs[position];
        let coming = provisions.coming(&WorkerGroup::of(conf, user));
        // The forecast gets all the workers that the limits allow, or a job of several hosts
        // would never seem worth a try.
        match provisions.allowance(conf, user, now) + coming {
            0 => worker_to_retire((state, scheduler), conf, user, now).is_some().into(),
            _ => coming + provisions.places(conf, user),
        }
    };
    let (mut plan, mut short) = (ScalingPlan::default(), Vec::new());
    for (user, counts) in scheduler.forecast(provisions.by_host.keys(), most, now) {
        for (conf, count) in confs.iter().zip(counts) {
            let group = WorkerGroup::of(conf, user);
            if count > provisions.coming(&group) {
                match provisions.allowance(conf, user, now) {
                    0 => {
                        plan.to_retire = plan
                            .to_retire
                            .or_else(|| worker_to_retire((state, scheduler), conf, user, now))
                    }
                    _ => short.push(group.clone()),
                }
            }
            plan.wanted.insert(group, count);
        }
    }
    let all = provisions.by_host.values();
    if all.filter(|it| it.stage == ProvisionStage::Requested && starting(it.number)).count()
        < MOST_STARTING
    {
        plan.next = short.into_iter().min_by_key(|group| provisions.of(group).count());
    }
    plan
}

/// An idle worker whose leaving would make a place for one of the user's workers. There is none
/// while another is already leaving.
fn worker_to_retire(
    (state, scheduler): (&State, &Scheduler),
    conf: &ProvisionerConf,
    user: &str,
    now: Timestamp,
) -> Option<String> {
    let group = WorkerGroup::of(conf, user);
    let provisions = &state.cluster().provisions;
    let is_pausing = provisions.backoff(&group).is_some_and(|it| now < it.retry_at);
    if is_pausing || provisions.places(conf, user) > 0 {
        return None;
    }
    let has_most = provisions.of(&group).count() >= conf.max_workers_per_user as usize;
    let mut rivals = provisions
        .by_host
        .iter()
        .filter(|(_, it)| it.group.provisioner == conf.name && (!has_most || it.group == group));
    let is_leaving = |host: &String| {
        let state = state.hosts().get(host).map(|host| host.state());
        matches!(state, Some(HostState::Draining | HostState::Gone))
    };
    if rivals.clone().any(|(host, it)| it.stage == ProvisionStage::Stopping || is_leaving(host)) {
        return None;
    }
    rivals.find(|(host, _)| scheduler.is_spare(host, now)).map(|(host, _)| host.clone())
}
