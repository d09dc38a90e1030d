//! Starting tasks in a running job.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};

use xce_model::job::Exit;
use xce_protocol::message::Stream;

use super::client::{client_of, milliseconds, xce_client};
use super::control::signal_of;
use super::members::job_or_own;
use super::pointers::{Out, required, strings, values};
use super::query::split_setting;
use super::status::{CError, guard, guard_free, xce_status};
use super::strings::c_string;
use crate::{TaskEvent, TaskSpec, Tasks};

/// Tasks that were started together.
pub struct xce_tasks {
    tasks: Tasks,
    event: Option<HeldTaskEvent>,
}

/// What a task's event reports. Later releases may add kinds.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum xce_task_event_kind {
    XCE_TASK_STARTED = 0,
    XCE_TASK_STDOUT = 1,
    XCE_TASK_STDERR = 2,
    /// The task has ended. This event comes after all of the task's output.
    XCE_TASK_ENDED = 3,
    /// The task could not be started, or its host has left the job. The task has no further event.
    XCE_TASK_FAILED = 4,
    /// Because of this task, the others are being ended.
    XCE_TASK_STOPPING = 5,
}

/// One event of one task. Later releases may add fields at the end.
#[repr(C)]
pub struct xce_task_event {
    pub kind: xce_task_event_kind,
    pub rank: u32,
    pub host: *const c_char,
    /// The process id of a task that has started, and otherwise 0.
    pub pid: u32,
    /// The exit code of a task that has ended by itself, and otherwise -1.
    pub exit_code: c_int,
    /// The signal that ended the task, or 0.
    pub signal: c_int,
    /// Output, or the cause of a failure or a stop. A NUL follows, which `length` does not count.
    pub data: *const c_char,
    pub length: usize,
}

struct HeldTaskEvent {
    event: xce_task_event,
    /// What `event` points into.
    _buffers: (CString, Vec<u8>),
}

impl HeldTaskEvent {
    fn new(event: TaskEvent, tasks: &Tasks) -> Self {
        use xce_task_event_kind::*;
        let (mut pid, mut exit, mut data) = (0, None, Vec::new());
        let (kind, rank) = match event {
            TaskEvent::Started { rank, pid: own } => {
                pid = own;
                (XCE_TASK_STARTED, rank)
            }
            TaskEvent::Output { rank, stream, bytes } => {
                data = bytes.into();
                (if stream == Stream::Stdout { XCE_TASK_STDOUT } else { XCE_TASK_STDERR }, rank)
            }
            TaskEvent::Ended { rank, exit: own } => {
                exit = Some(own);
                (XCE_TASK_ENDED, rank)
            }
            TaskEvent::Failed { rank, cause } | TaskEvent::Lost { rank, cause } => {
                data = cause.into();
                (XCE_TASK_FAILED, rank)
            }
            TaskEvent::Stopping { rank, cause } => {
                data = cause.into();
                (XCE_TASK_STOPPING, rank)
            }
        };
        let (host, length) = (c_string(tasks.host_of(rank).unwrap_or_default()), data.len());
        data.push(0);
        let event = xce_task_event {
            kind,
            rank,
            host: host.as_ptr(),
            pid,
            exit_code: exit.and_then(Exit::code).map_or(-1, c_int::from),
            signal: exit.and_then(Exit::signal).map_or(0, |signal| signal.0.into()),
            data: data.as_ptr().cast(),
            length,
        };
        Self { event, _buffers: (host, data) }
    }
}

/// Starts tasks in a running job of the caller's own, once it has the slots free. `id` may be
/// XCE_THIS_JOB. `argv` is the program and its arguments, and ends in NULL. `options` is NULL, or
/// ends in NULL and is spelt as for `xcectl tasks`: {"tasks=4", "keep-going", NULL}. The tasks get
/// no input unless "stdin" says who does.
///
/// Keep calling xce_tasks_next() while the tasks run. That call passes on MPI's barriers, and ends
/// the other tasks when one fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_tasks_start(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    argv: *const *const c_char,
    options: *const *const c_char,
    out: *mut *mut xce_tasks,
) -> xce_status {
    // SAFETY: the header asks for NULL-terminated lists and a valid pointer, or NULL.
    let (argv, options, out) = unsafe { (strings(argv), strings(options), Out::handle(out)) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        let mut spec = TaskSpec::new(required(argv, "argv")?)?;
        for (name, value) in options.into_iter().flatten().map(split_setting) {
            spec.set(&name, value)?;
        }
        out.give(Some(xce_tasks {
            tasks: client.run_tasks(job_or_own(id, index)?, &spec)?,
            event: None,
        }));
        Ok(())
    })
}

/// How many tasks there are.
#[unsafe(no_mangle)]
pub extern "C" fn xce_tasks_size(tasks: Option<&xce_tasks>) -> u32 {
    tasks.map_or(0, |it| it.tasks.size())
}

/// Waits up to `timeout_ms` (-1: without limit) for an event, which lasts until the next call.
/// XCE_OK with a NULL event means that all tasks have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_tasks_next(
    tasks: Option<&mut xce_tasks>,
    timeout_ms: c_int,
    event: *mut *const xce_task_event,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::new(event) };
    out.set(std::ptr::null());
    guard(|| {
        let (xce_tasks { tasks, event }, out) = (required(tasks, "tasks")?, out.required("event")?);
        match tasks.next_event(milliseconds(timeout_ms))? {
            Some(next) => out.set(&event.insert(HeldTaskEvent::new(next, tasks)).event),
            None if tasks.is_over() => {}
            None => return Err(CError(xce_status::XCE_TIMEOUT, "no task has news".into())),
        }
        Ok(())
    })
}

/// A descriptor that poll() finds readable when xce_tasks_next() has more to do. Before each poll,
/// call that with a timeout of 0 until it gives XCE_TIMEOUT. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn xce_tasks_fd(tasks: Option<&xce_tasks>) -> c_int {
    tasks.map_or(-1, |it| it.tasks.waker().as_fd().as_raw_fd())
}

/// Sends a signal to each task's process group.
#[unsafe(no_mangle)]
pub extern "C" fn xce_tasks_signal(
    tasks: Option<&mut xce_tasks>,
    signal_number: c_int,
) -> xce_status {
    guard(|| {
        required(tasks, "tasks")?.tasks.signal(signal_of(signal_number)?);
        Ok(())
    })
}

/// Ends the tasks: TERM, then KILL after the grace period. Their ends still come as events.
#[unsafe(no_mangle)]
pub extern "C" fn xce_tasks_stop(tasks: Option<&mut xce_tasks>) -> xce_status {
    guard(|| {
        required(tasks, "tasks")?.tasks.stop();
        Ok(())
    })
}

/// Passes input to the tasks without blocking, and sets `taken` to how much. A `length` of 0 ends
/// the input. XCE_TIMEOUT means that the tasks have yet to take the last input: call
/// xce_tasks_next(), with a timeout, and try again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_tasks_write(
    tasks: Option<&mut xce_tasks>,
    data: *const c_void,
    length: usize,
    taken: *mut usize,
) -> xce_status {
    // SAFETY: the header asks for `length` bytes and a valid pointer, or NULL.
    let (data, taken) = unsafe { (values(data.cast::<u8>(), length), Out::new(taken)) };
    taken.set(0);
    guard(|| {
        let tasks = &mut required(tasks, "tasks")?.tasks;
        if !tasks.wants_input() {
            return Err(CError(
                xce_status::XCE_TIMEOUT,
                "the last input is still on its way".into(),
            ));
        }
        match length {
            0 => {
                tasks.end_input();
            }
            _ => taken.required("taken")?.set(tasks.write_input(required(data, "data")?)),
        }
        Ok(())
    })
}

/// The worst exit code so far, with 128 added to a signal, 127 for a task that could not start and
/// 125 for one that was lost. Tasks that were ended because of another do not count.
#[unsafe(no_mangle)]
pub extern "C" fn xce_tasks_exit_code(tasks: Option<&xce_tasks>) -> c_int {
    tasks.map_or(-1, |it| it.tasks.exit_status().into())
}

/// Frees the handle and the tasks' slots, and kills any task that still runs.
#[unsafe(no_mangle)]
pub extern "C" fn xce_tasks_free(tasks: Option<Box<xce_tasks>>) {
    guard_free(tasks);
}
