//! `xcectl gpus`.

use xce_cli::format::{joined, or_empty};
use xce_cli::{CommandResult, GlobalOptions};
use xce_model::host::{HostInfo, HostState};

use crate::hosts::HostListing;

pub fn list(listing: &HostListing, global: &GlobalOptions) -> CommandResult {
    let headings =
        ["HOST", "ID", "MODEL", "MEM", "STATE", "JOBS", "UTILISATION", "MEM_USED", "REASON"];
    let hosts = listing.hosts(&global.client()?)?;
    let present = hosts.iter().filter(|host| host.state != HostState::Gone);
    let gpus = Vec::from_iter(present.flat_map(HostInfo::gpu_rows));
    listing.columns.list(global, &gpus, headings, |gpu| {
        let (device, reading) = (&gpu.device, gpu.status.reading.as_ref());
        [
            gpu.host.clone(),
            device.id.clone(),
            device.model.clone(),
            or_empty(Some(device.mem).filter(|mem| mem.0 > 0)),
            gpu.state.into(),
            joined(&gpu.status.jobs, ","),
            or_empty(reading.and_then(|it| it.utilisation).map(|percent| format!("{percent}%"))),
            or_empty(reading.map(|it| it.mem_used)),
            or_empty(gpu.reason.as_ref()),
        ]
    })
}
