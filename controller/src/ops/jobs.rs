//! Submitting and controlling jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use xce_model::fault::{Fault, FaultKind};
use xce_model::hostlist::check_groups;
use xce_model::invalid;
use xce_model::job::{JobOption, Options, check_submission};
use xce_model::limits::{JOBS_PER_LIST, MEMBERS};
use xce_protocol::message::{JobControl, JobSub, JobVerb};

use super::{Action, Context, Handled};
use crate::hooks::submit::HookRequest;
use crate::state::{Affiliation, Command, ControlCommand, FromHistory, Rule};
use crate::threads::history_writer::MOST_UNWRITTEN_HISTORY;

const FEW_JOBS: usize = 100;
/// History that cannot be written, as on a full disk, must not keep jobs from being cancelled.
const HISTORY_WAIT: Duration = Duration::from_millis(500);

impl Context<'_> {
    pub(super) fn submit(&self, mut submission: JobSub) -> Handled {
        let JobSub { environment, jobs, dry_run, .. } = &submission;
        let user = self.actor()?.user.clone();
        check_submission(jobs)?;
        environment.check()?;
        for (position, job) in jobs.iter().enumerate() {
            job.check().map_err(|cause| match jobs.len() {
                1 => cause,
                count => invalid!("job {} of {count}: {cause}", position + 1),
            })?;
            self.check_priority(&job.options)?;
            self.check_host_groups(&job.options)?;
        }
        let starts_now = jobs.iter().any(|job| job.options.has(JobOption::Now));
        if (starts_now || *dry_run) && jobs.len() > 1 {
            return Err(invalid!("--now and a dry run take one job at a time").into());
        }
        let live = self.shared.live.read();
        submission.environment.issuers =
            match live.state.cluster().follows(Rule::JobsKnowTheirIssuers) {
                true => self.issuers(&live.state),
                false => Vec::new(),
            };
        let has_hook = live.state.conf().hooks.on_submit.is_some();
        drop(live);
        let affiliation = self.shared.affiliation_of(self.actor()?)?;
        if has_hook {
            return Ok(Action::RunSubmitHook(user, HookRequest::Submit(submission, affiliation)));
        }
        self.shared
            .prepare_submission((&user, affiliation), submission, BTreeMap::new())
            .map(Action::Propose)
    }

    pub(super) fn control(&self, control: JobControl) -> Handled {
        let JobControl { key, verb, jobs, only_states } = control;
        let actor = self.actor()?.clone();
        if jobs.len() > JOBS_PER_LIST {
            return Err(invalid!("one request may name at most {JOBS_PER_LIST} jobs").into());
        }
        match &verb {
            JobVerb::Update(options) => {
                options.check()?;
                self.check_priority(options)?;
                self.check_host_groups(options)?;
            }
            JobVerb::Resize(resize) if resize.remove.len() > MEMBERS as usize => {
                return Err(invalid!("a job has at most {MEMBERS} members to remove").into());
            }
            JobVerb::Signal { signal, .. }
            | JobVerb::SignalTasks(signal)
            | JobVerb::SignalStep { signal, .. }
                if !signal.is_valid() =>
            {
                return Err(invalid!("there is no {signal}").into());
            }
            _ => {}
        }
        // A request that ends jobs in bulk waits here if history is falling behind, or everyone's
        // commits soon would.
        if jobs.len() > FEW_JOBS {
            self.shared.history.await_backlog(MOST_UNWRITTEN_HISTORY / 4, HISTORY_WAIT);
        }
        let mut from_history = FromHistory::default();
        let ids: BTreeSet<_> = jobs.iter().map(|target| target.job).collect();
        let mut found = self.shared.look_up_evicted(ids.clone(), &mut from_history)?;
        if verb.is_requeue() {
            found.retain(|job| actor.may_manage(job));
            self.shared.look_up_for_requeue(&ids, found, &mut from_history)?;
        }
        let (key, reviews) = (Some(key), BTreeMap::new());
        let affiliation = match verb {
            JobVerb::Update(_) | JobVerb::Requeue | JobVerb::RequeueHeld => {
                self.shared.affiliation_of(&actor)?
            }
            _ => Affiliation::default(),
        };
        let command = ControlCommand {
            actor,
            key,
            verb,
            jobs,
            only_states,
            from_history,
            reviews,
            affiliation,
        };
        if matches!(command.verb, JobVerb::Update(_))
            && self.shared.live.read().state.conf().hooks.on_submit.is_some()
        {
            let user = command.actor.user.clone();
            return Ok(Action::RunSubmitHook(user, HookRequest::Update(command)));
        }
        Ok(Command::Control(command).into())
    }

    /// A misspelt group after `host!=` would otherwise keep the job off no host, in silence.
    fn check_host_groups(&self, options: &Options) -> Result<(), Fault> {
        for wanted in options.requirements().filter(|it| it.is_on_hosts()) {
            check_groups(&wanted.values, &self.shared.live.read().state.conf().host_groups)
                .map_err(|fault| invalid!("--require: {fault}"))?;
        }
        Ok(())
    }

    fn check_priority(&self, options: &Options) -> Result<(), Fault> {
        let most = self.session.limits.max_priority;
        match options.priority().is_some_and(|asked| asked > most) && !self.actor()?.admin {
            true => Err(FaultKind::Denied.because(format!(
                "only an administrator may set --priority above {most}; lower your other jobs' instead"
            ))),
            false => Ok(()),
        }
    }
}
