//! A running job's members, and resizing an elastic job.

use std::ffi::{CString, c_char, c_int};
use std::time::Duration;

use xce_model::fault::FaultKind;
use xce_model::job::Roster;
use xce_model::{JobRef, invalid};
use xce_protocol::message::Resize;

use super::client::{client_of, milliseconds, xce_client};
use super::pointers::{Out, job_ref, required, values};
use super::status::{CError, CResult, guard, guard_free, xce_status};
use super::strings::c_string;
use crate::{Error, calling_job, calling_member};

/// As a job's id, for tasks and members: the job or element that this process is part of. The index
/// is then ignored.
pub const XCE_THIS_JOB: u64 = 0;
/// As a generation or a size: none is given.
pub const XCE_ANY: i64 = -1;

pub(super) fn job_or_own(id: u64, index: i64) -> CResult<JobRef> {
    if id == XCE_THIS_JOB { Ok(calling_job()?) } else { job_ref(id, index) }
}

fn optional(number: i64, name: &str) -> CResult<Option<u32>> {
    let wrong = |_| invalid!("{number} is neither a {name} nor XCE_ANY").into();
    (number != XCE_ANY).then(|| u32::try_from(number).map_err(wrong)).transpose()
}

/// One generation of a job.
pub struct xce_members {
    generation: u32,
    own_rank: Option<u32>,
    /// Each member, with the strings that it points into.
    members: Vec<(xce_member, [CString; 2])>,
}

/// One member of a job. Later releases may add fields at the end.
#[repr(C)]
pub struct xce_member {
    /// The member's id, as in $XCE_MEMBER. Unlike the rank, the id never changes.
    pub id: u32,
    /// How many tasks the member has resources for.
    pub slots: u32,
    pub host: *const c_char,
    /// The host's label "address", or else its name.
    pub address: *const c_char,
}

impl xce_members {
    fn new(roster: &Roster, job: JobRef) -> Self {
        let members = roster.members.iter().map(|member| {
            let names = [&member.host, &member.address].map(c_string);
            let (host, address) = (names[0].as_ptr(), names[1].as_ptr());
            (xce_member { id: member.id, slots: member.slots, host, address }, names)
        });
        let own_rank = calling_member(job).and_then(|member| roster.rank_of(member));
        Self { generation: roster.generation, own_rank, members: members.collect() }
    }
}

/// A running job's members. `id` may be XCE_THIS_JOB. With a generation for `since` instead of
/// XCE_ANY, it waits up to `timeout_ms` (-1: without limit) for that one or a later one. So to
/// watch for changes, pass one more than the last. XCE_CONFLICT means that the job is not running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_members_get(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    since: i64,
    timeout_ms: c_int,
    out: *mut *mut xce_members,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        let (job, since) = (job_or_own(id, index)?, optional(since, "generation")?);
        let mut pending = client.members(job, since);
        let timeout = since.and(milliseconds(timeout_ms)).unwrap_or(Duration::MAX);
        // Interrupting the request still brings an answer that was ready, however short the wait.
        let roster = match pending.wait_timeout(timeout).unwrap_or_else(|| pending.interrupt()) {
            Err(error) if error.is(FaultKind::Withdrawn) => {
                return Err(CError(
                    xce_status::XCE_TIMEOUT,
                    format!("job {job} has no new generation"),
                ));
            }
            answer => answer?,
        };
        let ended = || Error::from(FaultKind::Conflict.because(format!("job {job} has ended")));
        out.give(Some(xce_members::new(&roster.ok_or_else(ended)?, job)));
        Ok(())
    })
}

/// The generation's number, which rises with each change.
#[unsafe(no_mangle)]
pub extern "C" fn xce_members_generation(members: Option<&xce_members>) -> i64 {
    members.map_or(-1, |members| members.generation.into())
}

/// How many members the generation has.
#[unsafe(no_mangle)]
pub extern "C" fn xce_members_size(members: Option<&xce_members>) -> u32 {
    members.map_or(0, |members| members.members.len() as u32)
}

/// The rank of the member that this process is part of, or -1 if that member has to leave or this
/// process is in none.
#[unsafe(no_mangle)]
pub extern "C" fn xce_members_own_rank(members: Option<&xce_members>) -> i64 {
    members.and_then(|members| members.own_rank).map_or(-1, i64::from)
}

/// The member of this rank, or NULL past the last.
#[unsafe(no_mangle)]
pub extern "C" fn xce_members_at(members: Option<&xce_members>, rank: u32) -> Option<&xce_member> {
    members?.members.get(rank as usize).map(|(member, _)| member)
}

/// Frees the generation and its members.
#[unsafe(no_mangle)]
pub extern "C" fn xce_members_free(members: Option<Box<xce_members>>) {
    guard_free(members);
}

/// Gives an elastic job `size` members, as room allows, or with XCE_ANY keeps those that stay. The
/// `count` ranks in `remove` must leave; if more members must leave, they are the youngest. Unless
/// `generation` is XCE_ANY, the job must still be in that generation, or the result is
/// XCE_CONFLICT. `id` may be XCE_THIS_JOB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_resize(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    size: i64,
    remove: *const u32,
    count: usize,
    generation: i64,
) -> xce_status {
    // SAFETY: the header asks for `count` ranks, or NULL.
    let remove = unsafe { values(remove, count) };
    guard(|| {
        let client = client_of(client)?;
        let remove = if count == 0 { Vec::new() } else { required(remove, "remove")?.into() };
        let (size, generation) = (optional(size, "size")?, optional(generation, "generation")?);
        Ok(client.resize(job_or_own(id, index)?, Resize { size, remove, generation })?)
    })
}
