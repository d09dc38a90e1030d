//! The verbs that act on a job.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::time::SystemTime;

use xce_model::job::{Controlled, Options, parse_option, variables};
use xce_model::signal::Signal;
use xce_model::{JobId, JobRef, invalid};
use xce_protocol::message::JobVerb;

use super::client::{client_of, xce_client};
use super::pointers::{CText, Out, job_ref, required, strings, values};
use super::query::split_setting;
use super::status::{CError, CResult, guard, xce_status};
use crate::{Client, Error, calling_job};

fn control(client: &Client, job: JobRef, verb: JobVerb) -> CResult {
    Ok(client.control_job(job, verb)?)
}

fn apply(client: Option<&xce_client>, id: u64, index: i64, verb: JobVerb) -> xce_status {
    guard(|| control(client_of(client)?, job_ref(id, index)?, verb))
}

/// Ends a job: TERM, then KILL after the grace period. It returns before the job has ended.
///
/// Like every verb, it acts on those elements of an array that it fits, and returns XCE_CONFLICT
/// if it fits none.
#[unsafe(no_mangle)]
pub extern "C" fn xce_cancel(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Cancel)
}

/// Keeps a pending job from starting.
#[unsafe(no_mangle)]
pub extern "C" fn xce_hold(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Hold)
}

/// Lets a held job start.
#[unsafe(no_mangle)]
pub extern "C" fn xce_release(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Release)
}

/// Stops a running job in place. The time does not count against its limit.
#[unsafe(no_mangle)]
pub extern "C" fn xce_suspend(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Suspend)
}

/// Lets a suspended job go on.
#[unsafe(no_mangle)]
pub extern "C" fn xce_resume(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Resume)
}

/// Runs a job again from the start, whether it is running or has ended.
#[unsafe(no_mangle)]
pub extern "C" fn xce_requeue(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Requeue)
}

/// Sends a running job its checkpoint signal.
#[unsafe(no_mangle)]
pub extern "C" fn xce_checkpoint(client: Option<&xce_client>, id: u64, index: i64) -> xce_status {
    apply(client, id, index, JobVerb::Checkpoint)
}

/// From inside a job: says that its checkpoint in $XCE_CHECKPOINT_DIR is complete. Call it from
/// the program's own flow, and never from a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn xce_checkpoint_done(client: Option<&xce_client>) -> xce_status {
    guard(|| control(client_of(client)?, calling_job()?, JobVerb::CheckpointDone))
}

/// From inside a job with --stall-after: says that it makes progress. The call touches the file
/// $XCE_HEARTBEAT, and needs no client. It does nothing where that variable is not set.
#[unsafe(no_mangle)]
pub extern "C" fn xce_heartbeat() -> xce_status {
    guard(|| {
        let Some(path) = std::env::var_os(variables::HEARTBEAT) else { return Ok(()) };
        let touched = File::create(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Ok(touched.map_err(|error| invalid!("cannot touch {}: {error}", path.display()))?)
    })
}

/// Sends a signal to all of a running job's processes.
#[unsafe(no_mangle)]
pub extern "C" fn xce_signal(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    signal_number: c_int,
) -> xce_status {
    guard(|| control(client_of(client)?, job_ref(id, index)?, signal(signal_number, false)?))
}

/// Sends a signal to a running job's first process alone.
#[unsafe(no_mangle)]
pub extern "C" fn xce_signal_main(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    signal_number: c_int,
) -> xce_status {
    guard(|| control(client_of(client)?, job_ref(id, index)?, signal(signal_number, true)?))
}

/// Sends a signal to the tasks that a running job has started, and not to its command.
#[unsafe(no_mangle)]
pub extern "C" fn xce_signal_tasks(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    signal_number: c_int,
) -> xce_status {
    guard(|| {
        control(
            client_of(client)?,
            job_ref(id, index)?,
            JobVerb::SignalTasks(signal_of(signal_number)?),
        )
    })
}

fn signal(number: c_int, main_only: bool) -> CResult<JobVerb> {
    Ok(JobVerb::Signal { signal: signal_of(number)?, main_only })
}

pub(super) fn signal_of(number: c_int) -> CResult<Signal> {
    let signal = u8::try_from(number).ok().map(Signal).filter(|signal| signal.is_valid());
    Ok(signal.ok_or_else(|| invalid!("{number} is not a signal"))?)
}

/// Changes a job's options, all together or not at all. `options` ends in NULL, such as
/// {"time=4h", "priority=5", NULL}.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_update(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    options: *const *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a NULL-terminated list or NULL.
    let options = unsafe { strings(options) };
    guard(|| {
        let (client, job) = (client_of(client)?, job_ref(id, index)?);
        control(client, job, JobVerb::Update(parse_settings(required(options, "options")?)?))
    })
}

/// Applies a verb to `count` whole jobs, in far less time than a call for each would take. `verb` is
/// "cancel", "hold", "release", "suspend", "resume", "requeue", "checkpoint" or "update". `options` is as
/// for xce_update(), and NULL for any other verb.
///
/// A job's refusal does not stop the others, and the call returns that of the lowest id. `statuses`,
/// unless it is NULL, has room for `count`, and gets each job's own. If the controller is lost
/// part of the way through, the call returns `XCE_OUTCOME_UNKNOWN`, and `statuses` says for which jobs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_control_bulk(
    client: Option<&xce_client>,
    verb: *const c_char,
    options: *const *const c_char,
    ids: *const u64,
    count: usize,
    statuses: *mut xce_status,
) -> xce_status {
    // SAFETY: the header asks for a string, a NULL-terminated list and arrays of `count` entries, or NULL.
    let (verb, options, ids, statuses) = unsafe {
        (
            CText::new(verb, "verb"),
            strings(options),
            values(ids, count),
            Out::array(statuses, count),
        )
    };
    let mut own_statuses = None;
    let status = guard(|| {
        let client = client_of(client)?;
        let verb = match (verb.string()?.as_str(), options) {
            ("update", options) => JobVerb::Update(parse_settings(required(options, "options")?)?),
            (name, None) => JobVerb::named(name)?,
            (_, Some(_)) => Err(invalid!("only an update takes options"))?,
        };
        let ids = if count == 0 { &[] } else { required(ids, "ids")? };
        let jobs = Vec::from_iter(ids.iter().map(|&id| JobRef::from(JobId(id))));
        let done = client.control_all(&verb, &jobs, &[]);
        own_statuses = Some(statuses_of(ids, &done));
        let first = done?.refused.into_iter().min_by_key(|(it, _)| it.job);
        first.map_or(Ok(()), |(_, fault)| Err(Error::from(fault).into()))
    });
    statuses.fill(own_statuses.unwrap_or_else(|| vec![status; ids.map_or(0, <[_]>::len)]));
    status
}

fn statuses_of(ids: &[u64], done: &Result<Controlled, Error>) -> Vec<xce_status> {
    let status = |error: &Error| CError::from(error.clone()).0;
    let (answered, refused, failure) = match done {
        Ok(answer) => (ids.len(), &answer.refused[..], xce_status::XCE_OK),
        Err(Error::Partial { jobs, answer, cause }) => (*jobs, &answer.refused[..], status(cause)),
        Err(error) => (0, &[][..], status(error)),
    };
    // A worker's refusal names an array's element.
    let by_job = refused.iter().map(|(it, fault)| (it.job.0, status(&fault.clone().into())));
    let by_job = BTreeMap::from_iter(by_job);
    let own = |id| by_job.get(id).copied().unwrap_or(xce_status::XCE_OK);
    let mut statuses = Vec::from_iter(ids[..answered].iter().map(own));
    statuses.resize(ids.len(), failure);
    statuses
}

/// Parses job options that are written as `name=value`.
pub(super) fn parse_settings(settings: Vec<&[u8]>) -> Result<Options, xce_model::Invalid> {
    let mut options = Options::default();
    for (name, value) in settings.into_iter().map(split_setting) {
        options.add(parse_option(&name, value)?)?;
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use xce_model::fault::FaultKind;

    use super::xce_status::*;
    use super::*;

    #[test]
    fn each_job_has_its_own_status_also_when_the_controller_is_lost_half_way() {
        let element = JobRef { job: JobId(2), index: Some(7) };
        let refused = vec![(element, FaultKind::HostAway.because("its host is silent"))];
        let answer = Controlled { affected: 1, refused };
        assert_eq!(statuses_of(&[1, 2], &Ok(answer.clone())), [XCE_OK, XCE_HOST_AWAY]);

        let cause = Error::Unreachable("no controller answers".into()).into();
        let partial = Err(Error::Partial { jobs: 2, answer, cause });
        assert_eq!(statuses_of(&[1, 2, 3], &partial), [XCE_OK, XCE_HOST_AWAY, XCE_UNREACHABLE]);
    }
}
