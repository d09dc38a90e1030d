//! A test runner that counts a test that cannot run on this machine as ignored, with the reason.
//!
//! Rust's own runner decides what to ignore when the tests are compiled, so a test that finds out
//! later that it lacks root could only return, and count as passed. A test target that uses this
//! runner sets `harness = false`, and has these lines at its root:
//!
//! ```text
//! #[macro_use]
//! extern crate xce_test_runner;
//! use xce_test_runner::main;
//! ```
//!
//! The first two replace `#[test]` in all of its modules. The command line is the usual one, but
//! what a test prints is never captured, and `#[ignore]` and `#[should_panic]` have no effect.

use std::any::Any;
use std::process::ExitCode;

#[doc(hidden)]
pub use inventory;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
pub use xce_test_attribute::test;

/// What `#[test]` registers.
#[doc(hidden)]
pub struct Test {
    /// The function's path, starting with its crate.
    pub path: &'static str,
    pub function: fn(),
}

inventory::collect!(Test);

#[doc(hidden)]
#[macro_export]
macro_rules! register {
    ($function:ident) => {
        $crate::inventory::submit! {
            $crate::Test {
                path: concat!(module_path!(), "::", stringify!($function)),
                function: $function,
            }
        }
    };
}

/// The payload with which [`skip`] unwinds.
struct Skipped(String);

/// Ends the calling test, which then counts as ignored. Call it before the test checks anything:
/// a test of which only a part can run should be two tests.
pub fn skip(reason: &str) -> ! {
    // Unlike a panic, this prints nothing.
    std::panic::resume_unwind(Box::new(Skipped(reason.into())))
}

/// Skips the calling test unless it runs as root.
pub fn needs_root() {
    if !rustix::process::geteuid().is_root() {
        skip("needs root");
    }
}

pub fn main() -> ExitCode {
    let (mut arguments, filters) = command_line();
    // Many tests wait for a timer of the programs, which would leave a core idle.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(cores + 1);
    let matches = |name: &str, filter: &String| match arguments.exact {
        true => name == filter,
        false => name.contains(filter),
    };
    let mut trials: Vec<_> = inventory::iter::<Test>.into_iter().map(trial).collect();
    if !filters.is_empty() {
        trials.retain(|trial| filters.iter().any(|filter| matches(trial.name(), filter)));
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// The options, and the filters on names. libtest-mimic would take only one filter, and
/// `cargo test --workspace` gives the same ones to every runner.
fn command_line() -> (Arguments, Vec<String>) {
    const WITH_VALUE: [&str; 6] =
        ["--color", "--format", "--logfile", "--skip", "--test-threads", "-Z"];
    let (mut options, mut filters) = (Vec::<String>::new(), Vec::new());
    // The first word is the program's name.
    let mut is_value = true;
    for word in std::env::args() {
        let is_filter = !is_value && !word.starts_with('-');
        is_value = WITH_VALUE.contains(&word.as_str());
        if is_filter { &mut filters } else { &mut options }.push(word);
    }
    (Arguments::from_iter(options), filters)
}

/// Each test gets a new thread of its own name, as under Rust's runner. So a panic's message names
/// the test, and no thread-local value or namespace passes from one test to the next.
fn trial(test: &'static Test) -> Trial {
    let name = test.path.split_once("::").map_or(test.path, |(_crate, name)| name);
    Trial::ignorable_test(name, move || {
        let thread = std::thread::Builder::new().name(name.into()).spawn(test.function)?;
        match thread.join().map_err(|payload| payload.downcast::<Skipped>()) {
            Ok(()) => Ok(Completion::Completed),
            Err(Ok(skipped)) => Ok(Completion::ignored_with(skipped.0)),
            Err(Err(panic)) => Err(failure(&*panic)),
        }
    })
}

fn failure(panic: &dyn Any) -> Failed {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or_else(|| panic.downcast_ref::<&str>().copied());
    message.map_or_else(Failed::without_message, Failed::from)
}
