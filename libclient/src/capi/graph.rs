//! Jobs that wait for each other, submitted in one step.

use std::ffi::{c_char, c_uint};

use xce_model::limits::STEPS_PER_FLOW;
use xce_model::{JobId, invalid};

use super::client::{client_of, xce_client};
use super::pointers::{CText, Out, required, values};
use super::query::xce_json;
use super::spec::{spec_of, xce_job_spec};
use super::status::{guard, guard_free, guard_new, xce_status};
use crate::Graph;

/// For xce_graph_submit(): after a failure, the steps that do not depend on the failed one go on.
/// Without this flag, all steps that have not started are cancelled.
pub const XCE_GRAPH_KEEP_GOING: c_uint = 1;

/// A graph of up to 25,000 jobs, called its steps, and of which step waits for which. A graph can
/// be submitted any number of times.
pub struct xce_graph(Graph);

/// An empty graph. `name` is what `xcectl flow status` calls it. Returns NULL on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_graph_new(name: *const c_char) -> Option<Box<xce_graph>> {
    // SAFETY: the header asks for a string or NULL.
    let name = unsafe { CText::new(name, "name") };
    guard_new(|| Ok(xce_graph(Graph { name: name.bytes()?.into(), ..Graph::default() })))
}

/// Adds a step that starts once the `count` steps in `after` are done. `after` may be NULL if
/// `count` is 0. Steps are named by their positions, from 0. `position`, unless it is NULL, gets
/// the new step's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_graph_add(
    graph: Option<&mut xce_graph>,
    spec: Option<&xce_job_spec>,
    after: *const u32,
    count: usize,
    position: *mut u32,
) -> xce_status {
    // SAFETY: the header asks for an array of `count` entries and a valid pointer, or NULL.
    let (after, position) = unsafe { (values(after, count), Out::new(position)) };
    guard(|| {
        let steps = &mut required(graph, "graph")?.0.steps;
        let after = required(after.or((count == 0).then_some(&[])), "after")?;
        if let Some(unknown) = after.iter().find(|&&other| other as usize >= steps.len()) {
            Err(invalid!("the graph has no step {unknown} yet"))?;
        }
        if steps.len() == STEPS_PER_FLOW {
            Err(invalid!("a graph may have at most {STEPS_PER_FLOW} steps"))?;
        }
        steps.push((spec_of(spec)?, after.into()));
        position.set(steps.len() as u32 - 1);
        Ok(())
    })
}

/// Submits all of the steps, or none, and the controller sees them through. `flags` is 0 or
/// XCE_GRAPH_KEEP_GOING. The step at position `p` becomes the job `*id + p`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_graph_submit(
    client: Option<&xce_client>,
    graph: Option<&xce_graph>,
    flags: c_uint,
    id: *mut u64,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let id = unsafe { Out::new(id) };
    guard(|| {
        let (client, graph) = (client_of(client)?, required(graph, "graph")?);
        if flags & !XCE_GRAPH_KEEP_GOING != 0 {
            Err(invalid!("{flags:#x} holds a flag that this release does not know"))?;
        }
        let graph = Graph { keep_going: flags & XCE_GRAPH_KEEP_GOING != 0, ..graph.0.clone() };
        id.fill(client.submit_graph(graph).wait()?.ids.iter().map(|id| id.0));
        Ok(())
    })
}

/// Frees a graph. The jobs that were submitted from it are unaffected.
#[unsafe(no_mangle)]
pub extern "C" fn xce_graph_free(graph: Option<Box<xce_graph>>) {
    guard_free(graph);
}

/// The graph or workflow that job `id` is a step of, with each step's state and times, as
/// `xcectl flow status --json` prints it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_flow_get(
    client: Option<&xce_client>,
    id: u64,
    out: *mut *mut xce_json,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        out.give(Some(xce_json::of(&client.flow(JobId(id))?)));
        Ok(())
    })
}
