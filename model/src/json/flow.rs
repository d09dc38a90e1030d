//! Runs of workflows, and functions' results.

use crate::job::{CallResult, FlowStepInfo};
use crate::record;

record! {
    "Step" for |step: FlowStepInfo|
    "id": step.flow.first,
    "name": step.flow_name,
    "steps": step.flow.steps,
    "after": step.after,
}

record! {
    "CallResult" for |result: CallResult|
    let hex = result.bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    "index": result.index,
    "exit_code": result.code,
    "text": str::from_utf8(&result.bytes).ok(),
    "hex": hex,
}
