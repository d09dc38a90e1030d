//! The hooks that follow the cluster's events. The leader runs them in order, and logs how far it
//! has got, so each runs at least once.

use std::time::Duration;

use xce_model::cluster::HooksConf;
use xce_model::event::{Event, EventKind};
use xce_model::json::{ToJson, Value};
use xce_model::limits::PAGE_ROWS;
use xce_model::{JobId, JobRef, json};

use crate::commit::{Clock, Proposal, Standing};
use crate::ops::Shared;
use crate::state::Command;

const PAUSE: Duration = Duration::from_millis(50);
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// The body of their thread.
pub fn follow(shared: &Shared) {
    // It is ahead of the state's until that has been committed.
    let mut done = 0;
    loop {
        let world = shared.world.read();
        let state = &world.state;
        let (conf, newest) = (state.conf().clone(), state.last_event());
        let position = state.cluster().settings.hooked_event().zip(current_term(&world.standing));
        drop(world);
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
            if current_term(&shared.world.read().standing) != Some(term) {
                break;
            }
            let has_run = run(shared, &conf.hooks, event);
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

fn current_term(standing: &Standing) -> Option<u64> {
    standing.sure_term(Clock::read().uptime)
}

/// Returns whether the event has a hook.
fn run(shared: &Shared, conf: &HooksConf, event: &Event) -> bool {
    let (hook, facts) = match (&event.kind, &conf.on_job_end, &conf.on_host_change) {
        (EventKind::Ended { job: JobRef { job, index: None }, .. }, Some(line), _) => {
            let row = Value::from_iter([("job", row(shared, *job))]);
            (("on_job_end", &**line), json::merged(event.to_json(), row))
        }
        (EventKind::Host { .. }, _, Some(line)) => (("on_host_change", &**line), event.to_json()),
        _ => return false,
    };
    if let Err(failure) = shared.hooks.run(hook, facts, conf.timeout) {
        tracing::warn!(
            "{}",
            failure.of(&format!("the hook {} for event {}", hook.0, event.sequence))
        );
    }
    true
}

/// Null once history has dropped the job.
fn row(shared: &Shared, id: JobId) -> Value {
    let in_memory = shared.world.read().state.job(id).cloned();
    let job = in_memory.or_else(|| shared.history.read(|history| history.job(id)).ok()?);
    job.map(|job| job.info()).to_json()
}
