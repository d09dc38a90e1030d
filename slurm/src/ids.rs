//! The ids by which Slurm's commands name jobs, elements and steps.

use anyhow::Result;
use xce_model::fault::FaultKind;
use xce_model::job::slurm;
use xce_model::limits::PAGE_ROWS;
use xce_model::{Invalid, JobId, JobRef, indexes, invalid};
use xce_protocol::message::Filter;
use xceclient::Client;

const MOST_NAMED_ELEMENTS: u64 = 1_000_000;

/// Parses `12`, `12_3` or `12_[4-9]`. A plain number may turn out to be an element's.
pub fn parse(text: &str) -> Result<Vec<JobRef>, Invalid> {
    let parse = || {
        let Some((job, elements)) = text.split_once('_') else {
            let id = text.parse().ok()?;
            return Some(vec![slurm::element_in_digits(id).unwrap_or(JobId(id).into())]);
        };
        let job = JobId(job.parse().ok()?);
        if elements == "*" {
            return Some(vec![job.into()]);
        }
        let ranges = elements.trim_matches(['[', ']']).split('%').next()?;
        let indexes = indexes::parse(ranges).ok().filter(|set| set.len() <= MOST_NAMED_ELEMENTS)?;
        Some(indexes.into_iter().map(|index| JobRef::element(job, index)).collect())
    };
    parse().ok_or_else(|| invalid!("Invalid job id specified: {text}"))
}

/// Splits `12.3` into the job's id and the step's name.
pub fn split_step(text: &str) -> (&str, Option<&str>) {
    text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step)))
}

/// The jobs and elements that exist of those that were named, and the others.
#[derive(Default)]
pub struct Resolved {
    pub known: Vec<JobRef>,
    pub unknown: Vec<JobRef>,
}

impl Resolved {
    /// Unknown ids are kept, for the controller to refuse.
    pub fn all(self) -> Vec<JobRef> {
        [self.known, self.unknown].concat()
    }
}

pub fn resolve(client: &Client, items: &[impl AsRef<str>]) -> Result<Resolved> {
    let named =
        items.iter().map(|item| parse(item.as_ref())).collect::<Result<Vec<_>, _>>()?.concat();
    let ask = |jobs: &[JobRef]| {
        client.job_page(Filter { jobs: jobs.into(), ..Filter::default() }, None, PAGE_ROWS)
    };
    let exist = |answer: xceclient::Result<_>| match answer {
        Err(error) if error.is(FaultKind::NotFound) => Ok(false),
        other => other.map(|_| true),
    };
    let mut resolved = Resolved::default();
    for some in named.chunks(PAGE_ROWS as usize) {
        if exist(ask(some).wait())? {
            resolved.known.extend(some);
            continue;
        }
        for (&job, answer) in Vec::from_iter(some.iter().map(|job| (job, ask(&[*job])))) {
            match if exist(answer.wait())? { Some(job) } else { element_with_id(client, job)? } {
                Some(job) => resolved.known.push(job),
                None => resolved.unknown.push(job),
            }
        }
    }
    Ok(resolved)
}

/// An array's elements have the ids that follow the array's, so the array is the nearest older job.
fn element_with_id(client: &Client, unknown: JobRef) -> Result<Option<JobRef>> {
    if unknown.index.is_some() {
        return Ok(None);
    }
    let filter = Filter { all: true, newest_first: true, details: Some(0), ..Filter::default() };
    let page = client.job_page(filter, Some(unknown), 1).wait()?;
    let older =
        page.rows.first().zip(page.details.first().and_then(|detail| detail.request.as_ref()));
    Ok(older.and_then(|(array, request)| {
        Some(JobRef::element(
            array.id,
            slurm::element_with_id(&request.options, array.id, unknown.job.0)?,
        ))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_read() {
        assert_eq!(parse("70000000003"), Ok(vec![JobRef::element(JobId(7), 3)]));
        assert_eq!(parse("3_[1-2,9%4]").unwrap().len(), 3);
        assert!(["", "x", "1.0", "1_", "1_[0-4000000000]"].iter().all(|text| parse(text).is_err()));
    }
}
