//! Describing a job.

use std::ffi::{c_char, c_void};

use xce_model::invalid;
use xce_model::job::{JobScript, JobSpec, parse_option};
use xce_model::text::printable;

use super::pointers::{CText, required, strings, values};
use super::status::{CResult, guard, guard_free, guard_new, xce_status};

/// A job's command and its options. A spec can be submitted any number of times.
pub struct xce_job_spec(JobSpec);

pub(super) fn spec_of(spec: Option<&xce_job_spec>) -> CResult<JobSpec> {
    required(spec, "spec").map(|spec| spec.0.clone())
}

/// A job that runs a program. `argv` is the program and its arguments, and ends in NULL. Returns
/// NULL on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_spec_new(argv: *const *const c_char) -> Option<Box<xce_job_spec>> {
    // SAFETY: the header asks for a NULL-terminated list or NULL.
    let argv = unsafe { strings(argv) };
    guard_new(|| match required(argv, "argv")? {
        words if words.is_empty() => Err(invalid!("the job has no command").into()),
        words => Ok(xce_job_spec(JobSpec::command(words)?)),
    })
}

/// A job that runs the text of a script, whose `#XCE --option` lines become its options. `argv` is
/// the script's name and its arguments, and ends in NULL; it may itself be NULL. Returns NULL on
/// failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_spec_new_script(
    script: *const c_char,
    argv: *const *const c_char,
) -> Option<Box<xce_job_spec>> {
    // SAFETY: the header asks for a string and a NULL-terminated list, or NULL.
    let (script, argv) = unsafe { (CText::new(script, "script"), strings(argv)) };
    guard_new(|| {
        let words = argv.filter(|words| !words.is_empty()).unwrap_or(vec![b"script"]);
        let script = JobScript::read(&printable(words[0]), script.bytes()?)?;
        Ok(xce_job_spec(JobSpec::script(script, words)?))
    })
}

/// A job that calls `function`, written "./libf.so:symbol", with the `length` bytes at `input`,
/// which may be NULL if there are none. xce_function.h has the function's side. Returns NULL on
/// failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_spec_new_function(
    function: *const c_char,
    input: *const c_void,
    length: usize,
) -> Option<Box<xce_job_spec>> {
    // SAFETY: the header asks for a string and `length` bytes, or NULL.
    let (function, input) =
        unsafe { (CText::new(function, "function"), values(input.cast::<u8>(), length)) };
    guard_new(|| {
        let function = parse_option("function", Some(function.bytes()?))?;
        let input = parse_option(
            "input",
            Some(required(input.or((length == 0).then_some(&[])), "input")?),
        )?;
        Ok(xce_job_spec(JobSpec {
            options: [function, input].into_iter().collect(),
            ..JobSpec::default()
        }))
    })
}

/// Gives each element of a function's array an input of its own: the `lengths[i]` bytes at
/// `inputs[i]` go to the element with the i-th index. Set "array" first to choose the indexes, which
/// are otherwise 0 to `count` - 1. The inputs are copied, and may take 8 MiB in all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_spec_set_inputs(
    spec: Option<&mut xce_job_spec>,
    inputs: *const *const c_void,
    lengths: *const usize,
    count: usize,
) -> xce_status {
    // SAFETY: the header asks for arrays of `count` entries, or NULL.
    let (inputs, lengths) = unsafe { (values(inputs, count), values(lengths, count)) };
    guard(|| {
        let spec = required(spec, "spec")?;
        let mut list = Vec::new();
        for (&input, &length) in
            required(inputs, "inputs")?.iter().zip(required(lengths, "lengths")?)
        {
            // SAFETY: the header asks for `length` bytes, or NULL.
            let input = unsafe { values(input.cast::<u8>(), length) };
            list.push(required(input.or((length == 0).then_some(&[])), "an input")?);
        }
        Ok(spec.0.options.set_inputs(list)?)
    })
}

/// Sets an option, spelt as for `xcectl submit`: ("cpus", "4"), ("mem", "8G"), ("array", "1-100").
/// One that takes no value, such as "hold", is given NULL or "true". The last value wins, but
/// "env", "resource", "require" and the dependencies add up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_job_spec_set(
    spec: Option<&mut xce_job_spec>,
    option: *const c_char,
    value: *const c_char,
) -> xce_status {
    // SAFETY: the header asks for strings or NULL.
    let (option, value) = unsafe { (CText::new(option, "option"), CText::new(value, "value")) };
    guard(|| {
        let spec = required(spec, "spec")?;
        let option = parse_option(&option.string()?, value.optional_bytes())?;
        spec.0.options.retain(|old| !option.excludes(old));
        Ok(spec.0.options.add(option)?)
    })
}

/// Frees a spec. The jobs that were submitted from it are unaffected.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_spec_free(spec: Option<Box<xce_job_spec>>) {
    guard_free(spec);
}
