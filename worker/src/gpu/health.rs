//! The faults that keep GPUs out of service until a reboot, or an administrator's word.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    fault: Option<String>,
    /// The uncorrectable memory errors that are already known of.
    memory_errors: u64,
}

/// The record is kept in a file, since a driver does not repeat an error for the next worker.
pub struct Health {
    path: PathBuf,
    by_id: BTreeMap<String, Record>,
}

impl Health {
    pub fn load(path: PathBuf) -> Self {
        let saved = std::fs::read(&path).ok().and_then(|text| serde_json::from_slice(&text).ok());
        Self { by_id: saved.unwrap_or_default(), path }
    }

    pub fn fault(&self, id: &str) -> Option<&String> {
        self.by_id.get(id)?.fault.as_ref()
    }

    /// The first cause is kept, as later ones tend to follow from it.
    pub fn note_fault(&mut self, id: &str, cause: &str) {
        let record = self.by_id.entry(id.into()).or_default();
        if record.fault.is_none() {
            tracing::error!("GPU {id} is out of service, as {cause}");
            record.fault = Some(cause.into());
            self.save();
        }
    }

    pub fn note_memory_errors(&mut self, id: &str, count: u64) {
        let known =
            std::mem::replace(&mut self.by_id.entry(id.into()).or_default().memory_errors, count);
        if count > known {
            self.note_fault(id, "it had an uncorrectable memory error");
        }
        if count != known {
            self.save();
        }
    }

    pub fn return_to_service(&mut self) {
        for record in self.by_id.values_mut() {
            record.fault = None;
        }
        self.save();
    }

    fn save(&self) {
        let text = serde_json::to_vec(&self.by_id).unwrap_or_default();
        if let Err(error) = xce_system::write_atomically(&self.path, 0o600, &text) {
            tracing::warn!("cannot write {}: {error}", self.path.display());
        }
    }
}
