//! The Standard Workload Format: one job a line, in 18 numeric fields, with -1 for unknown.

use std::time::Duration;

use xce_model::text::printable;
use xce_model::units::LONGEST_DURATION;
use xce_model::{Invalid, invalid};

const FIELDS: usize = 18;

#[derive(Debug, Clone, PartialEq)]
pub struct TraceJob {
    pub id: u64,
    /// The time of submission, from the start of the trace.
    pub submit: Duration,
    /// The run time, cut at the time limit.
    pub run: Duration,
    pub cpus: u32,
    pub limit: Option<Duration>,
    pub user: i64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trace {
    pub jobs: Vec<TraceJob>,
    /// The number of jobs that were left out for lack of a positive run time or size.
    pub skipped: usize,
    /// The machine's CPUs, from the header's `MaxProcs`.
    pub cpus: Option<u32>,
}

impl Trace {
    /// Parses a trace, whose comments may be in any encoding. `name` is for error messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, Invalid> {
        if bytes.starts_with(b"\x1f\x8b") {
            return Err(invalid!("{name} is compressed; unpack it with gunzip first"));
        }
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(invalid!("{name} is saved as UTF-16; save it as UTF-8"));
        }
        let mut trace = Self::default();
        let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n', '\r'])) {
            let (fields, comment) = line.split_once(';').unwrap_or((line, ""));
            if let Some(cpus) = comment.trim().strip_prefix("MaxProcs:") {
                trace.cpus = cpus.trim().parse().ok().filter(|&cpus| cpus > 0);
            }
            if !fields.trim().is_empty() {
                match parse_job(fields).map_err(|cause| invalid!("{name}:{number}: {cause}"))? {
                    Some(job) => trace.jobs.push(job),
                    None => trace.skipped += 1,
                }
            }
        }
        match trace.jobs.is_empty() {
            true => Err(invalid!("{name} has no job with a run time and a size")),
            false => Ok(trace),
        }
    }
}

fn parse_job(line: &str) -> Result<Option<TraceJob>, Invalid> {
    let words: Vec<_> = line.split_whitespace().take(FIELDS + 1).collect();
    if words.len() != FIELDS {
        return Err(invalid!(
            "a job has {FIELDS} fields, and this line has {}",
            line.split_whitespace().count()
        ));
    }
    let mut fields = [0.0; FIELDS];
    for (position, word) in words.iter().enumerate() {
        let number = word.parse().ok().filter(|number: &f64| number.is_finite());
        let shown = || printable(&word[..word.floor_char_boundary(40)]);
        fields[position] = number
            .ok_or_else(|| invalid!("field {} is \"{}\", not a number", position + 1, shown()))?;
    }
    let [id, submit, _, run, used_cpus, _, _, asked_cpus, limit, _, _, user, ..] = fields;
    let cpus = if asked_cpus > 0.0 { asked_cpus } else { used_cpus };
    if run <= 0.0 || cpus <= 0.0 {
        return Ok(None);
    }
    let seconds = |what: &str, seconds: f64, most: Duration| {
        let duration =
            Duration::try_from_secs_f64(seconds).ok().filter(|duration| *duration <= most);
        duration.ok_or_else(|| invalid!("the {what}, {seconds}, is out of range"))
    };
    let limit = (limit > 0.0)
        .then(|| seconds("requested time", limit, 100 * LONGEST_DURATION))
        .transpose()?;
    let run = seconds("run time", run, LONGEST_DURATION)?;
    Ok(Some(TraceJob {
        id: id as u64,
        // Some traces count from the Unix epoch.
        submit: seconds("submit time", submit, 100 * LONGEST_DURATION)?,
        run: limit.map_or(run, |limit| run.min(limit)),
        cpus: cpus.ceil() as u32,
        limit,
        user: user as i64,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "; MaxProcs: 8\n1 0 5 90 4 -1 -1 2 60 -1 1 7 1 -1 -1 -1 -1 -1\n\
                         2 9 5 -1 4 -1 -1 4 60 -1 5 7 1 -1 -1 -1 -1 -1\n";

    #[test]
    fn a_job_is_sized_by_its_request_and_cut_at_its_limit() {
        let trace = Trace::parse("t", CLEAN.as_bytes()).unwrap();
        let minute = Duration::from_secs(60);
        let job = TraceJob {
            id: 1,
            submit: Duration::ZERO,
            run: minute,
            cpus: 2,
            limit: Some(minute),
            user: 7,
        };
        assert_eq!(trace, Trace { jobs: vec![job], skipped: 1, cpus: Some(8) });
        let windows =
            format!("\u{feff}{}\r\n", CLEAN.replace('\n', "\r\n").replace(" 5 ", "\t5  "));
        assert_eq!(Trace::parse("t", windows.as_bytes()), Ok(trace));
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, message) in [
            (format!("{CLEAN}3 1 2\n"), "t:4: a job has 18 fields, and this line has 3"),
            (CLEAN.replace("90", "soon"), "t:2: field 4 is \"soon\", not a number"),
            (CLEAN.replace("1 0 5", "1 -3 5"), "t:2: the submit time, -3, is out of range"),
        ] {
            assert_eq!(Trace::parse("t", text.as_bytes()).unwrap_err().0, message);
        }
    }
}
