//! What the C interface does without a cluster.

use std::ffi::{CStr, c_int};
use std::ptr::{dangling_mut, null, null_mut};

use xce_model::job::JobState;

use super::client::xce_connect;
use super::job::{xce_state, xce_state_name};
use super::pointers::job_ref;
use super::query::parse_filter;
use super::spec::{spec_of, xce_job_spec_new, xce_job_spec_new_script, xce_job_spec_set};
use super::status::xce_status::*;
use super::status::{guard, xce_last_error};
use super::submit::xce_wait;

fn last_error() -> String {
    // SAFETY: it is never NULL, and is copied before anything else can fail.
    unsafe { CStr::from_ptr(xce_last_error()) }.to_str().unwrap().into()
}

#[test]
fn a_panic_becomes_a_status_and_errors_stay_on_their_thread() {
    assert_eq!(guard(|| panic!("on purpose")), XCE_INTERNAL);
    assert_eq!(last_error(), "libxceclient has a bug");
    assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
}

#[test]
fn null_is_named_and_a_failure_leaves_no_handle() {
    let (mut job, mut client) = (dangling_mut(), dangling_mut());
    // SAFETY: every pointer is NULL or valid.
    unsafe {
        assert!(xce_job_spec_new(null()).is_none());
        assert_eq!(last_error(), "`argv` is NULL");
        assert_eq!(xce_wait(None, 1, -1, 0, &mut job), XCE_NULL_ARGUMENT);
        assert_eq!(xce_connect(null(), null_mut()), XCE_NULL_ARGUMENT);
        assert_eq!(xce_connect(c"/nonexistent/\x1b".as_ptr(), &mut client), XCE_BAD_ACCESS);
    }
    assert!(last_error().starts_with("cannot read /nonexistent/\\u{1b}"));
    assert!(job.is_null() && client.is_null());
}

#[test]
fn options_are_checked_as_they_are_set() {
    // SAFETY: every pointer is NULL or valid.
    unsafe {
        let mut spec = xce_job_spec_new([c"true".as_ptr(), null()].as_ptr());
        assert_eq!(xce_job_spec_set(spec.as_deref_mut(), c"hold".as_ptr(), null()), XCE_OK);
        assert_eq!(xce_job_spec_set(spec.as_deref_mut(), c"cpus".as_ptr(), null()), XCE_INVALID);
    }
    assert_eq!(last_error(), "--cpus: needs a value (N)");
}

#[test]
fn an_index_is_an_element_or_the_whole_job() {
    let read = |index| job_ref(7, index).ok().map(|job| job.to_string());
    assert_eq!([-1, 0, -2, 1 << 32].map(read), [Some("7".into()), Some("7_0".into()), None, None]);
}

#[test]
fn states_have_the_same_names_as_everywhere_else() {
    // SAFETY: it returns a static string for any number.
    let name = |number| unsafe { CStr::from_ptr(xce_state_name(number)) }.to_str().unwrap();
    for state in JobState::ALL {
        assert_eq!(name(xce_state::from(state) as c_int), state.name());
    }
    assert_eq!(name(99), "none");
}

#[test]
fn filters_are_read_and_mistakes_named() {
    let filter = parse_filter(&[b"state=pending,held", b"name=a=\xff", b"all"]).unwrap();
    assert_eq!(filter.states, [JobState::Pending, JobState::Held]);
    assert_eq!((filter.name.unwrap(), filter.all), (b"a=\xff".into(), true));
    assert_eq!(
        parse_filter(&[b"usr=a"]).unwrap_err().0,
        "unknown filter `usr`; did you mean `user`?"
    );
    assert_eq!(parse_filter(&[b"queue"]).unwrap_err().0, "write it as queue=VALUE");
}

#[test]
fn a_request_per_node_overrides_the_script_s_request_per_task() {
    // SAFETY: every pointer is NULL or valid.
    let spec = unsafe {
        let mut spec = xce_job_spec_new_script(c"#XCE --mem 1G\ntrue".as_ptr(), null());
        let (option, value) = (c"mem-per-node".as_ptr(), c"all".as_ptr());
        assert_eq!(xce_job_spec_set(spec.as_deref_mut(), option, value), XCE_OK);
        spec
    };
    let options = spec_of(spec.as_deref()).ok().unwrap().options;
    assert_eq!((options.mem(), options.mem_per_node()), (None, Some(None)));
}
