//! The scheduler role, for a policy written in C.

use std::ffi::{c_char, c_int};

use xce_model::job::Reason;
use xce_model::scheduler_interface::Decision;
use xce_model::{JobId, invalid};

use super::client::{client_of, milliseconds, xce_client};
use super::pointers::{CText, Out, required, values};
use super::status::{CError, CResult, guard, guard_free, xce_status};
use super::view::{ClusterView, xce_demand, xce_host};
use crate::{Error, SchedulerRole, SchedulerUpdate};

/// A scheduling policy's session with a cluster, and its view of that cluster. Demands and hosts
/// are named by their positions in the view, which last until the next xce_scheduler_wait().
///
/// Heartbeats are sent only during calls, so a policy that hangs is replaced by the built-in one.
pub struct xce_scheduler {
    role: SchedulerRole,
    view: ClusterView,
    /// The update that joining brought, which the first wait applies.
    first: Option<SchedulerUpdate>,
}

/// Takes charge of placement under this name, or stands by if another scheduler has it. The client
/// needs a scheduler's access file. The view is empty until the first xce_scheduler_wait().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_scheduler_join(
    client: Option<&xce_client>,
    name: *const c_char,
    out: *mut *mut xce_scheduler,
) -> xce_status {
    // SAFETY: the header asks for valid pointers or NULL.
    let (name, out) = unsafe { (CText::new(name, "name"), Out::handle(out)) };
    guard(|| {
        let (mut role, out) = (client_of(client)?.scheduler(name.string()?), out.required("out")?);
        let first = Some(role.next(milliseconds(0))?);
        out.give(Some(xce_scheduler { role, view: ClusterView::default(), first }));
        Ok(())
    })
}

/// Waits up to `timeout_ms` (-1: without limit) for a change, and brings the view up to date. A
/// policy that has lost charge, as it does when the controller restarts, joins again.
///
/// XCE_TIMEOUT means that nothing has changed. XCE_CONFLICT comes after a short pause, and means
/// that another scheduler is in charge. After any failure this function can be called again, and
/// after any but XCE_TIMEOUT the view is empty.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_wait(
    scheduler: Option<&mut xce_scheduler>,
    timeout_ms: c_int,
) -> xce_status {
    guard(|| {
        let xce_scheduler { role, view, first } = required(scheduler, "scheduler")?;
        let update = first.take().map_or_else(|| role.next(milliseconds(timeout_ms)), Ok);
        if !matches!(update, Ok(SchedulerUpdate::Changes(_))) {
            *view = ClusterView::default();
        }
        match update? {
            SchedulerUpdate::Standby(fault) => return Err(Error::from(fault).into()),
            SchedulerUpdate::Changes(changes) if changes.is_empty() => {
                return Err(CError(xce_status::XCE_TIMEOUT, "nothing has changed".into()));
            }
            SchedulerUpdate::Whole(changes) | SchedulerUpdate::Changes(changes) => {
                view.update(changes)
            }
        }
        Ok(())
    })
}

/// The demand at this position, oldest first, or NULL past the last.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_demand(
    scheduler: Option<&xce_scheduler>,
    position: usize,
) -> Option<&xce_demand> {
    scheduler?.view.demand(position)
}

/// The host at this position, or NULL past the last.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_host(
    scheduler: Option<&xce_scheduler>,
    position: usize,
) -> Option<&xce_host> {
    scheduler?.view.host(position)
}

/// 1 if the view lets one element of the demand start on the host, and otherwise 0. The check
/// applies all of the controller's rules: resources, labels, task types, queue limits and
/// reservations.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_fits(
    scheduler: Option<&xce_scheduler>,
    demand: usize,
    host: usize,
) -> c_int {
    scheduler.is_some_and(|scheduler| scheduler.view.fits(demand, host)).into()
}

/// Starts `count` elements of the demand on the host. The view shows it after the next wait.
///
/// XCE_CONFLICT means that the decision is stale or impossible, and xce_last_error() says why. As
/// many of the elements as could start have then started.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_dispatch(
    scheduler: Option<&mut xce_scheduler>,
    demand: usize,
    host: usize,
    count: u32,
) -> xce_status {
    guard(|| {
        let xce_scheduler { role, view, .. } = required(scheduler, "scheduler")?;
        let missing = || invalid!("the view lacks demand {demand} or host {host}");
        decide(role, view.start(demand, host, count).ok_or_else(missing)?)
    })
}

/// Starts one element of a parallel job, whole or not at all, with `tasks[N]` of its tasks on the
/// host at position N, for N below `hosts`. Such a job fits no host by itself. If it is elastic it
/// keeps the size that it is given here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_scheduler_dispatch_parallel(
    scheduler: Option<&mut xce_scheduler>,
    demand: usize,
    tasks: *const u32,
    hosts: usize,
) -> xce_status {
    // SAFETY: the header asks for `hosts` numbers, or NULL.
    let tasks = unsafe { values(tasks, hosts) };
    guard(|| {
        let xce_scheduler { role, view, .. } = required(scheduler, "scheduler")?;
        let missing =
            || invalid!("the view lacks demand {demand}, or has fewer than {hosts} hosts");
        decide(role, view.start_parallel(demand, required(tasks, "tasks")?).ok_or_else(missing)?)
    })
}

fn decide(role: &mut SchedulerRole, decision: Decision) -> CResult {
    let refusal = role.dispatch(&[decision])?.pop();
    refusal.map_or(Ok(()), |(_, fault)| Err(Error::from(fault).into()))
}

/// Says why a job waits, in place of the built-in reason. `code` is one word, for programs, and
/// `text` follows the job's id, as in "waits for smaller jobs".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_scheduler_set_reason(
    scheduler: Option<&xce_scheduler>,
    job_id: u64,
    code: *const c_char,
    text: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for valid pointers or NULL.
    let (code, text) = unsafe { (CText::new(code, "code"), CText::new(text, "text")) };
    guard(|| {
        let role = &required(scheduler, "scheduler")?.role;
        let reason = Reason::new(&code.string()?, text.string()?);
        Ok(role.set_reasons(vec![(JobId(job_id), reason.into())]).wait()?)
    })
}

/// Gives a job its built-in reason back.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_clear_reason(
    scheduler: Option<&xce_scheduler>,
    job_id: u64,
) -> xce_status {
    guard(|| {
        Ok(required(scheduler, "scheduler")?.role.clear_reasons(vec![JobId(job_id)]).wait()?)
    })
}

/// Frees the scheduler. The built-in one takes over as soon as the client is disconnected too.
#[unsafe(no_mangle)]
pub extern "C" fn xce_scheduler_free(scheduler: Option<Box<xce_scheduler>>) {
    guard_free(scheduler);
}
