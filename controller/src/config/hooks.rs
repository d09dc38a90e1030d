//! The `[hooks]` table.

use std::time::Duration;

use serde::Deserialize;
use xce_model::cluster::HooksConf;
use xce_model::units::Span;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HookSettings {
    pub before_start: Option<String>,
    pub after_start: Option<String>,
    pub before_shutdown: Option<String>,
    pub after_shutdown: Option<String>,
    on_submit: Option<String>,
    on_job_end: Option<String>,
    on_host_change: Option<String>,
    fence: Option<String>,
    fence_after: Option<Span>,
    pub timeout: Option<Span>,
}

impl HookSettings {
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

    /// The hooks that are replicated, so that every leader enforces the same rules.
    pub fn conf(&self) -> HooksConf {
        HooksConf {
            on_submit: self.on_submit.clone(),
            on_job_end: self.on_job_end.clone(),
            on_host_change: self.on_host_change.clone(),
            fence: self.fence.clone(),
            fence_after: self.fence_after.map(|span| span.0),
            timeout: self.timeout.map_or(Self::DEFAULT_TIMEOUT, |span| span.0),
        }
    }
}
