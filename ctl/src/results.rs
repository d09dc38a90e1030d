//! `xcectl results`.

use clap::Args;
use xce_model::JobRef;
use xce_model::job::{CallResult, JobState};
use xceclient::Client;

use crate::cli::{Global, examples};
use crate::print::{self, JsonArray};
use crate::{Outcome, status, words};

#[derive(Args)]
#[command(after_help = examples!("results 12", "results 12_7", "results --json 12"))]
pub struct Results {
    /// A job or an element gives its exact bytes. A whole array gives a line for each element
    id: JobRef,
}

impl Results {
    pub fn execute(self, global: &Global) -> Outcome {
        let client = global.client()?;
        let job = client.job(self.id).wait()?.info;
        if global.json {
            let mut array = JsonArray::default();
            client.results(self.id).try_for_each(|page| array.extend(&page?))?;
            array.finish()?;
        } else {
            print_bytes(&client, self.id, job.counts.is_some())?;
        }
        if job.state != JobState::Done {
            print::note(words::ending(&job));
        }
        Ok(status::of(job.state == JobState::Done))
    }
}

pub fn print_bytes(client: &Client, job: JobRef, as_lines: bool) -> anyhow::Result<()> {
    for page in client.results(job) {
        let mut text = Vec::new();
        for CallResult { bytes, .. } in page? {
            text.extend_from_slice(&bytes);
            text.extend((as_lines && !bytes.ends_with(b"\n")).then_some(b'\n'));
        }
        print::bytes(text)?;
    }
    Ok(())
}
