//! Alibaba's trace of a GPU cluster, in the folder that `XCE_GPU_TRACE` names.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Deserialize)]
pub struct Node {
    pub cpu_milli: u32,
    pub memory_mib: u64,
    pub gpu: u32,
}

#[derive(Deserialize)]
pub struct Pod {
    pub cpu_milli: u32,
    pub memory_mib: u64,
    pub num_gpu: u32,
    pub gpu_milli: u32,
}

pub fn nodes(folder: &Path) -> Vec<Node> {
    read(&folder.join("openb_node_list_gpu_node.csv"))
}

pub fn pods(folder: &Path) -> Vec<Pod> {
    read(&folder.join("openb_pod_list_default.csv"))
}

fn read<Row: DeserializeOwned>(path: &Path) -> Vec<Row> {
    csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}
