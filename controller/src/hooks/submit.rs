//! The hook that may refuse or amend a job.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::cluster::ClusterConf;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, JobSpec, OptionSyntax, Options};
use xce_model::json::{ToJson, Value};
use xce_model::{Invalid, invalid, json};
use xce_protocol::message::JobSub;

use crate::net::Call;
use crate::ops::Shared;
use crate::state::request_digest;

/// A submission that has passed the controller's own checks.
pub struct Screening {
    pub submission: JobSub,
    pub call: Call,
    pub term: u64,
}

/// Each user who has submissions waiting has a thread, which keeps them in order. So a slow hook
/// delays nobody else. A waiting one counts against its connection's limits.
#[derive(Default)]
pub struct Lanes(Mutex<BTreeMap<String, VecDeque<Screening>>>);

pub fn enqueue(shared: &Arc<Shared>, user: String, screening: Screening) {
    match shared.lanes.0.lock().entry(user.clone()) {
        Entry::Occupied(mut lane) => lane.get_mut().push_back(screening),
        Entry::Vacant(lane) => {
            let shared = shared.clone();
            match crate::spawn("submit-hook", move || work_off(&shared, &user)) {
                Ok(_) => drop(lane.insert([screening].into())),
                Err(error) => screening.call.answer(&Err(FaultKind::Again.because(error))),
            }
        }
    }
}

fn work_off(shared: &Shared, user: &str) {
    let next = || {
        let mut lanes = shared.lanes.0.lock();
        let next = lanes.get_mut(user)?.pop_front();
        next.is_none().then(|| lanes.remove(user));
        next
    };
    while let Some(Screening { mut submission, call, term }) = next() {
        // Its client will ask again, if it is still there.
        if call.peer().is_closed() {
            continue;
        }
        let keyed = submission.jobs.iter().zip(0..).filter(|(job, _)| job.options.key().is_some());
        let unamended = keyed.map(|(job, position)| (position, request_digest(job))).collect();
        let is_repeat = |key| shared.world.read().state.has_answered(user, key);
        let mut screened =
            if is_repeat(submission.key) { Ok(()) } else { screen(shared, user, &mut submission) };
        // A repeat gets the first one's answer, whatever the hook thinks of it now.
        if is_repeat(submission.key) {
            (screened, submission.jobs) = (Ok(()), Vec::new());
        }
        match screened.and_then(|()| shared.prepare_submission(user, submission, unamended)) {
            Ok(proposal) => shared.propose(proposal, Some(call), term),
            Err(fault) => call.answer(&Err(fault)),
        }
    }
}

fn screen(shared: &Shared, user: &str, submission: &mut JobSub) -> Result<(), Fault> {
    let conf: Arc<ClusterConf> = shared.world.read().state.conf().clone();
    let Some(line) = &conf.hooks.on_submit else { return Ok(()) };
    let default_queue = conf.queues.first().map_or("", |queue| &queue.name);
    for spec in &mut submission.jobs {
        let job = json::SubmissionView::new(user, default_queue, spec).to_json();
        let facts = Value::from_iter([("dry_run", submission.dry_run.into()), ("job", job)]);
        let ran = shared.hooks.run(("on_submit", line), facts, conf.hooks.timeout);
        let cause = match ran.map(|output| amend(spec, &output)) {
            Ok(Ok(())) => continue,
            Err(failure) if failure.has_exited && !failure.complaint.is_empty() => {
                let text = format!("the site refuses the job: {}", failure.complaint);
                return Err(FaultKind::Denied.because(text));
            }
            Err(failure) => failure.of("the site's submit hook"),
            Ok(Err(cause)) => format!("the site's submit hook gave an unusable answer: {cause}"),
        };
        tracing::warn!("a job of {user} is refused, as {cause}");
        return Err(FaultKind::Denied.because(format!("the job is refused, as {cause}")));
    }
    Ok(())
}

/// Sets the options that the hook has printed as one object.
fn amend(spec: &mut JobSpec, output: &[u8]) -> Result<(), Invalid> {
    if output.trim_ascii().is_empty() {
        return Ok(());
    }
    let options: serde_json::Map<String, Value> = serde_json::from_slice(output)
        .map_err(|error| invalid!("it is not a JSON object ({error})"))?;
    let mut changes = Options::default();
    for (name, value) in &options {
        for option in json::parse_options(OptionSyntax::find(name)?, value)? {
            if matches!(option, JobOption::Key(_) | JobOption::Now | JobOption::Array(_)) {
                return Err(invalid!("--{name} is the submitter's alone to set"));
            }
            changes.set(option);
        }
    }
    spec.options.amend(&changes);
    spec.check()
}
