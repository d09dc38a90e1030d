//! What the provisioners add to the reason why a job waits.

use xce_model::job::{Explanation, Fact, Reason};
use xce_model::provision::ProvisionerConf;
use xce_model::shape::Shape;
use xce_scheduler::{PendingDiagnosis, PendingReason, unschedulable_reason};

use super::LiveState;
use crate::state::WorkerGroup;

impl LiveState {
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
    pub fn why_no_provisioner_helps(&self, shape: &Shape) -> String {
        let allocations = self.state.allocations();
        let cause =
            |conf: &ProvisionerConf| match xce_scheduler::forecast::fit(allocations, shape, conf) {
                Ok(_) => format!("; provisioner {} is at its limit of workers", conf.name),
                Err(unfit) => format!("; the workers of provisioner {} {unfit}", conf.name),
            };
        allocations.conf.provisioners.iter().map(cause).collect()
    }

    /// The scheduler's reason, or in its place what the provisioners are doing about it.
    pub fn explain_with_provisioners(
        &self,
        shape: &Shape,
        waiting: PendingDiagnosis,
    ) -> Explanation {
        use PendingReason::{KeptFor, Limit, Placing, Preempting, QueueInactive, SharedInUse};
        let lacks_hosts = !matches!(
            waiting.reason,
            Placing
                | Preempting { .. }
                | QueueInactive { .. }
                | Limit(_)
                | KeptFor { .. }
                | SharedInUse { .. }
        );
        if !lacks_hosts || self.state.conf().provisioners.is_empty() {
            return self.with_nearest_name(shape, waiting);
        }
        let is_unschedulable = unschedulable_reason(self.state.allocations(), shape).is_some();
        let reasons = self
            .provisioners_for(shape)
            .filter_map(|it| self.provisioner_reason(it, shape, is_unschedulable));
        reasons
            .min_by_key(|provisioner_reason| provisioner_reason.reason.code != "provisioning")
            .unwrap_or_else(|| {
                let mut explanation = self.with_nearest_name(shape, waiting);
                if is_unschedulable {
                    explanation.reason.text += &self.why_no_provisioner_helps(shape);
                }
                explanation
            })
    }

    fn provisioner_reason(
        &self,
        conf: &ProvisionerConf,
        shape: &Shape,
        is_unschedulable: bool,
    ) -> Option<Explanation> {
        let (name, provisions) = (&conf.name, &self.state.cluster().provisions);
        let group = WorkerGroup::of(conf, &shape.user);
        let mut facts = vec![("provisioner".into(), Fact::Text(name.clone()))];
        let reason = match (provisions.backoff(&group), provisions.coming(&group)) {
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
            (None, 0) if !is_unschedulable || provisions.places(conf, &shape.user) == 0 => {
                return None;
            }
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
