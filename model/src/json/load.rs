//! The JSON view of the cluster's past load.

use schemars::JsonSchema;
use serde::Serialize;

use super::view::{Amount, Seconds, Time, ToJson};
use crate::Timestamp;
use crate::load::{Load, LoadHistory};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "LoadHistory")]
pub struct LoadHistoryView {
    step: Seconds,
    /// A step of which nothing is known is left out
    means: Vec<MeanView>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MeanLoad")]
struct MeanView {
    /// The start of the step
    at: Time,
    cpus: Amount,
    cpus_used: Amount,
    mem: Amount,
    mem_used: Amount,
    gpus: Amount,
    gpus_used: Amount,
    pending: Amount,
    running: Amount,
}

impl ToJson for LoadHistory {
    type View<'a> = LoadHistoryView;

    fn view(&self) -> LoadHistoryView {
        let rounded = |mean: f64| Amount::new((mean * 1e3).round() / 1e3);
        let mean = |(at, load): &(Timestamp, Load)| MeanView {
            at: at.view(),
            cpus: rounded(load.cpus),
            cpus_used: rounded(load.cpus_used),
            mem: Amount::new(load.mem.round()),
            mem_used: Amount::new(load.mem_used.round()),
            gpus: rounded(load.gpus),
            gpus_used: rounded(load.gpus_used),
            pending: rounded(load.pending),
            running: rounded(load.running),
        };
        LoadHistoryView { step: self.step.view(), means: self.means.iter().map(mean).collect() }
    }
}
