//! The JSON view of a GPU.

use schemars::JsonSchema;
use serde::Serialize;

use super::view::{Amount, Bytes, ToJson};
use crate::gpu::GpuInfo;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Gpu")]
pub struct GpuView {
    host: String,
    id: String,
    uuid: Option<String>,
    model: Option<String>,
    mem: Option<Bytes>,
    numa_node: Option<u16>,
    linked: Vec<String>,
    state: &'static str,
    reason: Option<String>,
    /// The sum of the shares that jobs hold, from 0 to 1
    held: Amount,
    jobs: Vec<u64>,
    /// The share of the time in which the device is busy, from 0 to 1
    utilisation: Option<f64>,
    mem_used: Option<Bytes>,
}

impl ToJson for GpuInfo {
    type View<'a> = GpuView;

    fn view(&self) -> GpuView {
        let (device, reading) = (&self.device, self.status.reading.as_ref());
        let known = |text: &String| (!text.is_empty()).then(|| text.clone());
        GpuView {
            host: self.host.clone(),
            id: device.id.clone(),
            uuid: known(&device.uuid),
            model: known(&device.model),
            mem: (device.mem.0 > 0).then(|| device.mem.view()),
            numa_node: device.numa_node,
            linked: self.linked.clone(),
            state: self.state,
            reason: self.reason.clone(),
            held: self.status.held.view(),
            jobs: self.status.jobs.view(),
            utilisation: reading
                .and_then(|it| it.utilisation)
                .map(|percent| f64::from(percent) / 100.0),
            mem_used: reading.map(|it| it.mem_used.view()),
        }
    }
}
