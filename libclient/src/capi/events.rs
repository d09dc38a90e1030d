//! Events, through a descriptor that `poll` can watch.

use std::ffi::{CString, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};

use xce_model::event::{Event, EventKind};
use xce_model::invalid;
use xce_model::json::own_exit_code;

use super::client::{client_of, xce_client};
use super::job::xce_state;
use super::pointers::{Out, c_index, required};
use super::status::{guard, guard_free, xce_status};
use super::strings::{LazyJson, c_pointer, c_string};
use crate::Events;

/// For xce_events_open(): only the events that happen after the call.
pub const XCE_EVENTS_FROM_NOW: i64 = -1;

/// A stream of the cluster's events, in order, which goes on across a controller's restart. A
/// reader that falls behind what the controller keeps sees a gap in the sequence numbers.
pub struct xce_events(Events);

/// One thing that happened. Each element of an array starts and ends with an event of its own, and
/// the whole array then ends with one more.
pub struct xce_event {
    event: Event,
    kind: CString,
    json: LazyJson,
}

/// Opens a stream of the events after the one numbered `after`: 0 for all that are kept, or
/// XCE_EVENTS_FROM_NOW. Open it before submitting, and none of a job's events is missed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_events_open(
    client: Option<&xce_client>,
    after: i64,
    out: *mut *mut xce_events,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        let wrong = |_| invalid!("{after} is neither an event's number nor XCE_EVENTS_FROM_NOW");
        let after = (after != XCE_EVENTS_FROM_NOW).then(|| u64::try_from(after).map_err(wrong));
        out.give(Some(xce_events(client.events(after.transpose()?)?)));
        Ok(())
    })
}

/// A descriptor that is readable for as long as xce_events_next() may have something. Only poll it;
/// do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn xce_events_fd(events: Option<&xce_events>) -> c_int {
    events.map_or(-1, |events| events.0.as_fd().as_raw_fd())
}

/// Gives the next event, which the caller frees, or NULL if there is none yet. It never blocks.
/// After a failure the stream can still be used, and goes on from where it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_events_next(
    events: Option<&mut xce_events>,
    out: *mut *mut xce_event,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (events, out) = (required(events, "events")?, out.required("out")?);
        out.give(events.0.try_next()?.map(|event| xce_event {
            kind: c_string(event.kind.name()),
            json: LazyJson::default(),
            event,
        }));
        Ok(())
    })
}

/// Frees the stream, and closes its descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn xce_events_free(events: Option<Box<xce_events>>) {
    guard_free(events);
}

/// The event's number, from 1, which a later xce_events_open() can go on after.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_sequence(event: Option<&xce_event>) -> u64 {
    event.map_or(0, |held| held.event.sequence)
}

/// When the event happened, in microseconds since the Unix epoch.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_time(event: Option<&xce_event>) -> u64 {
    event.map_or(0, |held| held.event.at.0)
}

/// The kind of event. For a job: "submitted", "started", "ended", "requeued", "held", "released",
/// "suspended", "resumed", "updated", "resized", "stalled" or "checkpointed". Otherwise "host", "queue",
/// "configured", "administered" or "leader". More may be added.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_kind(event: Option<&xce_event>) -> *const c_char {
    c_pointer(event.map(|held| &held.kind))
}

/// The id of the job that the event is about, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_job_id(event: Option<&xce_event>) -> u64 {
    event.and_then(|held| held.event.kind.job()).map_or(0, |job| job.job.0)
}

/// The index of the element that the event is about, or XCE_WHOLE_JOB.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_job_index(event: Option<&xce_event>) -> i64 {
    c_index(event.and_then(|held| held.event.kind.job()?.index))
}

/// For "ended", the state that the job ended in. Otherwise XCE_STATE_NONE.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_end_state(event: Option<&xce_event>) -> xce_state {
    match event.map(|held| &held.event.kind) {
        Some(EventKind::Ended { state, .. }) => (*state).into(),
        _ => xce_state::XCE_STATE_NONE,
    }
}

/// For "ended", the job's exit code if it exited by itself. Otherwise -1.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_exit_code(event: Option<&xce_event>) -> c_int {
    match event.map(|held| &held.event.kind) {
        Some(EventKind::Ended { exit, reason, .. }) => {
            own_exit_code(*exit, Some(reason)).map_or(-1, c_int::from)
        }
        _ => -1,
    }
}

/// All of the event's fields, as `xcectl events --json` prints them.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_json(event: Option<&xce_event>) -> *const c_char {
    c_pointer(event.map(|held| held.json.of(&held.event)))
}

/// Frees an event.
#[unsafe(no_mangle)]
pub extern "C" fn xce_event_free(event: Option<Box<xce_event>>) {
    guard_free(event);
}
