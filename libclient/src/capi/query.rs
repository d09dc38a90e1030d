//! Asking about jobs and the cluster.

use std::ffi::{CString, c_char};

use xce_model::job::JobInfo;
use xce_model::json::{self, ToJson};
use xce_model::text::{printable, suggestion};
use xce_model::{Invalid, invalid};
use xce_protocol::message::Filter;

use super::client::{client_of, xce_client};
use super::job::xce_job;
use super::pointers::{CText, Out, job_ref, required, strings};
use super::status::{guard, guard_free, xce_status};
use super::strings::{c_pointer, c_string};
use crate::{JobPages, PastTime};

/// A listing of jobs, fetched a page at a time as it is read.
pub struct xce_job_list {
    pages: JobPages,
    rows: std::vec::IntoIter<JobInfo>,
}

/// A JSON document, with the fields that `xcectl --json` prints.
pub struct xce_json(CString);

impl xce_json {
    pub(super) fn of(value: &impl ToJson) -> Self {
        Self(c_string(json::compact(value)))
    }
}

/// Fetches one job or element, however old.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_get(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    out: *mut *mut xce_job,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        out.give(Some(client.job(job_ref(id, index)?).wait()?.into()));
        Ok(())
    })
}

/// Lists the live jobs and those that have just ended, by rising id. `filters` is NULL, or a list
/// that ends in NULL, of any of: "id=12", "state=pending,held", "queue=Q", "user=U", "name=N",
/// "all" (adds history), "since=2d" (adds what has ended since), "elements" (a row for each of an
/// array's) and "newest-first".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_list_open(
    client: Option<&xce_client>,
    filters: *const *const c_char,
    out: *mut *mut xce_job_list,
) -> xce_status {
    // SAFETY: the header asks for a NULL-terminated list and a valid pointer, or NULL.
    let (filters, out) = unsafe { (strings(filters), Out::handle(out)) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        let mut pages = client.jobs(parse_filter(&filters.unwrap_or_default())?);
        let rows = pages.next().transpose()?.unwrap_or_default().into_iter();
        out.give(Some(xce_job_list { pages, rows }));
        Ok(())
    })
}

/// Splits `name=value`, or takes a bare name.
pub(super) fn split_setting(setting: &[u8]) -> (String, Option<&[u8]>) {
    let mut parts = setting.splitn(2, |&byte| byte == b'=');
    (printable(parts.next().unwrap_or_default()), parts.next())
}

pub(super) fn parse_filter(settings: &[&[u8]]) -> Result<Filter, Invalid> {
    const NAMES: [&str; 9] =
        ["id", "state", "queue", "user", "name", "since", "all", "elements", "newest-first"];
    let mut filter = Filter::default();
    for setting in settings {
        let (name, value) = split_setting(setting);
        let text = value.map(String::from_utf8_lossy);
        match (name.as_str(), text.as_deref()) {
            ("id", Some(ids)) => filter.jobs.extend(parse_list::<xce_model::JobRef>(ids)?),
            ("state", Some(states)) => filter.states.append(&mut parse_list(states)?),
            ("queue", Some(queue)) => filter.queue = Some(queue.into()),
            ("user", Some(user)) => filter.user = Some(user.into()),
            ("name", Some(_)) => filter.name = value.map(Into::into),
            ("since", Some(time)) => {
                (filter.all, filter.since) = (true, Some(time.parse::<PastTime>()?.0))
            }
            ("all", None) => filter.all = true,
            ("elements", None) => filter.elements = true,
            ("newest-first", None) => filter.newest_first = true,
            (known, None) if NAMES.contains(&known) => Err(invalid!("write it as {known}=VALUE"))?,
            (known, _) if NAMES.contains(&known) => Err(invalid!("{known} takes no value"))?,
            _ => Err(invalid!("unknown filter `{name}`{}", suggestion(&name, NAMES)))?,
        }
    }
    Ok(filter)
}

fn parse_list<T: std::str::FromStr<Err = Invalid>>(text: &str) -> Result<Vec<T>, Invalid> {
    text.split(',').map(str::parse).collect()
}

/// Gives the next job, which the caller frees, or NULL after the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_list_next(
    list: Option<&mut xce_job_list>,
    out: *mut *mut xce_job,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (list, out) = (required(list, "list")?, out.required("out")?);
        if list.rows.len() == 0 {
            list.rows = list.pages.next().transpose()?.unwrap_or_default().into_iter();
        }
        out.give(list.rows.next().map(Into::into));
        Ok(())
    })
}

/// Frees a listing, whether or not it was read to its end.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_list_free(list: Option<Box<xce_job_list>>) {
    guard_free(list);
}

/// Why a job waits, with the numbers behind the reason and its expected start. For the words
/// alone, xce_job_reason() is enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_why(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    out: *mut *mut xce_json,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out, job) = (client_of(client)?, out.required("out")?, job_ref(id, index)?);
        let (state, why) = client.why(job).wait()?;
        out.give(Some(xce_json::of(&json::WhyView::new(job, state, &why))));
        Ok(())
    })
}

/// Describes the "hosts", "gpus", "accounts", "queues", "resources", "reservations" or "cluster".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_describe(
    client: Option<&xce_client>,
    subject: *const c_char,
    out: *mut *mut xce_json,
) -> xce_status {
    // SAFETY: the header asks for valid pointers or NULL.
    let (subject, out) = unsafe { (CText::new(subject, "subject"), Out::handle(out)) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        let description = match subject.string()?.as_str() {
            "hosts" => xce_json::of(&client.hosts()?),
            "gpus" => xce_json::of(&client.gpus()?),
            "accounts" => xce_json::of(&client.accounts().wait()?),
            "queues" => xce_json::of(&client.queues().wait()?),
            "resources" => xce_json::of(&client.resources().wait()?),
            "reservations" => xce_json::of(&client.reservations().wait()?),
            "cluster" => xce_json::of(&client.cluster().wait()?),
            other => Err(invalid!(
                "cannot describe {other:?}; write hosts, gpus, accounts, queues, resources, reservations or cluster"
            ))?,
        };
        out.give(Some(description));
        Ok(())
    })
}

/// The document, on one line.
#[unsafe(no_mangle)]
pub extern "C" fn xce_json_text(json: Option<&xce_json>) -> *const c_char {
    c_pointer(json.map(|json| &json.0))
}

/// Frees a document.
#[unsafe(no_mangle)]
pub extern "C" fn xce_json_free(json: Option<Box<xce_json>>) {
    guard_free(json);
}
