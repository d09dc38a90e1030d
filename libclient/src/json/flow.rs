//! Runs of workflows, and functions' results.

use std::collections::BTreeSet;

use xce_protocol::job::{CallResult, StepInfo};

use super::{ToJson, Value, merged, object};
use crate::Flow;

impl ToJson for StepInfo {
    fn to_json(&self) -> Value {
        object! {
            "id": self.flow.first,
            "name": self.flow_name,
            "steps": self.flow.steps,
            "after": self.after,
        }
    }
}

impl ToJson for Flow {
    fn to_json(&self) -> Value {
        let critical = BTreeSet::from_iter(self.critical_path());
        let steps = self.steps.iter().map(|step| {
            let (ready_at, is_critical) = (self.ready_at(step), critical.contains(&step.id));
            merged(step.to_json(), object! { "ready_at": ready_at, "critical": is_critical })
        });
        object! {
            "id": self.id.first,
            "name": self.name,
            "state": self.counts().overall(),
            "counts": self.counts(),
            "submitted_at": self.submitted_at(),
            "ended_at": self.ended_at(),
            "steps": Value::from_iter(steps),
        }
    }
}

impl ToJson for CallResult {
    fn to_json(&self) -> Value {
        let hex: String = self.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        object! {
            "index": self.index,
            "exit_code": self.code,
            "text": str::from_utf8(&self.bytes).ok(),
            "hex": hex,
        }
    }
}
