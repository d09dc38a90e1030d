//! The hooks that follow the cluster's events. The leader runs them in order, and logs how far it
//! has got, so each runs at least once.

use std::time::Duration;

use xce_model::cluster::HooksConf;
use xce_model::event::{Event, EventKind};
use xce_model::json::{ToJson, Value};
use xce_model::limits::PAGE_ROWS;
use xce_model::{JobRef, json};

use super::Runner;
use crate::commit::{Clock, Proposal, RaftRole};
use crate::shared::Shared;
use crate::state::Command;

const PAUSE: Duration = Duration::from_millis(50);
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// The body of the thread that runs these hooks.
pub fn follow(shared: &Shared, runner: &Runner) {
    // The last event that has been handled, which is ahead of the state's own count until that is
    // committed.
    let mut done = 0;
    loop {
        let live = shared.live.read();
        let state = &live.state;
        let (conf, newest) = (state.conf().clone(), state.last_event());
        let position = state.cluster().settings.hooked_event().zip(current_term(&live.role));
        drop(live);
        let Some((logged, term)) = position else {
            std::thread::sleep(IDLE_PAUSE);
            continue;
        };
        done = done.max(logged);
        let events = (done < newest).then(|| shared.history.events(done, PAGE_ROWS as usize));
        let events = events.transpose().inspect_err(|error| tracing::error!("{error:#}"));
        let events = events.ok().flatten().unwrap_or_default();
        if let Some(first) = events.first().filter(|first| first.sequence > done + 1) {
            let missed = first.sequence - done - 1;
            tracing::warn!("the hooks are too slow: history has dropped {missed} events unseen");
        }
        let before = done;
        for event in &events {
            if current_term(&shared.live.read().role) != Some(term) {
                break;
            }
            let has_run = run(shared, runner, &conf.hooks, event);
            done = event.sequence;
            if has_run || events.last() == Some(event) {
                shared.propose(Proposal::Command(Command::Hooked { event: done }), None, term);
            }
        }
        if done == before || done >= newest {
            std::thread::sleep(PAUSE);
        }
    }
}

fn current_term(role: &RaftRole) -> Option<u64> {
    role.sure_term(Clock::read().uptime)
}

/// Returns whether the event has a hook.
fn run(shared: &Shared, runner: &Runner, conf: &HooksConf, event: &Event) -> bool {
    let (hook, facts) = match (&event.kind, &conf.on_job_end, &conf.on_host_change) {
        (EventKind::Ended { job: JobRef { job, index: None }, .. }, Some(line), _) => {
            let row = Value::from_iter([("job", shared.job(*job).map(|job| job.info()).to_json())]);
            (("on_job_end", &**line), json::merged(event.to_json(), row))
        }
        (EventKind::Host { .. }, _, Some(line)) => (("on_host_change", &**line), event.to_json()),
        _ => return false,
    };
    if let Err(failure) = runner.run(hook, facts, conf.timeout) {
        tracing::warn!(
            "{}",
            failure.of(&format!("the hook {} for event {}", hook.0, event.sequence))
        );
    }
    true
}
