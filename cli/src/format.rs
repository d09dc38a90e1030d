//! Formatting jobs, counts and times for tables and messages.

use std::time::Duration;

use xce_model::Timestamp;
use xce_model::job::{Counts, Explanation, JobInfo, JobState};
use xce_model::units::Span;

pub fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Cuts the text to at most `most` characters, ending in dots if some were left out.
pub fn shortened(text: String, most: usize) -> String {
    match text.chars().nth(most) {
        Some(_) => text.chars().take(most.saturating_sub(3)).chain("...".chars()).collect(),
        None => text,
    }
}

pub fn local_time(time: Timestamp) -> String {
    time.to_jiff().to_zoned(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
}

/// The time from the job's start to its end, or to now. A waiting job has none.
pub fn elapsed(job: &JobInfo) -> Option<Span> {
    let is_waiting = matches!(job.state, JobState::Pending | JobState::Held);
    let started_at = job.started_at.filter(|_| !is_waiting)?;
    Some(match job.ended_at {
        Some(ended_at) => Span(ended_at.since(started_at)),
        None => Span(Duration::from_secs(Timestamp::now().since(started_at).as_secs())),
    })
}

/// What there is to say beyond a job's state: its elements, and why it waits or did not succeed.
pub fn remarks(job: &JobInfo) -> String {
    joined(job.counts.as_ref().map(Counts::to_string).into_iter().chain(own_reason(job)), "; ")
}

/// The job's reason, unless that only repeats its state.
fn own_reason(job: &JobInfo) -> Option<String> {
    let reason = job.reason.as_ref().filter(|_| job.state != JobState::Done)?;
    (reason.code != job.state.name()).then(|| reason.text.clone())
}

/// A sentence on how the job ended, such as `job 12 failed: exited with code 3`.
pub fn ending(job: &JobInfo) -> String {
    let verb = match job.state {
        JobState::Failed => "failed".into(),
        JobState::Cancelled => "was cancelled".into(),
        state => format!("is {state}"),
    };
    match own_reason(job) {
        Some(reason) => format!("job {} {verb}: {reason}", job.reference()),
        None => format!("job {} {verb}", job.reference()),
    }
}

pub fn explanation(explanation: &Explanation) -> String {
    let start =
        explanation.expected_start.map(|at| format!("; expected to start {}", local_time(at)));
    explanation.reason.text.clone() + &or_empty(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(shortened("ééééé".into(), 5), "ééééé");
        assert_eq!(shortened("éééééé".into(), 5), "éé...");
    }

    #[test]
    fn counts_name_only_the_states_that_occur() {
        let mut elements = Counts::default();
        (elements[JobState::Running], elements[JobState::Done]) = (2, 98);
        assert_eq!(elements.to_string(), "2 running, 98 done");
    }
}
