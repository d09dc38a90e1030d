//! The ways into a running job: `xcectl shell`, `forward` and `ssh-config`, and `alloc`, which makes
//! a job to go into.

pub mod alloc;
pub mod forward;
pub mod shell;
pub mod ssh;

use anyhow::bail;
use xce_cli::format;
use xce_model::JobRef;
use xce_model::job::JobState;
use xceclient::Client;

/// Says why a job cannot be entered now. A session in a suspended job would only hang.
fn check_running(client: &Client, job: JobRef) -> anyhow::Result<()> {
    match client.why(job).wait()? {
        (JobState::Running, _) => Ok(()),
        (JobState::Suspended, _) => bail!("job {job} is suspended"),
        (state, why) => {
            bail!("job {job} is not running but {state}: {}", format::explanation(&why))
        }
    }
}
