//! Slurm's patterns for the names of output files.

use bstr::{BString, ByteSlice};

/// What `%a` gives outside an array.
const NO_INDEX: &str = "4294967294";

/// Replaces each `%` and its letter with what `value` gives for the letter and a width. The width
/// is the number before the letter, to which numbers are padded with zeros.
fn fill(pattern: &[u8], value: impl Fn(u8, usize) -> Option<BString>) -> Option<BString> {
    let (mut path, mut rest) = (BString::default(), pattern);
    while let Some((text, after)) = rest.split_once_str("%") {
        let digits = after.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let width = after[..digits].to_str_lossy().parse().map_or(0, |width: usize| width.min(10));
        path.extend(text.iter().chain(value(*after.get(digits).unwrap_or(&b'%'), width)?.iter()));
        rest = after.get(digits + 1..).unwrap_or_default();
    }
    path.extend(rest);
    Some(path)
}

/// Whether the pattern has a placeholder with one of these letters.
pub fn uses_any(pattern: &[u8], letters: &str) -> bool {
    fill(pattern, |letter, _| (!letters.contains(char::from(letter))).then(BString::default))
        .is_none()
}

/// Translates a pattern into XCE's own syntax, if that can express it.
pub fn translate(pattern: &[u8], is_array: bool) -> Option<BString> {
    // To XCE the name `none` would mean no file.
    let is_reserved = pattern.eq_ignore_ascii_case(b"none");
    fill(pattern, |letter, width| match letter {
        _ if width > 0 => None,
        b'A' => Some("%j".into()),
        b'j' | b'J' if !is_array => Some("%j".into()),
        b'a' if is_array => Some("%a".into()),
        b'x' | b'u' | b'%' => Some([b'%', letter].into()),
        _ => None,
    })
    .filter(|_| !is_reserved)
}

/// The path that a pattern stands for. `variable` gives the job's or the task's variables.
pub fn expand(pattern: &[u8], variable: impl Fn(&str) -> Option<BString>) -> BString {
    let or = |name, default: &str| variable(name).unwrap_or_else(|| default.into());
    let (id, step) = (or("SLURM_JOB_ID", ""), variable("SLURM_STEP_ID"));
    let filled = fill(pattern, |letter, width| {
        let padded = |number: BString| format!("{:0>width$}", number.to_str_lossy()).into();
        Some(match letter {
            b'j' => padded(id.clone()),
            b'J' => step.as_ref().map_or(padded(id.clone()), |step| format!("{id}.{step}").into()),
            b'A' => padded(variable("SLURM_ARRAY_JOB_ID").unwrap_or(id.clone())),
            b'a' => padded(or("SLURM_ARRAY_TASK_ID", NO_INDEX)),
            b's' => step.clone().map_or("batch".into(), padded),
            b't' => padded(or("SLURM_PROCID", "0")),
            b'n' => padded(or("SLURM_NODEID", "0")),
            b'N' => or("SLURMD_NODENAME", ""),
            b'u' => or("SLURM_JOB_USER", ""),
            b'x' => or("SLURM_JOB_NAME", "").replace("/", "_").into(),
            b'%' => "%".into(),
            other => [b'%', other].into(),
        })
    });
    filled.unwrap_or_default()
}
