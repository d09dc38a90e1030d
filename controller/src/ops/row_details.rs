//! The requests and attempts that go with the rows of a listing, so that a client need not ask for
//! each job by itself.

use std::sync::Arc;

use xce_model::fault::Fault;
use xce_model::job::{AttemptInfo, JobOption, JobSpec, RowDetail, Words};
use xce_model::limits::{FRAME_BYTES, LABEL_BYTES};

use super::Context;
use super::attempts::Attempts;
use crate::state::Job;

/// A page ends once its details take about this much.
const PAGE_BYTES: usize = FRAME_BYTES / 4;
const MOST_ATTEMPTS: u32 = 100;

impl Context<'_> {
    /// The details of as many of the rows as fit a page, which is at least one.
    pub(super) fn row_details(
        &self,
        page: &[(&Arc<Job>, Option<u32>)],
        attempts: u32,
    ) -> Result<Vec<RowDetail>, Fault> {
        let actor = self.actor().ok();
        self.shared.read_history(|history| {
            // One transaction for the page saves each query from taking the database's lock.
            let _transaction = history.begin()?;
            let (mut details, mut bytes, mut past, mut previous) =
                (Vec::new(), 0, Attempts::new(history), None);
            if attempts == 1 {
                let elements =
                    page.iter().filter_map(|&(job, index)| Some((&**job, element_of(job, index)?)));
                past.read_ahead(elements.filter(|(job, index)| job.attempt(*index).is_none()))?;
            }
            for &(job, index) in page {
                let is_private = actor.is_some_and(|actor| actor.may_manage(job));
                let mut detail = RowDetail::default();
                if previous.replace(job.id) != Some(job.id) {
                    let request = request(&job.spec, is_private);
                    bytes += xce_protocol::codec::encode(&request).len();
                    detail.request = Some(request);
                }
                if let Some(index) = element_of(job, index) {
                    detail.attempts =
                        latest_attempts(job, index, attempts.min(MOST_ATTEMPTS), &mut past)?;
                }
                for attempt in detail.attempts.iter_mut().rev() {
                    attempt.account.take_if(|_| !is_private);
                    if bytes > PAGE_BYTES {
                        attempt.steps = Vec::new();
                    }
                    let steps =
                        attempt.steps.iter().map(|step| 128 + step.name.len() + step.hosts.len());
                    bytes += 128 * attempt.members.len() + steps.sum::<usize>();
                }
                details.push(detail);
                if bytes > PAGE_BYTES {
                    break;
                }
            }
            Ok(details)
        })
    }
}

/// The element that a row stands for, unless it stands for a whole array.
fn element_of(job: &Job, index: Option<u32>) -> Option<u32> {
    index.or((!job.results.is_array()).then_some(0))
}

fn latest_attempts(
    job: &Job,
    index: u32,
    count: u32,
    past: &mut Attempts,
) -> anyhow::Result<Vec<AttemptInfo>> {
    let current = job.attempt(index).filter(|attempt| count > 0 && !attempt.is_prefetched());
    let last_ended = job.attempts_made(index).saturating_sub(current.is_some().into());
    let mut attempts = match count - u32::from(current.is_some()) {
        0 => Vec::new(),
        _ if last_ended == 0 => Vec::new(),
        1 if current.is_none() => Vec::from_iter(past.latest(job, index)?),
        wanted => past.all(job, index, wanted)?,
    };
    // History may have moved on since the job was read.
    attempts.retain(|attempt| attempt.number <= last_ended);
    for outcome in attempts.iter_mut().filter_map(|attempt| attempt.outcome.as_mut()) {
        outcome.calls = None;
    }
    attempts.extend(current.map(|attempt| attempt.info(job.reference(index).index)));
    Ok(attempts)
}

fn request(spec: &JobSpec, is_private: bool) -> JobSpec {
    use JobOption::*;
    let is_shown = |option: &&JobOption| match option {
        Cpus(_) | Mem(_) | MemPerNode(_) | Disk(_) | Gpus(_) | GpusPerNode(_) | GpuModel(_)
        | Resource(_) | ResourcePerJob(_) => true,
        Nodes(_) | Tasks(_) | TasksPerNode(_) | Exclusive | Array(_) | After(_) | Begin(_)
        | NoRequeue | Slurm(_) => true,
        Name(_) | Account(_) | Comment(_) | Cwd(_) | Stdin(_) | Stdout(_) | Stderr(_)
        | Require(_) | Group(_) | Attach(_) => is_private,
        _ => false,
    };
    let options = spec.options.iter().filter(is_shown).cloned().collect();
    let mut room = if is_private { LABEL_BYTES } else { 0 };
    let fits = |word: &&bstr::BStr| {
        let has_room = word.len() < room;
        room = room.saturating_sub(word.len() + 1);
        has_room
    };
    let command = Words::new(spec.command.iter().take_while(fits)).unwrap_or_default();
    JobSpec { command, script: None, options }
}
