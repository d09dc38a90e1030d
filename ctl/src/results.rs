//! `xcectl results`.

use clap::Args;
use xce_cli::print::{self, JsonArray};
use xce_cli::{CommandResult, GlobalOptions, examples, format, status};
use xce_model::JobRef;
use xce_model::job::JobState;

#[derive(Args)]
#[command(after_help = examples!("results 12", "results 12_7", "results --json 12"))]
pub struct Results {
    /// A job or an element gives its exact bytes. A whole array gives a line for each element
    id: JobRef,
}

impl Results {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let client = global.client()?;
        let job = client.job(self.id).wait()?.info;
        if global.json {
            let mut array = JsonArray::default();
            client.results(self.id).try_for_each(|page| array.extend(&page?))?;
            array.finish()?;
        } else {
            xce_cli::replies::print_results(&client, self.id, job.counts.is_some())?;
        }
        if job.state != JobState::Done {
            print::note(format::ending(&job));
        }
        Ok(status::of(job.state == JobState::Done))
    }
}
