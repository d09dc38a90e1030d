//! The administrator's verbs: hosts, queues, resources and the controller.

use std::ffi::c_char;

use xce_model::units::parse_duration;
use xce_protocol::message::{HostControl, HostVerb, QueueVerb};

use super::client::{client_of, xce_client};
use super::pointers::CText;
use super::status::{CResult, guard, xce_status};

fn change_host(
    client: Option<&xce_client>,
    host: CText,
    verb: impl FnOnce() -> CResult<HostVerb>,
) -> xce_status {
    guard(|| {
        let client = client_of(client)?;
        let change = HostControl::Change { hosts: vec![host.string()?], verb: verb()? };
        Ok(client.control_hosts(change).wait()?)
    })
}

fn change_queue(client: Option<&xce_client>, queue: CText, verb: QueueVerb) -> xce_status {
    guard(|| Ok(client_of(client)?.control_queue(queue.string()?, verb).wait()?))
}

/// Lets a host take jobs again, after closing or draining.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_open(
    client: Option<&xce_client>,
    host: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    change_host(client, unsafe { CText::new(host, "host") }, || Ok(HostVerb::Open))
}

/// Starts no more jobs on a host. `reason` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_close(
    client: Option<&xce_client>,
    host: *const c_char,
    reason: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for strings or NULL.
    let (host, reason) = unsafe { (CText::new(host, "host"), CText::new(reason, "reason")) };
    change_host(client, host, || Ok(HostVerb::Close { reason: reason.optional_string()? }))
}

/// Closes a host, and has its worker exit once its jobs have ended. `reason` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_drain(
    client: Option<&xce_client>,
    host: *const c_char,
    reason: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for strings or NULL.
    let (host, reason) = unsafe { (CText::new(host, "host"), CText::new(reason, "reason")) };
    change_host(client, host, || Ok(HostVerb::Drain { reason: reason.optional_string()? }))
}

/// Declares a host dead: its jobs move at once, and it is closed. `reason` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_down(
    client: Option<&xce_client>,
    host: *const c_char,
    reason: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for strings or NULL.
    let (host, reason) = unsafe { (CText::new(host, "host"), CText::new(reason, "reason")) };
    change_host(client, host, || Ok(HostVerb::Down { reason: reason.optional_string()? }))
}

/// Sets a label, which wins over the worker's own. A NULL `value` takes it away.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_label(
    client: Option<&xce_client>,
    host: *const c_char,
    key: *const c_char,
    value: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for strings or NULL.
    let (host, key, value) =
        unsafe { (CText::new(host, "host"), CText::new(key, "key"), CText::new(value, "value")) };
    let labels = || Ok(HostVerb::Label([(key.string()?, value.optional_string()?)].into()));
    change_host(client, host, labels)
}

/// Forgets a host whose worker is not connected, and gives up its jobs at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_remove(
    client: Option<&xce_client>,
    host: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    change_host(client, unsafe { CText::new(host, "host") }, || Ok(HostVerb::Remove))
}

/// Sets hosts aside, or replaces the reservation of that name. `hosts` and `users` have commas
/// between their names; NULL `users` means maintenance. `begin` reads like "+10m" or "22:00", and
/// NULL is now. `length` reads like "2h".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_reserve(
    client: Option<&xce_client>,
    name: *const c_char,
    hosts: *const c_char,
    users: *const c_char,
    begin: *const c_char,
    length: *const c_char,
) -> xce_status {
    let arguments =
        [(name, "name"), (hosts, "hosts"), (users, "users"), (begin, "begin"), (length, "length")];
    // SAFETY: the header asks for strings or NULL.
    let texts = arguments.map(|(pointer, name)| unsafe { CText::new(pointer, name) });
    let [name, hosts, users, begin, length] = texts;
    let names = |list: String| list.split(',').map(|name| name.trim().to_owned()).collect();
    guard(|| {
        let client = client_of(client)?;
        let reserve = HostControl::Reserve {
            name: name.string()?,
            hosts: names(hosts.string()?),
            users: users.optional_string()?.map(names).unwrap_or_default(),
            start: begin.optional_string()?.as_deref().unwrap_or("now").parse()?,
            length: parse_duration(&length.string()?)?,
        };
        Ok(client.control_hosts(reserve).wait()?)
    })
}

/// Ends the reservation of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_host_unreserve(
    client: Option<&xce_client>,
    name: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    let name = unsafe { CText::new(name, "name") };
    guard(|| {
        let client = client_of(client)?;
        Ok(client.control_hosts(HostControl::Unreserve { name: name.string()? }).wait()?)
    })
}

/// Makes a queue accept new jobs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_queue_open(
    client: Option<&xce_client>,
    queue: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    change_queue(client, unsafe { CText::new(queue, "queue") }, QueueVerb::Open)
}

/// Makes a queue refuse new jobs. Those that it has still start.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_queue_close(
    client: Option<&xce_client>,
    queue: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    change_queue(client, unsafe { CText::new(queue, "queue") }, QueueVerb::Close)
}

/// Makes a queue start jobs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_queue_activate(
    client: Option<&xce_client>,
    queue: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    change_queue(client, unsafe { CText::new(queue, "queue") }, QueueVerb::Activate)
}

/// Makes a queue start no jobs. It still accepts them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_queue_inactivate(
    client: Option<&xce_client>,
    queue: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for a string or NULL.
    change_queue(client, unsafe { CText::new(queue, "queue") }, QueueVerb::Inactivate)
}

/// Sets a shared resource's count. `host_group` is NULL for one that the whole cluster shares.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_resource_set(
    client: Option<&xce_client>,
    name: *const c_char,
    host_group: *const c_char,
    count: u64,
) -> xce_status {
    // SAFETY: the header asks for strings or NULL.
    let (name, group) = unsafe { (CText::new(name, "name"), CText::new(host_group, "host_group")) };
    guard(|| {
        let client = client_of(client)?;
        Ok(client.set_resource(name.string()?, group.optional_string()?, count).wait()?)
    })
}

/// Makes the controller apply its settings file again. A bad file changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn xce_reload(client: Option<&xce_client>) -> xce_status {
    guard(|| Ok(client_of(client)?.reload().wait().map(drop)?))
}

/// Stops the controller, and returns once it has gone. Running jobs go on.
#[unsafe(no_mangle)]
pub extern "C" fn xce_shutdown(client: Option<&xce_client>) -> xce_status {
    guard(|| Ok(client_of(client)?.shutdown().wait()?))
}
